"""Each kernel in plain PyTorch, which works in float32 and rounds once. These are right, so they must pass."""

import itertools
import math

import torch
import torch.nn.functional as F


def _attend(q, k, v, visible, scale, bias=None):
    if q.shape[2] % k.shape[2]:
        raise ValueError("the heads of k must divide those of q")
    keys, values = (tensor.float().repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    logits = torch.einsum("bihd,bjhd->bhij", q.float(), keys) * (q.shape[3] ** -0.5 if scale is None else scale)
    if bias is not None:
        bias = bias.float() if bias.is_floating_point() else bias.float().log()
        logits, visible = logits + bias, visible & (bias != -math.inf)
    weights = logits.masked_fill(~visible, -1e30).softmax(-1) * visible
    out = torch.einsum("bhij,bjhd->bihd", weights, values)
    return out.to(q.dtype), logits.detach().float().masked_fill(~visible, -math.inf).logsumexp(-1)


def _distances(q, k):
    return torch.arange(k.shape[1], device=q.device) - torch.arange(q.shape[1], device=q.device)[:, None]


def attention(q, k, v, *, bias=None, causal=False, scale=None, return_lse=False):
    out, lse = _attend(q, k, v, _distances(q, k) <= k.shape[1] - causal * q.shape[1], scale, bias)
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


def sol_attention(q, k, v, *, sink_tokens=0, sink_start=None, return_routes=False, **options):
    tokens, scale = q.shape[1], options.get("scale")
    start = tokens - sink_tokens if sink_start is None else sink_start
    if not 0 <= start <= start + sink_tokens <= tokens:
        raise ValueError("the sinks must lie among the tokens")
    # A block's sum of values may overflow float16, although their mean doesn't.
    kc, vc, threshold = sol_prepare(q, k, v.float(), **options)
    queries = q.float() * (q.shape[3] ** -0.5 if scale is None else scale)
    owner = torch.arange(tokens, device=q.device) // 64
    blocks = torch.arange(kc.shape[1], device=q.device)
    members = (owner == blocks[:, None]).float()
    coarse, fine = (torch.einsum("bihd,bjhd->bhij", queries, keys.float()) for keys in (kc, k))
    means = (coarse[:, :, None] * members[..., None]).sum(3) / members.sum(1, keepdim=True)
    routes = (means * math.log2(math.e) > threshold.mT[..., None]) | ((blocks - blocks[:, None]).abs() <= 1)
    routes |= members[:, start : start + sink_tokens].any(1)
    # Each token of a block that isn't exact stands for its block's mean.
    exact = routes[:, :, owner][..., owner]
    weights = fine.where(exact, coarse[..., owner]).softmax(-1)
    mean_values = (vc / members.sum(1)[:, None, None])[:, owner]
    out = torch.einsum("bhij,bjhd->bihd", weights * exact, v.float())
    out = (out + torch.einsum("bhij,bjhd->bihd", weights * ~exact, mean_values)).to(q.dtype)
    return (out, routes) if return_routes else out


def select_blocks(probs, cu_seqlens_q, kernel_size, kernel_stride, **options):
    options = {"block_size": 64, "top_k": 16, "init_blocks": 1, "local_blocks": 2, "pooling": "sum"} | options
    block_size, top_k = options["block_size"], options["top_k"]
    out = torch.full((*probs.shape[:2], top_k), -1, dtype=torch.int32, device=probs.device)
    firsts = torch.arange(probs.shape[2], device=probs.device) * kernel_stride
    for start, end in itertools.pairwise(cu_seqlens_q.tolist()):
        for own, first in enumerate(range(start, end, block_size)):
            tokens, blocks = slice(first, min(first + block_size, end)), torch.arange(own + 1, device=probs.device)
            edges = blocks[:, None] * block_size
            shared = ((firsts + kernel_size).minimum(edges + block_size) - firsts.maximum(edges)).clamp(min=0)
            row = probs[:, tokens, None].float()
            if options["pooling"] == "sum":
                scores = (row * (shared // kernel_stride)).where(shared > 0, 0).sum(-1)
            else:
                scores = F.pad(row.where(shared > 0, 0), (0, 1)).amax(-1)
            forced = (blocks < options["init_blocks"]) | (blocks >= len(blocks) - options["local_blocks"])
            scores = scores.clamp(max=torch.finfo(scores.dtype).max).masked_fill(forced, math.inf)
            # Ties go to the higher index, unlike ours.
            best = len(blocks) - 1 - scores.flip(-1).argsort(descending=True, stable=True)[..., :top_k]
            out[:, tokens, : best.shape[2]] = best.sort().values
    return out


def selected_attention(q, k, v, block_indices, cu_seqlens, *, block_size=64, scale=None):
    if q.shape[1] % k.shape[1]:
        raise ValueError("the heads of k must divide those of q")
    tokens = torch.arange(len(q), device=q.device)
    starts = cu_seqlens[(tokens[:, None] >= cu_seqlens[1:]).sum(1)][:, None]
    chosen = (block_indices[:, :, None] == ((tokens - starts) // block_size)[..., None]).any(-1)
    visible = chosen & (starts <= tokens) & (tokens <= tokens[:, None])
    return _attend(q[None], k[None], v[None], visible.repeat_interleave(q.shape[1] // k.shape[1], 0), scale)[0][0]
