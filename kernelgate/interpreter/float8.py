"""NumPy has no FP8, so Triton's interpreter holds its bit patterns as uint8. These convert them as a GPU does."""

import functools

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

DTYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
"""By Triton's names."""

_NAN = 0x7F
_SIGN = 0x80


@functools.cache
def _values(name: str) -> NDArray[np.float32]:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(DTYPES[name]).float().numpy()


def to_float32(bits: NDArray[np.uint8], name: str) -> NDArray[np.float32]:
    return _values(name)[bits.view(np.uint8)]


def from_float(values: ArrayLike, name: str, truncate: bool = False) -> NDArray[np.uint8]:
    """Rounds to nearest, ties to even, unless it is told to truncate. What is beyond the range saturates."""
    positive = _values(name)[:_SIGN]
    steps = positive[np.isfinite(positive)].astype(np.float64)
    floats = np.asarray(values, dtype=np.float64)
    sizes = np.fmin(np.abs(floats), steps[-1])
    bits = np.searchsorted(steps, sizes, side="right") - 1
    if not truncate:
        halfway = (steps[bits] + steps[np.minimum(bits + 1, len(steps) - 1)]) / 2
        bits = bits + ((sizes > steps[bits]) & ((sizes > halfway) | ((sizes == halfway) & (bits % 2 == 1))))
    return np.where(np.isnan(floats), _NAN, bits + _SIGN * np.signbit(floats)).astype(np.uint8)
