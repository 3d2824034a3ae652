"""References for `attn_residual_merge`, in the names of its formulas: u partial, w query, o out, g = ∂merged."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgate.expected import Expected, Rounding
from kernelgate.references._helpers import Compiled
from kernelgate.references.attn_residual import EPS
from kernelgate.references.attn_residual_chunks import Term, by_chunks
from kernelgate.spec import Query


def attn_residual_merge(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float = EPS) -> Tensor:
    """In the dtype of the inputs, which is float32 or float64."""
    *_, alpha, beta = _gate(partial, query, lse[..., None], eps)
    return alpha * partial + beta * out


def expected(query: Query) -> dict[str, Expected]:
    u, w, o, lse = (query.args[name] for name in ("partial", "query", "out", "lse"))
    eps, g = query.args.get("eps", EPS), query.grads.get("merged")

    def formula(tokens: slice) -> Iterator[Term]:
        rows = (u[:, tokens], w, o[:, tokens], lse[:, tokens, None], None if g is None else g[:, tokens])
        return _terms(*rows, eps, Rounding(query.dtype, len(w)))

    return by_chunks(formula, u.shape, 1, len(w), {"dquery": lse.numel()}, query.seed)


def low_precision(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float = EPS) -> Tensor:
    logit = (F.rms_norm(partial, partial.shape[-1:], eps=eps) * query).sum(dim=-1)
    return torch.lerp(out, partial, torch.sigmoid(logit - lse).to(out.dtype)[..., None])


compiled = Compiled(low_precision)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(dim=-1, keepdim=True)


def _gate(u: Tensor, w: Tensor, lse: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """r, z, α and β = 1 − α, each as [B,T,1]."""
    r = (_dot(u, u) / len(w) + eps).rsqrt()
    z = r * _dot(w, u)
    return r, z, torch.sigmoid(z - lse), torch.sigmoid(lse - z)


def _terms(
    u: Tensor, w: Tensor, o: Tensor, lse: Tensor, g: Tensor | None, eps: float, rounding: Rounding
) -> Iterator[Term]:
    """Each result with its squared magnitude. A name that ends in 2 is a square, in float64 lest it underflow."""
    r, z, alpha, beta = _gate(u, w, lse, eps)
    u2, w2, o2, r2, z2, alpha2, beta2 = (x.double().square() for x in (u, w, o, r, z, alpha, beta))
    products2 = _dot(w2, u2)
    rho2, floor2 = rounding.ratio**2, rounding.floor**2
    # The float32 error of z − L, times the sigmoid's slope αβ, is the error of α and of β. It vanishes at L = −∞.
    logit2 = 1 + z2 + r2 * products2 + lse.double().square().nan_to_num(posinf=0)
    slope2 = alpha2 * beta2
    # The contract's o + α(u − o) leaves a float32 error in proportion to o, however small β is.
    of_u2, of_o2 = alpha2 + rho2 * slope2 * logit2 + floor2, beta2 + rho2 * (slope2 * logit2 + alpha2) + floor2
    yield Term("merged", alpha * u + beta * o, of_u2 * u2 + of_o2 * o2)
    if g is None:
        return

    a = _dot(g, u - o)
    delta = alpha * beta * a
    g2, a2 = g.double().square(), a.double().square()
    # δ's own float32 error, which ∂lse shows in full. Autograd takes a sigmoid's slope as y(1 − y), which cancels when
    # y is near 1. y may be α or β, and the slope may multiply g·u and g·o apart.
    sides2 = _dot(g, u).double().square() + _dot(g, o).double().square()
    noise2 = (slope2 * logit2 + alpha2.square() + beta2.square()) * sides2 + slope2 * _dot(g2, u2 + o2)
    delta2 = slope2 * a2 + rho2 * noise2 + floor2
    du = alpha * g + delta * r * (w - z * r * u / len(w))
    # z is a factor here, and keeps the float32 error of its sum even where that sum cancels.
    factor2 = z2 + rho2 * r2 * products2
    yield Term("dpartial", du, of_u2 * g2 + delta2 * r2 * (w2 + factor2 * r2 * u2 / len(w) ** 2))
    yield Term("dquery", (delta * r * u).sum(dim=(0, 1)), (delta2 * r2 * u2).sum(dim=(0, 1)))
    yield Term("dout", beta * g, of_o2 * g2)
    yield Term("dlse", -delta[..., 0], noise2[..., 0])
