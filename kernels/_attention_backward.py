"""The backward pass of banded attention, for every back end of `attention` and for `sliding_window`.

With g = ∂out, p = exp(scale q·k − lse) inside the band, and δ = Σ_d g·out for each query:

    ds = scale p (g·v − δ)        ∂q = Σ_keys ds k        ∂k = Σ_queries ds q        ∂v = Σ_queries p g

ds is scaled before it is rounded. Unscaled, it would overflow float16 under a loss scaler while ∂q and ∂k still fit.

Here one kernel owns queries and another owns keys, and both compute p. That costs seven matrix products in place of
five, but every sum has one owner and one order, so the bits are the same on every call. Narrow windows have a faster
kernel in `_sliding_window_backward`, and long sequences on Hopper in `_attention_ws_backward`.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels import _sliding_window_backward
from kernelgate.kernels._attention_memory import Tiles, load_tile, padded_dim, store_tile, tiles_of
from kernelgate.kernels._attention_tiles import Tiling, band, grid_over, heads_in_cache, locate, mask_band
from kernelgate.kernels._helpers import LOG2_E, aligned, choose, gpu_of, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch

_LOG2_E = tl.constexpr(LOG2_E)
_SIZES = ["queries", "keys", "heads", "group", "interleaved", "low", "high"]


@triton.jit(do_not_specialize=_SIZES)
def attention_bwd_dq_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    g_tiles: "Tiles",
    out_tiles: "Tiles",
    dq_tiles: "Tiles",
    lse_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    interleaved: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ∂q, and each query's (base-2 lse, scale·δ) as a pair: two loads would make the next kernel spill."""
    batch, head, query = locate(queries, heads, interleaved, ROWS, DESCENDING=True)
    key_head = head // group
    rows = query + tl.arange(0, ROWS)
    row_offsets = (batch * heads + head).to(tl.int64) * queries + rows
    log2_lse = tl.load(lse_ptr + row_offsets, rows < queries) * _LOG2_E
    g = load_tile(g_tiles, batch, query, head)
    delta = tl.sum(g.to(tl.float32) * load_tile(out_tiles, batch, query, head), 1) * scale
    tl.store(pairs_ptr + row_offsets[:, None] * 2 + tl.arange(0, 2), tl.join(log2_lse, delta), rows[:, None] < queries)
    q = load_tile(q_tiles, batch, query, head)

    dq = tl.zeros(q.shape, tl.float32)
    for key in range(tl.maximum(query + low, 0), tl.minimum(query + ROWS + high, keys), COLUMNS):
        k = load_tile(k_tiles, batch, key, key_head)
        v = load_tile(v_tiles, batch, key, key_head)
        scores = tl.dot(q, k.T, input_precision="ieee")
        dp = tl.dot(g, v.T, input_precision="ieee")
        p = mask_band(tl.exp2(scores * (scale * _LOG2_E) - log2_lse[:, None]), query, key, low, high, keys, 0.0)
        dq = tl.dot((p * (dp * scale - delta[:, None])).to(k.dtype), k, dq, input_precision="ieee")
    store_tile(dq_tiles, batch, query, head, dq)


@triton.jit(do_not_specialize=_SIZES)
def attention_bwd_dkv_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    g_tiles: "Tiles",
    dk_tiles: "Tiles | None",
    dv_tiles: "Tiles | None",
    pairs_ptr: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    interleaved: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ∂k, ∂v or both: the compiler drops the work for one that isn't stored.

    Its tiles have keys for rows, so the band is mirrored, and p and ds need no transposing.
    """
    batch, key_head, key = locate(keys, heads // group, interleaved, ROWS, DESCENDING=False)
    k = load_tile(k_tiles, batch, key, key_head)
    v = load_tile(v_tiles, batch, key, key_head)

    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    for member in range(group):
        head = key_head * group + member
        head_offset = (batch * heads + head).to(tl.int64) * queries
        for query in range(tl.maximum(key - high, 0), tl.minimum(key + ROWS - low, queries), COLUMNS):
            q = load_tile(q_tiles, batch, query, head)
            g = load_tile(g_tiles, batch, query, head)
            columns = query + tl.arange(0, COLUMNS)[:, None]
            pairs = tl.load(pairs_ptr + (head_offset + columns) * 2 + tl.arange(0, 2), columns < queries, 0.0)
            log2_lse, delta = pairs.split()
            scores = tl.dot(k, q.T, input_precision="ieee")
            dp = tl.dot(v, g.T, input_precision="ieee")
            p = tl.exp2(scores * (scale * _LOG2_E) - log2_lse[None, :])
            p = mask_band(p, key, query, -high, -low, queries, 0.0)
            dv = tl.dot(p.to(g.dtype), g, dv, input_precision="ieee")
            dk = tl.dot((p * (dp * scale - delta[None, :])).to(q.dtype), q, dk, input_precision="ieee")
    if dk_tiles is not None:
        store_tile(dk_tiles, batch, key, key_head, dk)
    if dv_tiles is not None:
        store_tile(dv_tiles, batch, key, key_head, dv)


def _tilings(q: Tensor) -> tuple[Tiling, ...]:
    """For ∂q, and for ∂k with ∂v; or for each of the three, where two sums would crowd a warp's registers."""
    dim, hopper = padded_dim(q), gpu_of(q).capability == 90
    if q.dtype == torch.float32:
        tiling = Tiling(64, 32, 8, 2) if dim <= 64 else Tiling(16, 16, 8, 1)
        return choose([(tiling, tiling)])
    if dim == 256:
        apart = Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 64, 8, 2)
        return choose([apart if hopper else (Tiling(32, 32, 8, 2),) * 2])
    for_queries = Tiling(128, 64, 8, 3) if hopper and dim == 128 else Tiling(64, 64, 4, 2)
    return choose([(for_queries, Tiling(64, 64 if hopper else 32, 4, 2))])


@operator("kernelgate::attention_backward")
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    g: Tensor,
    left: int | None,
    right: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous (∂q, ∂k, ∂v), given the forward pass's out and lse."""
    dq, dk, dv = gradients = _empty_gradients(q, k, v)
    if not q.numel() or not k.numel():
        return dq.zero_(), dk.zero_(), dv.zero_()
    with on_supported_gpu(q):
        ways = _ways(q, k, left, right)
        fill = ways[choose(list(ways))]
        fill(tuple(map(aligned, (q, k, v, g, out))), lse.contiguous(), gradients, left, right, scale)
    return gradients


def _ways(q: Tensor, k: Tensor, left: int | None, right: int | None) -> dict[str, Callable[..., None]]:
    """The kernels that can take the call, the fastest first."""
    portable = {"two passes": _fill_in_two_passes}
    if left is not None and right is not None and _sliding_window_backward.fits(q, k, left, right):
        return {"narrow": _sliding_window_backward.fill_gradients, **portable}
    if left is None and gpu_of(q).capability == 90 and not triton.knobs.runtime.interpret:
        # Gluon is of no use on most GPUs.
        from kernelgate.kernels import _attention_ws_backward

        if _attention_ws_backward.fits(q):
            ordered = {"ordered": _attention_ws_backward.fill_gradients}
            return ordered | portable if _attention_ws_backward.pays(q, k) else portable | ordered
    return portable


def _fill_in_two_passes(
    inputs: tuple[Tensor, ...],
    lse: Tensor,
    gradients: tuple[Tensor, ...],
    left: int | None,
    right: int | None,
    scale: float,
) -> None:
    (q, k, v, g, out), (dq, dk, dv) = inputs, gradients
    pairs = lse.new_empty(*lse.shape, 2)
    _, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    low, high = band(queries, keys, left, right)
    sizes = (queries, keys, heads, heads // key_heads)
    for_queries, *for_keys = _tilings(q)
    rows, columns, warps, stages = for_queries
    launch(attention_bwd_dq_kernel, grid_over(q, rows))(
        *(tiles_of(q, rows), tiles_of(k, columns), tiles_of(v, columns), tiles_of(g, rows)),
        *(tiles_of(out, rows), tiles_of(dq, rows), lse, pairs),
        *(*sizes, heads_in_cache(k, low, high), low, high, scale),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
        num_stages=stages,
    )
    shares = [(dk, dv)] if len(for_keys) == 1 else [(dk, None), (None, dv)]
    for (rows, columns, warps, stages), share in zip(for_keys, shares, strict=True):
        launch(attention_bwd_dkv_kernel, grid_over(k, rows))(
            *(tiles_of(q, columns), tiles_of(k, rows), tiles_of(v, rows), tiles_of(g, columns)),
            *(None if gradient is None else tiles_of(gradient, rows) for gradient in share),
            *(pairs, *sizes, heads_in_cache(q, low, high), low, high, scale),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=warps,
            num_stages=stages,
        )


def _empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)


attention_backward.register_fake(_empty_gradients)


def register_backward(operator: Any, settings: Callable[..., tuple[int | None, int | None, float]]) -> None:
    """Makes `operator(q, k, v, *rest) -> (out, lse)` differentiable. `settings(*rest)` is (left, right, scale)."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:3], *output)
        ctx.mark_non_differentiable(output[1])
        # Filling a gradient of lse with zeros would take a launch.
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[3:]

    def backward(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * (3 + len(ctx.rest))
        q, k, v, out, lse = ctx.saved_tensors
        return *attention_backward(q, k, v, out, lse, g, *settings(*ctx.rest)), *(None for _ in ctx.rest)

    operator.register_autograd(backward, setup_context=save)
