"""Compares one result with what is expected of it, by the rule for its kind."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.expected import Expected, Format, Rounding, coarsest, is_float8, is_inexact
from kernelgate.numerics import compare, discrete, locate
from kernelgate.spec import Output
from kernelgate.suite.tolerances import Limits

# Each product in TF32 falls short by two thirds of a roundoff, and a backward pass has several in a row.
_TF32_DRIFT = 3 * Rounding("tf32").unit

Rule = Callable[[str, Tensor, Expected, Limits], compare.Comparison]
"""Compares a named floating-point result with its expected value, as `compare.strict` does."""


def declared_format(result: Output, inputs: torch.dtype) -> Format | None:
    """Returns the format whose rounding `result` is declared to carry, when the dtype under test is `inputs`."""
    if result.precision == "inputs":
        return inputs if inputs.itemsize < 4 else None
    return result.precision


def with_precision(expected: Expected, declared: Format | None, stored: torch.dtype, inputs: torch.dtype) -> Expected:
    """Returns `expected` in the unit that its errors are measured in.

    Args:
        expected: the reference's answer.
        declared: the result's `declared_format`.
        stored: the result's dtype.
        inputs: the dtype under test.
    """
    if is_float8(stored):
        # Only the last rounding is as coarse as FP8. What cancelled before it was rounded more finely.
        share = Rounding(declared or inputs, expected.terms).unit / Rounding(stored).unit
        magnitude = expected.value.double().abs().maximum(share * expected.magnitude.double())
        return dataclasses.replace(expected, magnitude=magnitude, precision=None, floor=share * expected.floor)
    inside = expected.precision or (torch.float64 if inputs == torch.float64 else torch.float32)
    drift = expected.drift + (_TF32_DRIFT if declared == "tf32" else 0)
    return dataclasses.replace(expected, precision=coarsest([stored, inside, declared or inside]), drift=drift)


def as_real(expected: Expected) -> Expected:
    """Returns `expected` with a last axis for the two parts of a complex value, which share their magnitude."""
    if not expected.value.is_complex():
        return expected
    value, kept = torch.view_as_real(expected.value.resolve_conj()), expected.kept
    magnitude = expected.magnitude.abs().expand(expected.value.shape)[..., None].expand(value.shape)
    # One part may be finite where the other isn't.
    magnitude = magnitude.where(magnitude.isfinite(), value.abs())
    return dataclasses.replace(
        expected, value=value, magnitude=magnitude, kept=None if kept is None else kept[..., None]
    )


def stray_writes(name: str, result: Output, actual: Tensor, expected: Expected) -> str:
    """Says where an updated input `actual` differs from what `expected` keeps, or nothing if it doesn't."""
    if expected.kept is None:
        return ""
    same = compare.same_values(covered(actual, expected), expected.value.to(actual.device))
    if not (changed := expected.kept.to(actual.device) & ~same).any():
        return ""
    where = locate.whereabouts(axes_of(result, actual, expected), changed)
    return f"{name} was changed where the reference leaves it alone: {where}"


def axes_of(result: Output, actual: Tensor, expected: Expected) -> list[locate.Axis]:
    """Returns the axes of the part of `actual` that `expected` covers, with the names that `result` gives them."""
    return locate.axes_of(
        result.axes, actual.shape, expected.sample, expected.coordinates() if expected.coordinates else {}
    )


def compare_result(
    rule: Rule, name: str, result: Output, actual: Tensor, expected: Expected, limits: Limits
) -> compare.Comparison:
    """Compares the part of `actual` that `expected` covers: by `rule`, or as `result` says if it holds integers."""
    part = covered(actual, expected)
    if expected.kept is not None:
        magnitude = expected.magnitude.to(actual.device).where(~expected.kept.to(actual.device), 0)
        expected = dataclasses.replace(expected, magnitude=magnitude)
    if actual.is_complex():
        expected = dataclasses.replace(expected, value=expected.value.to(torch.complex128))
        return rule(name, torch.view_as_real(part.resolve_conj()), as_real(expected), limits)
    if actual.is_floating_point():
        return rule(name, part, expected, limits)
    if result.choice:
        return discrete.chosen(name, part, expected, limits, result.choice)
    return discrete.exact(name, part, expected, limits)


def blind_share(expected: Expected, ordinary: bool) -> float:
    """Returns the share of a result in which an error of 10% would pass, with magnitudes and unit as `expected`.

    That is 10% of the element, or of a typical one if that is larger. Results that are zero but for rounding don't
    count, nor FP8's own coarseness. If the errors are `ordinary`, `rms` sees smaller ones than `max` does.
    """
    if not is_inexact(expected.value.dtype) or expected.precision is None:
        return 0.0
    if (unit := Rounding(expected.precision, expected.terms).unit) > 2**-8:
        return 0.0
    # A stride that is prime to the usual sizes visits every row and column.
    every = slice(None, None, 1 if expected.value.numel() < 2**14 else 7 if expected.value.numel() < 2**19 else 211)
    size = expected.value.flatten()[every].abs()
    roundoff = unit * expected.magnitude.expand(expected.value.shape).flatten()[every]
    counted = size.isfinite() & (size > roundoff * max(2**-20, 2**-50 / unit))
    if not counted.any():
        return 0.0
    size, roundoff = size[counted], roundoff[counted]
    return float(((1.2 if ordinary else 4) * roundoff > 0.1 * size.clamp(min=size.quantile(0.9) / 1.6)).double().mean())


def is_spoilt_outside_sample(actual: Tensor, expected: Expected) -> bool:
    """Whether `expected` is a sample, and `actual` holds NaN, or an infinity although the sample holds none."""
    if not (expected.sample and actual.numel() and actual.is_floating_point()):
        return False
    whole = actual.half() if is_float8(actual.dtype) else actual
    extremes = torch.stack([whole.amin(), whole.amax()]).cpu()
    return bool(extremes.isnan().any() or (extremes.isinf().any() and not expected.value.isinf().any()))


def covered(actual: Tensor, expected: Expected) -> Tensor:
    """Returns the part of the result `actual` that `expected` covers."""
    if expected.sample is None:
        return actual
    return (
        expected.sample.take(compare.bits(actual)).view(actual.dtype)
        if is_float8(actual.dtype)
        else expected.sample.take(actual)
    )
