"""Values and magnitudes of banded attention and of its gradients.

With c the scale, s the logit, g = ∂out, δ = Σ g·o and ds = p (g·v − δ), and with u, ρ and t from `Rounding`:

    L² = 1 + s² + c² Σ q²k²      A = 1 + ρ²L²      P² = p²A + 2t²
    S² = c² ds²A + c² p² (ρ² (Σ g²v² + δ²) + u²E) + 2 max(c², 1) t²
    M_o²  = o² + P² v² + (p′v / u)²     M_lse² = lse² + Σ p L²
    E = Σ g² (o² + 2t²) + max(Σ g² (M_o² − o²), Σ P² (g·v)²)
    M_dq² = dq² + S² k² + c² (E + δ²)(p k)²
    M_dk² = dk² + (S² + c² p²E)ᵀ q² + c² ((p δ)ᵀ q)² + Σ_h (dk_h² + 2t²)
    M_dv² = dv² + P²ᵀ g² + Σ_h (dv_h² + 2t²)

L is what a logit loses in float32, P and S are what rounding p and ds loses, and E is what δ inherits from the rounded
output. p′ holds the weights below 2⁻²⁴, which a running float32 sum drops. Where g·v − δ cancels, S keeps the float32
noise of both, and the rounding of δ's error. Where query heads share a key head, each one's part dk_h or dv_h may be
rounded before they are added, as FlashAttention-2 and cuDNN do. Whatever is rounded may underflow, unless it is masked,
and ds may be scaled before or after it is rounded. The underflow t counts twice: a subnormal's mean square error is
u²t²/3, and that of a normal number x only about u²x²/6. Values keep the precision of the inputs; squares are float64,
since they underflow in float32.

A rounded weight moves all channels of the output at once. Where the values share an offset and g is constant, as that
of `out.sum()` is, those errors add up in δ: hence the maximum in E.
"""

import dataclasses
import math
import random

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, Sample
from kernelgate.references._helpers import true_float32
from kernelgate.references.attention_band import Band, Block, attend, blocks, fold, resolve_scale, unfold
from kernelgate.spec import Query

# Beyond either of these, the whole reference takes too long or too much memory.
_MOST_SCORES = 2**29
_MOST_ELEMENTS = 2**27
# The smallest query tile of any kernel that runs such a case.
_TILE = 64
# Tensor cores truncate their float32 sum once in 16 terms, by up to 2⁻²³ of it.
_DRIFT_A_TERM = 2.0**-27
# A running float32 sum rounds equal terms in one direction, each by up to 2⁻²⁴ of the sum so far.
_DRIFT_A_REPEAT = 2.0**-25
_DROPPED_BELOW = 2.0**-24


def _squared(tensor: Tensor) -> Tensor:
    return tensor.double().square()


def _squared_scores(scores: Tensor, factor: float = 1.0) -> Tensor:
    """In one pass. Passes over the scores take most of a reference's time."""
    return torch.addcmul(scores.new_zeros(1, dtype=torch.float64), scores, scores, value=factor)


def _by_head(rows: Tensor, group: int) -> Tensor:
    """[slices, queries·group, n] → [group, slices, queries, n]"""
    return rows.unflatten(1, (-1, group)).movedim(2, 0)


def _any_repeats(tensors: tuple[Tensor, ...]) -> bool:
    """Over positions or heads, as the incoming gradient of `out.sum()` does."""
    same = [(x.select(dim, 0) == x.select(dim, -1)).all() for x in tensors for dim in (1, 2) if x.shape[dim] > 1]
    return bool(same) and bool(torch.stack(same).any())


def drift_a_term(dtype: torch.dtype, *summed: Tensor) -> float:
    if dtype != torch.float32:
        return _DRIFT_A_TERM
    return _DRIFT_A_REPEAT if _any_repeats(summed) else 0


def dropped_squared(p: Tensor, v: Tensor, rounding: Rounding) -> Tensor:
    """(p′v / u)²"""
    return _squared(p.where(p < _DROPPED_BELOW, 0) @ v / rounding.unit)


class Problem:
    """Attention for the queries at `positions`, which q holds in that order."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, band: Band, query: Query) -> None:
        self._like_q, self._like_k = q, k
        self._q, self._k, self._v = (fold(tensor, k.shape[2]) for tensor in (q, k, v))
        self._scale = resolve_scale(query.args.get("scale"), q)
        self._positions, self._band = positions, band
        self._rounding = Rounding(query.dtype, terms=min(k.shape[1], band.most_seen))
        self._drift = drift_a_term(query.dtype, k, v, *query.grads.values())
        self._underflow = 2 * self._rounding.floor**2

    def _expected(self, value: Tensor, rounded: Tensor, terms: int, products: int | None = None) -> Expected:
        """`rounded` is M² less the square of the value itself. `products` is the length of its dot product."""
        own = _squared(value).masked_fill_(value.isinf(), 0)
        drift = self._drift * (products or terms)
        return Expected(value, own.add_(rounded).sqrt_().to(value.dtype), terms, drift=drift)

    def _losses(self, block: Block, q_squared: Tensor, k_squared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """L² − 1, A and 2t²."""
        logit = (q_squared * self._scale**2) @ k_squared.mT
        seen = block.logits.where(block.visible, 0)
        logit.addcmul_(seen, seen)
        ratio, floor = self._rounding.ratio**2, logit.new_full((), self._underflow)
        return logit, torch.add(logit.new_full((), 1 + ratio), logit, alpha=ratio), floor.where(block.visible, 0)

    def outputs(self) -> dict[str, Expected]:
        out, lse = torch.empty_like(self._q), self._q.new_empty(self._q.shape[:2])
        out_rounded, lse_rounded = (torch.empty_like(tensor, dtype=torch.float64) for tensor in (out, lse))
        shares = out_rounded.new_zeros(())
        for block in blocks(self._q, self._k, self._positions, self._band, self._scale):
            p, v = block.p, self._v[block.keys]
            logit, growth, underflow = self._losses(block, _squared(self._q[block.rows]), _squared(self._k[block.keys]))
            out[block.rows] = p @ v
            dropped = dropped_squared(p, v, self._rounding)
            out_rounded[block.rows] = rounded = underflow.addcmul(_squared_scores(p), growth) @ _squared(v) + dropped
            shares += (dropped / (rounded + _squared(out[block.rows]))).nan_to_num_(0).sum()
            lse[block.rows] = block.logits.logsumexp(-1)
            lse_rounded[block.rows] = logit.mul_(p).sum(-1) + p.sum(-1)
        like, terms = self._like_q, self._rounding.terms
        lse, lse_rounded = (unfold(tensor, like).squeeze(3).mT for tensor in (lse, lse_rounded))
        expected = self._expected(unfold(out, like), unfold(out_rounded, like), terms)
        # What is dropped errs in one direction.
        drift = expected.drift + self._rounding.unit * math.sqrt(float(shares) / out.numel())
        return {
            "out": dataclasses.replace(expected, drift=drift),
            "lse": self._expected(lse, lse_rounded, terms, products=like.shape[3]),
        }

    def gradients(self, grad_out: Tensor) -> dict[str, Expected]:
        c, folded_g = self._scale, fold(grad_out, self._like_k.shape[2])
        dq, dk_shift = torch.zeros_like(self._q), torch.zeros_like(self._k)
        dq_rounded, dk_rounded, dv_rounded = (torch.zeros_like(x, dtype=torch.float64) for x in (dq, self._k, self._v))
        group = self._like_q.shape[2] // self._like_k.shape[2]
        dk_parts, dv_parts = self._k.new_zeros(2, group, *self._k.shape)
        for block in blocks(self._q, self._k, self._positions, self._band, c):
            rows, keys, p = block.rows, block.keys, block.p
            q, g, k, v = self._q[rows], folded_g[rows], self._k[keys], self._v[keys]
            out = p @ v
            delta = (g * out).sum(-1, keepdim=True)
            q_squared, g_squared, k_squared, v_squared, delta_squared = map(_squared, (q, g, k, v, delta))
            _, growth, underflow = self._losses(block, q_squared, k_squared)
            p_squared, dp = _squared_scores(p), g @ v.mT
            p_rounded = underflow.addcmul(p_squared, growth)
            out_rounded = p_rounded @ v_squared + dropped_squared(p, v, self._rounding)
            apart = (g_squared * out_rounded).sum(-1, keepdim=True)
            together = _squared_scores(dp).mul_(p_rounded).sum(-1, keepdim=True)
            inherited = (g_squared * (_squared(out) + self._underflow)).sum(-1, keepdim=True)
            inherited += apart.maximum(together)

            ds = dp.sub_(delta).mul_(p)
            dq[rows] = c * (ds @ k)
            block.add_to_keys(dk_parts, c * (_by_head(ds, group).mT @ _by_head(q, group)))
            block.add_to_keys(dv_parts, _by_head(p, group).mT @ _by_head(g, group))

            ratio, unit = (c * self._rounding.ratio) ** 2, (c * self._rounding.unit) ** 2
            noise = torch.baddbmm(ratio * delta_squared + unit * inherited, ratio * g_squared, v_squared.mT)
            ds_rounded = _squared_scores(ds, c**2).mul_(growth).addcmul_(p_squared, noise)
            ds_rounded.add_(underflow, alpha=max(c**2, 1))
            dq_rounded[rows] = ds_rounded @ k_squared + c**2 * (inherited + delta_squared) * _squared(p @ k)
            block.add_to_keys(dk_rounded, ds_rounded.mT @ q_squared + p_squared.mT @ (c**2 * inherited * q_squared))
            block.add_to_keys(dk_shift, c * (p.mT @ (delta * q)))
            block.add_to_keys(dv_rounded, p_rounded.mT @ g_squared)
        dk_rounded += _squared(dk_shift)
        dk, dv = dk_parts.sum(0), dv_parts.sum(0)
        if group > 1:
            for rounded in (dk_rounded, dv_rounded):
                rounded.add_(rounded > 0, alpha=group * self._underflow)
            # A few heads at a time, since with few queries these are by far the largest tensors.
            for dk_some, dv_some in zip(dk_parts.chunk(8), dv_parts.chunk(8), strict=True):
                dk_rounded += _squared(dk_some).sum(0)
                dv_rounded += _squared(dv_some).sum(0)

        like_q, like_k = self._like_q, self._like_k
        readers = min(like_q.shape[1], self._band.width) * group
        # The sums over keys stand behind dk and dv too, through δ and the softmax's denominator.
        terms = max(readers, self._rounding.terms)
        return {
            "dq": self._expected(unfold(dq, like_q), unfold(dq_rounded, like_q), self._rounding.terms),
            "dk": self._expected(unfold(dk, like_k), unfold(dk_rounded, like_k), terms, products=readers),
            "dv": self._expected(unfold(dv, like_k), unfold(dv_rounded, like_k), terms, products=readers),
        }


def sampled_rows(length: int, chance: random.Random) -> Tensor:
    """The edges of the first tiles, the middle, the end, and a seeded row of every tile."""
    rows = {row for row in (0, 1, 63, 64, 127, 128, length // 2, length - 2, length - 1) if 0 <= row < length}
    rows |= {chance.randrange(start, min(start + _TILE, length)) for start in range(0, length, _TILE)}
    return torch.tensor(sorted(rows))


def last_and_another(count: int, chance: random.Random) -> Tensor:
    """The last index has the greatest offsets."""
    return torch.tensor(sorted({chance.randrange(max(count - 1, 1)), count - 1}))


def _sampled(query: Query, band: Band) -> dict[str, Expected]:
    """Some rows of every batch and head for the outputs, and whole (batch, key head) slices for the gradients."""
    q, k, v = (query.args[name] for name in "qkv")
    batch, queries, heads, _ = q.shape
    chance = random.Random(query.seed)
    rows = sampled_rows(queries, chance)
    samples = {"out": Sample(tuple(q.shape), {1: rows}), "lse": Sample((batch, heads, queries), {2: rows})}
    results = Problem(samples["out"].take(q), k, v, rows, band, query).outputs()
    if query.grads:
        batches, key_heads = last_and_another(batch, chance), last_and_another(k.shape[2], chance)
        query_heads = torch.arange(heads).view(k.shape[2], -1)[key_heads].flatten()
        of_q = Sample(tuple(q.shape), {0: batches, 2: query_heads})
        of_k = Sample(tuple(k.shape), {0: batches, 2: key_heads})
        samples |= {"dq": of_q, "dk": of_k, "dv": of_k}
        problem = Problem(of_q.take(q), of_k.take(k), of_k.take(v), torch.arange(queries), band, query)
        results |= problem.gradients(of_q.take(query.grads["out"]))
    return {name: dataclasses.replace(result, sample=samples[name]) for name, result in results.items()}


@true_float32()
def expect(query: Query, band: Band) -> dict[str, Expected]:
    """out and lse, and with an incoming gradient also dq, dk and dv."""
    q, k, v = (query.args[name] for name in "qkv")
    if not q.numel() or not k.numel():
        values = dict(zip(("out", "lse"), attend(q, k, v, band, None), strict=True))
        if query.grads:
            values |= {"dq": torch.zeros_like(q), "dk": torch.zeros_like(k), "dv": torch.zeros_like(v)}
        return {name: Expected(value, torch.zeros_like(value)) for name, value in values.items()}
    if math.prod(q.shape[:3]) * min(k.shape[1], band.width) > _MOST_SCORES or q.numel() > _MOST_ELEMENTS:
        return _sampled(query, band)
    problem = Problem(q, k, v, torch.arange(q.shape[1]), band, query)
    return problem.outputs() | (problem.gradients(query.grads["out"]) if query.grads else {})
