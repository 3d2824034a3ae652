"""`sol_prepare` in plain PyTorch.

A block's sum is rounded once, after a float32 accumulation, so M² = (Σ x)² + ρ² Σ x². The threshold is defined by kc
as the kernel returned it. With σ its square-root term and Q = q̄² + Σ q²/64²:

    M² = threshold² + σ² + λ² Σ_d Q (μ² + Σ kc²/N²)        and `"exact"` adds λ⁴ Qᵀ(C∘C)Q / (4σ²)
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgate.expected import Expected, Rounding
from kernelgate.references._helpers import Compiled
from kernelgate.spec import Query

BLOCK = 64
_CHUNK_ELEMENTS = 2**26


def reference(
    q: Tensor, k: Tensor, v: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> tuple[Tensor, Tensor, Tensor]:
    kc = _summary(k, k.dtype, mean=True).value
    vc = _summary(v, v.dtype, mean=False).value
    return kc, vc, threshold(q, kc, tau=tau, scale=scale, thresh_type=thresh_type).value


def expected(query: Query) -> dict[str, Expected]:
    options = dict(query.args)
    q, k, v = (options.pop(name) for name in "qkv")
    kc = _summary(k, query.dtype, mean=True)
    returned = query.actual.get("kc")
    if returned is None or returned.shape != kc.value.shape:
        # Such a kc fails by itself, and says nothing about the threshold.
        returned = kc.value.to(query.dtype)
    return {"kc": kc, "vc": _summary(v, query.dtype, mean=False), "threshold": threshold(q, returned, **options)}


def threshold(
    q: Tensor, kc: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> Expected:
    """The thresholds that belong to this kc. The summaries are small, so they are worked on in float64."""
    blocks, dim = kc.shape[1], kc.shape[3]
    lam = (1 / math.sqrt(dim) if scale is None else scale) / math.log(2)
    sums, squares, lengths = block_sums(q)
    q_mean, kc = sums.double() / lengths, kc.double()
    q_weight = q_mean.square() + squares.double() / lengths.square()
    mu = kc.mean(dim=1, keepdim=True)

    if thresh_type == "exact":
        covariance = torch.einsum("bnhd,bnhe->bhde", kc - mu, kc - mu) / blocks
        variance = _quadratic_form(q_mean, covariance)
        cancelled = _quadratic_form(q_weight, covariance.square())
    else:
        variance = (q_mean.square() * (kc - mu).square().mean(dim=1, keepdim=True)).sum(dim=-1)
        cancelled = torch.zeros_like(variance)
    sigma = (lam**2 * variance.clamp(min=0) + 1e-6).sqrt()
    value = lam * (q_mean * mu).sum(dim=-1) + tau * sigma

    linear = (q_weight * (mu.square() + kc.square().mean(dim=1, keepdim=True) / blocks)).sum(dim=-1)
    magnitude = (value.square() + sigma.square() + lam**2 * linear + lam**4 * cancelled / (4 * sigma.square())).sqrt()
    return Expected(value.to(q.dtype), magnitude.to(q.dtype), terms=max(blocks, dim))


def _quadratic_form(x: Tensor, matrix: Tensor) -> Tensor:
    return (torch.einsum("bnhd,bhde->bnhe", x, matrix) * x).sum(dim=-1)


def _summary(x: Tensor, dtype: torch.dtype, mean: bool) -> Expected:
    sums, squares, lengths = block_sums(x)
    magnitude = sums.hypot(Rounding(dtype, BLOCK).ratio * squares.sqrt())
    divisor = lengths if mean else 1
    return Expected(sums / divisor, magnitude / divisor, terms=BLOCK)


def block_sums(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ x and Σ x² over each block, [B, N, H, D], and the blocks' lengths, [N, 1, 1]."""
    batch, tokens, heads, dim = x.shape
    sums, squares = [], []
    for chunk in x.split(BLOCK * max(1, _CHUNK_ELEMENTS // max(1, batch * BLOCK * heads * dim)), dim=1):
        blocks = math.ceil(chunk.shape[1] / BLOCK)
        whole = chunk.new_zeros(batch, blocks * BLOCK, heads, dim)
        whole[:, : chunk.shape[1]] = chunk
        sums.append(whole.unflatten(1, (blocks, BLOCK)).sum(dim=2))
        squares.append(whole.unflatten(1, (blocks, BLOCK)).square().sum(dim=2))
    lengths = (tokens - torch.arange(0, tokens, BLOCK, device=x.device)).clamp(max=BLOCK)
    return torch.cat(sums, dim=1), torch.cat(squares, dim=1), lengths[:, None, None]


def low_precision(
    q: Tensor, k: Tensor, v: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> tuple[Tensor, Tensor, Tensor]:
    """As a model would do it without a kernel: pool, then take the moments, all in the input dtype."""
    batch, tokens, heads, dim = q.shape
    blocks = (tokens + 63) // 64

    def pool(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, 0, blocks * 64 - tokens)).view(batch, blocks, 64, heads, dim).sum(dim=2)

    count = (tokens - 64 * torch.arange(blocks, device=q.device)).clamp(max=64).view(-1, 1, 1)
    kc = pool(k) / count
    return kc, pool(v), low_precision_threshold(pool(q) / count, kc, tau=tau, scale=scale, thresh_type=thresh_type)


def low_precision_threshold(
    q_mean: Tensor, kc: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> Tensor:
    _, blocks, _, dim = kc.shape
    queries = q_mean.transpose(1, 2) * (dim**-0.5 if scale is None else scale) * math.log2(math.e)
    keys = kc.transpose(1, 2)
    centre = keys.mean(dim=2, keepdim=True)
    if thresh_type == "exact":
        spread = (queries @ ((keys - centre).mT @ (keys - centre) / blocks) * queries).sum(dim=-1)
    else:
        spread = (queries**2 * keys.var(dim=2, correction=0, keepdim=True)).sum(dim=-1)
    cut = (queries * centre).sum(dim=-1).float() + tau * (spread.float().relu() + 1e-6).sqrt()
    return cut.transpose(1, 2)


# For static shapes: there is one loose case a mode, and padding by a symbolic length compiles slowly.
compiled = Compiled(low_precision, dynamic=False)
