"""The tiles of `compressed_scores` and `compressed_probs`.

A tile of queries is cut from the packed rows without regard to sequences, so every row has exactly one program, and a
batch of unequal lengths launches no idle ones. The program then visits each sequence that has rows in its tile.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

NO_SEQUENCE = tl.constexpr(2**31 - 1)
"""Stands for the first key of a row beyond the last query. Larger than any real one."""

UNSPECIALISED = ["total_q", "heads", "group"]
"""The arguments that every kernel here takes, and whose values must not cause a compilation."""


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int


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


def _describe(tensor: Tensor, rows: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(tensor, [rows, 1, max(16, triton.next_power_of_2(tensor.shape[2]))])


def common_arguments(q: Tensor, k: Tensor, ranges: Tensor, log2_scale: float, tiling: Tiling) -> dict[str, Any]:
    """What every kernel here takes. q and k must be `aligned`, and not empty."""
    return {
        "q": _describe(q, tiling.queries),
        "k": _describe(k, tiling.keys),
        "ranges_ptr": ranges,
        "total_q": q.shape[0],
        "heads": q.shape[1],
        "group": q.shape[1] // k.shape[1],
        "log2_scale": log2_scale,
        "QUERIES": tiling.queries,
        "KEYS": tiling.keys,
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }
