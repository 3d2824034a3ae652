"""The thresholds of `sol_prepare`, from the block summaries alone. With c = kc − μ and C = cᵀc / N:

    var = Σ_d q̄_d² C_dd  +  Σ_{d≠e} q̄_d C_de q̄_e

`"diag"` is the first sum. `"exact"` adds the second, on the tensor cores. Their sums round towards zero, which would
bias the first sum, whose terms all have one sign.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_VARIANCE_FLOOR = tl.constexpr(1e-6)

_MOMENTS = {"ROWS": 512, "CHANNELS": 16, "num_warps": 4}
_COVARIANCE = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 3}
_THRESHOLDS = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 2}


@triton.jit
def _load_summaries(
    ptr: tl.tensor,
    pair: tl.tensor,
    block: tl.tensor,
    channel: tl.tensor,
    blocks: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    """A float32 tile [block, channel] of a [B, N, H, D] tensor for one (batch, head) pair, with zeros outside."""
    rows = (pair // heads * blocks + block[:, None]) * heads + pair % heads
    inside = (block[:, None] < blocks) & (channel[None, :] < DIM)
    return tl.load(ptr + rows * DIM + channel[None, :], mask=inside, other=0.0).to(tl.float32)


@triton.jit
def _load_moment(ptr: tl.tensor, pair: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(ptr + pair * DIM + channel, mask=channel < DIM, other=0.0)[None, :]


@triton.jit(do_not_specialize=["blocks", "heads"])
def _moments(
    kc_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """μ and the diagonal of C, for a few channels of one (batch, head) pair."""
    pair = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    sums = tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        sums += _load_summaries(kc_ptr, pair, start + tl.arange(0, ROWS), channel, blocks, heads, DIM)
    mean = tl.sum(sums, axis=0) / blocks

    squares = tl.zeros_like(sums)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        centred = _load_summaries(kc_ptr, pair, block, channel, blocks, heads, DIM) - mean[None, :]
        squares += tl.where(block[:, None] < blocks, centred * centred, 0.0)
    tl.store(mean_ptr + pair * DIM + channel, mean, mask=channel < DIM)
    tl.store(variance_ptr + pair * DIM + channel, tl.sum(squares, axis=0) / blocks, mask=channel < DIM)


@triton.jit(do_not_specialize=["blocks", "heads"])
def _covariance(
    kc_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    covariance_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A tile of C for one (batch, head) pair, with zeros on the diagonal."""
    pair = tl.program_id(0).to(tl.int64)
    left = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    right = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS)
    left_mean, right_mean = _load_moment(mean_ptr, pair, left, DIM), _load_moment(mean_ptr, pair, right, DIM)
    sums = tl.zeros((CHANNELS, CHANNELS), tl.float32)
    for start in range(0, blocks, ROWS):
        block = start + tl.arange(0, ROWS)
        a = _load_summaries(kc_ptr, pair, block, left, blocks, heads, DIM) - left_mean
        b = _load_summaries(kc_ptr, pair, block, right, blocks, heads, DIM) - right_mean
        sums += tl.dot(tl.trans(tl.where(block[:, None] < blocks, a, 0.0)), b, input_precision=PRECISION)
    tile = covariance_ptr + (pair * DIM + left[:, None]) * DIM + right[None, :]
    covariance = tl.where(left[:, None] == right[None, :], 0.0, sums / blocks)
    tl.store(tile, covariance, mask=(left[:, None] < DIM) & (right[None, :] < DIM))


@triton.jit(do_not_specialize=["blocks", "heads"])
def _thresholds(
    q_mean_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    variance_ptr: tl.tensor,
    covariance_ptr: tl.tensor | None,
    out_ptr: tl.tensor,
    blocks: tl.int32,
    heads: tl.int32,
    tau: tl.float32,
    log2_scale: tl.float32,
    DIM: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The thresholds of a tile of blocks of one (batch, head) pair."""
    tiles = tl.cdiv(blocks, ROWS)
    pair = (tl.program_id(0) // tiles).to(tl.int64)
    block = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    centre = tl.zeros((ROWS,), tl.float32)
    variance = tl.zeros_like(centre)
    for start in range(0, DIM, CHANNELS):
        right = start + tl.arange(0, CHANNELS)
        q = _load_summaries(q_mean_ptr, pair, block, right, blocks, heads, DIM)
        centre += tl.sum(q * _load_moment(mean_ptr, pair, right, DIM), axis=1)
        variance += tl.sum(q * q * _load_moment(variance_ptr, pair, right, DIM), axis=1)
        if covariance_ptr is not None:
            cross = tl.zeros_like(q)
            for left_start in range(0, DIM, CHANNELS):
                left = left_start + tl.arange(0, CHANNELS)
                tile = covariance_ptr + (pair * DIM + right[None, :]) * DIM + left[:, None]
                covariance = tl.load(tile, mask=(left[:, None] < DIM) & (right[None, :] < DIM), other=0.0)
                others = _load_summaries(q_mean_ptr, pair, block, left, blocks, heads, DIM)
                cross += tl.dot(others, covariance, input_precision=PRECISION)
            variance += tl.sum(q * cross, axis=1)
    deviation = tl.sqrt(log2_scale * log2_scale * tl.maximum(variance, 0.0) + _VARIANCE_FLOOR)
    out = out_ptr + (pair // heads * blocks + block) * heads + pair % heads
    tl.store(out, log2_scale * centre + tau * deviation, mask=block < blocks)


def write_thresholds(q_mean: Tensor, kc: Tensor, out: Tensor, tau: float, log2_scale: float, exact: bool) -> None:
    batch, blocks, heads, dim = kc.shape
    pairs = batch * heads
    # Three TF32 products make one of about float32's precision. float32 inputs are promised no TF32 at all.
    precision = "tf32x3" if exact and kc.dtype != torch.float32 else "ieee"
    mean, variance = q_mean.new_empty((pairs, dim)), q_mean.new_empty((pairs, dim))
    _moments[(pairs, triton.cdiv(dim, _MOMENTS["CHANNELS"]))](kc, mean, variance, blocks, heads, dim, **_MOMENTS)
    covariance = None
    if exact:
        covariance = q_mean.new_empty((pairs, dim, dim))
        tiles = triton.cdiv(dim, _COVARIANCE["CHANNELS"])
        _covariance[(pairs, tiles, tiles)](kc, mean, covariance, blocks, heads, dim, precision, **_COVARIANCE)
    _thresholds[(pairs * triton.cdiv(blocks, _THRESHOLDS["ROWS"]),)](
        q_mean, mean, variance, covariance, out, blocks, heads, tau, log2_scale, dim, precision, **_THRESHOLDS
    )
