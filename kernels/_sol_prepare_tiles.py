"""What the kernels that work on the block summaries of `sol_prepare` share. Each takes one (batch, head) pair."""

import triton
import triton.language as tl
from torch import Tensor

OCTET = tl.constexpr(8)
"""D is passed in multiples of this, which proves to the compiler that rows are aligned."""

TINY = tl.constexpr(1e-30)
"""Keeps the divisors positive where a channel is constant or q̄ is zero."""

SIZES = ["blocks", "heads", "octets"]


def sizes_of(summaries: Tensor) -> tuple[int, int, int]:
    _, blocks, heads, dim = summaries.shape
    return blocks, heads, dim // OCTET.value


@triton.jit
def first_row(pair: tl.tensor, blocks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where a (batch, head) pair starts in [B, N, H]."""
    return (pair // heads).to(tl.int64) * blocks * heads + pair % heads


@triton.jit
def load_tile(
    ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor, channel: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    inside = (row[:, None] < rows) & (channel[None, :] < dim)
    return tl.load(ptr + row[:, None].to(tl.int64) * stride + channel[None, :], mask=inside, other=0.0)


@triton.jit
def halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two float16 tensors whose sum keeps 22 bits of x, if x is of order 1."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)
