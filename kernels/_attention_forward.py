"""The portable forward pass of banded attention: a program owns a tile of queries, and walks over their keys.

With λ = scale·log₂e, each row keeps its greatest logit m = max λ q·k so far, and the sums l = Σ 2^(λ q·k − m) and
a = Σ 2^(λ q·k − m) v, which shrink whenever m grows. Then out = a / l and lse = (m + log₂ l) ln 2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Tiles, load_tile, padded_dim, store_tile, tiles_of
from kernelgate.kernels._attention_tiles import (
    LOWEST,
    Tiling,
    band,
    empty_outputs,
    grid_over,
    heads_in_cache,
    locate,
    mask_band,
    positive_scale,
    store_lse,
)
from kernelgate.kernels._helpers import choose, gpu_of
from kernelgate.kernels._plans import launch


@triton.jit(do_not_specialize=["queries", "keys", "heads", "group", "interleaved", "low", "high"])
def attention_fwd_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    out_tiles: "Tiles",
    lse_ptr: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    interleaved: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    log2_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    batch, head, query = locate(queries, heads, interleaved, ROWS, DESCENDING=True)
    key_head = head // group
    q = load_tile(q_tiles, batch, query, head)

    # A finite start keeps ∞ − ∞ out of a row that has seen no key yet.
    peak = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    for key in range(tl.maximum(query + low, 0), tl.minimum(query + ROWS + high, keys), COLUMNS):
        k = load_tile(k_tiles, batch, key, key_head)
        scores = mask_band(tl.dot(q, k.T, input_precision="ieee"), query, key, low, high, keys, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
        p = tl.exp2(scores * log2_scale - new_peak[:, None])
        shrink = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * shrink + tl.sum(p, 1)
        v = load_tile(v_tiles, batch, key, key_head)
        weighted = tl.dot(p.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")

    store_tile(out_tiles, batch, query, head, weighted * tl.where(total == 0, 0.0, 1 / total)[:, None])
    store_lse(lse_ptr + (batch * heads + head).to(tl.int64) * queries, query, queries, peak, total)


def _tiling(q: Tensor) -> Tiling:
    dim = padded_dim(q)
    if q.dtype == torch.float32:
        return choose([Tiling(64, 32, 8, 2) if dim <= 64 else Tiling(32, 16, 8, 2)])
    if dim == 256:
        return choose([Tiling(128, 64, 8, 2) if gpu_of(q).capability == 90 else Tiling(64, 32, 4, 2)])
    if dim == 128:
        return choose([Tiling(64, 64, 4, 3) if gpu_of(q).capability == 90 else Tiling(128, 64, 8, 2)])
    return choose([Tiling(64, 64, 4, 3)])


def forward(
    q: Tensor, k: Tensor, v: Tensor, left: int | None, right: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty."""
    _, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    low, high = band(queries, keys, left, right)
    q, log2_scale = positive_scale(q, scale)
    out, lse = empty_outputs(q)
    rows, columns, warps, stages = _tiling(q)
    launch(attention_fwd_kernel, grid_over(q, rows))(
        *(tiles_of(q, rows), tiles_of(k, columns), tiles_of(v, columns), tiles_of(out, rows), lse),
        *(queries, keys, heads, heads // key_heads, heads_in_cache(k, low, high), low, high, log2_scale),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
        num_stages=stages,
    )
    return out, lse
