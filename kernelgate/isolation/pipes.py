"""A pipe to a child process that may crash or hang."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from kernelgate.errors import Fault
from kernelgate.isolation.processes import Process

# pytest closes the pipe before it has said why.
_LAST_WORDS_SECONDS = 60


class Died(Fault):
    """The process is gone, and whatever it held with it."""

    status: int | None = None
    """Its exit status, which is minus the number of a signal. None after a hang."""


class Channel:
    """Sends pickled messages to a child. Any thread may close it, which frees the one that waits for an answer."""

    def __init__(self, pipe: Connection, end: Callable[[float], int]) -> None:
        """`end` gives the child some seconds to exit, kills it, and returns its exit status."""
        self._pipe, self._end = pipe, end
        self._status: int | None = None
        self._closing = threading.Lock()

    @classmethod
    def spawn(
        cls,
        command: Callable[[int], Sequence[str]],
        environment: Mapping[str, str],
        folder: Path | None = None,
        output: IO[Any] | int | None = None,
    ) -> "Channel":
        """Starts a `Process`. `command` returns its command line, given the descriptor of the child's end."""
        ours, theirs = Pipe()
        with theirs:
            process = Process(command(theirs.fileno()), environment, folder, output, [theirs.fileno()])

        def end(seconds: float) -> int:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            return process.close()

        return cls(ours, end)

    @classmethod
    def fork(cls, serve: Callable[[Connection], None]) -> "Channel":
        ours, theirs = Pipe()
        if not (pid := os.fork()):
            try:
                ours.close()
                serve(theirs)
            finally:
                os._exit(0)
        theirs.close()

        def end(_: float) -> int:
            os.kill(pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

        return cls(ours, end)

    @property
    def open(self) -> bool:
        return self._status is None

    def ask(self, question: Any, timeout: float | None = None, advice: str = "") -> Any:
        with contextlib.suppress(OSError):
            # If the child is gone, waiting for the answer says how.
            self._pipe.send(question)
        return self.receive(timeout, advice)

    def receive(self, timeout: float | None = None, advice: str = "") -> Any:
        """Returns the next message, or raises Died. `advice` is added to the message about a hang."""
        try:
            if self._pipe.poll(timeout):
                return self._pipe.recv()
        except (EOFError, OSError):
            status = self.close(_LAST_WORDS_SECONDS)
            error = Died(f"the process died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}")
            error.status = status
            raise error from None
        self.close()
        raise Died(f"hang: no result after {timeout:g} s{advice}")

    def close(self, grace_seconds: float = 0) -> int:
        """Kills the child, unless it exits within `grace_seconds`, and returns its exit status."""
        with self._closing:
            if self._status is None:
                self._status = self._end(grace_seconds)
                self._pipe.close()
            return self._status
