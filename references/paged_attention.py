"""References for `paged_attention`: the attention of `references.packed_attention`, with keys and values in pages.

They gather the slots that a call may read, and widen only those, so their cost doesn't grow with the pool.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.references.attention_band import Window
from kernelgate.references.attention_eager import Core, compiled_core, eager_core, one_by_one
from kernelgate.references.attention_sequences import Gather, attend_each, batches, expect_outputs
from kernelgate.spec import Query


def _gather(k_pages: Tensor, v_pages: Tensor, table: Tensor, options: Mapping[str, Any], dtype: torch.dtype) -> Gather:
    table, page_size = table.cpu().long(), k_pages.shape[1]

    def gather(sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        slots = table[sequences, positions // page_size], positions % page_size
        k, v = k_pages[slots].to(dtype), v_pages[slots].to(dtype)
        k_scale, v_scale = options.get("k_scale"), options.get("v_scale")
        return k if k_scale is None else k * k_scale[..., None], v if v_scale is None else v * v_scale[..., None]

    return gather


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    page_table: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    causal: bool = False,
    window: Window = (None, None),
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes attention over a paged cache, in the dtype of q, which should be float32 or float64.

    Args:
        q: Queries, [Tq,Hq,D]. Rows from `cu_seqlens_q[-1]` on are padding, which gives 0 and an lse of −∞.
        k_pages: Keys, [N,P,Hk,D], in any floating-point dtype.
        v_pages: Values, [N,P,Hk,Dv], in any floating-point dtype.
        cu_seqlens_q: [B+1], the prefix sums of the numbers of queries.
        seqlens_k: [B], the numbers of keys, with those of the new tokens.
        page_table: [B,M]. Key j of sequence b is `k_pages[page_table[b, j // P], j % P]`.
        max_seqlen_q: Not needed by the formula.
        max_seqlen_k: Not needed by the formula.
        causal: Whether a query sees no key after its own position. A sequence's last query stands at its last key.
        window: How many keys a query sees before and after its own position. None is no bound.
        k_scale: [] or [Hk], by which `k_pages` are multiplied.
        v_scale: The same for `v_pages`.
        batch_invariant: Not needed by the formula.
        return_lse: Whether to return the log of each softmax's denominator too.
        options: `scale`, `softcap` and `sinks`, as for `references.attention.attention`.

    Returns:
        out [Tq,Hq,Dv], and with `return_lse` also lse [Hq,Tq].
    """
    found = batches(cu_seqlens_q, seqlens_k.tolist(), {"causal": causal, "window": window})
    gather = _gather(k_pages, v_pages, page_table, {"k_scale": k_scale, "v_scale": v_scale}, q.dtype)
    out, lse = attend_each(q, found, gather, v_pages.shape[3], **options)
    return (out, lse) if return_lse else out


def expected(query: Query) -> dict[str, Expected]:
    """Returns the values and magnitudes of out and lse.

    Args:
        query: Its `args` are those of `paged_attention` by name. Declare the pages with `Input(..., widened=False)`.
    """
    args = query.args
    found = batches(args["cu_seqlens_q"], args["seqlens_k"].tolist(), args)
    gather = _gather(args["k_pages"], args["v_pages"], args["page_table"], args, args["q"].dtype)
    return expect_outputs(query, found, gather, args["v_pages"].shape[3])


def low_precision(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_k: Tensor,
    page_table: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
    core: Core = eager_core,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Does what `paged_attention` does, as a model author would write it, in the dtype of q."""
    page_size, left = k_pages.shape[1], options.get("window", (None, None))[0]

    def read(pool: Tensor, factor: Tensor | None, pages: Tensor, length: int) -> Tensor:
        tokens = pool[pages].flatten(0, 1)[:length]
        return (tokens if factor is None else tokens.float() * factor.view(-1, 1)).to(q.dtype)

    def sequences() -> Iterator[tuple[Tensor, Tensor]]:
        for row, queries, keys in zip(page_table, cu_seqlens_q.diff().tolist(), seqlens_k.tolist(), strict=True):
            keys = keys if queries else 0
            freed = 0 if left is None else max(keys - queries - left, 0) // page_size
            pages, length = row[freed : -(-keys // page_size)], keys - freed * page_size
            yield read(k_pages, k_scale, pages, length), read(v_pages, v_scale, pages, length)

    out, lse = one_by_one(q, cu_seqlens_q, sequences(), v_pages.shape[3], core, **options)
    return (out, lse) if return_lse else out


compiled = functools.partial(low_precision, core=compiled_core)
