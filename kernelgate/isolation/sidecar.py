"""A second Python process that runs functions for this one: it may crash or hang, and has Triton's interpreter off."""

import contextlib
import faulthandler
import multiprocessing.connection
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.isolation.pipes import Channel
from kernelgate.isolation.trees import Tree

Result = TypeVar("Result")


class Sidecar:
    """A child process that starts on the first call.

    Args:
        timeout: The seconds after which a call counts as hung, or 0 for no limit.
        tree: A copy of the suite to run in. Without one, it imports what this process does.
        option: The command-line option that sets the timeout, for the message about a hang.
        quiet: Whether to drop what it prints.
    """

    def __init__(self, timeout: float, tree: Tree | None = None, option: str = "", quiet: bool = False) -> None:
        self._timeout, self._tree, self._quiet = timeout, tree, quiet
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
        return Channel.spawn(
            lambda descriptor: [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({descriptor})"],
            environment,
            tree.root if tree else None,
            subprocess.DEVNULL if self._quiet else None,
        )


def serve(descriptor: int) -> None:
    faulthandler.enable()
    pipe = multiprocessing.connection.Connection(descriptor)
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(outcome(*pipe.recv()))


def outcome(function: Callable[..., Any], args: tuple[Any, ...]) -> tuple[Exception | None, Any]:
    """Calls `function(*args)`. Returns (error, result), with an error that is sure to survive pickling."""
    try:
        return None, function(*args)
    except (Fault, SetupError, Unsupported) as error:
        return error, None
    except Exception:
        return Fault(traceback.format_exc()), None
