"""Attention over a paged cache of keys and values, for decoding, speculation and prefill in one batch.

    q [Tq,Hq,D]    k_pages [N,P,Hk,D]    v_pages [N,P,Hk,Dv]    page_table [B,M]    out [Tq,Hq,Dv]    lse [Hq,Tq]

Key j of sequence b is k_pages[page_table[b, j // P], j % P]. The maths is that of `packed_attention`, and the kernels
are in `_attention_ragged`.
"""

from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._attention_ragged_launch import Paging, empty_results, forward
from kernelgate.kernels._attention_variant import Variant, Window, check_beside, check_flag, checked_options
from kernelgate.kernels._compressed_packing import check_prefix_sums
from kernelgate.kernels._helpers import (
    DTYPES,
    aligned,
    check_head_dim,
    check_head_groups,
    check_tensors,
    forbid_backward,
    on_supported_gpu,
)
from kernelgate.kernels._operators import operator

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_PAGE_DTYPES = {dtype: (dtype,) if dtype == torch.float32 else (dtype, *_FLOAT8) for dtype in DTYPES}
_INDICES = (torch.int32,)
_MLA = (576, 512)


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    page_table: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes attention over keys and values that lie in pages. Forward only. It never writes or copies the cache.

    Any bits may lie in the slots and the entries of the table that no query sees.

    Args:
        q: Packed queries, [Tq,Hq,D]. They are each sequence's last tokens. Rows past the last sequence are padding.
        k_pages: Keys, [N,P,Hk,D], with any strides, in the dtype of q. Under a 16-bit q they may be FP8.
        v_pages: Values, [N,P,Hk,Dv], in the dtype of `k_pages`, of which they may be a view. D and Dv are multiples of
            8 up to 256, or 576 and 512.
        cu_seqlens_q: The int32 prefix sums of the sequences' numbers of queries, [B + 1].
        seqlens_k: Each sequence's number of keys, its queries' own included: int32 [B].
        page_table: Each sequence's pages, int32 [B,M]. Sequences may share pages.
        max_seqlen_q: An upper bound on a sequence's queries. A tight one picks faster tiles.
        max_seqlen_k: An upper bound on a sequence's keys.
        causal: Whether a query sees no key after its own. The last query's own key is the last one.
        window: How many keys a query sees before and after its own. None is no bound.
        scale: The factor of the logits. By default D^−½.
        softcap: With a cap c, a logit x becomes c·tanh(x / c).
        sinks: For each head, a logit that joins the softmax but has no value: [Hq], in float32 or the dtype of q.
        batch_invariant: Whether a sequence's results keep their bits whatever else is in the batch.
        return_lse: Whether to return the log of each softmax's denominator too.
        k_scale: What FP8 keys are multiplied by: float32, of shape [] or [Hk]. By default 1.
        v_scale: The same for the values.

    Returns:
        out [Tq,Hq,Dv], and with `return_lse` also the float32 lse [Hq,Tq]. A query that sees nothing gives 0, with an
        lse of −∞ or of its sink. Padding gives 0 and −∞.
    """
    check_tensors(q=(q, 3))
    _check_pages(q, k_pages, v_pages)
    if k_scale is not None or v_scale is not None:
        _check_scales(q, k_pages.shape[2], k_scale=k_scale, v_scale=v_scale)
    _check_table(q, cu_seqlens_q, seqlens_k, page_table)
    check_flag("return_lse", return_lse)
    left, right, scale, softcap = checked_options(
        q, max_seqlen_q, max_seqlen_k, causal, window, scale, softcap, sinks, batch_invariant
    )
    results = _attend(
        q, k_pages, v_pages, cu_seqlens_q, seqlens_k, page_table, sinks, k_scale, v_scale, max_seqlen_q, max_seqlen_k,
        left, right, scale, softcap, batch_invariant, return_lse,
    )  # fmt: skip
    return (results[0], results[1]) if return_lse else results[0]


def _check_pages(q: Tensor, k_pages: Tensor, v_pages: Tensor) -> None:
    check_beside("k_pages", k_pages, q, _PAGE_DTYPES[q.dtype])
    check_beside("v_pages", v_pages, q, (k_pages.dtype,))
    (_, heads, dim), k_shape, v_shape = q.shape, (*k_pages.shape,), (*v_pages.shape,)
    if len(k_shape) != 4 or k_shape[3] != dim or k_shape[1] < 1:
        raise ValueError(f"k_pages must have shape [N, P, Hk, {dim}] with P at least 1, not {k_shape}")
    if len(v_shape) != 4 or v_shape[:3] != k_shape[:3]:
        raise ValueError(f"v_pages {v_shape} must have the pages, slots and heads of k_pages {k_shape}")
    check_head_groups(heads, k_shape[2], "k_pages")
    if (dim, v_shape[3]) != _MLA:
        check_head_dim("q", dim)
        check_head_dim("v_pages", v_shape[3])


def _check_table(q: Tensor, cu_seqlens_q: Tensor, seqlens_k: Tensor, page_table: Tensor) -> None:
    check_prefix_sums("cu_seqlens_q", cu_seqlens_q, q.device)
    batch = cu_seqlens_q.numel() - 1
    for name, tensor, rank in (("seqlens_k", seqlens_k, 1), ("page_table", page_table, 2)):
        check_beside(name, tensor, q, _INDICES)
        if len(shape := tensor.shape) != rank or shape[0] != batch:
            rows = f"a row for each of the {batch} sequences of cu_seqlens_q"
            raise ValueError(f"{name} must have {rank} dimensions and {rows}, not shape {tuple(shape)}")


def _check_scales(q: Tensor, key_heads: int, **scales: Tensor | None) -> None:
    for name, scale in scales.items():
        if scale is not None:
            check_beside(name, scale, q, (torch.float32,))
            if scale.shape not in ((), (key_heads,)):
                raise ValueError(f"{name} must have shape [] or [{key_heads}], not {tuple(scale.shape)}")


@operator("kernelgate::paged_attention")
def _attend(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    page_table: Tensor,
    sinks: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    left: int | None,
    right: int | None,
    scale: float,
    softcap: float | None,
    batch_invariant: bool,
    with_lse: bool,
) -> list[Tensor]:
    if not q.numel():
        return _empty_results(q, k_pages, v_pages, with_lse)
    variant = Variant(left, right, scale, softcap, None if sinks is None else sinks.contiguous(), None, batch_invariant)
    paging = Paging(page_table if page_table.stride(1) == 1 else page_table.contiguous(), k_scale, v_scale)
    with on_supported_gpu(q):
        return forward(
            aligned(q), k_pages, v_pages, cu_seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, variant, paging, with_lse
        )


@_attend.register_fake
def _empty_results(q: Tensor, k_pages: Tensor, v_pages: Tensor, *others: Any) -> list[Tensor]:
    out, lse = empty_results(q, v_pages)
    return [out, lse] if others[-1] else [out]


forbid_backward(_attend, "paged_attention")
