"""Each kernel in plain PyTorch, which works in float32 and rounds once. These are right, so they must pass."""

import math

import torch
import torch.nn.functional as F


def _attend(q, k, v, visible, scale):
    if q.shape[2] % k.shape[2]:
        raise ValueError("the heads of k must divide those of q")
    keys, values = (tensor.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    logits = torch.einsum("bihd,bjhd->bhij", q.float(), keys) * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = logits.masked_fill(~visible, -1e30).softmax(-1) * visible
    out = torch.einsum("bhij,bjhd->bihd", weights, values)
    return out.to(q.dtype), logits.detach().float().masked_fill(~visible, -math.inf).logsumexp(-1)


def _distances(q, k):
    return torch.arange(k.shape[1], device=q.device) - torch.arange(q.shape[1], device=q.device)[:, None]


def attention(q, k, v, *, causal=False, scale=None, return_lse=False):
    out, lse = _attend(q, k, v, _distances(q, k) <= k.shape[1] - causal * q.shape[1], scale)
    return (out, lse) if return_lse else out


def sliding_window(q, k, v, window, *, scale):
    left, right = (min(side, q.shape[1]) for side in ((window, window) if isinstance(window, int) else window))
    return _attend(q, k, v, (_distances(q, k) >= -left) & (_distances(q, k) <= right), scale)[0]


def _scores(q, k, size, stride, cu_seqlens_q, cu_seqlens_k, _, max_seqlen_k, scale=None):
    if q.shape[1] % k.shape[1]:
        raise ValueError("the heads of k must divide those of q")
    keys = k.float().repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    factor = (q.shape[2] ** -0.5 if scale is None else scale) * math.log2(math.e)
    scores = torch.full((q.shape[1], len(q), max_seqlen_k), -math.inf, dtype=torch.float32, device=q.device)
    starts_q, starts_k = cu_seqlens_q.tolist(), cu_seqlens_k.tolist()
    for first, end, first_key, end_key in zip(starts_q, starts_q[1:], starts_k, starts_k[1:], strict=False):
        logits = torch.einsum("ihd,jhd->hij", q[first:end].float(), keys[first_key:end_key]) * factor
        tokens, count = (torch.arange(length, device=q.device) for length in logits.shape[1:])
        scores[:, first:end, : len(count)] = logits.masked_fill(tokens[:, None] < count * stride + size - 1, -math.inf)
    return scores


def compressed_scores(q, *args, **options):
    return _scores(q, *args, **options).to(q.dtype)


def compressed_probs(q, k, *args, **options):
    scores = _scores(q, k, *args, **options)
    probs = (scores * math.log(2)).softmax(-1).masked_fill(scores == -math.inf, 0)
    return probs.unflatten(0, (k.shape[1], -1)).sum(1).to(q.dtype)


def _logits(values, queries, eps):
    return F.rms_norm(values, values.shape[-1:], eps=eps) @ queries.float()


def attn_residual(values, queries, eps=2**-23):
    wide = values.float()
    logits = _logits(wide, queries.T, eps)
    out = torch.einsum("nbts,nbtd->sbtd", logits.softmax(0), wide)
    return out.to(values.dtype), logits.float().logsumexp(0).permute(2, 0, 1)


def attn_residual_merge(partial, query, out, lse, eps=2**-23):
    wide = partial.float()
    lead = (_logits(wide, query, eps) - lse)[..., None]
    return (lead.sigmoid() * wide + (-lead).sigmoid() * out.float()).to(partial.dtype)


def sol_prepare(q, k, v, *, tau=1.0, scale=None, thresh_type="diag"):
    def pooled(tensor, reduce):
        blocks = [reduce(block.float(), 1, keepdim=True) for block in tensor.split(64, dim=1) if block.shape[1]]
        return torch.cat(blocks, 1) if blocks else tensor.float()

    factor = (q.shape[3] ** -0.5 if scale is None else scale) * math.log2(math.e)
    queries, kc = pooled(q, torch.mean), pooled(k, torch.mean).to(k.dtype)
    centre = kc.float().mean(1, keepdim=True)
    centred = kc.float() - centre
    if thresh_type == "exact":
        variance = torch.einsum("bnhd,bmhd->bnhm", queries, centred).square().mean(-1)
    else:
        variance = (queries.square() * centred.square().mean(1, keepdim=True)).sum(-1)
    threshold = factor * (queries * centre).sum(-1) + tau * (factor**2 * variance + 1e-6).sqrt()
    return kc, pooled(v, torch.sum).to(v.dtype), threshold
