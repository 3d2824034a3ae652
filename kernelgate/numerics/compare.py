"""Measures a result against its reference: the strict rule, and the loose one. See docs/tolerances.md."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8
from kernelgate.numerics import fetching
from kernelgate.records import HUGE, Measure
from kernelgate.suite.tolerances import Limits

# The mean square of the relative error of rounding, in roundoffs, for values that are spread over whole binades.
_USUAL_SQUARE = 1 / (8 * math.log(2))

Screening = Callable[[], list[Measure] | None]
"""Gives the measures of a result that passes, or None if only the full rule can tell."""


@dataclass
class Comparison:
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
    """The elements that the averages cover."""

    @property
    def passed(self) -> bool:
        return not self.misplaced and all(measure.share <= 1 for measure in self.measures)


class _Figures(NamedTuple):
    """Of one result, with z its errors in roundoffs, and w its values as shares of their magnitudes."""

    least_magnitude: float
    most_magnitude: float
    least_z: float
    most_z: float
    unmasked: float
    norm_z: float = 0.0
    sum_zw: float = 0.0
    norm_w: float = 0.0


def strict(name: str, actual: Tensor, expected: Expected, limits: Limits, ordinary: bool) -> Comparison:
    """`actual` is the part that `expected` covers. `rms` and `bias` apply to ordinary cases alone."""
    rounding, reference, magnitude = _yardsticks(actual, expected)
    (error, misplaced), finite = _error(actual, reference), reference.isfinite()
    z, scale, found = _measured(error, reference.where(finite, 0), magnitude.where(finite, 0), rounding, ordinary)
    figures, drift = _Figures(*found.tolist()), expected.drift / rounding.unit
    if not 0 <= figures.least_magnitude <= figures.most_magnitude < math.inf:
        raise ValueError(f"the reference gave {name} a magnitude that is NaN, infinite or negative")
    largest, *averages = _measures(name, figures, limits, drift, ordinary)
    if figures.norm_w and any(average.share > 1 for average in averages):
        # Values that lie within a step of each other round alike, so that even the nearest results may fail.
        (rms, bias), root = averages, math.sqrt(figures.unmasked)
        own_norm, own_lean = _rounded_once(reference, actual.dtype, scale, rounding)
        unusual = math.sqrt(max(own_norm**2 - _USUAL_SQUARE * figures.norm_w**2, 0)) / root
        own_bias = own_lean * math.copysign(1, figures.sum_zw) / (root * figures.norm_w)
        averages = [
            replace(rms, slack=max(rms.slack, math.hypot(rms.limit, drift, unusual) - rms.limit)),
            replace(bias, slack=max(bias.slack, own_bias + drift)),
        ]
    comparison = _comparison(actual, reference, _share(z, limits["max"] + drift), [largest, *averages], misplaced)
    if not comparison.passed:
        comparison.allowed, comparison.count = (limits["max"] + drift) * rounding.unit * scale, int(figures.unmasked)
    return comparison


def screen(name: str, actual: Tensor, expected: Expected, limits: Limits, ordinary: bool) -> Screening:
    """A short cut past `strict`, most of whose passes allow for NaN, ±∞ and the ends of a range. It doesn't wait."""
    if is_float8(actual.dtype):
        return lambda: None
    rounding, reference, magnitude = _yardsticks(actual, expected)
    found = fetching.start(_measured(actual - reference.double(), reference, magnitude, rounding, ordinary)[2])

    def measures_if_passed() -> list[Measure] | None:
        figures = _Figures(*found())
        if not all(map(math.isfinite, figures)) or figures.least_magnitude < 0:
            return None
        measures = _measures(name, figures, limits, expected.drift / rounding.unit, ordinary)
        return measures if all(measure.share <= 1 for measure in measures) else None

    return measures_if_passed


def loose(name: str, actual: Tensor, reference: Tensor, limits: Limits) -> Comparison:
    """`allclose`, with the error given as a share of atol + rtol·|reference|."""
    error, misplaced = _error(actual, reference)
    allowed = limits["atol"] + limits["rtol"] * reference.double().abs().nan_to_num(0, 0, 0)
    excess = _share(error, allowed)
    measure = Measure(name, "loose", _bounded(float(largest_of(excess))), 1.0)
    return replace(_comparison(actual, reference, excess, [measure], misplaced), allowed=allowed)


def coarse(name: str, actual: Tensor, expected: Expected, limits: Limits) -> Comparison:
    """The whole error within `rtol` of the whole magnitude: enough to time a peer that is known to be less precise."""
    reference = expected.value.to(actual.device)
    error, misplaced = _error(actual, reference)
    allowed = limits["rtol"] * float(expected.magnitude.to(actual.device).where(reference.isfinite(), 0).norm())
    measure = Measure(name, "loose", _bounded(float(_share(error.norm(), allowed))), 1.0)
    return _comparison(actual, reference, _share(error, allowed), [measure], misplaced)


def largest_of(errors: Tensor) -> Tensor:
    """0 if there are none."""
    return _extremes(errors)[1]


def bits(tensor: Tensor) -> Tensor:
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """Elementwise, so that a NaN equals itself and 0 differs from −0."""
    return bits(first) == bits(second)


def other_bits(first: Tensor, second: Tensor) -> Tensor:
    return bits(first) != bits(second)


def same_values(first: Tensor, second: Tensor) -> Tensor:
    """As `same_bits`, for tensors whose dtypes may differ. All NaN are alike."""
    if not first.is_floating_point() and not second.is_floating_point():
        return first.long() == second.long()
    first, second = first.double(), second.double()
    return same_bits(first, second) | (first.isnan() & second.isnan())


def _yardsticks(actual: Tensor, expected: Expected) -> tuple[Rounding, Tensor, Tensor]:
    reference = expected.value.to(actual.device)
    magnitude = expected.magnitude.to(actual.device, torch.float64).expand(reference.shape)
    return Rounding(expected.precision or actual.dtype, expected.terms), reference, magnitude


def _measured(
    error: Tensor, value: Tensor, magnitude: Tensor, rounding: Rounding, ordinary: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """z, the magnitudes with their floor, and the `_Figures`."""
    scale = magnitude + rounding.floor
    z = error / (rounding.unit * scale)
    # Masked entries are exact in any kernel, and would dilute the averages.
    figures = [*_extremes(magnitude), *_extremes(z), torch.linalg.vector_norm(magnitude, ord=0)]
    if ordinary:
        # Values that underflow are all drawn toward zero, which is no fault.
        w = value * (value.abs() >= rounding.floor) / scale
        figures += [torch.linalg.vector_norm(z), (z * w).sum(), torch.linalg.vector_norm(w)]
    return z, scale, torch.stack(figures)


def _measures(name: str, figures: _Figures, limits: Limits, drift: float, ordinary: bool) -> list[Measure]:
    largest = Measure(name, "max", _bounded(max(abs(figures.least_z), abs(figures.most_z))), limits["max"], drift)
    if not (ordinary and figures.unmasked):
        return [largest]
    root = math.sqrt(figures.unmasked)
    rms_slack = 2 / root + math.hypot(limits["rms"], drift) - limits["rms"] if drift else 2 / root
    slope = figures.sum_zw / (root * figures.norm_w) if figures.norm_w else 0.0
    return [
        largest,
        Measure(name, "rms", _bounded(figures.norm_z / root), limits["rms"], rms_slack),
        Measure(name, "bias", _bounded(abs(slope)), limits["bias"], 2 / root + drift),
    ]


def _rounded_once(reference: Tensor, dtype: torch.dtype, scale: Tensor, rounding: Rounding) -> list[float]:
    """The norm of z and the sum of z·w for the nearest values of `dtype`, without those beyond its normal range."""
    z = (reference.to(dtype).double() - reference) / (rounding.unit * scale)
    normal = (reference.abs() >= rounding.floor) & (reference.abs() <= torch.finfo(dtype).max)
    return torch.stack([z.where(normal, 0).norm(), (z * reference / scale).where(normal, 0).sum()]).tolist()


def _error(actual: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """The difference where both are finite, and where NaN or ±∞ is out of place."""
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
