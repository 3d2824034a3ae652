"""FlashAttention-2, -3 and -4, vLLM's builds of them, PyTorch's `varlen_attn` and FlashMLA.

They spell the same few arguments in different ways, so one reader takes them all. −1 or None is no bound on a window.
"""

from typing import Any

import torch
from torch import Tensor

from kernelgate.integrations.calls import Call, Given
from kernelgate.integrations.calls.contracts import dense, even_sums, packed, paged, require, scales

_TUNING = (
    "out deterministic num_splits pack_gqa sm_margin fa_version scheduler_metadata disable_scheduler_metadata "
    "seqlen_k_per_split min_seqlen_k tile_scheduler_metadata enable_gqa rotary_interleaved q_descale"
)


def read(given: Given) -> Call:
    """Reads the `given` call of `flash_attn_func`, `flash_attn_varlen_func` or `flash_attn_with_kvcache`."""
    q, k, v = given.first(3)
    options = _options(given) | scales(k, given.get("k_descale"), given.get("v_descale"))
    if (qv := given.get("qv", "q_v")) is not None:
        q, k = torch.cat([qv, q], -1), _whole_cache(k, v)
    sums_q, sums_k = given.get("cu_seqlens_q", "cu_seq_q"), given.get("cu_seqlens_k", "cu_seq_k")
    bounds = given.get("max_seqlen_q", "max_q"), given.get("max_seqlen_k", "max_k")
    table, lengths = given.get("block_table", "page_table"), given.get("seqused_k", "cache_seqlens")
    if table is None and lengths is None and "cache_seqlens" not in given.args:
        require((sums_q is None) == (sums_k is None), "no contract packs only the queries, or only the keys")
        return dense(q, k, v, **options) if sums_q is None else packed(q, k, v, sums_q, sums_k, *bounds, **options)

    require(k.dim() == 4, "no contract has packed keys of which only some are used")
    if sums_q is None:
        q, sums_q = q.flatten(0, 1), even_sums(len(q), q.shape[1], q.device)
    batch = len(sums_q) - 1
    if table is None:
        # Each row of a cache without a table is one page.
        rows = given.get("cache_batch_idx")
        table = (torch.arange(batch, device=q.device) if rows is None else rows)[:, None]
    if lengths is None:
        lengths = table.shape[1] * k.shape[1] if sums_k is None else sums_k.diff()
    if isinstance(lengths, int):
        lengths = sums_q.new_full((batch,), lengths)
    if "cache_seqlens" in given.args and (new := given.get("k", "v")) is not None:
        # The call has appended these to the cache.
        sums_new = given.get("cu_seqlens_k_new")
        lengths = lengths + (new.shape[1] if sums_new is None else sums_new.diff())
    return paged(q, k, v, sums_q, lengths, table, *bounds, **options)


def read_mla(given: Given) -> Call:
    """Reads the `given` call of `flash_mla_with_kvcache`, which always returns lse."""
    q, k = given.first(2)
    table, lengths = given.get("block_table"), given.get("cache_seqlens")
    require(table is not None and lengths is not None, "no contract has sparse indices into a cache")
    options = _options(given) | {"return_lse": True, "batch_invariant": given.get("enable_batch_invariant") or None}
    v, sums = k[..., : given.get("head_dim_v")], even_sums(len(q), q.shape[1], q.device)
    return paged(q.flatten(0, 1), k, v, sums, lengths, table, None, None, **options)


def _options(given: Given) -> dict[str, Any]:
    given.ignore(_TUNING)
    require(not given.get("dropout_p"), "no contract has dropout")
    sides = given.get("window_size") or (None, None)
    left, right = (None if side is None or side < 0 else int(side) for side in sides)
    causal = bool(given.get("causal")) or right == 0
    aux = given.get("return_aux")
    lse = (
        given.get("return_lse")
        or given.get("return_softmax_lse")
        or given.get("return_attn_probs")
        or (aux and aux.lse)
    )
    return {
        "causal": causal,
        "window": None if left is None and (causal or right is None) else (left, 0 if causal else right),
        "scale": given.get("softmax_scale", "scale"),
        "softcap": given.get("softcap") or None,
        "sinks": given.get("learnable_sink", "sinks", "s_aux", "attn_sink"),
        "return_lse": True if lse else None,
    }


def _whole_cache(k: Tensor, v: Tensor) -> Tensor:
    """For MLA, returns the cache in which the channels of `k` follow those of `v`."""
    joined = k.stride() == v.stride() and k.data_ptr() == v.data_ptr() + v.shape[-1] * v.element_size()
    require(joined, "no contract has `qv`, unless the keys follow the values in one cache")
    return v.detach().as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
