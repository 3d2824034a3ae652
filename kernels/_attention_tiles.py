"""What the banded attention kernels share: which keys a query sees, and how tiles are masked.

Dense, causal and windowed attention differ only in a band: query i sees key j when low ≤ j − i ≤ high. The band is a
run-time argument, so one compiled kernel serves them all.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import LOG2_E, aligned, check_alike, check_head_dim, check_head_groups, gpu_of

# For each multiprocessor, about half of its share of a recent GPU's L2 cache.
_CACHED_BYTES = 192 * 2**10


class Tiling(NamedTuple):
    """A program owns `rows` tokens, and walks over the other side's tokens `columns` at a time."""

    rows: int
    columns: int
    warps: int
    stages: int


@triton.jit
def store_lse(lse_ptr: tl.tensor, query: tl.tensor, end: tl.tensor, lse: tl.tensor) -> None:
    """Stores the lse of the rows of a tile that come before `end`."""
    rows = query + tl.arange(0, lse.shape[0])
    tl.store(lse_ptr + rows, lse, rows < end)


@triton.jit
def in_band(
    tile: tl.tensor, row: tl.tensor, column: tl.tensor, low: tl.tensor, high: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """What is inside the band and before `columns`, in a tile whose first entry is (row, column)."""
    rows = row + tl.arange(0, tile.shape[0])[:, None]
    offsets = tl.arange(0, tile.shape[1])[None, :]
    return (offsets >= rows + low - column) & (offsets <= tl.minimum(rows + high, columns - 1) - column)


@triton.jit
def mask_band(
    tile: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    columns: tl.tensor,
    fill: tl.constexpr,
) -> tl.tensor:
    """Fills what isn't `in_band`. Most tiles of a wide band lie wholly inside it, and skip the comparisons."""
    if (column < row + tile.shape[0] - 1 + low) | (column + tile.shape[1] - 1 > tl.minimum(row + high, columns - 1)):
        tile = tl.where(in_band(tile, row, column, low, high, columns), tile, fill)
    return tile


def runs_gluon(q: Tensor) -> bool:
    """Whether the kernels for Hopper can take this tensor. Import them only then: Gluon is of no use on most GPUs."""
    return gpu_of(q).capability == 90 and q.element_size() == 2 and not triton.knobs.runtime.interpret


def hopper_refusal(q: Tensor, variant: Variant) -> str | None:
    """Why the forward passes for Hopper can't take the call, if they can't."""
    if gpu_of(q).capability != 90:
        return "it needs a Hopper GPU"
    if q.element_size() != 2:
        return "it takes bfloat16 and float16 only"
    if variant.bias is not None:
        return "it takes no bias"
    if variant.scale < 2.0**-126:
        return "it masks before it scales, so the scale must be positive"
    return "it doesn't run under Triton's interpreter" if triton.knobs.runtime.interpret else None


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> tuple[torch.Size, torch.Size]:
    """Checks the tensors of a dense call, and returns the shapes of q and k."""
    check_alike(4, q, k, v)
    (batch, _, heads, dim), (key_batch, _, key_heads, key_dim) = q_shape, k_shape = q.shape, k.shape
    if key_batch != batch or key_dim != dim:
        raise ValueError(f"k {tuple(k_shape)} must have the batch size and head dimension of q {tuple(q_shape)}")
    if v.shape != k_shape:
        raise ValueError(f"v {tuple(v.shape)} must have the shape of k {tuple(k_shape)}")
    check_head_dim("q", dim)
    check_head_groups(heads, key_heads)
    return q_shape, k_shape


def empty_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    """Contiguous out [B,Sq,Hq,D] and lse [B,Hq,Sq]."""
    batch, queries, heads, dim = q.shape
    return q.new_empty(batch, queries, heads, dim), q.new_empty(batch, heads, queries, dtype=torch.float32)


def blank_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    """(out, lse) of queries that see nothing."""
    out, lse = empty_outputs(q)
    return out.zero_(), lse.fill_(-math.inf)


def positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """q and a positive λ that give the same logits. The least normal number stands in for zero.

    A forward kernel masks and takes the maximum before it scales, which saves a multiplication for each score.
    """
    return aligned(-q) if scale < 0 else q, abs(scale) * LOG2_E if abs(scale) > 2.0**-126 else 2.0**-126


def heads_in_cache(tensor: Tensor, seen: int) -> int:
    """For how many heads the cache holds so many tokens of two tensors like this one."""
    _, length, _, dim = tensor.shape
    shown = 2 * max(1, min(length, seen)) * dim * tensor.element_size()
    return max(1, gpu_of(tensor).multiprocessors * _CACHED_BYTES // shown)
