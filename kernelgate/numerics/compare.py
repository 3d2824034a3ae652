"""Measures a result against its reference: the strict rule, and the loose one. See docs/tolerances.md."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8, is_inexact
from kernelgate.records import HUGE, Measure
from kernelgate.suite.tolerances import Limits

# The mean square of the relative error of rounding, in roundoffs, for values that are spread over whole binades.
_USUAL_SQUARE = 1 / (8 * math.log(2))


@dataclass
class Comparison:
    """The outcome of comparing one result with its reference.

    Args:
        actual: the result.
        reference: what it should be.
        find_excess: returns `excess`, which only a failure needs.
        measures: its errors, with their limits.
        misplaced: says what is wrong whatever the limits, such as NaN or ±∞ out of place.
        find_allowed: returns the error that each element may have, unless that depends on the others.
        count: the number of elements that the averages cover.
    """

    actual: Tensor
    reference: Tensor
    find_excess: Callable[[], Tensor]
    measures: list[Measure] = field(default_factory=list)
    misplaced: str = ""
    find_allowed: Callable[[], Tensor] | None = None
    count: int = 0

    @functools.cached_property
    def excess(self) -> Tensor:
        """Each element's error as a share of the limit on one element. Infinite where NaN or ±∞ is out of place."""
        return self.find_excess()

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
    magnitude, floor = expected.magnitude.to(actual.device).expand(reference.shape), rounding.floor + expected.floor
    blocks = zip(*(x.flatten().split(block_of(actual)) for x in (actual, reference, magnitude)), strict=True)
    figures = torch.stack([_figures(got, want, size, rounding, floor, ordinary) for got, want, size in blocks])
    least, most, largest = figures[:, 0].min().item(), *figures[:, 1:3].amax(0).tolist()
    spoilt, unmasked, *sums = figures[:, 3:].sum(0).tolist()
    if not 0 <= least <= most < math.inf:
        raise ValueError(f"the reference gave {name} a magnitude that is NaN, infinite or negative")
    measures = [Measure(name, "max", _bounded(largest), limits["max"], drift)]
    if ordinary and unmasked:
        norm_z, sum_zw, norm_w, root = math.sqrt(sums[0]), sums[1], math.sqrt(sums[2]), math.sqrt(unmasked)
        slope = sum_zw / (root * norm_w) if norm_w else 0.0
        rms_slack = 2 / root + (math.hypot(limits["rms"], drift) - limits["rms"])
        rms = Measure(name, "rms", _bounded(norm_z / root), limits["rms"], rms_slack)
        bias = Measure(name, "bias", _bounded(abs(slope)), limits["bias"], 2 / root + drift)
        if norm_w and max(rms.share, bias.share) > 1:
            # Values that lie within a step of each other round alike, so that even the nearest results may fail.
            own_norm, own_lean = _rounded_once(reference, actual.dtype, _scale(reference, magnitude, floor), rounding)
            unusual = math.sqrt(max(own_norm**2 - _USUAL_SQUARE * norm_w**2, 0)) / root
            own_bias = own_lean * math.copysign(1, sum_zw) / (root * norm_w)
            rms = replace(rms, slack=max(rms.slack, math.hypot(rms.limit, drift, unusual) - rms.limit))
            bias = replace(bias, slack=max(bias.slack, own_bias + drift))
        measures += [rms, bias]

    def allowed() -> Tensor:
        return (limits["max"] + drift) * rounding.unit * _scale(reference, magnitude, floor)

    return _comparison(actual, reference, allowed, measures, bool(spoilt), int(unmasked))


def block_of(tensor: Tensor) -> int:
    """Returns how many elements of `tensor` to work on at once: on a CPU, as many as stay in its cache."""
    return 2**26 if tensor.is_cuda else 2**16


def _figures(
    actual: Tensor, reference: Tensor, magnitude: Tensor, rounding: Rounding, floor: float, ordinary: bool
) -> Tensor:
    """Returns the least and most M and the most |z|; how many are misplaced and unmasked; Σz², Σz·w and Σw²."""
    reference, magnitude = reference.double(), magnitude.double()
    error = actual.double() - reference
    misplaced = error.new_zeros(())
    if is_float8(actual.dtype) or not error.sum().isfinite():
        (error, where), finite = _error(actual, reference), reference.isfinite()
        misplaced, reference, magnitude = where.sum(), reference.where(finite, 0), magnitude.where(finite, 0)
    scale = magnitude + floor
    z = error.div_(scale).div_(rounding.unit)
    # Masked elements, whose magnitude is 0, are exact in any kernel. They would dilute the averages.
    figures = [*_extremes(magnitude), largest_of(z.abs()), misplaced, magnitude.count_nonzero()]
    if ordinary:
        # Values that underflow are all drawn toward zero, which is no fault.
        w = torch.hardshrink(reference, rounding.floor).div_(scale)
        figures += [z @ z, z @ w, w @ w]
    return torch.stack(figures)


def _scale(reference: Tensor, magnitude: Tensor, floor: float) -> Tensor:
    return magnitude.double().where(reference.isfinite(), 0) + floor


def loose(name: str, actual: Tensor, reference: Tensor, limits: Limits) -> Comparison:
    """Compares `actual` with `reference` as `allclose` does. Errors are shares of atol + rtol·|reference|."""
    error, misplaced = _error(actual, reference)
    allowed = limits["atol"] + limits["rtol"] * reference.double().abs().nan_to_num(0, 0, 0)
    measure = Measure(name, "loose", _bounded(float(largest_of(_share(error, allowed)))), 1.0)
    return _comparison(actual, reference, lambda: allowed, [measure], bool(misplaced.any()))


def coarse(name: str, actual: Tensor, expected: Expected, limits: Limits) -> Comparison:
    """Holds the norm of `actual`'s error to `rtol` times that of the magnitudes. This finds only gross faults."""
    reference = expected.value.to(actual.device)
    error, misplaced = _error(actual, reference)
    allowed = limits["rtol"] * float(expected.magnitude.to(actual.device).where(reference.isfinite(), 0).norm())
    measure = Measure(name, "loose", _bounded(float(_share(error.norm(), allowed))), 1.0)
    comparison = _comparison(actual, reference, lambda: torch.tensor(allowed), [measure], bool(misplaced.any()))
    return replace(comparison, find_allowed=None)


def largest_of(errors: Tensor) -> Tensor:
    """Returns the largest of `errors`, or 0 if there are none."""
    return _extremes(errors)[1]


def bits(tensor: Tensor) -> Tensor:
    """Returns a view of `tensor` as integers of the same width. complex128 gets a last axis for its two parts."""
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def same_bits(first: Tensor, second: Tensor) -> Tensor:
    """Returns where `first` and `second` have the same bits: a NaN equals itself, and 0 differs from −0."""
    same = bits(first) == bits(second)
    return same.all(-1) if first.dtype == torch.complex128 else same


def other_bits(first: Tensor, second: Tensor) -> Tensor:
    """Returns where the bits of `first` and `second` differ."""
    return ~same_bits(first, second)


def same_values(first: Tensor, second: Tensor) -> Tensor:
    """Does what `same_bits` does for a `first` and `second` whose dtypes may differ. All NaN are alike."""
    if not is_inexact(first.dtype) and not is_inexact(second.dtype):
        return first.long() == second.long()
    dtype = torch.complex128 if first.is_complex() else torch.float64
    first, second = first.to(dtype), second.to(dtype)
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
    actual: Tensor,
    reference: Tensor,
    allowed: Callable[[], Tensor],
    measures: list[Measure],
    spoilt: bool,
    count: int = 0,
) -> Comparison:
    """`spoilt` says whether NaN or ±∞ is out of place anywhere."""

    def excess() -> Tensor:
        error, misplaced = _error(actual, reference)
        return _share(error, allowed()).masked_fill(misplaced, math.inf)

    text = ""
    if spoilt:
        wide, misplaced = actual.double(), _error(actual, reference)[1]
        kinds = {"NaN": wide.isnan(), "infinite": wide.isinf(), "finite": wide.isfinite()}
        counts = {kind: int((where & misplaced).sum()) for kind, where in kinds.items()}
        text = (
            " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count) + " where the reference is not"
        )
    return Comparison(actual, reference, excess, measures, text, allowed, count)


def _share(error: Tensor, allowed: Tensor | float) -> Tensor:
    return (error.abs() / allowed).where(error != 0, 0)


def _extremes(values: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.aminmax()) if values.numel() else (values.new_zeros(()),) * 2


def _bounded(value: float) -> float:
    return value if value < HUGE else HUGE
