"""The portable forward pass of dense attention: a program owns a tile of queries, and walks over their keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias, bias_in_vectors, unit_of
from kernelgate.kernels._attention_memory import Tiles, load_tile, padded_dim, store_tile, tiler
from kernelgate.kernels._attention_sequences import QUERIES, Sizes, grid_over, locate
from kernelgate.kernels._attention_softmax import (
    accumulate,
    first_key,
    logits_of,
    lse_of,
    matmul,
    nothing_seen,
    reciprocal,
)
from kernelgate.kernels._attention_tiles import (
    Tiling,
    empty_outputs,
    heads_in_cache,
    mask_band,
    positive_scale,
    store_lse,
)
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import choose, gpu_of
from kernelgate.kernels._plans import launch


@triton.jit(do_not_specialize=["batches", "queries", "keys", "interleaved", "heads", "group", "low", "high"])
def attention_fwd_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    out_tiles: "Tiles",
    lse_ptr: tl.tensor,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    interleaved: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    log2_scale: tl.tensor,
    bias: "Bias | None",
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    own = locate(tl.program_id(0), Sizes(batches, queries, keys, interleaved), heads, QUERIES, ROWS, DESCENDING=True)
    batch, head, query, key_head = own.sequence, own.head, own.row, own.head // group
    q = load_tile(q_tiles, batch, query, head)

    peak, total, weighted = nothing_seen(ROWS, q.shape[1])
    for key in range(first_key(query + low, bias), tl.minimum(query + ROWS + high, keys), COLUMNS):
        products = matmul(q, load_tile(k_tiles, batch, key, key_head).T)
        place = batch, head, query + tl.arange(0, ROWS)[:, None], key + tl.arange(0, COLUMNS)[None, :], queries
        tile, factor = logits_of(products, log2_scale, None, bias, place)
        tile = mask_band(tile, query, key, low, high, keys, float("-inf"))
        v = load_tile(v_tiles, batch, key, key_head)
        peak, total, weighted = accumulate(peak, total, weighted, tile, v, factor, UNIT=UNIT)

    store_tile(out_tiles, batch, query, head, weighted * reciprocal(total)[:, None])
    store_lse(lse_ptr + (batch * heads + head).to(tl.int64) * queries, query, queries, lse_of(peak, total, UNIT))


def _tiling(q: Tensor, biased: bool) -> Tiling:
    dim, hopper = padded_dim(q), gpu_of(q).capability == 90
    if q.dtype == torch.float32:
        roomy = Tiling(64, 64, 4, 2) if dim <= 64 else Tiling(128, 32, 8, 1)
        return choose([roomy if hopper and dim <= 128 else Tiling(64, 32, 8, 2) if dim <= 64 else Tiling(32, 16, 8, 2)])
    if dim == 256:
        return choose([Tiling(128, 64, 8, 2) if hopper and not biased else Tiling(64, 32, 4, 2)])
    if biased:
        return choose([Tiling(128, 32, 8, 3) if hopper and dim == 128 else Tiling(64, 64, 4, 3 if hopper else 2)])
    if dim == 128:
        return choose([Tiling(64, 64, 4, 3) if hopper else Tiling(128, 64, 8, 2)])
    return choose([Tiling(64, 64, 4, 3)])


def forward(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) of aligned tensors that aren't empty."""
    batch, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    low, high = variant.band(queries, keys)
    q, log2_scale = positive_scale(q, variant.scale)
    out, lse = empty_outputs(q)
    rows, columns, warps, stages = _tiling(q, variant.bias is not None)
    tiles_of = tiler(q)
    launch(attention_fwd_kernel, grid_over(q, rows))(
        *(tiles_of(q, rows), tiles_of(k, columns), tiles_of(v, columns), tiles_of(out, rows), lse),
        *(batch, queries, keys, heads_in_cache(k, high - low + 1), heads, heads // key_heads, low, high),
        *(log2_scale, bias_in_vectors(variant.bias, q, k), unit_of(variant.bias), rows, columns),
        num_warps=warps,
        num_stages=stages,
    )
    return out, lse
