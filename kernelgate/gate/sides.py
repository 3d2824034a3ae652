"""A tree with a process of its own."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.sidecar import Sidecar
from kernelgate.trees import Tree

Result = TypeVar("Result")

_HANG_SECONDS = 600


class Side(Sidecar):
    def __init__(self, tree: Tree) -> None:
        super().__init__(_HANG_SECONDS, tree)
        self.tree = tree


def on_each(sides: Sequence[Side], function: Callable[..., Result], *args: Any) -> list[Result | Exception]:
    """Calls the function on all sides at once. An error takes the place of its result."""

    def attempt(side: Side) -> Result | Exception:
        try:
            return side.call(function, *args)
        except (Fault, SetupError, Unsupported) as error:
            return error

    pool = concurrent.futures.ThreadPoolExecutor(len(sides))
    try:
        return list(pool.map(attempt, sides))
    finally:
        # After an interrupt, the threads end when their sides are closed.
        pool.shutdown(wait=False)


def on_all(sides: Sequence[Side], function: Callable[..., Result], *args: Any) -> list[Result]:
    """The same, but raises the first error."""
    results = []
    for result in on_each(sides, function, *args):
        if isinstance(result, Exception):
            raise result
        results.append(result)
    return results


def gist(error: Exception) -> str:
    """One line of it. A traceback names its error last."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    if not lines[0].startswith("Traceback"):
        return lines[0]
    last_frame = max(number for number, line in enumerate(lines) if line.startswith(("Traceback", "  File")))
    return next((line for line in lines[last_frame + 1 :] if not line.startswith(" ")), lines[-1])
