"""Masked attention as a model author writes it, in the dtype of the inputs. It shares no code with the float32 one."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kernelgate.references._helpers import Compiled

Core = Callable[..., tuple[Tensor, Tensor]]

_MOST_SCORES = 2**28


def eager_core(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    mask: Tensor,
    scale: Tensor,
    softcap: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """(out, lse) of [heads, tokens, D] tensors. The bias is [heads, queries, keys], and the sinks are [heads]."""
    scores = q @ k.mT * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores, mask = scores + bias, mask & (bias != float("-inf"))
    scores = scores.masked_fill(~mask, float("-inf")).float()
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], dim=-1)
    weights = scores.softmax(-1)[..., : k.shape[1]].masked_fill(~mask, 0).to(v.dtype)
    return weights @ v, scores.logsumexp(-1)


_compiled = Compiled(eager_core)


def compiled_core(*args: Any) -> tuple[Tensor, Tensor]:
    """A few heads at a time, so that long sequences fit. Never one alone, which would take a graph of its own."""
    *by_head, mask, scale, softcap = args
    if not mask.numel():
        return eager_core(*args)
    parts = max(1, len(args[0]) // max(2, _MOST_SCORES // mask.numel()))
    pieces = zip(*([None] * parts if x is None else x.tensor_split(parts) for x in by_head), strict=True)
    # Clones, since the compiler guards on what a view is a view of.
    found = [_compiled(*(x if x is None else x.clone() for x in piece), mask, scale, softcap) for piece in pieces]
    return torch.cat([out for out, _ in found]), torch.cat([lse for _, lse in found])


def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    core: Core,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """(out, lse) of [B,S,H,D] tensors. `core` is `eager_core` or `compiled_core`. The options are the kernels'."""
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    mask = torch.ones(queries, keys, dtype=torch.bool, device=q.device)
    before, after = (queries + keys if side is None else min(side, queries + keys) for side in window)
    mask = mask.tril(keys - queries + (0 if causal else after)).triu(keys - queries - before)
    if bias is not None:
        bias = bias if bias.is_floating_point() else torch.where(bias, 0, float("-inf"))
        bias = bias.expand(batch, heads, queries, keys).flatten(0, 1)
    k, v = (tensor.repeat_interleave(heads // tensor.shape[2], dim=2) for tensor in (k, v))
    q, k, v = (tensor.transpose(1, 2).contiguous().flatten(0, 1) for tensor in (q, k, v))
    factor = torch.full((), dim**-0.5 if scale is None else scale, device=q.device)
    cap = None if softcap is None else torch.full((), softcap, device=q.device)
    out, lse = core(q, k, v, bias, None if sinks is None else sinks.repeat(batch), mask, factor, cap)
    return out.unflatten(0, (batch, heads)).transpose(1, 2), lse.unflatten(0, (batch, heads))


def one_by_one(
    q: Tensor,
    cu_seqlens_q: Tensor,
    keys_and_values: Iterable[tuple[Tensor, Tensor]],
    value_dim: int,
    core: Core,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """(out, lse) of packed queries, by a call of `masked_attention` for each sequence's keys and values."""
    out = q.new_zeros(*q.shape[:2], value_dim)
    lse = torch.full((q.shape[1], len(q)), float("-inf"), dtype=torch.float32, device=q.device)
    for (start, end), (k, v) in zip(itertools.pairwise(cu_seqlens_q.tolist()), keys_and_values, strict=True):
        if end > start:
            found = masked_attention(q[None, start:end], k[None], v[None], core, **options)
            out[start:end], lse[:, start:end] = found[0][0], found[1][0].detach()
    return out, lse
