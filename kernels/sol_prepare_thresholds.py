"""The thresholds of `sol_prepare`, from the block summaries alone.

With s the standard deviations of the channels of kc, R their correlations with a zero diagonal, and x = q̄∘s:

    var = ‖x‖² for `"diag"`        var = ‖x‖² + xᵀR x for `"exact"`

R and R x need tensor cores. Their operands are scaled to about 1 and split into two float16 halves, which keeps 22 bits
at any range. Tensor cores round their sums towards zero, so the diagonal stays apart, and each dot is a short one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VARIANCE_FLOOR = tl.constexpr(1e-6)
_TINY = tl.constexpr(1e-30)
"""Keeps the divisors positive where a channel is constant or q̄ is zero."""

_DIM_MULTIPLE = tl.constexpr(8)
"""D is passed in multiples of this, which proves to the compiler that rows are aligned."""

_SIZES = ["blocks", "heads", "octets"]
_MOMENTS = {"ROWS": 512, "CHANNELS": 16, "num_warps": 4}
_CORRELATIONS = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 3}
_EXACT_THRESHOLDS = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 1}
_DIAG_THRESHOLDS = {"ROWS": 16, "CHANNELS": 128, "num_warps": 4, "num_stages": 1}


@triton.jit
def _load_tile(
    ptr: tl.tensor, row: tl.tensor, rows: tl.tensor, stride: tl.tensor, channel: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    inside = (row[:, None] < rows) & (channel[None, :] < dim)
    return tl.load(ptr + row[:, None].to(tl.int64) * stride + channel[None, :], mask=inside, other=0.0)


@triton.jit
def _load_row(ptr: tl.tensor, channel: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """Beyond D it gives 1, which is safe to divide by."""
    return tl.load(ptr + channel, mask=channel < dim, other=1.0)[None, :]


@triton.jit
def _first_row(pair: tl.tensor, blocks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where a (batch, head) pair starts in [B, N, H]."""
    return (pair // heads).to(tl.int64) * blocks * heads + pair % heads


@triton.jit
def _halves(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit(do_not_specialize=_SIZES)
def _moments(
    kc_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """μ and s, for a few channels of one (batch, head) pair."""
    pair, dim = tl.program_id(0), octets * _DIM_MULTIPLE
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    kc_ptr += _first_row(pair, blocks, heads) * dim
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        sums += _load_tile(kc_ptr, start + tl.arange(0, ROWS), blocks, heads * dim, channel, dim)
    mean = tl.sum(sums, axis=0) / blocks

    squares = tl.zeros_like(sums)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        centred = _load_tile(kc_ptr, block, blocks, heads * dim, channel, dim) - mean[None, :]
        squares += tl.where(block[:, None] < blocks, centred * centred, 0.0)
    out = pair.to(tl.int64) * dim + channel
    tl.store(mean_ptr + out, mean, mask=channel < dim)
    tl.store(spread_ptr + out, tl.sqrt(tl.sum(squares, axis=0) / blocks + _TINY), mask=channel < dim)


@triton.jit(do_not_specialize=_SIZES)
def _correlations(
    kc_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    r_high_ptr: tl.tensor,
    r_low_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A tile of R for one (batch, head) pair. xᵀR x can't tell highᵀlow from lowᵀhigh, so one stands for both."""
    pair, dim = tl.program_id(0), octets * _DIM_MULTIPLE
    left = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    right = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    kc_ptr += _first_row(pair, blocks, heads) * dim
    own = pair.to(tl.int64) * dim
    left_mean, left_scale = _load_row(mean_ptr + own, left, dim), 1 / _load_row(spread_ptr + own, left, dim)
    right_mean, right_scale = _load_row(mean_ptr + own, right, dim), 1 / _load_row(spread_ptr + own, right, dim)
    sums = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        a = (_load_tile(kc_ptr, block, blocks, heads * dim, left, dim) - left_mean) * left_scale
        b = (_load_tile(kc_ptr, block, blocks, heads * dim, right, dim) - right_mean) * right_scale
        real = block[:, None] < blocks
        a_high = tl.trans(tl.where(real, a, 0.0).to(tl.float16))
        b_high, b_low = _halves(tl.where(real, b, 0.0))
        sums += tl.dot(a_high, b_high, tl.dot(a_high, 2 * b_low))
    high, low = _halves(tl.where(left[:, None] == right[None, :], 0.0, sums / blocks))
    out, inside = (own + left[:, None]) * dim + right[None, :], (left[:, None] < dim) & (right[None, :] < dim)
    tl.store(r_high_ptr + out, high, mask=inside)
    tl.store(r_low_ptr + out, low, mask=inside)


@triton.jit(do_not_specialize=_SIZES)
def _thresholds(
    q_mean_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    spread_ptr: tl.tensor,
    r_high_ptr: tl.tensor | None,
    r_low_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    tau: tl.float32,
    log2_scale: tl.float32,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The thresholds of a tile of blocks of one (batch, head) pair."""
    tiles, dim = tl.cdiv(blocks, ROWS), octets * _DIM_MULTIPLE
    pair, block = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    first_row, own = _first_row(pair, blocks, heads), pair.to(tl.int64) * dim
    q_mean_ptr += first_row * dim
    centre = tl.zeros((ROWS,), tl.float32)
    variance = tl.zeros_like(centre)
    for left_start in range(0, dim, CHANNELS):
        left = left_start + tl.arange(0, CHANNELS)
        q = _load_tile(q_mean_ptr, block, blocks, heads * dim, left, dim)
        centre += tl.sum(q * _load_row(mean_ptr + own, left, dim), axis=1)
        x = q * _load_row(spread_ptr + own, left, dim)
        squares = tl.sum(x * x, axis=1)
        variance += squares
        if r_high_ptr is not None:
            norm = tl.sqrt(squares + _TINY)
            x_high, x_low = _halves(x * (1 / norm)[:, None])
            for right_start in range(0, dim, CHANNELS):
                right = right_start + tl.arange(0, CHANNELS)
                r_high = _load_tile(r_high_ptr + own * dim, left, dim, dim, right, dim)
                r_low = _load_tile(r_low_ptr + own * dim, left, dim, dim, right, dim)
                others = _load_tile(q_mean_ptr, block, blocks, heads * dim, right, dim)
                others *= _load_row(spread_ptr + own, right, dim)
                xr = tl.dot(x_high, r_high, tl.dot(x_high, r_low, tl.dot(x_low, r_high)))
                variance += norm * tl.sum(xr * others, axis=1)
    deviation = tl.sqrt(log2_scale * log2_scale * tl.maximum(variance, 0.0) + _VARIANCE_FLOOR)
    tl.store(out_ptr + first_row + block * heads, log2_scale * centre + tau * deviation, mask=block < blocks)


def write_thresholds(q_mean: Tensor, kc: Tensor, out: Tensor, tau: float, log2_scale: float, exact: bool) -> None:
    batch, blocks, heads, dim = kc.shape
    pairs, sizes = batch * heads, (blocks, heads, dim // _DIM_MULTIPLE.value)
    mean, spread = (q_mean.new_empty((pairs, dim)) for _ in range(2))
    _moments[(pairs, triton.cdiv(dim, _MOMENTS["CHANNELS"]))](kc, mean, spread, *sizes, **_MOMENTS)
    r_high = r_low = None
    if exact:
        r_high, r_low = (q_mean.new_empty((pairs, dim, dim), dtype=torch.float16) for _ in range(2))
        tiles = triton.cdiv(dim, _CORRELATIONS["CHANNELS"])
        _correlations[(pairs, tiles, tiles)](kc, mean, spread, r_high, r_low, *sizes, **_CORRELATIONS)
    config = _EXACT_THRESHOLDS if exact else _DIAG_THRESHOLDS
    _thresholds[(pairs * triton.cdiv(blocks, config["ROWS"]),)](
        q_mean, mean, spread, r_high, r_low, out, *sizes, tau, log2_scale, **config
    )
