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

A cap, a bias and a sink each add terms, and change nothing where they are absent. With x the logit, T = tanh(s / cap),
T′ = 1 − T² (or 1 without a cap) and w the sink's weight:

    L² = 1 + x² + T′² (s² + c² Σ q²k²) + (cap τ / ε)² + w sink²        τ² = (2⁻¹⁵ T)² + (2⁻²³)²
    M_dsink² = dsink² + Σ w² ((1 + ρ² (1 + sink² + Σ p L²)) δ² + E)
    M_dbias² = dbias² + Σ (ds²A + p² (ρ² (Σ g²v² + δ²) + E) + 2t²)

τ is the error of tanh. Its first part is that of the hardware's instruction, which only 16-bit kernels may use, and its
second that of a tanh made from exponentials. On the way to dq and dk, p and ds gain the factor T′, and S gains ds times
the error of T′. The two new sums run over whatever shares a sink or an element of the bias. Where g repeats, rows may
err alike, so their magnitudes add up in place of their squares.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding
from kernelgate.references.attention_band import Band, Block, Scoring, blocks, fold, unfold
from kernelgate.spec import Query

# Tensor cores truncate their float32 sum once in 16 terms, by up to 2⁻²³ of it.
_DRIFT_A_TERM = 2.0**-27
# A running float32 sum rounds equal terms in one direction, each by up to 2⁻²⁴ of the sum so far.
_DRIFT_A_REPEAT = 2.0**-25
_DROPPED_BELOW = 2.0**-24
# Twice the instruction's relative error, since that lies nearer to its bound than an error of rounding does.
_HARDWARE_TANH = 2 * 2.0**-16
_EXPONENTIAL_TANH = 2.0**-23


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


class _SharedGradient:
    """The gradient of sinks or of a bias, to each element of which many scores may add."""

    def __init__(self, like: Tensor, dtype: torch.dtype, alike: bool) -> None:
        self.value = torch.zeros(like.shape, dtype=dtype, device=like.device)
        self._sizes, self._alike = torch.zeros_like(self.value, dtype=torch.float64), alike

    def add(self, block: Block, value: Tensor, rounded: Tensor) -> None:
        assert block.place is not None
        block.place.add(self.value, value)
        block.place.add(self._sizes, rounded.sqrt() if self._alike else rounded)

    @property
    def rounded(self) -> Tensor:
        return self._sizes.square() if self._alike else self._sizes


class Problem:
    """Attention for the queries at `positions`, which q holds in that order. `query` gives the options."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, band: Band, query: Query) -> None:
        self._like_q, self._like_k = q, k
        self._q, self._k, self._v = (fold(tensor, k.shape[2]) for tensor in (q, k, v))
        self._scoring, self._args = Scoring.of(q, k, query.args), query.args
        self._positions, self._band = positions, band
        self._rounding = Rounding(query.dtype, terms=min(k.shape[1], band.most_seen))
        self._drift = drift_a_term(query.dtype, k, v, *query.grads.values())
        self._underflow = 2 * self._rounding.floor**2

    def _expected(self, value: Tensor, rounded: Tensor, terms: int, products: int | None = None) -> Expected:
        """`rounded` is M² less the square of the value itself. `products` is the length of its dot product."""
        own = _squared(value).masked_fill_(value.isinf(), 0)
        drift = self._drift * (products or terms)
        # A bias may hold the lowest finite number.
        magnitude = own.add_(rounded).sqrt_().clamp_(max=torch.finfo(value.dtype).max)
        return Expected(value, magnitude.to(value.dtype), terms, drift=drift)

    def _tanh_loss(self, tanh: Tensor) -> Tensor:
        """τ²"""
        relative = _HARDWARE_TANH if self._rounding.dtype.itemsize <= 2 else 0
        return _squared_scores(tanh, relative**2).add_(_EXPONENTIAL_TANH**2)

    def _losses(self, block: Block, q_squared: Tensor, k_squared: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """L² − 1, A and 2t²."""
        logit, cap = (q_squared * self._scoring.scale**2) @ k_squared.mT, self._scoring.softcap
        if block.scaled is not None:
            logit.addcmul_(block.scaled, block.scaled)
        if cap is not None and block.tanh is not None:
            logit.mul_(_squared_scores(1 - block.tanh.square()))
            logit.add_(self._tanh_loss(block.tanh), alpha=(cap / self._rounding.noise) ** 2)
        if block.sink is not None and block.p_sink is not None:
            logit += block.p_sink * _squared(block.sink)
        seen = block.logits.where(block.visible, 0)
        logit.addcmul_(seen, seen)
        ratio, floor = self._rounding.ratio**2, logit.new_full((), self._underflow)
        return logit, torch.add(logit.new_full((), 1 + ratio), logit, alpha=ratio), floor.where(block.visible, 0)

    def outputs(self) -> dict[str, Expected]:
        lse = self._q.new_empty(self._q.shape[:2])
        out = lse.new_empty(*lse.shape, self._v.shape[2])
        out_rounded, lse_rounded = (torch.empty_like(tensor, dtype=torch.float64) for tensor in (out, lse))
        shares = out_rounded.new_zeros(())
        for block in blocks(self._q, self._k, self._positions, self._band, self._scoring):
            p, v = block.p, self._v[block.keys]
            logit, growth, underflow = self._losses(block, _squared(self._q[block.rows]), _squared(self._k[block.keys]))
            out[block.rows] = p @ v
            dropped = dropped_squared(p, v, self._rounding)
            out_rounded[block.rows] = rounded = underflow.addcmul(_squared_scores(p), growth) @ _squared(v) + dropped
            shares += (dropped / (rounded + _squared(out[block.rows]))).nan_to_num_(0).sum()
            lse[block.rows] = block.lse
            lse_rounded[block.rows] = logit.mul_(p).sum(-1) + (p.sum(-1) if block.sink is None else 1)
        like, terms = self._like_q, self._rounding.terms
        lse, lse_rounded = (unfold(tensor, like).squeeze(3).mT for tensor in (lse, lse_rounded))
        expected = self._expected(unfold(out, like), unfold(out_rounded, like), terms)
        # What is dropped errs in one direction.
        drift = expected.drift + self._rounding.unit * math.sqrt(float(shares) / out.numel())
        return {
            "out": replace(expected, drift=drift),
            "lse": self._expected(lse, lse_rounded, terms, products=like.shape[3]),
        }

    def gradients(self, grad_out: Tensor) -> dict[str, Expected]:
        scoring, folded_g = self._scoring, fold(grad_out, self._like_k.shape[2])
        c, shared = scoring.scale, self._shared_gradients(grad_out)
        dq, dk_shift = torch.zeros_like(self._q), torch.zeros_like(self._k)
        dq_rounded, dk_rounded, dv_rounded = (torch.zeros_like(x, dtype=torch.float64) for x in (dq, self._k, self._v))
        group = self._like_q.shape[2] // self._like_k.shape[2]
        dk_parts, dv_parts = (tensor.new_zeros(group, *tensor.shape) for tensor in (self._k, self._v))
        for block in blocks(self._q, self._k, self._positions, self._band, scoring):
            rows, keys, p = block.rows, block.keys, block.p
            q, g, k, v = self._q[rows], folded_g[rows], self._k[keys], self._v[keys]
            out = p @ v
            delta = (g * out).sum(-1, keepdim=True)
            q_squared, g_squared, k_squared, v_squared, delta_squared = map(_squared, (q, g, k, v, delta))
            logit, growth, underflow = self._losses(block, q_squared, k_squared)
            p_squared, dp = _squared_scores(p), g @ v.mT
            p_rounded = underflow.addcmul(p_squared, growth)
            out_rounded = p_rounded @ v_squared + dropped_squared(p, v, self._rounding)
            apart = (g_squared * out_rounded).sum(-1, keepdim=True)
            together = _squared_scores(dp).mul_(p_rounded).sum(-1, keepdim=True)
            inherited = (g_squared * (_squared(out) + self._underflow)).sum(-1, keepdim=True)
            inherited += apart.maximum(together)

            ds = dp.sub_(delta).mul_(p)
            block.add_to_keys(dv_parts, _by_head(p, group).mT @ _by_head(g, group))
            block.add_to_keys(dv_rounded, p_rounded.mT @ g_squared)
            if block.sink is not None and block.p_sink is not None:
                lost = 1 + _squared(block.sink) + (p * logit).sum(-1, keepdim=True)
                rounded = (1 + self._rounding.ratio**2 * lost) * delta_squared + inherited
                shared["dsinks"].add(block, -block.p_sink * delta, _squared(block.p_sink) * rounded)
            if "dbias" in shared:
                # δ's error is the same for all of a row's keys, so it adds up where they share the bias.
                weights = p if shared["dbias"].value.shape[3] == 1 else p_squared
                rounded = (self._rounding.ratio**2 * g_squared @ v_squared.mT).mul_(p_squared).add_(underflow)
                rounded += weights * (self._rounding.ratio**2 * delta_squared + inherited)
                shared["dbias"].add(block, ds, rounded.addcmul_(_squared_scores(ds), growth))
            through_cap = None
            if block.tanh is not None:
                through_cap, slope = _squared_scores(ds, c**2) * self._slope_loss(block, logit), 1 - block.tanh.square()
                ds, p = ds * slope, p * slope
                p_squared = _squared_scores(p)
            dq[rows] = c * (ds @ k)
            block.add_to_keys(dk_parts, c * (_by_head(ds, group).mT @ _by_head(q, group)))

            ratio, unit = (c * self._rounding.ratio) ** 2, (c * self._rounding.unit) ** 2
            noise = torch.baddbmm(ratio * delta_squared + unit * inherited, ratio * g_squared, v_squared.mT)
            ds_rounded = _squared_scores(ds, c**2).mul_(growth).addcmul_(p_squared, noise)
            ds_rounded.add_(underflow, alpha=max(c**2, 1))
            if through_cap is not None:
                ds_rounded += through_cap
            dq_rounded[rows] = ds_rounded @ k_squared + c**2 * (inherited + delta_squared) * _squared(p @ k)
            block.add_to_keys(dk_rounded, ds_rounded.mT @ q_squared + p_squared.mT @ (c**2 * inherited * q_squared))
            block.add_to_keys(dk_shift, c * (p.mT @ (delta * q)))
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
        results = {
            "dq": self._expected(unfold(dq, like_q), unfold(dq_rounded, like_q), self._rounding.terms),
            "dk": self._expected(unfold(dk, like_k), unfold(dk_rounded, like_k), terms, products=readers),
            "dv": self._expected(unfold(dv, like_k), unfold(dv_rounded, like_k), terms, products=readers),
        }
        rows_in_all = math.prod(like_q.shape[:3])
        for name, gradient in shared.items():
            # The sum over a row's keys is among the `terms` already.
            sharing, shape = rows_in_all // math.prod(gradient.value.shape[:3]), self._args[name[1:]].shape
            longest = max(sharing, self._rounding.terms)
            results[name] = self._expected(gradient.value.view(shape), gradient.rounded.view(shape), longest)
        return results

    def _shared_gradients(self, grad_out: Tensor) -> dict[str, _SharedGradient]:
        tensors = {"dsinks": self._scoring.sinks, "dbias": self._scoring.bias}
        trained = {name: x for name, x in tensors.items() if x is not None and x.is_floating_point()}
        alike = bool(trained) and _any_repeats((grad_out,))
        return {name: _SharedGradient(tensor, grad_out.dtype, alike) for name, tensor in trained.items()}

    def _slope_loss(self, block: Block, logit: Tensor) -> Tensor:
        """The squared error of 1 − T² in roundoffs. T errs as the logit does, over the cap, and L² − 1 holds τ."""
        assert block.tanh is not None
        assert self._scoring.softcap is not None
        of_tanh = _squared_scores(block.tanh, (2 * self._rounding.ratio / self._scoring.softcap) ** 2).mul_(logit)
        return of_tanh.add_((_EXPONENTIAL_TANH / self._rounding.unit) ** 2)
