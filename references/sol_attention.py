"""`sol_attention` in plain PyTorch, as one softmax over the tokens and the summaries, each under its mask.

The routes are judged by their margin, mean a − θ, and out by the routes that the kernel returned. If it returned none,
a block of queries that has a route without a clear margin only has to be of the size of v.

The magnitudes are those of `attention`, with a summary as one more key. kc is rounded but not returned, so where a mean
lies within float32 noise of a tie, Δ is the step between its two roundings. With d_ij = λ |q̄_i|·Δ_j:

    M_margin² = M_θ² + λ² Σ (q̄² + Σ q²/ℓ²) kc² + (d_ij + (1 + |tau|) rms_j d_ij)² / ε²
    A = 1 + ρ²L² + c² Σ q²Δ² / u²
    M_o² = o² (1 + Σ (ℓp)² (A − 1)) + (p²A + 2t²) v² + (p′v / u)² + Σ_summaries p² M_vc²
"""

import math
import random
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgate.expected import Expected, Rounding, Sample
from kernelgate.references import sol_prepare
from kernelgate.references._helpers import Compiled
from kernelgate.references.attention_band import resolve_scale
from kernelgate.references.attention_expected import sampled_rows
from kernelgate.references.attention_magnitudes import drift_a_term, dropped_squared
from kernelgate.references.sol_prepare import BLOCK, block_sums
from kernelgate.spec import Query

_CHUNK_SCORES = 2**23
_MOST_SCORES = 2**28
# In roundoffs: more than any limit of the table.
_CLEAR_MARGIN = 8
# Of the root sum of squares of a block's keys: what a float32 sum of 64 may err by.
_SUM_NOISE = 2.0**-21


def _by_head(tensor: Tensor) -> Tensor:
    """[B, n, H, …] → [B·H, n, …]"""
    return tensor.transpose(1, 2).flatten(0, 1)


@dataclass(frozen=True)
class _Call:
    dtype: torch.dtype
    """To which kc is rounded."""
    q: Tensor
    k: Tensor
    v: Tensor
    _: KW_ONLY
    tau: float = 1.0
    scale: float | None = None
    thresh_type: str = "diag"
    sink_tokens: int = 0
    sink_start: int | None = None
    return_routes: bool = False

    @cached_property
    def lengths(self) -> Tensor:
        tokens = self.q.shape[1]
        return (tokens - torch.arange(0, tokens, BLOCK, device=self.q.device)).clamp(max=BLOCK)

    @cached_property
    def mean_keys(self) -> tuple[Tensor, Tensor]:
        """kc and Δ."""
        sums, squares, lengths = block_sums(self.k)
        means, noise = sums / lengths, _SUM_NOISE * squares.sqrt() / lengths
        below, kc, above = ((means + side * noise).to(self.dtype).to(sums.dtype) for side in (-1, 0, 1))
        return kc, above - below

    def margins(self) -> Expected:
        """[B, H, N, N], and +∞ for a pair that is always exact."""
        lam, (kc, steps) = resolve_scale(self.scale, self.q) / math.log(2), self.mean_keys
        cut = sol_prepare.threshold(self.q, kc, tau=self.tau, scale=self.scale, thresh_type=self.thresh_type)
        sums, squares, lengths = block_sums(self.q)
        q_mean = lam * sums.double() / lengths

        def pairs(queries: Tensor, keys: Tensor) -> Tensor:
            return torch.einsum("bihd,bjhd->bhij", queries, keys.double())

        value = pairs(q_mean, kc) - cut.value.mT[..., None]
        tipped = pairs(q_mean.abs(), steps)
        tipped += (1 + abs(self.tau)) * tipped.square().mean(-1, keepdim=True).sqrt()
        squared = pairs(q_mean.square() + lam**2 * squares / lengths.square(), kc.square())
        squared += cut.magnitude.double().mT[..., None].square() + (tipped / Rounding(torch.float32).unit).square()

        block = torch.arange(kc.shape[1], device=kc.device)
        start = self.q.shape[1] - self.sink_tokens if self.sink_start is None else self.sink_start
        sink = (block >= start // BLOCK) & (block * BLOCK < start + self.sink_tokens) & (self.sink_tokens > 0)
        return Expected(
            value.masked_fill_(sink | ((block - block[:, None]).abs() <= 1), math.inf), squared.sqrt_(), cut.terms
        )

    def chunks(self, rows: Tensor) -> Iterator[tuple[slice, slice]]:
        """Of the heads of all batch items, and of `rows`."""
        batch, tokens, heads, dim = self.q.shape
        count = max(1, min(len(rows), _CHUNK_SCORES // max(tokens, dim)))
        together = max(1, _CHUNK_SCORES // (max(count, dim) * max(tokens, 1)))
        for first in range(0, batch * heads, together):
            yield from ((slice(first, first + together), slice(row, row + count)) for row in range(0, len(rows), count))

    def out(self, routes: Tensor, rows: Tensor) -> Expected:
        """For the queries at `rows`."""
        batch, tokens, heads, dim = self.q.shape
        c, rounding = resolve_scale(self.scale, self.q), Rounding(self.dtype, max(tokens, dim))
        (kc, steps), (vc, v_squares, _) = self.mean_keys, block_sums(self.v)
        vc_rounded = _by_head(vc.square() + rounding.ratio**2 * v_squares)
        queries, steps, routes = _by_head(self.q[:, rows]), _by_head(steps), routes.flatten(0, 1)
        keys, values = (_by_head(torch.cat(parts, dim=1)) for parts in ((self.k, kc), (self.v, vc)))
        counts = F.pad(self.lengths, (tokens, 0), value=1)
        out, squared = torch.empty_like(queries), torch.empty_like(queries, dtype=torch.float64)
        shares = squared.new_zeros(())
        for slices, part in self.chunks(rows):
            q, k, v = queries[slices, part].double(), keys[slices].double(), values[slices].double()
            exact = routes[slices][:, rows[part] // BLOCK]
            hidden = torch.cat([~exact.repeat_interleave(BLOCK, dim=2)[..., :tokens], exact], dim=2)
            logits = (c * q @ k.mT).masked_fill_(hidden, -math.inf)
            share = (logits + counts.double().log()).softmax(-1)
            p = share / counts
            out[slices, part] = o = p @ v

            growth = rounding.ratio**2 * (
                1 + logits.masked_fill_(hidden, 0).square() + (c * q).square() @ k.square().mT
            )
            growth[..., tokens:] += (c * q).square() @ (steps[slices].double() / rounding.unit).square().mT
            dropped = dropped_squared(p, v, rounding)
            rounded = (p.square() * (1 + growth) + 2 * rounding.floor**2 * ~hidden) @ v.square() + dropped
            rounded += p[..., tokens:].square() @ vc_rounded[slices].double()
            rounded += o.square() * (1 + (share.square() * growth).sum(-1, keepdim=True))
            squared[slices, part] = rounded
            shares += (dropped / rounded).nan_to_num_(0).sum()
        drift = rounding.unit * math.sqrt(float(shares) / max(out.numel(), 1))
        value, magnitude = (
            x.unflatten(0, (batch, heads)).transpose(1, 2) for x in (out, squared.sqrt_().to(out.dtype))
        )
        return Expected(value, magnitude, rounding.terms, drift=drift)


def margins(q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _Call(q.dtype, q, *args, **kwargs).margins().value


def reference(q: Tensor, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, Tensor]:
    call = _Call(q.dtype, q, *args, **kwargs)
    routes = call.margins().value > 0
    out = call.out(routes, torch.arange(q.shape[1], device=q.device)).value
    return (out, routes) if call.return_routes else out


def expected(query: Query) -> dict[str, Expected]:
    call = _Call(query.dtype, **query.args)
    batch, tokens, heads, _ = call.q.shape
    margin = call.margins()
    true = margin.value > 0
    large = batch * heads * tokens**2 > _MOST_SCORES
    rows = sampled_rows(tokens, random.Random(query.seed)) if large else torch.arange(tokens)
    rows = rows.to(true.device, non_blocking=True)

    returned = query.actual.get("routes")
    if returned is not None and (returned.shape, returned.dtype, returned.device) == (
        true.shape,
        true.dtype,
        true.device,
    ):
        out = call.out(returned.view(torch.uint8) != 0, rows)
        magnitude = out.magnitude
    else:
        out = call.out(true, rows)
        roundoff = Rounding(torch.float32, margin.terms).unit * margin.magnitude
        unclear = (margin.value.abs() <= _CLEAR_MARGIN * roundoff).any(-1).mT[:, rows // BLOCK, :, None]
        anything = call.v.abs().amax(1, keepdim=True) / Rounding(query.dtype, out.terms).unit if tokens else 0
        magnitude = torch.where(unclear, out.magnitude + anything, out.magnitude)
    drift = out.drift + (drift_a_term(query.dtype, call.k, call.v) * tokens if call.q.numel() else 0)
    sample = Sample(tuple(call.q.shape), {1: rows}) if large else None
    return {
        "out": Expected(out.value, magnitude, out.terms, sample, drift=drift),
        "routes": Expected(true, torch.zeros_like(true), scores=margin),
    }


def low_precision(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    sink_tokens: int = 0,
    sink_start: int | None = None,
    return_routes: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """As a model would do it without a kernel, from all the scores. It routes in float32, lest the routes tip."""
    tokens, scale = q.shape[1], options.get("scale")
    scale = q.shape[3] ** -0.5 if scale is None else scale
    kc, vc, _ = sol_prepare.low_precision(q.float(), k.float(), v.float(), **options)
    kc, blocks = kc.to(k.dtype), kc.shape[1]
    owner = torch.arange(tokens, device=q.device) // 64
    members = F.one_hot(owner, blocks).float()
    sizes = members.sum(0)
    q_mean = torch.einsum("tn,bthd->bnhd", members / sizes, q.float())
    cut = sol_prepare.low_precision_threshold(q_mean, kc.float(), **options)
    q, k, v, kc, vc = (tensor.transpose(1, 2) for tensor in (q, k, v, kc, vc))
    coarse = q.float() @ kc.float().mT * scale
    routes = (members / sizes).T @ coarse * math.log2(math.e) > cut.transpose(1, 2)[..., None]
    routes = routes | torch.ones_like(routes).triu(-1).tril(1)
    if sink_tokens:
        first = tokens - sink_tokens if sink_start is None else sink_start
        routes = routes | members[first : first + sink_tokens].any(0)
    by_query = routes[:, :, owner]
    fine = (q @ k.mT * scale).float().masked_fill(~by_query[..., owner], float("-inf"))
    weights = torch.cat([fine, (coarse + sizes.log()).masked_fill(by_query, float("-inf"))], dim=-1).softmax(-1)
    out = (weights.to(v.dtype) @ torch.cat([v, (vc / sizes[:, None]).to(v.dtype)], dim=2)).transpose(1, 2)
    return (out, routes) if return_routes else out


# For static shapes, like `sol_prepare`'s.
compiled = Compiled(low_precision, dynamic=False)
