"""The statistics of the rows of kc, for each batch and head:

    μ = mean of kc        s = √(mean of (kc − μ)²)        z = (kc − μ) / s        R = zᵀz / N, with a zero diagonal

R needs tensor cores. z is of order 1 whatever the range of kc, so two float16 halves carry it with little loss. Tensor
cores round their sums towards zero, so each dot is a short one, and ordinary float32 additions join them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import cdiv
from kernelgate.kernels._plans import launch
from kernelgate.kernels._sol_prepare_tiles import OCTET, SIZES, TINY, first_row, halves, load_tile, sizes_of

_MOMENTS = {"ROWS": 512, "CHANNELS": 16, "num_warps": 4}
_CORRELATIONS = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 4}


class Statistics(NamedTuple):
    """μ and s are [B·H, D], and the halves of R are [B·H, D, D]."""

    mean: Tensor
    spread: Tensor
    r_high: Tensor | None = None
    r_low: Tensor | None = None


@triton.jit(do_not_specialize=SIZES)
def sol_prepare_moments_kernel(
    kc_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    z_high_ptr: tl.tensor | None,
    z_twice_low_ptr: tl.tensor | None,
    blocks: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """μ and s of a few channels, and z if it is asked for."""
    pair, dim = tl.program_id(0), octets * OCTET
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    top, stride = first_row(pair, blocks, heads) * dim, heads * dim
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        sums += load_tile(kc_ptr + top, start + tl.arange(0, ROWS), blocks, stride, channel, dim)
    mean = tl.sum(sums, axis=0) / blocks

    squares = tl.zeros_like(sums)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        centred = load_tile(kc_ptr + top, block, blocks, stride, channel, dim) - mean
        squares += tl.where(block[:, None] < blocks, centred * centred, 0.0)
    spread = tl.sqrt(tl.sum(squares, axis=0) / blocks + TINY)
    own = pair.to(tl.int64) * dim + channel
    tl.store(mean_ptr + own, mean, mask=channel < dim)
    tl.store(spread_ptr + own, spread, mask=channel < dim)

    if z_high_ptr is not None:
        for start in range(0, blocks, ROWS):
            block = start + tl.arange(0, ROWS)
            high, low = halves((load_tile(kc_ptr + top, block, blocks, stride, channel, dim) - mean) * (1 / spread))
            out, inside = (
                top + block[:, None].to(tl.int64) * stride + channel,
                (block[:, None] < blocks) & (channel < dim),
            )
            tl.store(z_high_ptr + out, high, mask=inside)
            tl.store(z_twice_low_ptr + out, 2 * low, mask=inside)


@triton.jit(do_not_specialize=SIZES)
def sol_prepare_correlations_kernel(
    z_high_ptr: tl.tensor,
    z_twice_low_ptr: tl.tensor,
    r_high_ptr: tl.tensor,
    r_low_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A tile of R. Its only use, xᵀR x, can't tell highᵀlow from lowᵀhigh, so twice the one stands for both."""
    pair, dim = tl.program_id(0), octets * OCTET
    left = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    right = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    top, stride = first_row(pair, blocks, heads) * dim, heads * dim
    sums = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        left_high = tl.trans(load_tile(z_high_ptr + top, block, blocks, stride, left, dim))
        right_high = load_tile(z_high_ptr + top, block, blocks, stride, right, dim)
        right_twice_low = load_tile(z_twice_low_ptr + top, block, blocks, stride, right, dim)
        sums += tl.dot(left_high, right_high, tl.dot(left_high, right_twice_low))
    high, low = halves(tl.where(left[:, None] == right, 0.0, sums / blocks))
    out, inside = (pair.to(tl.int64) * dim + left[:, None]) * dim + right, (left[:, None] < dim) & (right < dim)
    tl.store(r_high_ptr + out, high, mask=inside)
    tl.store(r_low_ptr + out, low, mask=inside)


def statistics_of(kc: Tensor, correlations: bool) -> Statistics:
    pairs, dim, sizes = kc.shape[0] * kc.shape[2], kc.shape[3], sizes_of(kc)
    moments = [kc.new_empty(pairs, dim, dtype=torch.float32) for _ in range(2)]
    z = [torch.empty_like(kc, dtype=torch.float16) if correlations else None for _ in range(2)]
    launch(sol_prepare_moments_kernel, (pairs, cdiv(dim, _MOMENTS["CHANNELS"])))(kc, *moments, *z, *sizes, **_MOMENTS)
    if not correlations:
        return Statistics(*moments)
    r = [kc.new_empty(pairs, dim, dim, dtype=torch.float16) for _ in range(2)]
    tiles = cdiv(dim, _CORRELATIONS["CHANNELS"])
    launch(sol_prepare_correlations_kernel, (pairs, tiles, tiles))(*z, *r, *sizes, **_CORRELATIONS)
    return Statistics(*moments, *r)
