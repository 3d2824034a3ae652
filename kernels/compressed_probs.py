"""The first stage of InfLLM-v2: attention over compressed keys, summed over the heads that share them.

    probs[g, t, j] = Σ_{h in group g} softmax_j(scale · q[t, h]·k[j, g])   over the keys with t ≥ j·stride + size − 1

t and j count within a sequence. The device code is in `_compressed_probs_passes`.
"""

import functools

import torch
from torch import Tensor

from kernelgate.kernels._compressed_packing import check_arguments, key_ranges
from kernelgate.kernels._compressed_probs_passes import (
    compressed_probs_normalise_kernel,
    compressed_probs_sum_heads_kernel,
)
from kernelgate.kernels._compressed_tiles import Tiling, common_arguments, float32_tiling
from kernelgate.kernels._helpers import LOG2_E, aligned, cdiv, forbid_backward, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch


@functools.cache
def _tilings(dtype: torch.dtype, dim: int) -> tuple[Tiling, Tiling]:
    """Those of the first pass and of the second."""
    if dtype == torch.float32:
        return float32_tiling(dim), float32_tiling(dim)
    first = Tiling(queries=64, keys=64, warps=4, stages=3)
    return first, Tiling(queries=64, keys=128 if dim <= 128 else 64, warps=4, stages=3)


def _allocate(q: Tensor, k: Tensor, max_seqlen_k: int) -> Tensor:
    return q.new_empty(k.shape[1], q.shape[0], max_seqlen_k)


@operator("kernelgate::compressed_probs")
def _probs(
    q: Tensor, k: Tensor, size: int, stride: int, cu_q: Tensor, cu_k: Tensor, max_seqlen_k: int, scale: float
) -> Tensor:
    out = _allocate(q, k, max_seqlen_k)
    if 0 in (out.numel(), q.numel(), k.numel()):
        return out.zero_()
    total_q, heads, dim = q.shape
    peak, weight = q.new_empty(heads, total_q, dtype=torch.float32), q.new_empty(heads, total_q, dtype=torch.float32)
    first, second = _tilings(q.dtype, dim)
    with on_supported_gpu(q):
        shared = (aligned(q), aligned(k), key_ranges(q, k, size, stride, cu_q, cu_k, max_seqlen_k), scale * LOG2_E)
        launch(compressed_probs_normalise_kernel, (cdiv(total_q, first.queries) * heads,))(
            *common_arguments(*shared, first), peak, weight, **first.options
        )
        programs = cdiv(total_q, second.queries) * k.shape[1] * cdiv(max_seqlen_k, second.keys)
        launch(compressed_probs_sum_heads_kernel, (programs,))(
            *common_arguments(*shared, second), peak, weight, out, max_seqlen_k, **second.options
        )
    return out


_probs.register_fake(lambda q, k, size, stride, cu_q, cu_k, max_seqlen_k, scale: _allocate(q, k, max_seqlen_k))
forbid_backward(_probs, "compressed_probs")


def compressed_probs(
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
    """Computes each head's softmax over its visible compressed keys, and sums a group's heads. Forward only.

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
        [Hk,total_q,max_seqlen_k]. An invisible key gets 0, and the row of a query that sees any key sums to Hq/Hk.
    """
    packing = (kernel_size, kernel_stride, cu_seqlens_q, cu_seqlens_k)
    scale = check_arguments(q, k, *packing, max_seqlen_q, max_seqlen_k, scale)
    return _probs(q, k, *packing, max_seqlen_k, scale)
