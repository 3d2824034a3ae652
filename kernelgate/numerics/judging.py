"""Holds one result to what is declared and expected of it, by the rule for its kind."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8
from kernelgate.numerics import compare, discrete, locate
from kernelgate.numerics.transcript import Transcript
from kernelgate.records import Record
from kernelgate.spec import Output
from kernelgate.suite.tolerances import Limits

Rule = Callable[[str, Tensor, Expected, Limits], compare.Comparison]


def problem(
    rule: Rule,
    name: str,
    result: Output,
    actual: Tensor,
    expected: Expected,
    limits: Limits,
    record: Record,
    transcript: Transcript | None = None,
) -> str:
    """What is wrong with the values, if anything. `rule` is for floating-point results."""
    sample = expected.sample
    part = sample.take(compare.bits(actual)).view(actual.dtype) if sample else actual
    if expected.kept is not None:
        kept = expected.kept.to(actual.device)
        if (changed := kept & ~compare.same_values(part, expected.value.to(actual.device))).any():
            where = locate.whereabouts(locate.axes_of(result.axes, actual.shape, sample), changed)
            return f"{name} was changed where the reference leaves it alone: {where}"
        expected = dataclasses.replace(expected, magnitude=expected.magnitude.to(actual.device).where(~kept, 0))
    if actual.is_floating_point():
        comparison = rule(name, part, expected, limits)
    elif result.choice:
        comparison = discrete.chosen(name, part, expected, limits, result.choice)
    else:
        comparison = discrete.exact(name, part, expected, limits)
    for measure in comparison.measures:
        record.add(measure)
    if not comparison.passed:
        if transcript:
            transcript.compare(name, actual, sample, comparison)
        axes = locate.axes_of(result.axes, actual.shape, sample)
        record.heat_maps.append(locate.heat_map(name, axes, comparison.excess))
        return locate.explain(name, axes, comparison)
    if sample and actual.numel() and actual.is_floating_point():
        whole = actual.half() if is_float8(actual.dtype) else actual
        extremes = torch.stack([whole.amin(), whole.amax()])
        if extremes.isnan().any() or (extremes.isinf().any() and not expected.value.isinf().any()):
            return f"{name} holds NaN or ±∞ outside the part that was compared"
    return ""


def with_precision(expected: Expected, result: Output, stored: torch.dtype, inputs: torch.dtype) -> Expected:
    """Says in which dtype's roundoffs a result that is `stored` so is measured."""
    declared = inputs if isinstance(result.precision, str) else result.precision
    if is_float8(stored):
        # Only the last rounding is as coarse as FP8. What cancelled before it was rounded more finely.
        share = Rounding(declared or inputs, expected.terms).unit / Rounding(stored).unit
        magnitude = expected.value.double().abs().maximum(share * expected.magnitude.double())
        return dataclasses.replace(expected, magnitude=magnitude)
    if declared is None or Rounding(declared).unit <= Rounding(stored).unit:
        return expected
    return dataclasses.replace(expected, precision=declared)
