"""The maths of all the portable attention kernels: logits, the online softmax, and the gradient of the logits.

For each row, the online softmax keeps the greatest logit m so far, and the sums l = Σ 2^(x − m) and a = Σ 2^(x − m) v,
which shrink whenever m grows. Then out = a / l and lse = (m + log₂ l) ln 2.

Logits are in base 2. Those with a bias stay in base e, because models mask with the dtype's least number, which would
overflow if it were multiplied by log₂e. UNIT is what turns a difference of logits into base 2: log₂e for them, else 1.
"""

import math

import torch
import triton
import triton.language as tl

from kernelgate.kernels._attention_bias import Bias

LOG2_E, LN_2 = tl.constexpr(math.log2(math.e)), tl.constexpr(math.log(2))
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
"""A row's first maximum. Being finite, it keeps ∞ − ∞ out of a row that has seen no key."""


@triton.jit
def first_key(least: tl.tensor, bias: "Bias | None") -> tl.tensor:
    """Where a walk over keys starts. At a multiple of 16, a bias can be loaded in vectors."""
    return tl.maximum(least, 0) if bias is None else tl.maximum(least, 0) // 16 * 16


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the formula would cancel, so its series takes over."""
    square = x * x
    series = x + x * square * (square * (2 / 15) - 1 / 3)
    return tl.where(square < 0.01, series, 1 - 2 / (1 + tl.exp2(x * (2 * LOG2_E))))


@triton.jit
def logits_of(  # type: ignore[no-untyped-def]
    products: tl.tensor,
    log2_scale: tl.tensor,
    log2_cap: "tl.tensor | None" = None,
    bias: "Bias | None" = None,
    place: tl.tuple = None,
):
    """Returns a tile and a factor whose product is the logits. The caller folds the factor into a later operation.

    With a bias, `place` holds the batch, the head, the queries and the keys, which broadcast to the tile, and Sq.
    """
    if log2_cap is not None:
        tile, factor = tanh(products * (log2_scale / log2_cap)), log2_cap
    elif bias is not None:
        batch, head, query, key, queries = place
        offsets = batch.to(tl.int64) * bias.batch_stride + head.to(tl.int64) * bias.head_stride
        offsets += query.to(tl.int64) * bias.query_stride + key.to(tl.int64) * bias.key_stride
        given = tl.load(bias.base + offsets, (query < queries) & (key < bias.keys), 0)
        tile, factor = products * (log2_scale * LN_2), 1.0
        tile = tl.where(given, tile, float("-inf")) if bias.base.dtype.element_ty.is_int() else tile + given
    else:
        tile, factor = products, log2_scale
    return tile, factor


@triton.jit
def gradient_of_products(
    p: tl.tensor, dp: tl.tensor, delta: tl.tensor, scale: tl.tensor, tile: tl.tensor, log2_cap: "tl.tensor | None"
) -> tl.tensor:
    """Returns ds, given scale·δ as `delta` and the tile from `logits_of`."""
    ds = p * (dp * scale - delta)
    if log2_cap is not None:
        ds *= 1 - tile * tile
    return ds


@triton.jit
def nothing_seen(ROWS: tl.constexpr, DIM: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the first m, l and a."""
    return tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIM], tl.float32)


@triton.jit
def add_sink(peak: tl.tensor, total: tl.tensor, sink: tl.tensor):  # type: ignore[no-untyped-def]
    """Returns the new m and l, and by how much a must shrink."""
    logit = sink.to(tl.float32) * LOG2_E
    new_peak = tl.maximum(peak, logit)
    shrink = tl.exp2(peak - new_peak)
    return new_peak, total * shrink + tl.exp2(logit - new_peak), shrink


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, start: tl.tensor | None = None) -> tl.tensor:
    """start + left @ right. Up to a width of 128, float32 takes three TF32 products on the tensor cores.

    Those truncate as they add, which over 128 terms would bias the logits. So even and odd terms are summed apart.
    """
    PRECISION: tl.constexpr = "tf32x3" if right.shape[0] <= 128 and right.shape[1] <= 128 else "ieee"
    if left.dtype.is_fp32() and right.shape[0] == 128:
        left, odd_left = left.reshape(left.shape[0], 64, 2).split()
        even_right, odd_right = right.T.reshape(right.shape[1], 64, 2).split()
        start, right = tl.dot(odd_left, odd_right.T, start, input_precision=PRECISION), even_right.T
    return tl.dot(left, right, start, input_precision=PRECISION)


@triton.jit
def accumulate(  # type: ignore[no-untyped-def]
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    tile: tl.tensor,
    v: tl.tensor,
    factor: tl.tensor = 1.0,
    tokens: tl.tensor = 1,
    UNIT: tl.constexpr = 1.0,
):
    """Adds keys whose logits are a masked `tile` times a positive `factor`. A row of v is a mean of `tokens`."""
    new_peak = tl.maximum(peak, tl.max(tile, 1) * factor)
    p = tl.exp2((tile * factor - new_peak[:, None]) * UNIT) * tokens
    shrink = tl.exp2((peak - new_peak) * UNIT)
    total = total * shrink + tl.sum(p, 1)
    return new_peak, total, matmul(p.to(v.dtype), v, weighted * shrink[:, None])


@triton.jit
def reciprocal(total: tl.tensor) -> tl.tensor:
    """Returns 1 / l, and 0 for a row that has seen nothing."""
    return tl.where(total == 0, 0.0, 1 / total)


@triton.jit
def lse_of(peak: tl.tensor, total: tl.tensor, UNIT: tl.constexpr = 1.0) -> tl.tensor:
    return (peak + tl.log2(total)) * LN_2 if UNIT == 1.0 else peak + tl.log2(total) * LN_2


@triton.jit
def see_at_once(tiles: tl.tuple, values: tl.tuple, factor: tl.tensor):  # type: ignore[no-untyped-def]
    """Returns m, l and a where some masked tiles hold all of a row's logits. Nothing then needs to shrink."""
    peak, total, weighted = nothing_seen(tiles[0].shape[0], values[0].shape[1])
    for piece in tl.static_range(len(tiles)):
        peak = tl.maximum(peak, tl.max(tiles[piece], 1) * factor)
    for piece in tl.static_range(len(tiles)):
        p = tl.exp2(tiles[piece] * factor - peak[:, None])
        weighted = tl.dot(p.to(values[piece].dtype), values[piece], weighted)
        total += tl.sum(p, 1)
    return peak, total, weighted
