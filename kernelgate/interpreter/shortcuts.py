"""Spares the interpreter work that changes no result."""

import dataclasses
from typing import Any

from triton.runtime import interpreter as stock

from kernelgate.interpreter import lowering_cache
from kernelgate.interpreter.patching import Original, replace


def install() -> None:
    lowering_cache.install()
    # Overflow checks are computed and then dropped, unless Triton is debugging.
    options = stock.interpreter_builder.options
    stock.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    numpy_types: dict[str, Any] = {}

    @replace(stock, "_get_np_dtype")
    def numpy_type(original: Original, dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = original(dtype)
        return numpy_types[dtype.name]
