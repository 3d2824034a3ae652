"""The Triton kernels of vLLM and SGLang. SGLang names the slot of each key, which is a table of pages of one token."""

import functools
from typing import Any

import torch
from torch import Tensor

from kernelgate.integrations.calls import Call, Given
from kernelgate.integrations.calls.contracts import FLOAT8, even_sums, longest, paged, require, scales, with_pools

_VLLM_TUNING = (
    "out q_descale seq_threshold_3D num_par_softmax_segments softmax_segm_output softmax_segm_max softmax_segm_expsum "
    "use_td window_aware_segments kv_quant_mode use_alibi_sqrt mm_prefix_clamp_sliding_window"
)
_SGLANG_TUNING = (
    "o o_extend attn_logits attn_lse num_kv_splits max_kv_splits use_pdl page_size enable_lean lean_Mp lean_Lp lean_Op "
    "lean_locks uneven_batch stop_at_request_splits mask_indptr skip_prefix_custom_mask window_kv_offsets "
    "extend_seq_lens_cpu identity_kv_indices bf16_dot"
)


def read_vllm(given: Given) -> Call:
    """Reads the `given` call of `unified_attention`."""
    q, k, v = given.first(3)
    given.ignore(_VLLM_TUNING)
    causal = given.get("causal")
    require(not isinstance(causal, Tensor), "no contract is causal in only some sequences")
    options = _mask(bool(causal), (given.get("window_size") or [-1])[0])
    options |= {"scale": given.get("softmax_scale"), "softcap": given.get("softcap") or None}
    options |= {"sinks": given.get("sinks"), **scales(k, given.get("k_descale"), given.get("v_descale"))}
    rest = map(given.get, ["cu_seqlens_q", "seqused_k", "block_table", "max_seqlen_q", "max_seqlen_k"])
    return paged(q, k, v, *rest, **options)


def read_sglang_decode(given: Given) -> Call:
    """Reads the `given` call of `decode_attention_fwd`."""
    q, k, v = given.first(3)
    k, v = _slots(k), _slots(v)
    if given.get("has_mla"):
        v = k[..., : v.shape[-1]]
    lengths, table = _table(given, len(q))
    options = {"causal": True, **_sglang_options(given, k, "lse_out")}
    return paged(q, k, v, even_sums(len(q), 1, q.device), lengths, table, 1, None, **options)


def read_sglang_extend(given: Given) -> Call:
    """Reads the `given` call of `extend_attention_fwd`. The new keys and values become further slots of the cache."""
    q, *new = given.first(3)
    pools, sums = [_slots(given.get(name)) for name in ("k_buffer", "v_buffer")], given.get("qo_indptr")
    queries = sums.diff()
    cached, table = _table(given, len(queries), queries)
    past = torch.arange(table.shape[1], device=q.device) - cached[:, None]
    table = torch.where((past >= 0) & (past < queries[:, None]), len(pools[0]) + sums[:-1, None] + past, table)
    options = _mask(bool(given.get("is_causal")), given.get("sliding_window_size") or -1)
    options |= _sglang_options(given, pools[0], "lse_extend")
    k, v = (torch.empty(len(x) + len(new[0]), *x.shape[1:], dtype=x.dtype, device="meta") for x in pools)
    call = paged(q, k, v, sums, cached + queries, table, given.get("max_len_extend"), None, **options)
    return with_pools(call, *(functools.partial(_gather, *pair) for pair in zip(pools, new, strict=True)))


def _mask(causal: bool, side: int) -> dict[str, Any]:
    """Without a causal mask, their windows have two equal sides."""
    return {"causal": causal, "window": None if side < 0 else (side, 0 if causal else side)}


def _slots(pool: Tensor) -> Tensor:
    """Views [slots,Hk,D] or [pages,P,Hk,D] as pages of one token."""
    even = pool.dim() == 3 or 1 in pool.shape[:2] or pool.stride(0) == pool.shape[1] * pool.stride(1)
    require(even, "no contract has an index for each key of a cache whose slots are unevenly spaced")
    return pool.flatten(0, -3)[:, None]


def _table(given: Given, batch: int, more: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """Returns each sequence's number of cached keys, and their slots in a table with room for `more`."""
    sums, indices = given.get("kv_indptr")[: batch + 1], given.get("kv_indices")
    lengths = sums.diff()
    used = torch.arange(longest(lengths + more), device=sums.device) < lengths[:, None]
    table = torch.zeros_like(used, dtype=torch.int32)
    return lengths, table.masked_scatter_(used, indices[int(sums[0]) : int(sums[-1])].int())


def _sglang_options(given: Given, k: Tensor, lse: str) -> dict[str, Any]:
    given.ignore(_SGLANG_TUNING)
    factors = given.get("k_scale"), given.get("v_scale")
    require(k.dtype in FLOAT8 or all(x in (None, 1) for x in factors), "no contract has scales without FP8")
    options = {"scale": given.get("sm_scale") or None, "softcap": given.get("logit_cap") or None}
    options |= {"sinks": given.get("sinks"), "return_lse": None if given.get(lse) is None else True}
    return options | scales(k, *factors)


def _gather(pool: Tensor, new: Tensor, slots: Tensor) -> Tensor:
    """Returns these rising `slots` of the `pool` that is followed by the `new` rows."""
    later = new[slots[slots >= len(pool)] - len(pool), None].to(pool.dtype)
    return torch.cat([pool[slots[slots < len(pool)]], later])
