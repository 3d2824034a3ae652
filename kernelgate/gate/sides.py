"""One side of a comparison: a tree with a process of its own, which runs the functions of `worker` and `bench`.

They are called by name. Importing them here would load torch, which takes seconds, before any side could start.
"""

import concurrent.futures
import pkgutil
from collections.abc import Sequence
from typing import Any

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.isolation.trees import Tree

ERRORS = (Fault, SetupError, Unsupported)
"""All that a call can raise."""

_HANG_SECONDS = 600


def _invoke(name: str, *args: Any) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{name}")(*args)


class Side:
    def __init__(self, tree: Tree) -> None:
        self.tree, self._process = tree, Sidecar(_HANG_SECONDS, tree)

    def call(self, function: str, *args: Any) -> Any:
        """Runs a `function`, named as in "worker:describe", with these `args`."""
        return self._process.call(_invoke, function, *args)

    def attempt(self, function: str, *args: Any) -> Any:
        """Like `call`, but returns an error in place of raising it."""
        try:
            return self.call(function, *args)
        except ERRORS as error:
            return error

    def close(self) -> None:
        """Ends the process. The next call starts another."""
        self._process.close()


def on_each(sides: Sequence[Side], function: str, *args: Any) -> list[Any]:
    """Attempts the function on all sides at once."""
    pool = concurrent.futures.ThreadPoolExecutor(len(sides))
    try:
        return list(pool.map(lambda side: side.attempt(function, *args), sides))
    finally:
        # After an interrupt, the threads end when their sides are closed.
        pool.shutdown(wait=False)


def on_all(sides: Sequence[Side], function: str, *args: Any) -> list[Any]:
    """Like `on_each`, but raises the first error."""
    results = on_each(sides, function, *args)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def gist(error: Exception) -> str:
    """The most telling line of `error`. In a traceback, that is the one after the last frame."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if not lines[0].startswith("Traceback"):
        return lines[0]
    last_frame = max(number for number, line in enumerate(lines) if line.startswith(("Traceback", "  File")))
    return next((line for line in lines[last_frame + 1 :] if not line.startswith(" ")), lines[-1])
