"""The tiles of `compressed_scores` and `compressed_probs`.

A tile of queries is cut from the packed rows without regard to sequences, so every row has exactly one program, and a
batch of unequal lengths launches no idle ones. The program then visits each sequence that has rows in its tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import next_power_of_2
from kernelgate.kernels._plans import Descriptor

NO_SEQUENCE = tl.constexpr(2**31 - 1)
"""Stands for the first key of a row beyond the last query. Larger than any real one."""

UNSPECIALISED = ["total_q", "heads", "group"]
"""The arguments that every kernel here takes, and whose values must not cause a compilation."""


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        return {"QUERIES": self.queries, "KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


def float32_tiling(dim: int) -> Tiling:
    """True float32 dots are unrolled into scalar instructions, whose operands fit the registers only in small tiles."""
    side = 32 if dim <= 128 else 16
    return Tiling(queries=side, keys=side, warps=8, stages=1)


@triton.jit
def load_ranges(ranges_ptr: tl.tensor, query: tl.tensor, total_q: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each query's first key, which also identifies its sequence, and how many keys it sees."""
    first = tl.load(ranges_ptr + 2 * query, mask=query < total_q, other=NO_SEQUENCE)
    return first, tl.load(ranges_ptr + 2 * query + 1, mask=query < total_q)


@triton.jit
def next_sequence(first: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(first > sequence, first, NO_SEQUENCE))


@triton.jit
def load_rows(tensor: tl.tensor_descriptor, top: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A tile of one head, with zeros outside the tensor. Rows of other sequences are the caller's to discard."""
    tile = tensor.load([top, head, 0])
    return tile.reshape(tile.shape[0], tile.shape[2])


@triton.jit
def products(queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return tl.dot(queries, tl.trans(keys), input_precision="ieee")


def common_arguments(q: Tensor, k: Tensor, ranges: Tensor, log2_scale: float, tiling: Tiling) -> tuple[Any, ...]:
    """The first arguments of every kernel here. q and k must be `aligned`, and not empty."""
    (total_q, heads, dim), key_shape = q.shape, k.shape
    width = max(16, next_power_of_2(dim))
    return (
        Descriptor(q, (total_q, heads, dim), q.stride(), (tiling.queries, 1, width)),
        Descriptor(k, key_shape, k.stride(), (tiling.keys, 1, width)),
        *(ranges, total_q, heads, heads // key_shape[1], log2_scale),
    )
