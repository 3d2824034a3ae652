"""How references run: in true float32, or compiled. Neither leaves a trace in the user's settings."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Turns TF32 off for matrix products, whatever the process had chosen. It is also a decorator."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Compiled:
    """A function under `torch.compile(fullgraph=True)`, which is compiled when it is first called.

    Dynamo keeps its graphs on a function's code object, and limits their number. Each `Compiled` has a code object of
    its own, so it never uses up the function's allowance, nor finds graphs that others left there.

    Args:
        function: what to compile.
        dynamic: whether one graph serves as many shapes as it can. Otherwise each shape gets its own.
        settings: further arguments of `torch.compile`, such as `backend`. Give Inductor no `options`: it remembers
            some, such as `cpp.vec_isa_ok`, for the whole process.
    """

    def __init__(self, function: Callable[..., Any], dynamic: bool = True, **settings: Any) -> None:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        entry.__code__ = entry.__code__.replace()
        self._entry, self._settings = entry, {"fullgraph": True, "dynamic": dynamic, **settings}
        self._compiled: Callable[..., Any] | None = None
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch.fx.experimental import _config as shapes

        if self._compiled is None:
            self._compiled = torch.compile(self._entry, **self._settings)
        # Duck shaping ties together sizes that happen to be equal, and compiles again when they part.
        with torch._dynamo.config.patch(recompile_limit=256), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._compiled(*args, **kwargs)
