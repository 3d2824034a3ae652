"""References for `merge_attention`, which joins the results of attention over disjoint keys.

With o_k and l_k a part's out and lse, g = ∂out, h = ∂lse and a_k = g·o_k, and with ρ and t from `Rounding`:

    lse = ln Σ exp l_k      w_k = exp(l_k − lse)      out = Σ w_k o_k      δ = g·out
    douts_k = w_k g      dlses_k = w_k (a_k − δ + h)

    L_k² = 1 + l_k² + lse²      A_k = 1 + ρ² L_k²
    M_out² = out² + Σ w_k² A_k o_k²      M_lse² = lse² + Σ w_k L_k²      M_douts_k² = w_k² A_k g²
    M_dlses_k² = dlses_k² A_k + w_k² (Σ g² (M_out² + 2t²) + ρ² (Σ g² o_k² + h² + Σ_j w_j L_j² a_j²))

L is what a weight's exponent loses in float32. A backward pass may take δ from the rounded output, so dlses is measured
in the roundoffs of outs.
"""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, Sample
from kernelgate.references._helpers import Compiled
from kernelgate.references.attention_expected import sampled_rows
from kernelgate.spec import Query

# Of larger outs, the reference takes some tokens.
_MOST_ELEMENTS = 2**25
_TOKEN_AXES = {"outs": 1, "lses": 2, "out": 0, "lse": 1}


def _weigh(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The parts with zeros for those that count for nothing, their weights as [K,T,H,1], and lse as [T,H,1]."""
    logits = lses.mT[..., None]
    counts = logits != -math.inf
    any_counts = counts.any(0)
    # Autograd would take NaN through a row of −∞.
    logits = logits.where(any_counts, 0)
    return outs.where(counts, 0), logits.softmax(0).where(counts, 0), logits.logsumexp(0).where(any_counts, -math.inf)


def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins partial results in the dtype of the inputs, which should be float32 or float64.

    Args:
        outs: [K,T,H,Dv], each part's output.
        lses: [K,H,T], the log of each part's denominator. A part with −∞ counts for nothing, whatever its output holds.

    Returns:
        out [T,H,Dv] and lse [H,T]. Autograd can differentiate both.
    """
    parts, weights, lse = _weigh(outs, lses)
    return (weights * parts).sum(0), lse[..., 0].T


def expected(query: Query) -> dict[str, Expected]:
    """Returns the values and magnitudes of out and lse, and of douts and dlses if there are gradients.

    Args:
        query: Its `args` are outs and lses. Its `grads` may hold "out" and "lse".
    """
    outs = query.args["outs"]
    if outs.numel() <= _MOST_ELEMENTS:
        return _expect(query)
    tokens = sampled_rows(outs.shape[1], random.Random(query.seed))
    shapes = {"outs": outs.shape, "lses": query.args["lses"].shape}
    shapes |= {"out": shapes["outs"][1:], "lse": shapes["lses"][1:]}
    samples = {name: Sample(tuple(shape), {_TOKEN_AXES[name]: tokens}) for name, shape in shapes.items()}
    args, grads = ({name: samples[name].take(x) for name, x in given.items()} for given in (query.args, query.grads))
    found = _expect(replace(query, args=args, grads=grads))
    return {name: replace(result, sample=samples[name.removeprefix("d")]) for name, result in found.items()}


def _expect(query: Query) -> dict[str, Expected]:
    """A name that ends in 2 is a square, in float64 lest it underflow."""
    lses = query.args["lses"]
    o, w, lse = _weigh(query.args["outs"], lses)
    out, rounding = (w * o).sum(0), Rounding(query.dtype, max(1, len(o)))

    def squared(tensor: Tensor) -> Tensor:
        return tensor.double().square().masked_fill_(tensor.isinf(), 0)

    def dot(left: Tensor, right: Tensor) -> Tensor:
        return (left * right).sum(-1, keepdim=True)

    def result(value: Tensor, magnitude2: Tensor, by_head: bool = False) -> Expected:
        value, magnitude = (x[..., 0].mT if by_head else x for x in (value, magnitude2.sqrt().to(value.dtype)))
        return Expected(value, magnitude, rounding.terms)

    o2, w2, rho2 = squared(o), squared(w), rounding.ratio**2
    logit2 = 1 + squared(lses.mT[..., None]) + squared(lse)
    growth = 1 + rho2 * logit2
    out2 = squared(out) + (w2 * growth * o2).sum(0)
    results = {"out": result(out, out2), "lse": result(lse, squared(lse) + (w * logit2).sum(0), by_head=True)}
    if not query.grads:
        return results

    g = query.grads.get("out", torch.zeros_like(out))
    h = query.grads["lse"].T[..., None] if "lse" in query.grads else torch.zeros_like(lse)
    a, g2 = dot(g, o), squared(g)
    dlses = w * (a - dot(g, out) + h)
    noise2 = dot(g2, o2) + squared(h) + (w * logit2 * squared(a)).sum(0)
    dlses2 = squared(dlses) * growth + w2 * (dot(g2, out2 + 2 * rounding.floor**2) + rho2 * noise2)
    return results | {"douts": result(w * g, w2 * growth * g2), "dlses": result(dlses, dlses2, by_head=True)}


def low_precision(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Does what `merge_attention` does, as a model author would write it, with weights in the dtype of outs."""
    lse = torch.logsumexp(lses, dim=0)
    weights = torch.exp(lses - lse).transpose(1, 2).unsqueeze(3)
    return torch.where(weights > 0, weights.to(outs.dtype) * outs, 0).sum(dim=0), lse


compiled = Compiled(low_precision)
