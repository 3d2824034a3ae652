"""Holds one result to what is declared and expected of it, by the rule for its kind."""

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.expected import Expected, Rounding, is_float8
from kernelgate.numerics import compare, discrete, fetching, locate
from kernelgate.numerics.transcript import Transcript
from kernelgate.records import Record
from kernelgate.spec import Output
from kernelgate.suite.tolerances import Limits

Rule = Callable[[str, Tensor, Expected, Limits], compare.Comparison]
Screen = Callable[[str, Tensor, Expected, Limits], compare.Screening]


def start(
    rule: Rule,
    screen: Screen | None,
    name: str,
    result: Output,
    actual: Tensor,
    expected: Expected,
    limits: Limits,
    record: Record,
    transcript: Transcript | None = None,
) -> Callable[[], str]:
    """The function says what is wrong with the values, if anything. Several results may be started before any is asked.

    `rule` is for floating-point results, and `screen` is its short cut.
    """
    sample = expected.sample
    part = sample.take(compare.bits(actual)).view(actual.dtype) if sample else actual
    if expected.kept is not None:
        kept = expected.kept.to(actual.device)
        if (changed := kept & ~compare.same_values(part, expected.value.to(actual.device))).any():
            where = locate.whereabouts(locate.axes_of(result.axes, actual.shape, sample), changed)
            return lambda: f"{name} was changed where the reference leaves it alone: {where}"
        expected = dataclasses.replace(expected, magnitude=expected.magnitude.to(actual.device).where(~kept, 0))
    screening = screen(name, part, expected, limits) if screen and actual.is_floating_point() else lambda: None
    sampled = [actual] if sample and actual.numel() and actual.is_floating_point() else []
    spoilt = fetching.marked(sampled, lambda whole: _odd_extremes(whole, expected.value))

    def compared() -> compare.Comparison:
        if actual.is_floating_point():
            return rule(name, part, expected, limits)
        if result.choice:
            return discrete.chosen(name, part, expected, limits, result.choice)
        return discrete.exact(name, part, expected, limits)

    def explained(comparison: compare.Comparison) -> str:
        if transcript:
            transcript.compare(name, actual, sample, comparison)
        axes = locate.axes_of(result.axes, actual.shape, sample)
        record.heat_maps.append(locate.heat_map(name, axes, comparison.excess))
        return locate.explain(name, axes, comparison)

    def problem() -> str:
        measures, complaint = screening(), ""
        if measures is None:
            comparison = compared()
            measures, complaint = comparison.measures, "" if comparison.passed else explained(comparison)
        for measure in measures:
            record.add(measure)
        return complaint or (f"{name} holds NaN or ±∞ outside the part that was compared" if spoilt() else "")

    return problem


def _odd_extremes(actual: Tensor, sampled_values: Tensor) -> Tensor:
    """Are its least and greatest values NaN, or infinite though no sampled value is?"""
    whole = actual.half() if is_float8(actual.dtype) else actual
    extremes = torch.stack([whole.amin(), whole.amax()])
    return extremes.isnan() | (extremes.isinf() & ~sampled_values.isinf().any().to(actual.device))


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
