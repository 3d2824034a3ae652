"""`compressed_scores` in plain PyTorch: s = λ q·k where visible and −∞ elsewhere, with M² = s² + λ² Σ q²k²."""

import math
from typing import Any

import torch
from torch import Tensor

from kernelgate.expected import Expected, Sample
from kernelgate.references.compressed_keys import Call
from kernelgate.spec import Query


def reference(*args: Any, **kwargs: Any) -> Tensor:
    return _scores(Call(*args, **kwargs), sample=None).value


def expected(query: Query) -> dict[str, Expected]:
    call = Call(**query.args)
    return {"scores": _scores(call, call.sample(call.q.shape[1], query.seed))}


def _scores(call: Call, sample: Sample | None) -> Expected:
    values, magnitudes = [], []
    for logits in call.logits(sample):
        values.append(logits.natural.where(logits.visible, -math.inf))
        magnitudes.append(logits.natural.hypot(logits.squared_terms.sqrt()))
    value, magnitude = (torch.cat(chunks, dim=2).flatten(0, 1) / math.log(2) for chunks in (values, magnitudes))
    return Expected(value, magnitude, terms=call.q.shape[2], sample=sample)


def low_precision(
    q: Tensor,
    k: Tensor,
    kernel_size: int,
    kernel_stride: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float | None = None,
) -> Tensor:
    """As a model would do it without a kernel: score every query against every key, then pick each sequence's own."""
    total_q, heads, dim = q.shape
    token = torch.arange(total_q, device=q.device)[:, None]
    sequence = (token >= cu_seqlens_q[1:-1]).sum(dim=1, keepdim=True)
    key = torch.arange(max_seqlen_k, device=q.device)
    packed_key = cu_seqlens_k[sequence] + key
    too_early = token - cu_seqlens_q[sequence] + 1 < key * kernel_stride + kernel_size
    hidden = too_early | (packed_key >= cu_seqlens_k[sequence + 1])

    every = q.transpose(0, 1) @ k.repeat_interleave(heads // k.shape[1], dim=1).permute(1, 2, 0)
    own = every.gather(2, packed_key.masked_fill(hidden, 0).expand(heads, -1, -1))
    # The compiler would take `math.e` for a variable, and couldn't cache its logarithm.
    return (own * (dim**-0.5 if scale is None else scale) * (1 / math.log(2))).masked_fill(hidden, -math.inf)
