"""A second Python process that runs functions for this one: it may crash or hang, and does without the interpreter."""

import contextlib
import faulthandler
import multiprocessing.connection
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.isolation.pipes import Channel, Died
from kernelgate.isolation.trees import Tree

__all__ = ["Died", "Result", "Sidecar", "outcome", "serve"]

Result = TypeVar("Result")

_SERVER = "kernelgate.isolation.sidecar"


class Sidecar:
    def __init__(self, timeout: float, tree: Tree | None = None, option: str = "", log: Path | None = None) -> None:
        """It imports what this process does, unless it is to run in another `tree`. An `option` sets the timeout.

        What it prints is added to `log`, if that is given.
        """
        self._timeout, self._tree, self._log = timeout, tree, log
        self._advice = f" (see {option})" if option else ""
        self._channel: Channel | None = None

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        """Runs a module-level function there. An error other than one of ours arrives as a Fault with its traceback.

        After `Died`, the next call starts another process.
        """
        if not (self._channel and self._channel.open):
            self._channel = self._start()
        error, result = self._channel.ask((function, args), self._timeout or None, self._advice)
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def _start(self) -> Channel:
        tree = self._tree
        environment = tree.environment() if tree else {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        environment.pop("TRITON_INTERPRET", None)
        if sys.dont_write_bytecode:
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        with self._log.open("ab") if self._log else contextlib.nullcontext() as output:
            return Channel.spawn(
                lambda descriptor: [sys.executable, "-P", "-c", f"from {_SERVER} import serve; serve({descriptor})"],
                environment,
                tree.root if tree else None,
                output,
            )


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
