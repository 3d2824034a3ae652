"""Masked attention as a model author writes it, in the dtype of the inputs. It shares no code with the float32 one."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.references._helpers import Compiled

Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]

_MOST_SCORES = 2**28


def eager_core(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """(out, lse) of [heads, tokens, D] tensors."""
    scores = (q @ k.mT * scale).masked_fill(~mask, float("-inf")).float()
    weights = scores.softmax(-1).masked_fill(~mask, 0).to(v.dtype)
    return weights @ v, scores.logsumexp(-1)


_compiled = Compiled(eager_core)


def compiled_core(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """A few heads at a time, so that long sequences fit. Never one alone, which would take a graph of its own."""
    parts = max(1, len(q) // max(2, _MOST_SCORES // mask.numel()))
    pieces = zip(*(tensor.tensor_split(parts) for tensor in (q, k, v)), strict=True)
    # Clones, since the compiler guards on what a view is a view of.
    outs, lses = zip(*(_compiled(*(part.clone() for part in piece), mask, scale) for piece in pieces), strict=True)
    return torch.cat(outs), torch.cat(lses)


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, core: Core
) -> tuple[Tensor, Tensor]:
    """(out, lse) of [B,S,H,D] tensors under a [Sq,Sk] mask that is true where a key is visible."""
    batch, _, heads, dim = q.shape
    k, v = (tensor.repeat_interleave(heads // tensor.shape[2], dim=2) for tensor in (k, v))
    q, k, v = (tensor.transpose(1, 2).contiguous().flatten(0, 1) for tensor in (q, k, v))
    out, lse = core(q, k, v, mask, torch.full((), dim**-0.5 if scale is None else scale, device=q.device))
    return out.unflatten(0, (batch, heads)).transpose(1, 2), lse.unflatten(0, (batch, heads))
