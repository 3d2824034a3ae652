"""Compares one result with what is expected of it, by the rule for its kind."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8
from kernelgate.numerics import compare, discrete, locate
from kernelgate.spec import Output
from kernelgate.suite.tolerances import Limits

Rule = Callable[[str, Tensor, Expected, Limits], compare.Comparison]
"""Compares a named floating-point result with its expected value, as `compare.strict` does."""


def with_precision(expected: Expected, result: Output, stored: torch.dtype, inputs: torch.dtype) -> Expected:
    """Returns `expected` in the unit that its errors are measured in.

    Args:
        expected: the reference's answer.
        result: the declaration, which may name a coarser precision.
        stored: the result's dtype.
        inputs: the dtype under test.
    """
    declared = inputs if isinstance(result.precision, str) else result.precision
    if is_float8(stored):
        # Only the last rounding is as coarse as FP8. What cancelled before it was rounded more finely.
        share = Rounding(declared or inputs, expected.terms).unit / Rounding(stored).unit
        magnitude = expected.value.double().abs().maximum(share * expected.magnitude.double())
        return dataclasses.replace(expected, magnitude=magnitude)
    if declared is None or Rounding(declared).unit <= Rounding(stored).unit:
        return expected
    return dataclasses.replace(expected, precision=declared)


def stray_writes(name: str, result: Output, actual: Tensor, expected: Expected) -> str:
    """Says where an updated input `actual` differs from what `expected` keeps, or nothing if it doesn't."""
    if expected.kept is None:
        return ""
    same = compare.same_values(_covered(actual, expected), expected.value.to(actual.device))
    if not (changed := expected.kept.to(actual.device) & ~same).any():
        return ""
    where = locate.whereabouts(locate.axes_of(result.axes, actual.shape, expected.sample), changed)
    return f"{name} was changed where the reference leaves it alone: {where}"


def compare_result(
    rule: Rule, name: str, result: Output, actual: Tensor, expected: Expected, limits: Limits
) -> compare.Comparison:
    """Compares the part of `actual` that `expected` covers: by `rule`, or as `result` says if it holds integers."""
    part = _covered(actual, expected)
    if expected.kept is not None:
        magnitude = expected.magnitude.to(actual.device).where(~expected.kept.to(actual.device), 0)
        expected = dataclasses.replace(expected, magnitude=magnitude)
    if actual.is_floating_point():
        return rule(name, part, expected, limits)
    if result.choice:
        return discrete.chosen(name, part, expected, limits, result.choice)
    return discrete.exact(name, part, expected, limits)


def is_spoilt_outside_sample(actual: Tensor, expected: Expected) -> bool:
    """Whether `expected` is a sample, and `actual` holds NaN, or an infinity although the sample holds none."""
    if not (expected.sample and actual.numel() and actual.is_floating_point()):
        return False
    whole = actual.half() if is_float8(actual.dtype) else actual
    extremes = torch.stack([whole.amin(), whole.amax()]).cpu()
    return bool(extremes.isnan().any() or (extremes.isinf().any() and not expected.value.isinf().any()))


def _covered(actual: Tensor, expected: Expected) -> Tensor:
    return expected.sample.take(compare.bits(actual)).view(actual.dtype) if expected.sample else actual
