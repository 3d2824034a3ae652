"""The online softmax of the sparse attention kernels, over base-2 logits that are scaled and masked already."""

import torch
import triton
import triton.language as tl

_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def nothing_seen(q: tl.tensor):  # type: ignore[no-untyped-def]
    """Each row's greatest logit, sum of weights and weighted sum of values. A finite start keeps ∞ − ∞ out."""
    return tl.full([q.shape[0]], _LOWEST, tl.float32), tl.zeros([q.shape[0]], tl.float32), tl.zeros(q.shape, tl.float32)


@triton.jit
def accumulate(  # type: ignore[no-untyped-def]
    peak: tl.tensor, total: tl.tensor, weighted: tl.tensor, logits: tl.tensor, v: tl.tensor, tokens: tl.tensor
):
    """Adds a tile of keys. Each row of v is the sum of so many `tokens`."""
    new_peak = tl.maximum(peak, tl.max(logits, 1))
    p = tl.exp2(logits - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    weighted = tl.dot(p.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
    return new_peak, total * shrink + tl.sum(p * tokens, 1), weighted
