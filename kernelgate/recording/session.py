"""Sets up the recording of a program, and saves it in the end."""

import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelgate.errors import SetupError
from kernelgate.recording import file, joining, journal
from kernelgate.recording.file import Recording
from kernelgate.recording.naming import given_function
from kernelgate.recording.watching import Watched, Watcher
from kernelgate.records import grouped
from kernelgate.report import text

_VARIABLE = "KERNELGATE_RECORDING"
_STARTUP = Path(__file__).with_name("startup")
_CUT_SHORT = "not counted: the calls of a process that could no longer be recorded"


@contextlib.contextmanager
def record(
    path: str | os.PathLike[str], *, values: bool = False, functions: Mapping[Callable[..., Any], str] | None = None
) -> Iterator[None]:
    """Records the attention calls inside a `with` block, for `pytest --cases`.

    It sees all threads, and the Python processes that start inside the block. At the end it saves the recording, also
    after an exception, and says on standard error what it holds.

    Args:
        path: the file to write. One that exists must be a recording.
        values: whether to keep a sample of the tensors' values too, of at most 64 MiB.
        functions: further functions to record, each with its dialect, or with the kernel whose signature it has.

    Raises:
        SetupError: the file can't be written, a function can't be recorded, or a recording is already running.
    """
    given = {function: given_function(function, form) for function, form in (functions or {}).items()}
    process, crashed = os.getpid(), False
    with _scratch() as folder:
        session = Session(Path(path), folder, values, list(given.values()))
        before = {name: os.environ[name] for name in session.variables if name in os.environ}
        watcher = Watcher(folder, values, ())
        try:
            os.environ.update(session.variables)
            watcher.start(given)
            yield
        except Exception:
            crashed = True
            raise
        finally:
            watcher.stop()
            for name in session.variables:
                os.environ.pop(name, None)
            os.environ.update(before)
            # A forked child may leave the block too.
            if os.getpid() == process:
                session.finish(crashed)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """A temporary folder that no forked child removes."""
    folder, process = tempfile.mkdtemp(prefix="kernelgate-"), os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)


class Session:
    """One recording that is under way.

    Args:
        target: the file to write in the end.
        folder: an empty one, for the journals.
        values: whether to keep a sample of values.
        named: the functions that the user has added.
    """

    def __init__(self, target: Path, folder: Path, values: bool, named: Sequence[Watched]) -> None:
        if Watcher.active:
            raise SetupError("this program is being recorded already")
        file.check_target(target)
        # The program may change the current folder.
        self._target, self._start, self._folder, self._named = target, Path.cwd(), folder, named
        settings = {"values": values, "named": [dataclasses.asdict(each) for each in named]}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / journal.INTACT).touch()
        search = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        self.variables = {_VARIABLE: str(folder), "PYTHONPATH": search}
        """With these in its environment, a new Python process is recorded."""

    def finish(self, crashed: bool) -> bool:
        """Saves what was recorded, and reports on it. Returns whether the target now has all that was seen.

        A recording without any call, or of a program that has `crashed`, never replaces an earlier one.
        """
        recording = joining.joined(sorted(self._folder.glob("journal-*")))
        intact = (self._folder / journal.INTACT).exists()
        recording.remarks += [] if intact else [_CUT_SHORT]
        lines, target = [*summary(recording), *self._never_called(recording)], self._target
        if not recording.kinds and not recording.missed:
            _say([*lines, f"no attention call was seen, so nothing was written to {target}"])
            return False
        if (crashed or not intact or not recording.kinds) and file.is_recording(self._start / target):
            lines.append(f"this recording is incomplete, so the earlier one in {target} stays")
            target = target.with_name(f"{target.stem}.partial{target.suffix}")
        try:
            recording.save(self._start / target)
            lines.append(f"saved {target} ({(self._start / target).stat().st_size / 1024:,.1f} KiB)")
        finally:
            _say(lines)
        return intact and target == self._target

    def _never_called(self, recording: Recording) -> Iterator[str]:
        seen = {kind.function for kind in recording.kinds} | {reason.partition(":")[0] for reason in recording.missed}
        for each in self._named:
            if each.name not in seen:
                yield f"no call of {each.name} was seen: it must be a Python function at the top of {each.place}"


def _say(lines: Sequence[str]) -> None:
    with contextlib.suppress(OSError):
        print(*(text.plain(f"kernelgate: {line}") for line in lines), sep="\n", file=sys.stderr)


def summary(recording: Recording) -> Iterator[str]:
    """Yields a line for each function and kernel of `recording`, and for each thing that it lacks."""
    for (function, kernel), kinds in sorted(grouped(recording.kinds, lambda x: (x.function, x.kernel)).items()):
        samples = sum(kind.has_values for kind in kinds)
        extras = {
            "had a backward pass": sum(kind.backward for kind in kinds),
            "are counted under a kind of nearly their size": sum(kind.similar for kind in kinds),
            "had the values kept": samples,
        }
        total, count = file.calls(sum(kind.calls for kind in kinds)), len(kinds) - samples
        start = f"{total} of {function}, in {count:,} kind{'s' * (count != 1)} of {kernel}"
        yield "; ".join([start, *(f"{number:,} {words}" for words, number in extras.items() if number)])
    yield from recording.gaps
