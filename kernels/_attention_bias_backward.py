"""The gradient of attention's bias: ∂bias = p (g·v − δ), summed over every axis along which the bias is broadcast.

A program owns a tile of the gradient, and walks over all the tiles of scores that it stands for. So the gradient is
never expanded in memory, and its sums have one order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias, bias_in_vectors
from kernelgate.kernels._attention_memory import Strided, load_tile, padded_dim, strided
from kernelgate.kernels._attention_softmax import LOG2_E, logits_of, matmul
from kernelgate.kernels._attention_tiles import in_band
from kernelgate.kernels._attention_two_passes import lse_to_subtract
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import aligned, cdiv, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch


@triton.jit
def _split(number: tl.tensor, batches: tl.tensor, heads: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor):  # type: ignore[no-untyped-def]
    """Returns the batch, the head, the tile of queries and the tile of keys of that number."""
    batch_head = number // key_tiles // query_tiles
    return batch_head // heads % batches, batch_head % heads, number // key_tiles % query_tiles, number % key_tiles


@triton.jit(
    do_not_specialize=[
        *["batches", "heads", "queries", "keys", "group", "low", "high"],
        *["own_batches", "own_heads", "own_queries", "own_keys"],
    ]
)
def attention_bwd_dbias_kernel(
    q_tiles: "Strided",
    k_tiles: "Strided",
    v_tiles: "Strided",
    g_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    dbias_ptr: tl.tensor,
    bias: "Bias",
    batches: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    own_batches: tl.int32,
    own_heads: tl.int32,
    own_queries: tl.int32,
    own_keys: tl.int32,
    group: tl.int32,
    low: tl.int32,
    high: tl.int32,
    scale: tl.tensor,
) -> None:
    """The sizes that start with `own` are the bias's: 1, or those of the scores."""
    SIDE: tl.constexpr = q_tiles.tokens
    kept = own_batches, own_heads, tl.cdiv(own_queries, SIDE), tl.cdiv(own_keys, SIDE)
    summed = batches // kept[0], heads // kept[1], tl.cdiv(queries, SIDE) // kept[2], tl.cdiv(keys, SIDE) // kept[3]
    own = _split(tl.program_id(0), *kept)
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for step in range(summed[0] * summed[1] * summed[2] * summed[3]):
        other = _split(step, *summed)
        batch, head, query, key = (
            own[0] + other[0],
            own[1] + other[1],
            (own[2] + other[2]) * SIDE,
            (own[3] + other[3]) * SIDE,
        )
        rows = query + tl.arange(0, SIDE)[:, None]
        lse = tl.load(lse_ptr + (batch * heads + head).to(tl.int64) * queries + rows, rows < queries, 0.0)
        g = load_tile(g_tiles, batch, query, head)
        delta = tl.sum(g.to(tl.float32) * load_tile(out_tiles, batch, query, head), 1)
        dp = matmul(g, load_tile(v_tiles, batch, key, head // group).T)
        q, k = load_tile(q_tiles, batch, query, head), load_tile(k_tiles, batch, key, head // group)
        place = batch, head, rows, key + tl.arange(0, SIDE)[None, :], queries
        logits, _ = logits_of(matmul(q, k.T), scale * LOG2_E, None, bias, place)
        p = tl.exp2((logits - lse_to_subtract(lse, LOG2_E)) * LOG2_E)
        total += tl.where(in_band(p, query, key, low, high, keys) & (rows < queries), p * (dp - delta[:, None]), 0.0)

    if own_queries == 1:
        total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), total.shape)
    if own_keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1, keep_dims=True), total.shape)
    rows, columns = own[2] * SIDE + tl.arange(0, SIDE)[:, None], own[3] * SIDE + tl.arange(0, SIDE)[None, :]
    offsets = ((own[0] * own_heads + own[1]).to(tl.int64) * own_queries + rows) * own_keys + columns
    tl.store(dbias_ptr + offsets, total, (rows < own_queries) & (columns < own_keys))


@operator("kernelgate::attention_bias_backward")
def bias_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    g: Tensor,
    bias: Tensor,
    left: int | None,
    right: int | None,
    scale: float,
) -> Tensor:
    """Returns the contiguous ∂bias."""
    dbias = bias.new_empty(bias.shape)
    if not q.numel() or not k.numel():
        return dbias.zero_()
    batch, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    own = (1,) * (4 - bias.dim()) + tuple(bias.shape)
    narrow = padded_dim(q) <= (64 if q.dtype == torch.float32 else 128)
    side = (32 if narrow else 16) if q.dtype == torch.float32 else (64 if narrow else 32)
    with on_supported_gpu(q):
        launch(attention_bwd_dbias_kernel, (own[0] * own[1] * cdiv(own[2], side) * cdiv(own[3], side),))(
            *[strided(aligned(tensor), side) for tensor in (q, k, v, g, out)],
            *(lse.contiguous(), dbias, bias_in_vectors(bias, q, k), batch, heads, queries, keys, *own),
            *(heads // key_heads, *Variant(left, right, scale).band(queries, keys), scale),
            num_warps=4 if side == 64 else 8,
            num_stages=1,
        )
    return dbias


bias_backward.register_fake(lambda q, k, v, out, lse, g, bias, *_: bias.new_empty(bias.shape))
