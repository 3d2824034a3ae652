"""What the patches share: a way to wrap Triton's functions, and bfloat16 values."""

from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgate.interpreter import bfloat16

Original = Callable[..., Any]
Handle = Any


def replace(owner: Any, *names: str) -> Callable[[Original], None]:
    """Puts the decorated function in place of each attribute, and hands it the original as its first argument."""

    def decorate(function: Original) -> None:
        def replacing(original: Original) -> Original:
            return lambda *args, **kwargs: function(original, *args, **kwargs)

        for name in names:
            setattr(owner, name, replacing(getattr(owner, name)))

    return decorate


def is_bfloat16(value: Any) -> bool:
    return isinstance(value, stock.TensorHandle) and value.dtype.scalar.name == "bf16"


def widen(value: Any) -> Any:
    return stock.TensorHandle(bfloat16.to_float32(value.data), tl.float32) if is_bfloat16(value) else value


def narrow(values: Any, truncate: bool = False) -> Handle:
    return stock.TensorHandle(bfloat16.from_float(values, truncate), tl.bfloat16)


def cast_to(tensor: Any, dtype: Any) -> Any:
    kind = tl.block_type(dtype, tensor.type.shape) if tensor.type.is_block() else dtype
    return tl.tensor(stock.interpreter_builder.cast_impl(tensor.handle, dtype), kind)
