"""NumPy has no bfloat16, so Triton's interpreter holds its bit patterns as uint16. These convert them."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NAN = 0x7FC0


def to_float32(bits: NDArray[np.uint16]) -> NDArray[np.float32]:
    return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)


def from_float(values: ArrayLike, truncate: bool = False) -> NDArray[np.uint16]:
    """Rounds to nearest, ties to even, unless it is told to truncate."""
    floats = np.asarray(values, dtype=np.float32)
    words = floats.view(np.uint32)
    high, low = words >> 16, words & 0xFFFF
    if not truncate:
        high = high + (low + (high & 1) > 0x8000)
    return np.where(np.isnan(floats), _NAN, high).astype(np.uint16)


def to_tf32(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """What a tensor core sees of a float32: ten bits of its fraction."""
    return (values.view(np.uint32) >> 13 << 13).view(np.float32)
