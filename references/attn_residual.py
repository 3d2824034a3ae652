"""References for `attn_residual`. Subscripts: n block, s query, b batch, t token, d channel.

Names are those of the kernel's formulas: v values, w queries, g = ∂out, γ = ∂lse.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, einsum

from kernelgate.expected import Expected, Rounding
from kernelgate.references._helpers import Compiled, true_float32
from kernelgate.references.attn_residual_chunks import Term, by_chunks, chunks
from kernelgate.spec import Query

EPS = 2**-23


@true_float32()
def attn_residual(values: Tensor, queries: Tensor, eps: float = EPS) -> tuple[Tensor, Tensor]:
    """(out, lse) in the dtype of the inputs, which is float32 or float64."""
    parts = [_attend(values[:, :, tokens], queries, eps) for tokens in chunks(_working(values, queries), axis=2)]
    return torch.cat([out for *_, out, _ in parts], dim=2), torch.cat([lse for *_, lse in parts], dim=2)


def expected(query: Query) -> dict[str, Expected]:
    v, w, eps = query.args["values"], query.args["queries"], query.args.get("eps", EPS)
    terms = max(v.shape[3], len(v), len(w))
    rounding = Rounding(query.dtype, terms)

    def formula(tokens: slice) -> Iterator[Term]:
        grads = {name: grad[:, :, tokens] for name, grad in query.grads.items()}
        return _terms(v[:, :, tokens], w, eps, grads, rounding)

    return by_chunks(formula, _largest(v, w), 2, terms, {"dqueries": v.shape[:3].numel()}, query.seed, _working(v, w))


def low_precision(values: Tensor, queries: Tensor, eps: float = EPS) -> tuple[Tensor, Tensor]:
    keys = F.rms_norm(values, values.shape[-1:], eps=eps)
    logits = einsum("sd,nbtd->snbt", queries, keys)
    lse = logits.float().logsumexp(dim=1)
    weights = (logits - lse[:, None]).exp().to(values.dtype)
    return einsum("snbt,nbtd->sbtd", weights, values), lse


compiled = Compiled(low_precision)


def _largest(v: Tensor, w: Tensor) -> tuple[int, ...]:
    return (max(len(v), len(w)), *v.shape[1:])


def _working(v: Tensor, w: Tensor) -> tuple[int, ...]:
    """With few channels, a token's logits outnumber its values."""
    return (*_largest(v, w)[:3], max(v.shape[3], min(len(v), len(w))))


def _attend(v: Tensor, w: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    r = (v.square().mean(dim=3) + eps).rsqrt()
    z = r * _over_channels(w, v)
    p = z.softmax(dim=1)
    return r, z, p, _over_blocks(p, v), z.logsumexp(dim=1)


def _terms(v: Tensor, w: Tensor, eps: float, grads: dict[str, Tensor], rounding: Rounding) -> Iterator[Term]:
    """Each result with its squared magnitude. A name that ends in 2 is a square, in float64 lest it underflow."""
    r, z, p, out, lse = _attend(v, w, eps)
    v2, w2, r2, z2, p2 = (x.double().square() for x in (v, w, r, z, p))
    products2 = _over_channels(w2, v2)
    rho2, floor2 = rounding.ratio**2, rounding.floor**2
    logit2 = 1 + z2 + r2 * products2
    # A logit's float32 error becomes a relative error of its probability.
    amplified = 1 + rho2 * logit2
    weight2 = p2 * amplified + floor2
    yield Term("out", out, _over_blocks(weight2, v2))
    yield Term("lse", lse, (p * logit2).sum(dim=1))
    if not grads:
        return

    g, gamma = grads.get("out", torch.zeros_like(out)), grads.get("lse", torch.zeros_like(lse))
    a = einsum("sbtd,nbtd->snbt", g, v)
    mean_a = (p * a).sum(dim=1, keepdim=True)
    delta = p * (gamma[:, None] + a - mean_a)
    g2, a2, mean_a2, delta2 = (x.double().square() for x in (g, a, mean_a, delta))
    cancelled2 = logit2 * mean_a2 + a2 + einsum("sbtd,nbtd->snbt", g2, v2)
    # Each probability's error moves the mean of a, even where γ cancels it.
    cancelled2 = cancelled2 + (p2 * logit2 * (a - mean_a).double().square()).sum(dim=1, keepdim=True)
    delta2 = delta2 * amplified + floor2 + rho2 * p2 * cancelled2
    dim = v.shape[3]
    dv = _value_gradient(p, g, delta * r, w, -delta * z * r * r / dim, v)
    # z is a factor here, and keeps the float32 error of its sum even where that sum cancels.
    factor2 = z2 + rho2 * r2 * products2
    dv2 = _value_gradient(weight2, g2, delta2 * r2, w2, delta2 * factor2 * r2 * r2 / dim**2, v2)
    yield Term("dvalues", dv, dv2)
    # Equal blocks have equal coefficients, which round alike: their errors add up, and not their squares.
    repeats = torch.where((v == v[:1]).all(dim=(0, 3)), len(v), 1)
    yield Term("dqueries", einsum("snbt,nbtd->sd", delta * r, v), einsum("snbt,nbtd->sd", delta2 * r2 * repeats, v2))


def _over_channels(w: Tensor, v: Tensor) -> Tensor:
    return einsum("sd,nbtd->snbt", w, v)


def _over_blocks(weights: Tensor, v: Tensor) -> Tensor:
    return einsum("snbt,nbtd->sbtd", weights, v)


def _value_gradient(of_g: Tensor, g: Tensor, of_w: Tensor, w: Tensor, of_v: Tensor, v: Tensor) -> Tensor:
    """The sum over the queries of g, w and v, each with its coefficient."""
    return einsum("snbt,sbtd->nbtd", of_g, g) + einsum("snbt,sd->nbtd", of_w, w) + of_v.sum(dim=0)[..., None] * v
