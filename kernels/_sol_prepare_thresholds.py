"""The thresholds of `sol_prepare`. With s and R as in `_sol_prepare_statistics`, and x = q̄∘s:

    var = ‖x‖² for `"diag"`        var = ‖x‖² + xᵀR x for `"exact"`

x R runs on tensor cores, from the float16 halves of R and of x scaled to unit length. ‖x‖² stays off them, since their
rounding towards zero would bias a sum of squares.
"""

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import cdiv
from kernelgate.kernels._plans import launch
from kernelgate.kernels._sol_prepare_statistics import statistics_of
from kernelgate.kernels._sol_prepare_tiles import OCTET, SIZES, TINY, first_row, halves, load_tile, sizes_of

_VARIANCE_FLOOR = tl.constexpr(1e-6)

_DIAG = {"ROWS": 16, "CHANNELS": 128, "num_warps": 4, "num_stages": 1}
_EXACT = {"ROWS": 64, "CHANNELS": 64, "num_warps": 4, "num_stages": 1}


@triton.jit
def _load_row(ptr: tl.tensor, channel: tl.tensor, dim: tl.tensor) -> tl.tensor:
    return tl.load(ptr + channel, mask=channel < dim, other=0.0)[None, :]


@triton.jit(do_not_specialize=SIZES)
def sol_prepare_thresholds_kernel(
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
    tiles, dim = tl.cdiv(blocks, ROWS), octets * OCTET
    pair, block = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    top, own = first_row(pair, blocks, heads), pair.to(tl.int64) * dim
    q_mean_ptr += top * dim
    centre = tl.zeros((ROWS,), tl.float32)
    variance = tl.zeros_like(centre)
    for left_start in range(0, dim, CHANNELS):
        left = left_start + tl.arange(0, CHANNELS)
        q = load_tile(q_mean_ptr, block, blocks, heads * dim, left, dim)
        centre += tl.sum(q * _load_row(mean_ptr + own, left, dim), axis=1)
        x = q * _load_row(spread_ptr + own, left, dim)
        squares = tl.sum(x * x, axis=1)
        variance += squares
        if r_high_ptr is not None:
            norm = tl.sqrt(squares + TINY)
            x_high, x_low = halves(x * (1 / norm)[:, None])
            for right_start in range(0, dim, CHANNELS):
                right = right_start + tl.arange(0, CHANNELS)
                r_high = load_tile(r_high_ptr + own * dim, left, dim, dim, right, dim)
                r_low = load_tile(r_low_ptr + own * dim, left, dim, dim, right, dim)
                others = load_tile(q_mean_ptr, block, blocks, heads * dim, right, dim)
                others *= _load_row(spread_ptr + own, right, dim)
                xr = tl.dot(x_high, r_high, tl.dot(x_high, r_low, tl.dot(x_low, r_high)))
                variance += norm * tl.sum(xr * others, axis=1)
    deviation = tl.sqrt(log2_scale * log2_scale * tl.maximum(variance, 0.0) + _VARIANCE_FLOOR)
    tl.store(out_ptr + top + block * heads, log2_scale * centre + tau * deviation, mask=block < blocks)


def write_thresholds(q_mean: Tensor, kc: Tensor, out: Tensor, tau: float, log2_scale: float, exact: bool) -> None:
    batch, blocks, heads, _ = kc.shape
    config = _EXACT if exact else _DIAG
    launch(sol_prepare_thresholds_kernel, (batch * heads * cdiv(blocks, config["ROWS"]),))(
        q_mean, *statistics_of(kc, correlations=exact), out, *sizes_of(kc), tau, log2_scale, **config
    )
