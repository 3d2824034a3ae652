"""Measures a result against its reference: the strict rule, and the loose one. See docs/tolerances.md."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8
from kernelgate.records import HUGE, Measure
from kernelgate.suite.tolerances import Limits

# The mean square of the relative error of rounding, in roundoffs, for values that are spread over whole binades.
_USUAL_SQUARE = 1 / (8 * math.log(2))


@dataclass
class Comparison:
    """The outcome of comparing one result with its reference."""

    actual: Tensor
    reference: Tensor
    excess: Tensor
    """Each element's error as a share of the limit on one element. Infinite where NaN or ±∞ is out of place."""
    measures: list[Measure] = field(default_factory=list)
    misplaced: str = ""
    """Says what is wrong whatever the limits, such as NaN or ±∞ out of place."""
    allowed: Tensor | None = None
    """The error that each element may have, unless that depends on the others."""
    count: int = 0
    """The number of elements that the averages cover."""

    @property
    def passed(self) -> bool:
        """Whether nothing is misplaced, and each measure is within its limit."""
        return not self.misplaced and all(measure.share <= 1 for measure in self.measures)


def strict(name: str, actual: Tensor, expected: Expected, limits: Limits, ordinary: bool) -> Comparison:
    """Measures each error in roundoffs of its magnitude, and holds it to the limits.

    Args:
        name: the result's name.
        actual: the part of the result that `expected` covers.
        expected: the true values and their magnitudes.
        limits: `max`, `rms` and `bias`.
        ordinary: whether `rms` and `bias` apply.
    """
    rounding = Rounding(expected.precision or actual.dtype, expected.terms)
    reference, drift = expected.value.to(actual.device), expected.drift / rounding.unit
    finite = reference.isfinite()
    magnitude = expected.magnitude.to(actual.device, torch.float64).expand(reference.shape).where(finite, 0)
    (error, misplaced), scale = _error(actual, reference), magnitude + rounding.floor
    z = error / (rounding.unit * scale)
    # Masked elements, whose magnitude is 0, are exact in any kernel. They would dilute the averages.
    figures = [*_extremes(magnitude), magnitude.count_nonzero(), largest_of(z.abs())]
    least, most, unmasked, largest = torch.stack(figures).tolist()
    if not 0 <= least <= most < math.inf:
        raise ValueError(f"the reference gave {name} a magnitude that is NaN, infinite or negative")
    measures = [Measure(name, "max", _bounded(largest), limits["max"], drift)]
    if ordinary and unmasked:
        # Values that underflow are all drawn toward zero, which is no fault.
        w = reference.where(finite & (reference.abs() >= rounding.floor), 0) / scale
        norm_z, sum_zw, norm_w = torch.stack([z.norm(), (z * w).sum(), w.norm()]).tolist()
        root = math.sqrt(unmasked)
        slope = sum_zw / (root * norm_w) if norm_w else 0.0
        rms_slack = 2 / root + (math.hypot(limits["rms"], drift) - limits["rms"])
        rms = Measure(name, "rms", _bounded(norm_z / root), limits["rms"], rms_slack)
        bias = Measure(name, "bias", _bounded(abs(slope)), limits["bias"], 2 / root + drift)
        if norm_w and max(rms.share, bias.share) > 1:
            # Values that lie within a step of each other round alike, so that even the nearest results may fail.
            own_norm, own_lean = _rounded_once(reference, actual.dtype, scale, rounding)
            unusual = math.sqrt(max(own_norm**2 - _USUAL_SQUARE * norm_w**2, 0)) / root
            own_bias = own_lean * math.copysign(1, sum_zw) / (root * norm_w)
            rms = replace(rms, slack=max(rms.slack, math.hypot(rms.limit, drift, unusual) - rms.limit))
            bias = replace(bias, slack=max(bias.slack, own_bias + drift))
        measures += [rms, bias]
    comparison = _comparison(actual, reference, _share(z, limits["max"] + drift), measures, misplaced)
    if not comparison.passed:
        comparison.allowed, comparison.count = (limits["max"] + drift) * rounding.unit * scale, int(unmasked)
    return comparison


def loose(name: str, actual: Tensor, reference: Tensor, limits: Limits) -> Comparison:
    """Compares `actual` with `reference` as `allclose` does. Errors are shares of atol + rtol·|reference|."""
    error, misplaced = _error(actual, reference)
    allowed = limits["atol"] + limits["rtol"] * reference.double().abs().nan_to_num(0, 0, 0)
    excess = _share(error, allowed)
    measure = Measure(name, "loose", _bounded(float(largest_of(excess))), 1.0)
    return replace(_comparison(actual, reference, excess, [measure], misplaced), allowed=allowed)


def coarse(name: str, actual: Tensor, expected: Expected, limits: Limits) -> Comparison:
    """Holds the norm of `actual`'s error to `rtol` times that of the magnitudes. This finds only gross faults."""
    reference = expected.value.to(actual.device)
    error, misplaced = _error(actual, reference)
    allowed = limits["rtol"] * float(expected.magnitude.to(actual.device).where(reference.isfinite(), 0).norm())
    measure = Measure(name, "loose", _bounded(float(_share(error.norm(), allowed))), 1.0)
    return _comparison(actual, reference, _share(error, allowed), [measure], misplaced)


def largest_of(errors: Tensor) -> Tensor:
    """Returns the largest of `errors`, or 0 if there are none."""
    return _extremes(errors)[1]


def bits(tensor: Tensor) -> Tensor:
    """Returns a view of `tensor` as integers of the same width."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """Returns where `first` and `second` have the same bits: a NaN equals itself, and 0 differs from −0."""
    return bits(first) == bits(second)


def other_bits(first: Tensor, second: Tensor) -> Tensor:
    """Returns where the bits of `first` and `second` differ."""
    return bits(first) != bits(second)


def same_values(first: Tensor, second: Tensor) -> Tensor:
    """Does what `same_bits` does for a `first` and `second` whose dtypes may differ. All NaN are alike."""
    if not first.is_floating_point() and not second.is_floating_point():
        return first.long() == second.long()
    first, second = first.double(), second.double()
    return same_bits(first, second) | (first.isnan() & second.isnan())


def _rounded_once(reference: Tensor, dtype: torch.dtype, scale: Tensor, rounding: Rounding) -> list[float]:
    """Returns ‖z‖ and Σ z·w for the reference rounded to `dtype`, without the values beyond its normal range."""
    z = (reference.to(dtype).double() - reference) / (rounding.unit * scale)
    normal = (reference.abs() >= rounding.floor) & (reference.abs() <= torch.finfo(dtype).max)
    return torch.stack([z.where(normal, 0).norm(), (z * reference / scale).where(normal, 0).sum()]).tolist()


def _error(actual: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the difference where both are finite, and a mask of where NaN or ±∞ is out of place."""
    got, want = actual.double(), reference.double()
    if is_float8(actual.dtype):
        # Beyond the range, a GPU's cast saturates, where PyTorch's gives NaN or infinity.
        largest = torch.finfo(actual.dtype).max
        overflowed = got.isnan() | (got * want.sign() >= largest)
        got = torch.where(overflowed & (want.abs() > largest), want, got)
    elif actual.is_floating_point():
        # A value at the edge of the dtype's range may round to infinity, and one beyond it must.
        largest = torch.finfo(actual.dtype).max
        toward = want * got.sign()
        overflowed = got.isinf() & want.isfinite() & (toward > largest / 2)
        got = torch.where(overflowed, got.sign() * toward.clamp(min=largest), got)
    both_finite = got.isfinite() & want.isfinite()
    agree = both_finite | (got == want) | (got.isnan() & want.isnan())
    return (got - want).where(both_finite, 0), ~agree


def _comparison(
    actual: Tensor, reference: Tensor, excess: Tensor, measures: list[Measure], misplaced: Tensor
) -> Comparison:
    if not bool(misplaced.any()):
        return Comparison(actual, reference, excess, measures)
    wide = actual.double()
    kinds = {"NaN": wide.isnan(), "infinite": wide.isinf(), "finite": wide.isfinite()}
    counts = {kind: int((where & misplaced).sum()) for kind, where in kinds.items()}
    text = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    excess = excess.masked_fill(misplaced, math.inf)
    return Comparison(actual, reference, excess, measures, f"{text} where the reference is not")


def _share(error: Tensor, allowed: Tensor | float) -> Tensor:
    return (error.abs() / allowed).where(error != 0, 0)


def _extremes(values: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.aminmax()) if values.numel() else (values.new_zeros(()),) * 2


def _bounded(value: float) -> float:
    return value if value < HUGE else HUGE
