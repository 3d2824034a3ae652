"""A second Python process that runs functions for this one: it may crash or hang, and does without the interpreter."""

import contextlib
import faulthandler
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.isolation.trees import Tree

Result = TypeVar("Result")

# The other process may run any release, and all know this path.
_SERVER = "kernelgate.sidecar"


class Died(Fault):
    """The process is gone, and whatever it held with it. The next call starts another."""


class Sidecar:
    def __init__(self, timeout: float, tree: Tree | None = None, option: str = "") -> None:
        """It imports what this process does, unless it is to run in another `tree`. An `option` sets the timeout."""
        self._timeout, self._tree, self._advice = timeout, tree, option and f" (see {option})"
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """Runs a module-level function there. An error other than one of ours arrives as a Fault with its traceback."""
        process = self._process or self._start()
        try:
            self._pipe.send((function, args))
            if not self._pipe.poll(self._timeout or None):
                self.close()
                raise Died(f"hang: no result after {self._timeout:g} s{self._advice}")
            error, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            status = process.wait()
            self.close()
            raise Died(
                f"the process died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
            ) from None
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._pipe.close()
            self._process = None

    def _start(self) -> "subprocess.Popen[bytes]":
        self._pipe, theirs = multiprocessing.connection.Pipe()
        tree = self._tree
        environment = tree.environment() if tree else {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("TRITON_INTERPRET", None)
        if sys.dont_write_bytecode:
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        with theirs:
            command = [sys.executable, "-P", "-c", f"from {_SERVER} import serve; serve({theirs.fileno()})"]
            folder = tree.root if tree else None
            self._process = subprocess.Popen(command, cwd=folder, env=environment, pass_fds=[theirs.fileno()])
        return self._process


def serve(descriptor: int) -> None:
    faulthandler.enable()
    pipe = multiprocessing.connection.Connection(descriptor)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(outcome(*pipe.recv()))


def outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    """(error, result), with an error that is sure to survive pickling."""
    try:
        return None, function(*args)
    except (Fault, SetupError, Unsupported) as error:
        return error, None
    except Exception:
        return Fault(traceback.format_exc()), None
