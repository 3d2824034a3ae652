"""Mocks with the signatures of other projects' attention kernels, in plain PyTorch: none of theirs runs without CUDA.

Each follows its project's conventions, and no more. It leaves unwritten what they leave unwritten, reads the memory
that they read, and raises for what they refuse or would crash on.
"""

import enum
import itertools
import math
import types

import torch

paths = []
"""Notes on the paths that calls took."""


def attend(q, k, v, scale, causal=False, window=(-1, -1), cap=0.0, sinks=None):
    """out [S,H,Dv] and lse [H,S] of one sequence, with the mask aligned bottom right."""
    dtype, heads = q.dtype, q.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        q, k, v = (x.float().repeat_interleave(heads // x.shape[1], 1).transpose(0, 1) for x in (q, k, v))
        places = torch.arange(-max(q.shape[1], k.shape[1]), 0, device=q.device)
        ahead = places[len(places) - k.shape[1] :] - places[len(places) - q.shape[1] :, None]
        left, right = (math.inf if side < 0 else side for side in window)
        logits = q @ k.mT * scale
        logits = cap * (logits / cap).tanh() if cap else logits
        logits = logits.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
        sink = q.new_full((heads,), -math.inf) if sinks is None else sinks.float()
        logits = torch.cat([logits, sink.view(-1, 1, 1).expand(-1, q.shape[1], 1)], 2)
        blind = (logits == -math.inf).all(2, keepdim=True)
        weights = logits.masked_fill(blind, 0).softmax(2).masked_fill(blind, 0)[..., :-1]
        return (weights @ v).transpose(0, 1).to(dtype), logits.detach().logsumexp(2)


def spans(sums):
    return [slice(*ends) for ends in itertools.pairwise(sums.tolist())]


def gather(pool, row, first, length):
    positions = torch.arange(first, length, device=pool.device)
    pages = row[positions // pool.shape[1]].long()
    assert ((pages >= 0) & (pages < len(pool))).all(), "an illegal address"
    return pool.float()[pages, positions % pool.shape[1]]


class Unwritten(torch.autograd.Function):
    """Leaves NaN in the gradient from the row `used` on."""

    @staticmethod
    def forward(ctx, tensor, used):
        ctx.used = used
        return tensor.clone()

    @staticmethod
    def backward(ctx, grad):
        return torch.cat([grad[: ctx.used], torch.full_like(grad[ctx.used :], math.nan)]), None


def flash(version, q, k, v, sums_q, max_q, *, sums_k=None, lengths=None, table=None, qv=None, **options):
    """What FlashAttention's C++ interface does with a packed q."""
    if not q.dtype == k.dtype == v.dtype or q.dtype == torch.float32:
        raise RuntimeError("query and key must have the same 16-bit dtype")
    assert len(sums_q) > 1, "batch size must be positive"
    assert options["scale"] > 0, "the maxima are taken before the scale"
    for x in (q, k, v):
        assert x.stride(-1) == 1, "a misaligned address"
        assert (x.data_ptr() | 2 * math.gcd(*x.stride()[:-1])) % 16 == 0, "a misaligned address"
    assert all(x is None or x.stride(-1) == 1 or x.shape[-1] == 1 for x in (sums_q, sums_k, lengths, table))
    assert all(-1 <= side < 2**31 for side in options["window"])
    dim, value_dim, group = q.shape[2], v.shape[-1], q.shape[1] // k.shape[-2]
    if version == 2:
        assert dim == value_dim, "v must have shape (total_k, num_heads_k, head_size)"
        if table is not None and k.shape[1] % 256:
            raise RuntimeError("Paged KV cache block size must be divisible by 256")
        if max_q == 1 and group > 1 and options["window"] == (-1, -1):
            assert sums_q.tolist() == list(range(len(q) + 1)), "it folds heads into rows, and ignores the sums"
    if version == 3 and not (dim == value_dim or dim <= 64 or (128 < dim <= 192 and 96 < value_dim <= 128)):
        raise RuntimeError("If V headdim is different from Q/K dim, we only support some")
    if dim > 256:
        raise RuntimeError("FlashAttention forward only supports head dimension at most 256")
    if table is None:
        q, k, v = Unwritten.apply(q, int(sums_q[-1])), *(Unwritten.apply(x, int(sums_k[-1])) for x in (k, v))
    out = q.new_full((*q.shape[:2], value_dim), math.nan)
    lse = q.new_full((q.shape[1], len(q)), math.nan, dtype=torch.float32)
    for number, rows in enumerate(spans(sums_q)):
        if rows.start == rows.stop:
            continue
        if table is None:
            keys = spans(sums_k)[number]
            own_k, own_v, beside = k[keys], v[keys], v[keys.stop : keys.stop + 64 * (version > 2)]
        else:
            length, left = int(lengths[number]), options["window"][0]
            first = 0 if left < 0 else max(length - (rows.stop - rows.start) - left, 0)
            own_k, own_v = (gather(pool, table[number], first, length) for pool in (k, v))
            whole_tiles = version > 2 and k.shape[1] % 128 == 0 and max_q * group > 64
            end = -(-length // 128) * 128 if whole_tiles else length
            beside = gather(v, table[number], first // 128 * 128, end)
        own_q = q[rows]
        if qv is not None:
            own_q, own_k = torch.cat([own_q, qv[rows]], 2), torch.cat([own_k, own_v], 2)
        found, lse[:, rows] = attend(own_q, own_k, own_v, **options)
        out[rows] = found + 0 * beside.detach().float().sum()
    return out, lse.masked_fill(lse == -math.inf, math.inf) if version == 2 else lse


def fa2_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    keys = {"sums_k": cu_seqlens_k, "lengths": cu_seqlens_k.diff(), "table": block_table}
    options = {"scale": softmax_scale, "causal": causal, "window": window_size, "cap": softcap}
    out, lse = flash(2, q, k, v, cu_seqlens_q, max_seqlen_q, **keys, **options)
    return (out, lse, None) if return_attn_probs else out


def fa2_kvcache(
    q, k_cache, v_cache, k=None, v=None, cache_seqlens=None, block_table=None, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, num_splits=0, return_softmax_lse=False,
):  # fmt: skip
    assert k is v is None
    sums = torch.arange(len(q) + 1, dtype=torch.int32) * q.shape[1]
    options = {"scale": softmax_scale, "causal": causal, "window": window_size, "cap": softcap}
    rows = q.flatten(0, 1)
    out, lse = flash(2, rows, k_cache, v_cache, sums, q.shape[1], lengths=cache_seqlens, table=block_table, **options)
    out, lse = out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)
    return (out, lse) if return_softmax_lse else out


def fa3_varlen(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, seqused_k=None, softmax_scale=None,
    causal=False, qv=None, window_size=(-1, -1), softcap=0.0, num_splits=1,
):  # fmt: skip
    """That of flash-attn 2.8.3, which returns no lse."""
    options = {"scale": softmax_scale, "causal": causal, "window": window_size, "cap": softcap}
    return flash(3, q, k, v, cu_seqlens_q, max_seqlen_q, sums_k=cu_seqlens_k, **options)[0]


def fa3_kvcache(
    q, k_cache, v_cache, k=None, v=None, qv=None, cache_seqlens=None, page_table=None, cu_seqlens_q=None,
    max_seqlen_q=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, num_splits=0,
    return_softmax_lse=False,
):  # fmt: skip
    keys = {"lengths": cache_seqlens, "table": page_table, "qv": qv}
    options = {"scale": softmax_scale, "causal": causal, "window": window_size, "cap": softcap}
    out, lse = flash(3, q, k_cache, v_cache, cu_seqlens_q, max_seqlen_q, **keys, **options)
    return (out, lse, None, None) if return_softmax_lse else out


def fa4_varlen(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None, seqused_k=None,
    page_table=None, softmax_scale=None, causal=False, window_size=(None, None), learnable_sink=None, softcap=0.0,
    num_splits=1, return_lse=False,
):  # fmt: skip
    assert page_table is None or cu_seqlens_k is None
    assert all(side is None or side >= 0 for side in window_size)
    keys = {"sums_k": cu_seqlens_k, "lengths": seqused_k, "table": page_table, "qv": qv}
    window = tuple(-1 if side is None else side for side in window_size)
    options = {"scale": softmax_scale, "causal": causal, "window": window, "cap": softcap, "sinks": learnable_sink}
    out, lse = flash(4, q, k, v, cu_seqlens_q, max_seqlen_q, **keys, **options)
    return out, lse if return_lse else None


def vllm_flash_varlen(
    q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, seqused_k=None, q_v=None, softmax_scale=None,
    causal=False, window_size=None, softcap=0.0, alibi_slopes=None, block_table=None, return_softmax_lse=False,
    out=None, fa_version=2, s_aux=None,
):  # fmt: skip
    assert (cu_seqlens_k is None) != (seqused_k is None)
    assert not any(x.requires_grad for x in (q, k, v)), "it has no backward pass"
    if fa_version == 3 and s_aux is not None and s_aux.dtype != torch.bfloat16:
        raise RuntimeError("We only support bf16 dtype for S aux.")
    keys = {"sums_k": cu_seqlens_k, "lengths": seqused_k, "table": block_table, "qv": q_v, "sinks": s_aux}
    options = {"scale": softmax_scale, "causal": causal, "window": window_size or (-1, -1), "cap": softcap}
    found, lse = flash(fa_version, q, k, v, cu_seqlens_q, max_seqlen_q, **keys, **options)
    return (found, lse) if return_softmax_lse else found


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, return_aux=None, scale=None, window_size=(-1, -1)
):
    options = {"scale": scale, "window": window_size}
    out, lse = flash(2, query, key, value, cu_seq_q, max_q, sums_k=cu_seq_k, **options)
    return (out, lse) if return_aux and return_aux.lse else out


def get_mla_metadata():
    return types.SimpleNamespace(lengths=None), None


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False,
):  # fmt: skip
    """It keeps to the lengths of the call that made the plan."""
    assert k_cache.shape[1:] == (64, 1, 576)
    if tile_scheduler_metadata.lengths is None:
        paths.append("plan")
        tile_scheduler_metadata.lengths = cache_seqlens.tolist()
    keys = [gather(k_cache, row, 0, n) for row, n in zip(block_table, tile_scheduler_metadata.lengths, strict=True)]
    found = [attend(rows, k, k[..., :head_dim_v], softmax_scale, causal) for rows, k in zip(q, keys, strict=True)]
    out, lse = map(torch.stack, zip(*found, strict=True))
    return out, lse.masked_fill(lse == -math.inf, math.inf)


KVQuantMode = enum.IntEnum("KVQuantMode", ["NONE", "FP8_PER_TENSOR"], start=0)


def unified_attention(
    q, k, v, out, cu_seqlens_q, max_seqlen_q, seqused_k, max_seqlen_k, softmax_scale, causal, window_size, block_table,
    softcap, q_descale, k_descale, v_descale, seq_threshold_3D=None, num_par_softmax_segments=None,
    softmax_segm_output=None, softmax_segm_max=None, softmax_segm_expsum=None, sinks=None,
    kv_quant_mode=KVQuantMode.NONE,
):  # fmt: skip
    assert all(x is None or x.stride(-1) == 1 or x.shape[-1] == 1 for x in (q, cu_seqlens_q, seqused_k, sinks))
    assert block_table.shape[1] * k.shape[1] % 32 == 0, "it loads the table's entries for a whole tile"
    if softmax_segm_max is not None and max_seqlen_q == 1 and len(seqused_k) <= seq_threshold_3D:
        paths.append("split")
        shape = len(q), q.shape[1], num_par_softmax_segments
        assert softmax_segm_max.shape == softmax_segm_expsum.shape == softmax_segm_output.shape[:3] == shape
    scales = [x[0, 0] if kv_quant_mode is KVQuantMode.FP8_PER_TENSOR else 1 for x in (k_descale, v_descale)]
    side = window_size[0]
    for row, length, rows in zip(block_table, seqused_k.tolist(), spans(cu_seqlens_q), strict=True):
        if rows.start < rows.stop:
            first = 0 if side < 0 else max(length - (rows.stop - rows.start) - side, 0)
            gather(k, row, first // 32 * 32, first)
            own = (gather(pool, row, first, length) * scale for pool, scale in zip((k, v), scales, strict=True))
            out[rows] = attend(q[rows], *own, softmax_scale, causal, (side, side), softcap, sinks)[0]


def decode_attention_fwd(
    q, k_buffer, v_buffer, o, kv_indptr, kv_indices, attn_logits, attn_lse, num_kv_splits, max_kv_splits, sm_scale,
    k_scale, v_scale, logit_cap=0.0, sinks=None, has_mla=False, page_size=1, lse_out=None,
):  # fmt: skip
    assert attn_logits.shape == (*attn_lse.shape, v_buffer.shape[2]) == (*q.shape[:2], max_kv_splits, o.shape[2])
    assert ((num_kv_splits > 0) & (num_kv_splits <= max_kv_splits)).all()
    assert all(x.dim() == 3 and x.stride(2) == 1 for x in (q, k_buffer, v_buffer))
    for row, keys in enumerate(spans(kv_indptr)):
        k, v = k_buffer[kv_indices[keys]], (k_buffer[..., :512] if has_mla else v_buffer)[kv_indices[keys]]
        o[row] = attend(q[row, None], k, v, sm_scale * k_scale, cap=logit_cap, sinks=sinks)[0][0] * v_scale
        if lse_out is not None:
            lse_out[row] = attend(q[row, None], k, v, sm_scale, cap=logit_cap)[1][:, 0]


def extend_attention_fwd(
    q_extend, k_extend, v_extend, o_extend, k_buffer, v_buffer, qo_indptr, kv_indptr, kv_indices, custom_mask,
    is_causal, mask_indptr, max_len_extend, k_scale, v_scale, sm_scale=None, logit_cap=0.0, sliding_window_size=-1,
    sinks=None, lse_extend=None, page_size=1,
):  # fmt: skip
    scale, side = sm_scale or q_extend.shape[2] ** -0.5, sliding_window_size or -1
    for rows, keys in zip(spans(qo_indptr), spans(kv_indptr), strict=True):
        assert rows.stop - rows.start <= max_len_extend
        k, v = (
            torch.cat([old[kv_indices[keys]], new[rows]]) for old, new in [(k_buffer, k_extend), (v_buffer, v_extend)]
        )
        o_extend[rows], lse = attend(q_extend[rows], k, v, scale, is_causal, (side, side), logit_cap, sinks)
        if lse_extend is not None:
            lse_extend[rows] = lse.T
