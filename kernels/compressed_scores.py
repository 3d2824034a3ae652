"""The scoring step of Native Sparse Attention, over packed sequences.

    scores[h, t, j] = λ q[t, h]·k[j, h // group]   if t ≥ j·stride + size − 1, else −∞        λ = scale·log₂e

t and j count within a sequence. The output is far larger than the inputs, so the kernel's job is to write each element
once, in whole aligned vectors: a program keeps a tile of queries of one head, and walks along their rows.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._compressed_packing import check_arguments, key_ranges
from kernelgate.kernels._compressed_tiles import (
    NO_SEQUENCE,
    UNSPECIALISED,
    Tiling,
    common_arguments,
    float32_tiling,
    load_ranges,
    load_rows,
    next_sequence,
    products,
)
from kernelgate.kernels._helpers import LOG2_E, aligned, cdiv, forbid_backward, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch

# Triton vectorises a store only if it knows that the row length is a multiple of this.
_ROW_MULTIPLE = 16


@triton.jit(do_not_specialize=UNSPECIALISED)
def compressed_scores_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    ranges_ptr: tl.tensor,
    total_q: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    log2_scale: tl.float32,
    out_ptr: tl.tensor,
    width: tl.int32,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    head, top = tl.program_id(0) % heads, tl.program_id(0) // heads * QUERIES
    query = top.to(tl.int64) + tl.arange(0, QUERIES)
    first, count = load_ranges(ranges_ptr, query, total_q)
    queries = load_rows(q, top, head)
    out_rows = out_ptr + (head.to(tl.int64) * total_q + query[:, None]) * width

    sequence = tl.min(first)
    while sequence != NO_SEQUENCE:
        mine = first == sequence
        seen = tl.max(tl.where(mine, count, 0))
        for start in range(0, seen, KEYS):
            key = start + tl.arange(0, KEYS)[None, :]
            keys = load_rows(k, sequence + start, head // group)
            scores = tl.where(key < count[:, None], products(queries, keys) * log2_scale, -float("inf"))
            tl.store(out_rows + key, scores, mask=mine[:, None] & (key < width))
        for start in range(tl.cdiv(seen, KEYS) * KEYS, width, KEYS):
            key = start + tl.arange(0, KEYS)[None, :]
            tl.store(out_rows + key, -float("inf"), mask=mine[:, None] & (key < width))
        sequence = next_sequence(first, sequence)


@functools.cache
def _tiling(dtype: torch.dtype, dim: int) -> Tiling:
    if dtype == torch.float32:
        return float32_tiling(dim)
    return Tiling(queries=64, keys=128 if dim <= 128 else 64, warps=8, stages=3)


def _allocate(q: Tensor, max_seqlen_k: int) -> Tensor:
    return q.new_empty((q.shape[1], q.shape[0], (max_seqlen_k + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE))


@operator("kernelgate::compressed_scores")
def _padded_scores(
    q: Tensor, k: Tensor, size: int, stride: int, cu_q: Tensor, cu_k: Tensor, max_seqlen_k: int, scale: float
) -> Tensor:
    out = _allocate(q, max_seqlen_k)
    if out.numel() == 0 or k.numel() == 0:
        return out.fill_(-math.inf)
    heads, total_q, width = out.shape
    tiling = _tiling(q.dtype, q.shape[2])
    with on_supported_gpu(q):
        ranges = key_ranges(q, k, size, stride, cu_q, cu_k, max_seqlen_k)
        launch(compressed_scores_kernel, (heads * cdiv(total_q, tiling.queries),))(
            *common_arguments(aligned(q), aligned(k), ranges, scale * LOG2_E, tiling), out, width, **tiling.options
        )
    return out


_padded_scores.register_fake(lambda q, k, size, stride, cu_q, cu_k, max_seqlen_k, scale: _allocate(q, max_seqlen_k))
forbid_backward(_padded_scores, "compressed_scores")


def compressed_scores(
    q: Tensor,
    k: Tensor,
    kernel_size: int,
    kernel_stride: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float | None = None,
) -> Tensor:
    """Computes the base-2 logits of packed queries against their sequence's compressed keys. Forward only.

    Args:
        q: Packed queries, [total_q,Hq,D]. Those outside every sequence see nothing.
        k: Packed compressed keys, [total_k,Hk,D]. Hk divides Hq.
        kernel_size: How many tokens a key summarises. A query sees the key from the last of them on.
        kernel_stride: Key j of a sequence starts at token j·kernel_stride.
        cu_seqlens_q: The int32 prefix sums of the sequences' numbers of queries, starting with 0.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: The most queries of a sequence. The result doesn't depend on it.
        max_seqlen_k: The length of a row of the result. Keys from there on are left out.
        scale: The factor of the logits. By default D^−½.

    Returns:
        [Hq,total_q,max_seqlen_k], as a view with padded rows. An invisible key gets −∞.
    """
    packing = (kernel_size, kernel_stride, cu_seqlens_q, cu_seqlens_k)
    scale = check_arguments(q, k, *packing, max_seqlen_q, max_seqlen_k, scale)
    return _padded_scores(q, k, *packing, max_seqlen_k, scale).narrow(2, 0, max_seqlen_k)
