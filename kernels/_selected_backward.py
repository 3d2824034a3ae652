"""The backward pass of `selected_attention`, by the formulas of `_attention_backward`.

One kernel owns a query, as the forward pass does. Another owns a tile of keys, and gathers the queries that chose its
block. Every query chooses block 0, so each list is split into shares, whose float32 sums are added in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, padded_dim
from kernelgate.kernels._attention_tiles import Tiling
from kernelgate.kernels._compressed_packing import token_ranges
from kernelgate.kernels._helpers import LOG2_E, aligned, choose, gpu_of, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch
from kernelgate.kernels._selected_indices import distinct_blocks
from kernelgate.kernels._selected_readers import readers_of
from kernelgate.kernels._selected_tiles import (
    SIZES,
    grid_over_queries,
    heads_of_a_token,
    keys_of_step,
    load_rows,
    locate_heads,
    sizes_of,
    store_rows,
    tiling_for_queries,
    tokens_of_a_head,
)

_LOG2_E = tl.constexpr(LOG2_E)
_MOST_SHARES = 8
_SPLIT_FROM_TOKENS = 1024
_USUAL_GROUPS = (8, 16, 32)
"""These get a compilation of their own. With any other, the addresses of a tile's rows overflow the registers."""


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["indices_ptr"])
def selected_bwd_dq_kernel(
    q_tiles: "Strided",
    g_tiles: "Strided",
    out_tiles: "Strided",
    dq_tiles: "Strided",
    k_tiles: "Strided",
    v_tiles: "Strided",
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    total: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    top_k: tl.int32,
    block_size: tl.int32,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes ∂q, and scale·δ for the next kernel."""
    token, key_head, head, end_head = locate_heads(total, group, ROWS)
    start, seen = tl.load(ranges_ptr + 2 * token), tl.load(ranges_ptr + 2 * token + 1)
    indices_ptr += (key_head * total + token) * top_k
    rows = head + tl.arange(0, ROWS)
    lse = tl.load(lse_ptr + token * heads + rows, rows < end_head, 0.0)
    q = load_rows(q_tiles, token, head, end_head)
    g = load_rows(g_tiles, token, head, end_head)
    delta = tl.sum(g.to(tl.float32) * load_rows(out_tiles, token, head, end_head), 1) * scale
    tl.store(delta_ptr + token * heads + rows, delta, rows < end_head)

    dq = tl.zeros(q.shape, tl.float32)
    for step in range(top_k * tl.cdiv(block_size, COLUMNS)):
        key, end = keys_of_step(indices_ptr, step, start, seen, block_size, COLUMNS)
        k = load_rows(k_tiles, key_head, key, end)
        dp = tl.dot(g, load_rows(v_tiles, key_head, key, end).T, input_precision="ieee")
        p = tl.exp2(tl.dot(q, k.T, input_precision="ieee") * (scale * _LOG2_E) - lse[:, None])
        ds = tl.where(tl.arange(0, COLUMNS)[None, :] < end - key, p * (dp * scale - delta[:, None]), 0.0)
        dq = tl.dot(ds.to(k.dtype), k, dq, input_precision="ieee")
    store_rows(dq_tiles, token, head, end_head, dq)


@triton.jit
def gather_rows(tiles: "Strided", token: tl.tensor, head: tl.tensor, real: tl.tensor) -> tl.tensor:
    """A row for each token and head, of a tensor that `heads_of_a_token` describes."""
    size: tl.constexpr = tiles.base.dtype.element_ty.primitive_bitwidth // 8
    dims = tl.arange(0, tiles.padded_dim)[None, :]
    rows = token * (tiles.batch_bytes // size) + head.to(tl.int64) * (tiles.token_bytes // size)
    return tl.load(tiles.base + rows[:, None] + dims, real[:, None] & (dims < tiles.row_bytes // size), 0.0)


@triton.jit(do_not_specialize=["tiles", "shares", "heads", "group"])
def selected_bwd_dkv_kernel(
    q_tiles: "Strided",
    g_tiles: "Strided",
    k_tiles: "Strided",
    v_tiles: "Strided",
    dk_tiles: "Strided",
    dv_tiles: "Strided",
    lse_ptr: tl.tensor,
    delta_ptr: tl.tensor,
    tile_starts_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    queries_ptr: tl.tensor,
    tiles: tl.int32,
    shares: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr = None,
) -> None:
    """Writes one share of ∂k and ∂v. Rows are keys, and columns are the heads of as many queries as fit.

    The first tiles of a sequence have the most readers, and start first.
    """
    if GROUP is not None:
        group = GROUP
    key_heads = heads // group
    share = tl.program_id(0) % shares
    key_head = tl.program_id(0) // shares % key_heads
    tile = tl.program_id(0) // shares // key_heads
    key, end = tl.load(tile_starts_ptr + tile), tl.load(tile_starts_ptr + tile + 1)
    bounds_ptr += (key_head * tiles + tile) * 2
    first = tl.load(bounds_ptr)
    readers = tl.where(key < end, tl.load(bounds_ptr + 1) - first, 0)
    queries_ptr += first
    k = load_rows(k_tiles, key_head, key, end)
    v = load_rows(v_tiles, key_head, key, end)

    width = tl.minimum(group, COLUMNS)
    together = COLUMNS // width
    place = tl.arange(0, COLUMNS) // width
    dk = tl.zeros(k.shape, tl.float32)
    dv = tl.zeros(v.shape, tl.float32)
    for first_member in range(0, group, width):
        member = first_member + tl.arange(0, COLUMNS) % width
        head = key_head * group + member
        for reader in range(share * together, readers.to(tl.int32), shares * together):
            real = (place < together) & (reader + place < readers) & (member < group)
            token = tl.load(queries_ptr + reader + place, real, 0).to(tl.int64)
            q = gather_rows(q_tiles, token, head, real)
            g = gather_rows(g_tiles, token, head, real)
            lse = tl.load(lse_ptr + token * heads + head, real, 0.0)
            delta = tl.load(delta_ptr + token * heads + head, real, 0.0)
            logits = tl.dot(k, q.T, input_precision="ieee") * (scale * _LOG2_E) - lse[None, :]
            p = tl.exp2(tl.where(key + tl.arange(0, ROWS)[:, None] <= token.to(tl.int32), logits, float("-inf")))
            ds = p * (tl.dot(v, g.T, input_precision="ieee") * scale - delta[None, :])
            dv = tl.dot(p.to(g.dtype), g, dv, input_precision="ieee")
            dk = tl.dot(ds.to(q.dtype), q, dk, input_precision="ieee")
    store_rows(dk_tiles, share * key_heads + key_head, key, end, dk)
    store_rows(dv_tiles, share * key_heads + key_head, key, end, dv)


def _tiling_for_keys(q: Tensor, known_group: bool) -> Tiling:
    dim = padded_dim(q)
    if q.dtype == torch.float32:
        return choose([Tiling(32, 32, 8, 1) if dim <= 64 else Tiling(16, 16, 8, 1)])
    if dim == 256:
        return choose([Tiling(32, 32, 8, 1)])
    return choose([Tiling(64, 32, 4, 5 if known_group else 3)])


def _shares(block_indices: Tensor) -> int:
    """Enough that a block which every query chooses takes half as long as all blocks together."""
    key_heads, total, top_k = block_indices.shape
    enough = min(1 + 2 * gpu_of(block_indices).multiprocessors // (key_heads * top_k), _MOST_SHARES)
    return choose([1, enough], best=int(total >= _SPLIT_FROM_TOKENS))


def _allocate(g: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(*q.shape), k.new_empty(*k.shape), k.new_empty(*k.shape)


@operator("kernelgate::selected_attention_backward")
def selected_backward(
    g: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    block_size: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous (∂q, ∂k, ∂v), given the forward pass's out and base-2 lse."""
    dq, dk, dv = _allocate(g, out, lse, q, k)
    if not q.numel() or not block_indices.numel():
        return dq.zero_(), dk.zero_(), dv.zero_()
    g, out, q, k, v = map(aligned, (g, out, q, k, v))
    lse = lse.contiguous()
    delta = torch.empty_like(lse)
    sizes = total, heads, group, _, block_size = sizes_of(q, block_indices, block_size)
    with on_supported_gpu(q):
        ranges, block_indices = token_ranges(q, cu_seqlens), distinct_blocks(block_indices)
        rows, columns, warps, stages = tiling_for_queries(q, backward=True)
        launch(selected_bwd_dq_kernel, grid_over_queries(q, k, rows))(
            *(heads_of_a_token(tensor, rows) for tensor in (q, g, out, dq)),
            *(tokens_of_a_head(tensor, columns) for tensor in (k, v)),
            *(lse, delta, block_indices, ranges, *sizes, scale),
            ROWS=rows,
            COLUMNS=columns,
            num_warps=warps,
            num_stages=stages,
        )

        known_group = group in _USUAL_GROUPS and q.dtype != torch.float32
        rows, columns, warps, stages = _tiling_for_keys(q, known_group)
        readers = readers_of(block_indices, ranges, len(cu_seqlens) - 1, block_size, rows)
        key_heads, tiles, _ = readers.bounds.shape
        shares = _shares(block_indices)
        # Tokens outside every sequence lie in no tile.
        sums = q.new_zeros((2, total, shares, *k.shape[1:]), dtype=torch.float32)
        launch(selected_bwd_dkv_kernel, (tiles * key_heads * shares,))(
            *(heads_of_a_token(tensor, columns) for tensor in (q, g)),
            *(tokens_of_a_head(tensor, rows) for tensor in (k, v, *sums.flatten(2, 3))),
            *(lse, delta, *readers, tiles, shares, heads, group, scale),
            ROWS=rows,
            COLUMNS=columns,
            GROUP=group if known_group else None,
            num_warps=warps,
            num_stages=stages,
        )
    return dq, dk.copy_(sums[0].sum(1)), dv.copy_(sums[1].sum(1))


selected_backward.register_fake(_allocate)
