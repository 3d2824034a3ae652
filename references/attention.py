"""References for `attention`: every query sees every key, or if causal the keys j ≤ i + Sk − Sq."""

import functools

import torch
from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.references.attention_band import Band, attend
from kernelgate.references.attention_eager import Core, compiled_core, eager_core, masked_attention
from kernelgate.references.attention_magnitudes import expect
from kernelgate.spec import Query


def _band(q: Tensor, k: Tensor, causal: bool) -> Band:
    queries, keys = q.shape[1], k.shape[1]
    return Band(-queries, keys - queries if causal else keys)


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    out, lse = attend(q, k, v, _band(q, k, causal), scale)
    return (out, lse) if return_lse else out


def expected(query: Query) -> dict[str, Expected]:
    args = query.args
    return expect(query, _band(args["q"], args["k"], args.get("causal", False)))


def low_precision(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    core: Core = eager_core,
) -> Tensor | tuple[Tensor, Tensor]:
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
    if causal:
        mask = mask.tril(k.shape[1] - q.shape[1])
    out, lse = masked_attention(q, k, v, mask, scale, core)
    return (out, lse) if return_lse else out


compiled = functools.partial(low_precision, core=compiled_core)
