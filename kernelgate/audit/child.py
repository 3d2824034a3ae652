"""A forked process that runs tests on one mutant, or on none. It may die at any moment, so it reports as it goes."""

import functools
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from kernelgate.audit import planting, sources
from kernelgate.audit.messages import Failure, Outcome, RunRequest
from kernelgate.audit.mutants import Mutant
from kernelgate.errors import Fault
from kernelgate.isolation.pipes import Channel, Died

Tests = Mapping[str, Callable[[], BaseException | None]]
"""A function that runs each test, by its id, and returns the error with which it failed."""


class Child:
    def __init__(self, root: Path, files: Sequence[str], tests: Tests, mutant: Mutant | None) -> None:
        self.mutant = mutant
        self.imported: list[str] = []
        """The modules that it has had to import."""

        def serve(pipe: Connection) -> None:
            try:
                _Inside(pipe, root, files, mutant).serve(tests)
            except EOFError:
                pass
            except BaseException:
                pipe.send(("broken", traceback.format_exc()))

        self._channel = Channel.fork(serve)

    def run(self, request: RunRequest) -> Outcome:
        """Runs the requested test in the child, which is ended if the test fails."""
        outcome = Outcome()
        try:
            message = self._channel.ask((request.test, request.cpu_seconds))
            while message[0] == "launch":
                outcome.launches[message[1]] = message[2]
                message = self._channel.receive()
        except Died as error:
            if error.status == -signal.SIGPROF:
                outcome.failure, outcome.message = "hang", f"no result after {request.cpu_seconds:.0f} CPU-seconds"
            else:
                outcome.failure, outcome.message = "crash", str(error)
            return outcome
        if message[0] == "broken":
            raise RuntimeError(f"the audit itself failed, not a test:\n{message[1]}")
        _, outcome.failure, outcome.message, outcome.seconds, outcome.reached, self.imported = message
        if outcome.failure:
            self.close()
        return outcome

    @property
    def alive(self) -> bool:
        return self._channel.open

    def close(self) -> int:
        return self._channel.close()


class _Inside:
    def __init__(self, pipe: Connection, root: Path, files: Sequence[str], mutant: Mutant | None) -> None:
        self._pipe, self._inherited = pipe, set(sys.modules)
        self._reached: set[planting.Place] = set()
        self._launch: Any = None
        self._signatures: set[str] = set()
        if mutant is None:
            for file in files:
                planting.plant(root / file, sources.read(root / file), reached=functools.partial(self._reach, file))
        else:
            name = mutant.name.function.rpartition(".")[2]
            planting.plant(root / mutant.file, mutant.source, name, self._report_launch, mutant.line)
            self._watch_launches()

    def serve(self, tests: Tests) -> None:
        while True:
            test, limit = self._pipe.recv()
            self._reached.clear()
            start = time.process_time()
            # The signal's default action ends the process, wherever it is.
            signal.setitimer(signal.ITIMER_PROF, limit)
            error = tests[test]()
            signal.setitimer(signal.ITIMER_PROF, 0)
            failure: Failure = "failed check" if isinstance(error, Fault | AssertionError) else "exception"
            verdict = (failure, f"{type(error).__name__}: {error}") if error else ("", "")
            imported = [name for name in list(sys.modules) if name not in self._inherited]
            self._pipe.send(("done", *verdict, time.process_time() - start, self._reached, imported))

    def _reach(self, file: str, line: int) -> None:
        self._reached.add((file, line))

    def _watch_launches(self) -> None:
        # These import Triton, which has to wait until pytest has turned on the interpreter.
        from triton.runtime.interpreter import InterpretedFunction

        from kernelgate.audit.frontend import Launch

        run = InterpretedFunction.run

        def watched(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            self._launch = Launch(function, args, kwargs)
            return run(function, *args, grid=grid, warmup=warmup, **kwargs)

        InterpretedFunction.run = watched

    def _report_launch(self, line: int) -> None:
        launch, self._launch = self._launch, None
        if launch is None or (signature := launch.signature()) in self._signatures:
            return
        self._signatures.add(signature)
        try:
            self._pipe.send(("launch", signature, launch.packed()))
        except Exception:
            # Raised into the kernel, this would pass for a kill.
            self._pipe.send(("broken", traceback.format_exc()))
