"""A forked process that runs tests on one mutant, or on none. It may die at any moment, so it reports as it goes."""

import dataclasses
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernelgate.audit import planting, sources
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import Outcome
from kernelgate.isolation.pipes import Channel, Died

Tests = Mapping[str, Callable[[], BaseException | None]]
"""A function that runs each test, by its id, and returns the error with which it failed."""


def fork(root: Path, files: Sequence[str], tests: Tests, mutant: Mutant | None) -> Channel:
    """Starts a child that runs `tests` on `mutant`. Without one, it notes the lines of `files` that they reach."""

    def serve(pipe: Connection) -> None:
        try:
            _Child(pipe, root, files, mutant).serve(tests)
        except EOFError:
            pass
        except BaseException:
            pipe.send(traceback.format_exc())

    return Channel.fork(serve)


def run(child: Channel, test: str, cpu_seconds: float) -> Outcome:
    """Runs `test` for at most `cpu_seconds` in the `child`, which is ended if the test fails.

    The child sends each launch that reaches the mutant, and then the outcome. Text is the audit's own traceback.
    """
    launches: dict[str, bytes] = {}
    try:
        message = child.ask((test, cpu_seconds))
        while isinstance(message, dict):
            launches |= message
            message = child.receive()
    except Died as error:
        hang = Outcome("hang", f"no result after {cpu_seconds:.0f} CPU-seconds")
        message = hang if error.status == -signal.SIGPROF else Outcome("crash", str(error))
    if isinstance(message, str):
        raise RuntimeError(f"the audit itself failed, not a test:\n{message}")
    if message.failure:
        child.close()
    return dataclasses.replace(message, launches=launches)


class _Child:
    def __init__(self, pipe: Connection, root: Path, files: Sequence[str], mutant: Mutant | None) -> None:
        self._pipe, self._inherited = pipe, set(sys.modules)
        self._reached: dict[str, set[int]] = {file: set() for file in files}
        self._launch: Any = None
        self._signatures: set[str] = set()
        if mutant is None:
            for file in files:
                planting.plant(root / file, sources.read(root / file), reached=self._reached[file].add)
        else:
            name = mutant.name.function.rpartition(".")[2]
            planting.plant(root / mutant.file, mutant.source, name, self._report_launch, mutant.line)
            self._watch_launches()

    def serve(self, tests: Tests) -> None:
        while True:
            test, limit = self._pipe.recv()
            for lines in self._reached.values():
                lines.clear()
            start = time.process_time()
            # The signal's default action ends the process, wherever it is.
            signal.setitimer(signal.ITIMER_PROF, limit)
            error = tests[test]()
            signal.setitimer(signal.ITIMER_PROF, 0)
            outcome = Outcome(seconds=time.process_time() - start)
            outcome.reached = {file: sorted(lines) for file, lines in self._reached.items() if lines}
            outcome.imported = [name for name in list(sys.modules) if name not in self._inherited]
            if error:
                outcome.failure = "failed check" if isinstance(error, AssertionError) else "exception"
                outcome.message = f"{type(error).__name__}: {error}"
            self._pipe.send(outcome)

    def _watch_launches(self) -> None:
        # These import Triton, which has to wait until pytest has turned on the interpreter.
        from triton.runtime.interpreter import InterpretedFunction

        from kernelgate.audit.frontend import Launch
        from kernelgate.interpreter.patching import replace

        @replace(InterpretedFunction, "run")
        def run(original: Any, function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            self._launch = Launch(function, args, kwargs)
            return original(function, *args, grid=grid, warmup=warmup, **kwargs)

    def _report_launch(self, line: int) -> None:
        launch, self._launch = self._launch, None
        if launch is None or (signature := launch.signature()) in self._signatures:
            return
        self._signatures.add(signature)
        try:
            self._pipe.send({signature: launch.packed()})
        except Exception:
            # Raised into the kernel, this would pass for a kill.
            self._pipe.send(traceback.format_exc())
