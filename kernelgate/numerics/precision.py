"""How references run: in true float32, or compiled."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

# On a CPU the cases are tiny, and probing for vector instructions and compiling for them would take most of the time.
_OPTIONS: dict[str, Any] = {"cpp.vec_isa_ok": False}


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """Turns TF32 off, whatever the process had chosen. Also a decorator."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


class Compiled:
    """A function under `torch.compile(fullgraph=True)`, built on first use and for as many shapes at once as can be."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from torch.fx.experimental import _config as shapes

        if self._compiled is None:
            self._compiled = torch.compile(self._function, fullgraph=True, dynamic=True, options=_OPTIONS)
        # Duck shaping ties together sizes that happen to be equal, and compiles again when they part.
        with torch._dynamo.config.patch(recompile_limit=256), shapes.patch(use_duck_shape=False):  # type: ignore[attr-defined]
            return self._compiled(*args, **kwargs)
