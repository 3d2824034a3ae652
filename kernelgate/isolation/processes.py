"""Child processes and scratch folders that never outlive this process, even if it is killed."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from kernelgate.isolation import janitor

_OURS = uuid.uuid4().hex
_numbers = itertools.count()
_starting = threading.Lock()


class Process:
    """A child in a session of its own. Closing it ends all that it has started, too."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: Path | None = None,
        output: IO[Any] | int | None = None,
        descriptors: Sequence[int] = (),
    ) -> None:
        with _starting:
            _janitor()
        self._mark = f"{_OURS}-{os.getpid()}-{next(_numbers)}."
        self._closed = False
        self._process = subprocess.Popen(
            command,
            cwd=folder,
            env={**environment, janitor.MARKS: f"{os.environ.get(janitor.MARKS, '')} {self._mark}".lstrip()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=descriptors,
            start_new_session=True,
        )

    def wait(self, timeout: float | None = None) -> int:
        return self._process.wait(timeout)

    def interrupt(self) -> None:
        """Sends Ctrl-C to the child alone."""
        self._process.send_signal(signal.SIGINT)

    def close(self) -> int:
        """Kills it and all that it has started, and returns its exit status."""
        if not self._closed:
            janitor.kill(self._mark, self._process.pid)
            self._closed = True
        return self._process.wait()


@contextlib.contextmanager
def scratch(prefix: str = "kernelgate-") -> Iterator[Path]:
    """A temporary folder whose name starts with `prefix`. It is removed even if this process is killed."""
    with tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        with _starting, contextlib.suppress(BrokenPipeError):
            pipe = _janitor().stdin
            assert pipe is not None
            pipe.write(os.fsencode(folder) + b"\0")
        yield folder


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Makes a closed terminal and a cancelled job act as Ctrl-C does. What `nohup` ignores stays ignored."""
    with contextlib.ExitStack() as restoring:
        for number in (signal.SIGHUP, signal.SIGTERM):
            if signal.getsignal(number) == signal.SIG_DFL:
                restoring.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


@functools.cache
def _janitor() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-I", "-S", janitor.__file__, _OURS],
        bufsize=0,
        cwd="/",
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
