"""The selected pass of Native Sparse Attention and InfLLM-v2: causal attention over each query's own key blocks.

    q, out [total,Hq,D]    k, v [total,Hk,D]    block_indices [Hk,total,top_k]

    out_t = Σ_u softmax_u(scale q_t·k_u) v_u    over the tokens u ≤ t for which ⌊u / block_size⌋ is among t's indices

t and u count within a sequence, and a group of heads shares its indices. The backward pass is in `_selected_backward`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided
from kernelgate.kernels._attention_softmax import accumulate, nothing_seen, reciprocal
from kernelgate.kernels._attention_variant import check_beside
from kernelgate.kernels._compressed_packing import check_prefix_sums, token_ranges
from kernelgate.kernels._helpers import (
    LOG2_E,
    aligned,
    check_alike,
    check_head_dim,
    check_head_groups,
    check_integer,
    on_supported_gpu,
    resolve_scale,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch
from kernelgate.kernels._selected_backward import selected_backward
from kernelgate.kernels._selected_indices import distinct_blocks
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


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=["indices_ptr"])
def selected_fwd_kernel(
    q_tiles: "Strided",
    k_tiles: "Strided",
    v_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    total: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    top_k: tl.int32,
    block_size: tl.int32,
    log2_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, key_head, head, end_head = locate_heads(total, group, ROWS)
    start, seen = tl.load(ranges_ptr + 2 * token), tl.load(ranges_ptr + 2 * token + 1)
    indices_ptr += (key_head * total + token) * top_k
    q = load_rows(q_tiles, token, head, end_head)

    peak, weights, weighted = nothing_seen(q.shape[0], q.shape[1])
    for step in range(top_k * tl.cdiv(block_size, COLUMNS)):
        key, end = keys_of_step(indices_ptr, step, start, seen, block_size, COLUMNS)
        logits = tl.dot(q, load_rows(k_tiles, key_head, key, end).T, input_precision="ieee") * log2_scale
        logits = tl.where(tl.arange(0, COLUMNS)[None, :] < end - key, logits, float("-inf"))
        peak, weights, weighted = accumulate(peak, weights, weighted, logits, load_rows(v_tiles, key_head, key, end))

    store_rows(out_tiles, token, head, end_head, weighted * reciprocal(weights)[:, None])
    rows = head + tl.arange(0, ROWS)
    tl.store(lse_ptr + token * heads + rows, peak + tl.log2(weights), rows < end_head)


def _allocate(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    total, heads, dim = q.shape
    return q.new_empty(total, heads, dim), q.new_empty(total, heads, dtype=torch.float32)


@operator("kernelgate::selected_attention")
def _attend(
    q: Tensor, k: Tensor, v: Tensor, block_indices: Tensor, cu_seqlens: Tensor, block_size: int, scale: float
) -> tuple[Tensor, Tensor]:
    """(out, base-2 lse)"""
    out, lse = _allocate(q)
    if not q.numel() or not block_indices.numel():
        return out.zero_(), lse.fill_(float("-inf"))
    rows, columns, warps, stages = tiling_for_queries(q)
    with on_supported_gpu(q):
        launch(selected_fwd_kernel, grid_over_queries(q, k, rows))(
            heads_of_a_token(aligned(q), rows),
            tokens_of_a_head(aligned(k), columns),
            tokens_of_a_head(aligned(v), columns),
            *(heads_of_a_token(out, rows), lse, distinct_blocks(block_indices), token_ranges(q, cu_seqlens)),
            *(*sizes_of(q, block_indices, block_size), scale * LOG2_E, rows, columns),
            num_warps=warps,
            num_stages=stages,
        )
    return out, lse


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(output[1])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, g: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *selected_backward(g, *ctx.saved_tensors, *ctx.settings), None, None, None, None


_attend.register_fake(_allocate)
_attend.register_autograd(_backward, setup_context=_save)


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    *,
    block_size: int = 64,
    scale: float | None = None,
) -> Tensor:
    """Computes causal attention in which each query sees only its own choice of key blocks.

    It is differentiable in q, k and v.

    Args:
        q: Packed queries, [total,Hq,D].
        k: Packed keys, [total,Hk,D]. Hk divides Hq.
        v: Packed values, in the shape of k.
        block_indices: Each query's blocks, as `select_blocks` returns them: int32 [Hk,total,top_k]. An index that is
            negative, repeated or past the query's own block is ignored, and a query without any block gives 0.
        cu_seqlens: The int32 prefix sums of the sequences' lengths, starting with 0.
        block_size: The tokens in a block.
        scale: The factor of the logits. By default D^−½.

    Returns:
        out, in the shape of q.
    """
    check_alike(3, q, k, v)
    (total, heads, dim), (keys, key_heads, key_dim) = q.shape, k.shape
    if keys != total or key_dim != dim:
        raise ValueError(f"k {tuple(k.shape)} must have the tokens and the head dimension of q {tuple(q.shape)}")
    if v.shape != k.shape:
        raise ValueError(f"v {tuple(v.shape)} must have the shape of k {tuple(k.shape)}")
    check_head_dim("q", dim)
    check_head_groups(heads, key_heads)
    check_beside("block_indices", block_indices, q, (torch.int32,))
    shape = block_indices.shape
    if len(shape) != 3 or shape[0] != key_heads or shape[1] != total:
        raise ValueError(f"block_indices must have shape [{key_heads}, {total}, top_k], not {tuple(shape)}")
    check_prefix_sums("cu_seqlens", cu_seqlens, q.device)
    check_integer("block_size", block_size, least=1)
    return _attend(q, k, v, block_indices, cu_seqlens, block_size, resolve_scale(scale, dim))[0]
