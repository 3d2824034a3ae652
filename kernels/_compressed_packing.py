"""The arguments of `compressed_scores` and `compressed_probs`, and which packed keys each packed query sees.

Only the kernel in this file reads the prefix sums. Whatever they hold, the ranges that it writes lie inside k and fit a
row of the output, so the kernels that follow can trust them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import (
    check_alike,
    check_head_dim,
    check_head_groups,
    check_integer,
    resolve_scale,
)
from kernelgate.kernels._plans import launch

_QUERIES_PER_PROGRAM = 128


@triton.jit(
    do_not_specialize=["sequences", "steps", "total_q", "total_k", "size", "stride", "max_keys"],
    do_not_specialize_on_alignment=["cu_q_ptr", "cu_k_ptr"],
)
def compressed_ranges_kernel(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    sequences: tl.int32,
    steps: tl.int32,
    total_q: tl.int32,
    total_k: tl.int32,
    size: tl.int64,
    stride: tl.int64,
    max_keys: tl.int64,
    QUERIES: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)

    # A binary search for the last prefix sum that is at most `query`, which passes over empty sequences.
    sequence = tl.zeros((QUERIES,), tl.int32)
    step = 1 << steps
    for _ in range(steps):
        step //= 2
        candidate = tl.minimum(sequence + step, sequences)
        sequence = tl.where(tl.load(cu_q_ptr + candidate) <= query, candidate, sequence)

    first = tl.minimum(tl.maximum(tl.load(cu_k_ptr + sequence), 0), total_k)
    # Queries beyond the last sequence get no keys.
    end = tl.minimum(tl.load(cu_k_ptr + tl.minimum(sequence + 1, sequences)), total_k)
    tokens = query - tl.load(cu_q_ptr + sequence) + 1
    complete = tl.where(tokens >= size, (tokens - size) // stride + 1, 0)
    count = tl.minimum(tl.minimum(complete, max_keys), tl.maximum(end, first) - first)
    tl.store(ranges_ptr + 2 * query, first, mask=query < total_q)
    tl.store(ranges_ptr + 2 * query + 1, count.to(tl.int32), mask=query < total_q)


def key_ranges(
    q: Tensor, k: Tensor, size: int, stride: int, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_k: int
) -> Tensor:
    """[total_q, 2] int32: where each query's sequence starts in k, and how many keys it sees from there."""
    total_q, sequences = q.shape[0], cu_seqlens_q.numel() - 1
    ranges = cu_seqlens_q.new_empty(total_q, 2)
    launch(compressed_ranges_kernel, (-(-total_q // _QUERIES_PER_PROGRAM),))(
        *(cu_seqlens_q.contiguous(), cu_seqlens_k.contiguous(), ranges, sequences, sequences.bit_length(), total_q),
        *(k.shape[0], size, stride, max_seqlen_k, _QUERIES_PER_PROGRAM),
    )
    return ranges


def token_ranges(tokens: Tensor, cu_seqlens: Tensor) -> Tensor:
    """`key_ranges` with a key for each token: where its sequence starts, and its position plus one (0 in none)."""
    return key_ranges(tokens, tokens, 1, 1, cu_seqlens, cu_seqlens, tokens.shape[0])


def check_arguments(
    q: Tensor,
    k: Tensor,
    kernel_size: int,
    kernel_stride: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float | None,
) -> float:
    """Checks all that can be checked without waiting for the device, and returns the scale."""
    check_alike(3, q, k, k)
    (_, heads, dim), (_, key_heads, key_dim) = q.shape, k.shape
    check_head_dim("q", dim)
    if key_dim != dim:
        raise ValueError(f"k must have the head dimension of q, {dim}, not {key_dim}")
    check_head_groups(heads, key_heads)
    check_integer("kernel_size", kernel_size, least=1)
    check_integer("kernel_stride", kernel_stride, least=1)
    check_integer("max_seqlen_q", max_seqlen_q, least=0)
    check_integer("max_seqlen_k", max_seqlen_k, least=0)
    check_both_prefix_sums(cu_seqlens_q, cu_seqlens_k, q.device)
    return resolve_scale(scale, dim)


def check_both_prefix_sums(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, device: torch.device) -> None:
    check_prefix_sums("cu_seqlens_q", cu_seqlens_q, device)
    check_prefix_sums("cu_seqlens_k", cu_seqlens_k, device)
    if cu_seqlens_k.numel() != cu_seqlens_q.numel():
        raise ValueError(f"cu_seqlens_k has {len(cu_seqlens_k)} entries, but cu_seqlens_q has {len(cu_seqlens_q)}")


def check_prefix_sums(name: str, sums: Tensor, device: torch.device) -> None:
    if not isinstance(sums, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(sums).__name__}")
    if sums.dtype != torch.int32:
        raise TypeError(f"{name} must be int32, not {sums.dtype}")
    if sums.dim() != 1 or not sums.numel():
        raise ValueError(f"{name} must have shape [sequences + 1], not {tuple(sums.shape)}")
    if sums.device != device:
        raise ValueError(f"{name} is on {sums.device}, but the other inputs are on {device}")
