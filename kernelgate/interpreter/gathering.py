"""Makes the interpreter faster by loading and storing tiles through NumPy: its own loop takes 20 ns a lane."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from triton.runtime import interpreter as stock

from kernelgate.interpreter.patching import Original, replace

_FEW_LANES = 512


def use_numpy() -> None:
    @replace(stock._interpreter, "load")
    def load(original: Original, pointers: Any, mask: Any, other: Any, dtype: Any) -> Any:
        mask = np.asarray(mask, np.bool_)
        if not _is_tile(pointers, mask, other) or other.dtype != dtype:
            return original(pointers, mask, other, dtype)
        tile = other.copy()
        memory, places = _memory_at(pointers[mask], dtype)
        tile[mask] = memory[places]
        return tile

    @replace(stock._interpreter, "store")
    def store(original: Original, pointers: Any, values: Any, mask: Any) -> None:
        mask = np.asarray(mask, np.bool_)
        if not _is_tile(pointers, mask, values):
            original(pointers, values, mask)
            return
        memory, places = _memory_at(pointers[mask], values.dtype)
        memory[places] = values[mask]


def _is_tile(pointers: Any, mask: Any, values: Any) -> bool:
    return bool(pointers.size > _FEW_LANES and pointers.shape == mask.shape == values.shape)


def _memory_at(addresses: NDArray[np.uint64], dtype: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """An array with an element at every byte from the least address to the greatest, and their places in it."""
    if not addresses.size:
        return np.empty(0, dtype), addresses.view(np.int64)
    least, most = int(addresses.min()), int(addresses.max())
    layout = {"data": (least, False), "shape": (most - least + 1,), "strides": (1,), "typestr": dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout)), addresses.view(np.int64) - least
