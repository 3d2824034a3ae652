"""`compressed_probs` in plain PyTorch: each head's softmax p over its visible logits s, summed over the group.

A correct kernel may round each p, and each logit carries float32 noise of size L, which reaches p both directly and
through the softmax's denominator:

    L² = 1 + s² + scale² Σ q²k²        M² = probs² + Σ_heads p² (1 + ρ² (L² + Σ_j p L²))
"""

import math
from typing import Any

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, Sample
from kernelgate.references import compressed_scores
from kernelgate.references.compressed_keys import Call
from kernelgate.spec import Query


def reference(*args: Any, **kwargs: Any) -> Tensor:
    call = Call(*args, **kwargs)
    return _probs(call, call.q.dtype, sample=None).value


def expected(query: Query) -> dict[str, Expected]:
    call = Call(**query.args)
    return {"probs": _probs(call, query.dtype, call.sample(call.k.shape[1], query.seed))}


def _probs(call: Call, dtype: torch.dtype, sample: Sample | None) -> Expected:
    rounding = Rounding(dtype, terms=max(call.q.shape[2], call.max_seqlen_k))
    values, magnitudes = [], []
    for logits in call.logits(sample):
        p = logits.natural.where(logits.visible, -math.inf).softmax(dim=-1).where(logits.visible, 0.0)
        noise = 1 + logits.natural.square() + logits.squared_terms
        amplification = 1 + rounding.ratio**2 * (noise + (p * noise).sum(dim=-1, keepdim=True))
        values.append(p.sum(dim=1))
        magnitudes.append(values[-1].hypot((p.square() * amplification).sum(dim=1).sqrt()))
    return Expected(torch.cat(values, dim=1), torch.cat(magnitudes, dim=1), rounding.terms, sample)


def low_precision(q: Tensor, k: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """As a model would do it without a kernel: store every head's scores, then take the softmax and the sum."""
    scores = compressed_scores.low_precision(q, k, *args, **kwargs)
    per_head = (scores * math.log(2)).softmax(dim=-1).masked_fill(scores == -math.inf, 0.0)
    return per_head.unflatten(0, (k.shape[1], -1)).sum(dim=1)
