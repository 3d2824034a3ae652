"""The portable backward pass of attention, by the formulas of `_attention_backward`.

One kernel computes ∂q and another ∂k and ∂v, and both compute p. That takes seven matrix products in place of five, but
every sum has one owner and one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias, bias_in_vectors, unit_of
from kernelgate.kernels._attention_memory import Tiles, load_tile, padded_dim, store_tile, strided, tiler
from kernelgate.kernels._attention_sequences import KEYS, QUERIES, Sizes, band_shift, batches_of, grid_over, locate
from kernelgate.kernels._attention_softmax import LOG2_E, first_key, gradient_of_products, logits_of, matmul
from kernelgate.kernels._attention_tiles import Tiling, heads_in_cache, mask_band
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import choose, gpu_of
from kernelgate.kernels._plans import launch

_SIZES = ["batches", "queries", "keys", "interleaved", "heads", "group", "low", "high"]


@triton.jit
def lse_to_subtract(lse: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """In the base of the logits. For a row that sees nothing it is +∞, which makes every p zero."""
    return tl.where(lse == float("-inf"), float("inf"), lse * (LOG2_E / UNIT))


@triton.jit(do_not_specialize=_SIZES)
def attention_bwd_dq_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    g_tiles: "Tiles",
    out_tiles: "Tiles",
    dq_tiles: "Tiles",
    lse_ptr: tl.tensor,
    interleaved: tl.tensor,
    pairs_ptr: tl.tensor,
    bounds_ptr: tl.tensor | None,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    log2_cap: tl.tensor | None,
    bias: "Bias | None",
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ∂q, and each query's (lse, scale·δ) as a pair: two loads would make the next kernel spill."""
    sizes = Sizes(batches, queries, keys, interleaved, bounds_ptr)
    own = locate(tl.program_id(0), sizes, heads, QUERIES, ROWS, DESCENDING=True)
    if own.row >= own.queries.length:
        return
    batch, head, query, key_head = own.queries.batch, own.head, own.row, own.head // group
    low, high = low + band_shift(sizes, own), high + band_shift(sizes, own)
    rows = query + tl.arange(0, ROWS)
    row_offsets, inside = (
        (batch * heads + head).to(tl.int64) * queries + own.queries.start + rows,
        rows < own.queries.length,
    )
    lse = lse_to_subtract(tl.load(lse_ptr + row_offsets, inside, 0.0), UNIT)
    g = load_tile(g_tiles, own.queries, query, head)
    out = load_tile(out_tiles, own.queries, query, head)
    delta = tl.sum(g.to(tl.float32) * out, 1) * scale
    tl.store(pairs_ptr + row_offsets[:, None] * 2 + tl.arange(0, 2), tl.join(lse, delta), inside[:, None])
    q = load_tile(q_tiles, own.queries, query, head)

    dq = tl.zeros(q.shape, tl.float32)
    for key in range(first_key(query + low, bias), tl.minimum(query + ROWS + high, own.keys.length), COLUMNS):
        k = load_tile(k_tiles, own.keys, key, key_head)
        v = load_tile(v_tiles, own.keys, key, key_head)
        products = matmul(q, k.T)
        dp = matmul(g, v.T)
        place = batch, head, rows[:, None], key + tl.arange(0, COLUMNS)[None, :], queries
        tile, factor = logits_of(products, scale * LOG2_E, log2_cap, bias, place)
        p = mask_band(tl.exp2((tile * factor - lse[:, None]) * UNIT), query, key, low, high, own.keys.length, 0.0)
        ds = gradient_of_products(p, dp, delta[:, None], scale, tile, log2_cap)
        dq = matmul(ds.to(k.dtype), k, dq)
    store_tile(dq_tiles, own.queries, query, head, dq)


@triton.jit(do_not_specialize=_SIZES)
def attention_bwd_dkv_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    g_tiles: "Tiles",
    dk_tiles: "Tiles | None",
    dv_tiles: "Tiles | None",
    interleaved: tl.tensor,
    pairs_ptr: tl.tensor,
    bounds_ptr: tl.tensor | None,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    log2_cap: tl.tensor | None,
    bias: "Bias | None",
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ∂k, ∂v or both: the compiler drops the work for one that isn't stored.

    Its tiles have keys for rows, so the band is mirrored, and p and ds need no transposing.
    """
    sizes = Sizes(batches, queries, keys, interleaved, bounds_ptr)
    own = locate(tl.program_id(0), sizes, heads // group, KEYS, ROWS, DESCENDING=False)
    if own.row >= own.keys.length:
        return
    batch, key_head, key = own.queries.batch, own.head, own.row
    low, high = low + band_shift(sizes, own), high + band_shift(sizes, own)
    k = load_tile(k_tiles, own.keys, key, key_head)
    v = load_tile(v_tiles, own.keys, key, key_head)

    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    for member in range(group):
        head = key_head * group + member
        head_offset = (batch * heads + head).to(tl.int64) * queries + own.queries.start
        for query in range(tl.maximum(key - high, 0), tl.minimum(key + ROWS - low, own.queries.length), COLUMNS):
            q = load_tile(q_tiles, own.queries, query, head)
            g = load_tile(g_tiles, own.queries, query, head)
            columns = query + tl.arange(0, COLUMNS)
            pair_offsets = (head_offset + columns[:, None]) * 2 + tl.arange(0, 2)
            lse, delta = tl.load(pairs_ptr + pair_offsets, columns[:, None] < own.queries.length, 0.0).split()
            products = matmul(k, q.T)
            dp = matmul(v, g.T)
            place = batch, head, columns[None, :], key + tl.arange(0, ROWS)[:, None], queries
            tile, factor = logits_of(products, scale * LOG2_E, log2_cap, bias, place)
            p = mask_band(
                tl.exp2((tile * factor - lse[None, :]) * UNIT), key, query, -high, -low, own.queries.length, 0.0
            )
            dv = matmul(p.to(g.dtype), g, dv)
            ds = gradient_of_products(p, dp, delta[None, :], scale, tile, log2_cap)
            dk = matmul(ds.to(q.dtype), q, dk)
    if dk_tiles is not None:
        store_tile(dk_tiles, own.keys, key, key_head, dk)
    if dv_tiles is not None:
        store_tile(dv_tiles, own.keys, key, key_head, dv)


def _tilings(q: Tensor, v: Tensor, variant: Variant, longest: int, walk: int) -> tuple[Tiling, ...]:
    """For ∂q, and for ∂k with ∂v; or for each of the three, where two sums would crowd a warp's registers."""
    dim, hopper = max(padded_dim(q), padded_dim(v)), gpu_of(q).capability == 90
    if q.dtype == torch.float32:
        if hopper and dim <= 64:
            return choose([(Tiling(128, 64, 8, 1), Tiling(128, 32, 8, 1))])
        if hopper and dim == 128:
            return choose([(Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1))])
        return choose([(Tiling(32, 32, 4, 1) if dim <= 64 else Tiling(16, 16, 8, 1),) * 2])
    if dim == 256:
        apart = Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 64, 8, 2)
        return choose([apart if hopper and variant.bias is None else (Tiling(32, 32, 8, 2 if hopper else 1),) * 2])
    if variant.bias is not None:
        return choose([(Tiling(64, 32, 4, 2),) * 2])
    if not hopper:
        return choose([(Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2))])
    # Tiles of 64 would be half empty.
    if longest <= 64 and dim >= 64 and q.shape[1] <= v.shape[1] and not variant.batch_invariant:
        return choose([(Tiling(16, 32, 1, 2), Tiling(32, 32, 2, 2))])
    if dim <= 64:
        short = walk <= 256 and not variant.batch_invariant
        return choose([(Tiling(64, 32, 4, 4) if short else Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3))])
    long = longest > 128 or variant.batch_invariant
    return choose([(Tiling(128, 64, 8, 3) if long else Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2))])


def fill_gradients(
    inputs: tuple[Tensor, ...],
    lse: Tensor,
    gradients: tuple[Tensor, ...],
    variant: Variant,
    longest: int,
    bounds: Tensor | None,
) -> None:
    """`inputs` are aligned q, k, v, g and out that aren't empty. lse is contiguous."""
    (q, k, v, g, out), (dq, dk, dv) = inputs, gradients
    _, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    low, high = variant.band(queries, keys)
    seen, packed = min(high - low + 1, longest) if bounds is not None else high - low + 1, bounds is not None
    shared = (
        *(lse.new_empty(*lse.shape, 2), bounds, batches_of(q, bounds), queries, keys, heads, heads // key_heads),
        *(low, high, variant.scale, variant.log2_cap, bias_in_vectors(variant.bias, q, k), unit_of(variant.bias)),
    )
    tiles_of = tiler(q, packed)
    # Through pointers, a program's own tiles load together. Wider ones would take too many registers.
    own_of = strided if padded_dim(q) == padded_dim(v) == 64 else tiles_of
    for_queries, *for_keys = _tilings(q, v, variant, longest, min(seen, longest))
    rows, columns, warps, stages = for_queries
    launch(attention_bwd_dq_kernel, grid_over(q, rows, bounds))(
        *(own_of(q, rows), tiles_of(k, columns), tiles_of(v, columns)),
        *[own_of(tensor, rows) for tensor in (g, out, dq)],
        *(lse, heads_in_cache(k, seen), *shared, rows, columns),
        num_warps=warps,
        num_stages=stages,
    )
    shares = [(dk, dv)] if len(for_keys) == 1 else [(dk, None), (None, dv)]
    for (rows, columns, warps, stages), share in zip(for_keys, shares, strict=True):
        launch(attention_bwd_dkv_kernel, grid_over(k, rows, bounds))(
            *(tiles_of(q, columns), own_of(k, rows)),
            *(own_of(v, rows), tiles_of(g, columns)),
            *[None if gradient is None else own_of(gradient, rows) for gradient in share],
            *(heads_in_cache(q, seen), *shared, rows, columns),
            num_warps=warps,
            num_stages=stages,
        )
