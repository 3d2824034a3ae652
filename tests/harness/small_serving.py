"""Packed, paged, merged and biased attention in plain PyTorch, in copies of which the tests plant faults.

They are correct, and work as kernels do: with a base-2 softmax over split keys, rounded weights, and a backward
pass that starts from the saved lse and the rounded output.
"""

import itertools
import math

import torch

LOG2_E = math.log2(math.e)
SPLIT = 512


def _by_head(tokens, heads):
    """[S,Hk,D] → float32 [H,S,D]"""
    if heads % tokens.shape[1]:
        raise ValueError("the heads of k must divide those of q")
    return tokens.float().repeat_interleave(heads // tokens.shape[1], 1).transpose(0, 1)


def _logits(q, k, bias, causal=False, window=(None, None), scale=None, softcap=None):
    """In base 2, and their derivative by q·k in base e."""
    queries, keys = q.shape[1], k.shape[1]
    own = torch.arange(keys - queries, keys, device=q.device)[:, None]
    ahead = torch.arange(keys, device=q.device) - own
    left, right = (2**62 if side is None else side for side in window)
    visible = (ahead >= -left) & (ahead <= (0 if causal else right))
    slope = scale = q.shape[2] ** -0.5 if scale is None else scale
    x = q @ k.mT * scale
    if softcap is not None:
        tanh = (x / softcap).tanh()
        x, slope = softcap * tanh, scale * (1 - tanh * tanh)
    x = x * LOG2_E
    if bias is not None:
        x = x + bias * LOG2_E
    return x.where(visible, -math.inf), slope


def _join(outs, lses):
    """Of float32 [K,H,T,Dv] and [K,H,T]."""
    counts = lses != -math.inf
    some = counts.any(0)
    lses = lses.where(some, 0)
    weights = lses.softmax(0)
    out = (weights[..., None] * outs.where(counts[..., None], 0)).sum(0)
    return out, lses.logsumexp(0).where(some, -math.inf)


def _forward(q, k, v, bias, sinks, dtype, options):
    """out [H,Sq,Dv] and lse [H,Sq] of one sequence. The sink is the first part, and has no value."""
    x, _ = _logits(q, k, bias, **options)
    first = q.new_full(q.shape[:2], -math.inf) if sinks is None else sinks.float()[:, None].expand(q.shape[:2])
    outs, lses = [q.new_zeros(*q.shape[:2], v.shape[2])], [first]
    for start in range(0, k.shape[1], SPLIT):
        part, values = x[..., start : start + SPLIT], v[:, start : start + SPLIT]
        peak = part.amax(-1, keepdim=True).clamp(min=-1e30)
        p = (part - peak).exp2()
        total = p.sum(-1, keepdim=True)
        outs.append(p.to(dtype).float() @ values / total)
        lses.append((peak + total.log2())[..., 0] / LOG2_E)
    return _join(torch.stack(outs), torch.stack(lses))


def _blank(q, v):
    return q.new_zeros(*q.shape[:2], v.shape[-1]), q.new_full((q.shape[1], len(q)), -math.inf, dtype=torch.float32)


def _spans(sums):
    return [slice(*ends) for ends in itertools.pairwise(sums)]


class _Packed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, sinks, bias, sums_q, sums_k, options):
        pairs = enumerate(zip(_spans(sums_q), _spans(sums_k), strict=True))
        ctx.sequences, ctx.options = [(b, rows, keys) for b, (rows, keys) in pairs if rows.stop > rows.start], options
        out, lse = _blank(q, v)
        for b, rows, keys in ctx.sequences:
            qkv = (_by_head(x, q.shape[1]) for x in (q[rows], k[keys], v[keys]))
            found, lse[:, rows] = _forward(*qkv, None if bias is None else bias[b], sinks, q.dtype, options)
            out[rows] = found.transpose(0, 1)
        ctx.save_for_backward(q, k, v, sinks, bias, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, grad, _):
        q, k, v, sinks, bias, out, lse = ctx.saved_tensors
        dq, dk, dv = (torch.zeros_like(x, memory_format=torch.contiguous_format) for x in (q, k, v))
        dsinks, dbias = (None if x is None else lse.new_zeros(x.shape) for x in (sinks, bias))
        for b, rows, keys in ctx.sequences:
            qs, ks, vs, g, o = (_by_head(x, q.shape[1]) for x in (q[rows], k[keys], v[keys], grad[rows], out[rows]))
            x, slope = _logits(qs, ks, None if bias is None else bias[b], **ctx.options)
            p = (x - lse[:, rows, None] * LOG2_E).exp2().where(x != -math.inf, 0)
            delta = (g * o).sum(-1)
            ds = p * (g @ vs.mT - delta[..., None])
            if bias is not None:
                dbias[b] = ds
            if sinks is not None:
                dsinks -= ((sinks.float()[:, None] - lse[:, rows]).exp() * delta).sum(1)
            p, ds = p.to(q.dtype).float(), (ds * slope).to(q.dtype).float()
            dq[rows] = (ds @ ks).transpose(0, 1)
            for total, parts in ((dk, ds.mT @ qs), (dv, p.mT @ g)):
                total[keys] = parts.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
        return dq, dk, dv, dsinks, dbias, None, None, None


def attention(q, k, v, *, bias=None, causal=False, scale=None, return_lse=False):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    if bias is not None:
        bias = bias.float() if bias.is_floating_point() else bias.float().log()
        bias = bias.expand(batch, heads, queries, keys)
    sums = ([b * length for b in range(batch + 1)] for length in (queries, keys))
    out, lse = _Packed.apply(
        *(x.flatten(0, 1) for x in (q, k, v)), None, bias, *sums, {"causal": causal, "scale": scale}
    )
    return (out.view(q.shape), lse.view(heads, batch, queries).transpose(0, 1)) if return_lse else out.view(q.shape)


def packed_attention(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    *, sinks=None, batch_invariant=False, return_lse=False, **options,
):  # fmt: skip
    out, lse = _Packed.apply(q, k, v, sinks, None, cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), options)
    return (out, lse) if return_lse else out


def _read(pool, factor, pages, slots):
    tokens = pool[pages, slots].float()
    return tokens if factor is None else tokens * factor.reshape(-1, 1)


def paged_attention(
    q, k_pages, v_pages, cu_seqlens_q, seqlens_k, page_table, max_seqlen_q, max_seqlen_k,
    *, sinks=None, batch_invariant=False, return_lse=False, k_scale=None, v_scale=None, **options,
):  # fmt: skip
    size, left = k_pages.shape[1], options.get("window", (None, None))[0]
    (out, lse), sums, lengths = _blank(q, v_pages), cu_seqlens_q.tolist(), seqlens_k.tolist()
    for b, (rows, keys) in enumerate(zip(_spans(sums), lengths, strict=True)):
        if not (queries := rows.stop - rows.start):
            continue
        first = 0 if left is None else max(keys - queries - left, 0) // size * size
        positions = torch.arange(first, keys, device=q.device)
        pages = page_table[b, positions // size].long().clamp(0, len(k_pages) - 1)
        slots = positions % size
        k, v = _read(k_pages, k_scale, pages, slots), _read(v_pages, v_scale, pages, slots)
        qs, ks, vs = (_by_head(x, q.shape[1]) for x in (q[rows], k, v))
        result, lse[:, rows] = _forward(qs, ks, vs, None, sinks, q.dtype, options)
        out[rows] = result.transpose(0, 1)
    return (out, lse) if return_lse else out


def merge_attention(outs, lses):
    merged, lse = _join(outs.float().transpose(1, 2), lses)
    return merged.transpose(0, 1).to(outs.dtype), lse


class _MergeInTurn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, outs, lses):
        out = lses.new_zeros(outs.shape[1:])
        peak, total = torch.full_like(out[..., :1], -1e30), torch.zeros_like(out[..., :1])
        for part, logit in zip(outs, lses.mT[..., None] * LOG2_E, strict=True):
            highest = peak.maximum(logit)
            old, new = (peak - highest).exp2(), (logit - highest).exp2()
            out, total, peak = old * out + (new * part).where(logit != -math.inf, 0), old * total + new, highest
        out, lse = (out / total).where(total != 0, 0).to(outs.dtype), ((peak + total.log2()) / LOG2_E)[..., 0].T
        ctx.save_for_backward(outs, lses, out, lse)
        return out, lse

    @staticmethod
    def backward(ctx, grad, grad_lse):
        outs, lses, out, lse = ctx.saved_tensors
        counts, grad = lses != -math.inf, grad.float()
        weights = (lses - lse).exp().where(counts, 0)
        dlses = weights * ((grad * outs).sum(3).mT - (grad * out).sum(2).T + grad_lse)
        return (weights.mT[..., None] * grad).to(outs.dtype), dlses.where(counts, 0)


def merge_in_turn(outs, lses):
    """As ring attention does it: a part at a time, and with a backward pass that starts from the rounded results."""
    return _MergeInTurn.apply(outs, lses)
