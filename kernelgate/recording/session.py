"""Sets up the recording of a program, and joins its processes' journals into one file."""

import ast
import contextlib
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType
from typing import Any

import msgspec

from kernelgate import suite
from kernelgate.errors import SetupError, suggest
from kernelgate.integrations import calls
from kernelgate.recording import file, journal, limits
from kernelgate.recording.file import Kind, Recording
from kernelgate.recording.watching import Watched, Watcher
from kernelgate.records import grouped
from kernelgate.report import text
from kernelgate.suite import bundled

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
    given = {function: _given(function, form) for function, form in (functions or {}).items()}
    # Another process knows a function only by its file and name.
    named = [dataclasses.replace(each, place=_file_of(function)) for function, each in given.items()]
    process, crashed = os.getpid(), False
    with _scratch() as folder:
        session = Session(Path(path), folder, values, named)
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
        journals = sorted(self._folder.glob("journal-*"))
        recording = within_limits(Recording.joined(map(_read_journal, journals)))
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


def _read_journal(folder: Path) -> Recording:
    recording = Recording()
    for (count, similar, backward), entry in journal.read(folder):
        if "kind" in entry:
            kind = msgspec.convert(entry["kind"], Kind).plus(count, similar, backward)
            recording.kinds.append(kind)
            recording.blobs |= {name: (folder / name).read_bytes() for name in kind.blobs - recording.blobs.keys()}
        elif "missed" in entry:
            recording.missed[entry["missed"]] += count
        else:
            recording.remarks.append(entry["remark"])
    return recording


def within_limits(recording: Recording) -> Recording:
    """Returns as much of `recording` as one file may hold. Kinds without room are counted under similar ones."""
    bands = grouped((x for x in recording.kinds if not x.has_values), lambda kind: limits.band(kind.family, kind.size))
    result, kept = dataclasses.replace(recording, missed=recording.missed.copy()), dict[Any, Kind]()
    blobs, nbytes = set[str](), 0

    def fits(kind: Kind, most_kinds: int, most_bytes: int) -> bool:
        nonlocal nbytes
        size = len(msgspec.json.encode(kind)) + sum(len(recording.blobs[name]) for name in kind.blobs - blobs)
        if len(kept) >= most_kinds or nbytes + size > most_bytes:
            return False
        blobs.update(kind.blobs)
        nbytes += size
        return True

    # Every band gets one kind, before any gets a second.
    for place, band in sorted((place, band) for band, kinds in bands.items() for place in range(len(kinds))):
        if fits(kind := bands[band][place], limits.MOST_KINDS, limits.MOST_BYTES):
            kept[band, place] = kind
        elif (band, 0) in kept:
            kept[band, 0] = kept[band, 0].plus(0, kind.calls, kind.backward)
        else:
            result.missed[f"{kind.function}: {journal.FULL}"] += kind.calls
    # The further MiB is for the samples' own descriptions.
    most = len(kept) + limits.MOST_SAMPLES, nbytes + limits.MOST_SAMPLE_BYTES + 2**20
    for number, kind in enumerate(recording.kinds):
        if kind.has_values and fits(kind, *most):
            kept[number] = kind
    result.kinds = sorted(kept.values(), key=lambda kind: (kind.kernel, kind.family, kind.size, kind.identity))
    return result


def named_function(request: str) -> Watched:
    """Reads the `request` FILE.py:FUNCTION or MODULE:FUNCTION, which may end in @DIALECT or @KERNEL."""
    place, _, tail = request.rpartition(":")
    name, _, form = tail.partition("@")
    if not place or not name.isidentifier():
        raise SetupError(f"--function {request}: write FILE.py:FUNCTION@FORM or MODULE:FUNCTION@FORM")
    if place.endswith(".py") or "/" in place:
        if not os.path.isfile(place):
            raise SetupError(f"--function {request}: there is no file {place}")
        place = os.path.realpath(place)
    return dataclasses.replace(_watched(name, form), place=place)


def _given(function: Callable[..., Any], form: str) -> Watched:
    if not isinstance(function, FunctionType):
        raise SetupError(f"only a Python function can be recorded, and not a {type(function).__name__}")
    return _watched(function.__name__, form)


def _file_of(function: Callable[..., Any]) -> str:
    module = sys.modules.get(function.__module__)
    return os.path.realpath(path) if (path := getattr(module, "__file__", None)) else function.__module__


def _watched(name: str, form: str) -> Watched:
    """`form` is a dialect or a kernel. Without one, the function must have the `name` of either."""
    if reader := calls.DIALECTS.get(form) or (not form and calls.FUNCTIONS.get(name, [""])[0]):
        return Watched(name, reader=reader)
    roots = dict.fromkeys(suite.kernel_files(bundled.ROOT), bundled.ROOT)
    with contextlib.suppress(SetupError):
        root = suite.find_root([Path.cwd()])
        roots |= dict.fromkeys(suite.kernel_files(root), root)
    if (kernel := form or name) not in roots:
        known = suggest(kernel, [*roots, *calls.DIALECTS])
        raise SetupError(f"to record {name}, add its dialect or the kernel whose signature it has, after an @; {known}")
    # Importing the kernel would import Triton, before the program has set it up.
    with contextlib.suppress(OSError, SyntaxError):
        for node in ast.parse((roots[kernel] / "kernels" / f"{kernel}.py").read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name == kernel:
                names = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
                required = len(names) - len(node.args.defaults)
                optional = [*names[required:], *(each.arg for each in node.args.kwonlyargs)]
                return Watched(name, kernel=kernel, required=names[:required], optional=optional)
    return Watched(name, kernel=kernel)
