"""The online softmax of the sparse attention kernels, over base-2 logits that are masked already."""

import triton
import triton.language as tl

from kernelgate.kernels._attention_tiles import LOWEST


@triton.jit
def nothing_seen(q: tl.tensor):  # type: ignore[no-untyped-def]
    """Each row's greatest logit, sum of weights and weighted sum of values."""
    return tl.full([q.shape[0]], LOWEST, tl.float32), tl.zeros([q.shape[0]], tl.float32), tl.zeros(q.shape, tl.float32)


@triton.jit
def accumulate(  # type: ignore[no-untyped-def]
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    logits: tl.tensor,
    v: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor = 1.0,
):
    """Adds a tile of keys. Each row of v is the mean of so many `tokens`, and the logits lack a positive `scale`."""
    new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
    p = tl.exp2(logits * scale - new_peak[:, None]) * tokens
    shrink = tl.exp2(peak - new_peak)
    weighted = tl.dot(p.to(v.dtype), v, weighted * shrink[:, None], input_precision="ieee")
    return new_peak, total * shrink + tl.sum(p, 1), weighted
