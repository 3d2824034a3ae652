"""A NaN must not spread along an independent axis, nor vanish where the contract says that it comes out."""

import dataclasses
import math
from collections.abc import Iterator

import pytest
import torch

from kernelgate.checks import Subject, Variant, check, first_probe
from kernelgate.errors import Fault
from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare, locate, magnitudes
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial, explaining


def _axis_variants(subject: Subject) -> Iterator[Variant]:
    for probe in first_probe(subject):
        yield from (Variant(probe.case, axis, {"axis": axis}) for axis in subject.spec.independent)


@check(_axis_variants)
def nan_stays(trial: Trial, case: Case, axis: str) -> None:
    """Fills one item along `axis` with NaN, and judges the others. Masking by multiplication lets the NaN through."""
    args = trial.inputs(**case.params)
    tensors = calling.floats(args)
    dims = {
        name: each.axes.index(axis) - len(each.axes)
        for each in trial.spec.inputs
        if axis in each.axes and not each.write_only
        for name in calling.select(tensors, [each.name])
        if tensors[name].dim() >= len(each.axes) - each.axes.index(axis)
    }
    if (size := min((tensors[name].shape[dim] for name, dim in dims.items()), default=0)) < 2:
        pytest.skip(f"no input has two items along {axis}")
    item = size // 2
    clean = calling.cloned(args)
    for name, dim in dims.items():
        tensors[name].select(dim, item).fill_(math.nan)
    with explaining(f"with NaN in {axis} {item} of {' and '.join(dims)}, which must leave every other {axis} alone"):
        call = trial.attempt(args, trial.gradients)
        expected = dict(trial.expect(clean, call.results, call.grads, case.float64))
        others = {}
        for name, actual in call.results.items():
            axes = [each.name for each in locate.axes_of(trial.spec.results[name].axes, actual.shape)]
            # A choice is judged as a whole.
            if axis in axes and not trial.spec.results[name].choice:
                spoilt = torch.zeros(actual.shape, dtype=torch.bool, device=actual.device)
                spoilt.select(axes.index(axis), item).fill_(True)
                others[name] = compare.bits(actual).masked_fill(spoilt, 0).view(actual.dtype)
                expected[name] = _without(expected[name], spoilt)
        if not others:
            pytest.skip(f"none of its results has the axis {axis}")
        trial.judge(others, expected)


def _without(expected: Expected, spoilt: torch.Tensor) -> Expected:
    part = (expected.sample.take(spoilt) if expected.sample else spoilt).to(expected.value.device)
    value, magnitude = (tensor.masked_fill(part, 0) for tensor in (expected.value, expected.magnitude))
    return dataclasses.replace(expected, value=value, magnitude=magnitude)


def _input_variants(subject: Subject) -> Iterator[Variant]:
    for probe in first_probe(subject):
        yield from (Variant(probe.case, name, {"name": name}) for name in subject.spec.propagates_nan)


@check(_input_variants)
def nan_shows(trial: Trial, case: Case, name: str) -> None:
    """Puts a NaN into the input `name`, and requires it in the outputs: swallowing it hides a diverging model."""
    for place, fraction in {"last": 1, "middle": 0.5, "first": 0}.items():
        args = trial.inputs(**case.params)
        for tensor in calling.select(calling.floats(args), [name]).values():
            if tensor.numel():
                tensor[tuple(int((size - 1) * fraction) for size in tensor.shape)].fill_(math.nan)
        if spoilt := _nans_of_reference(trial, args):
            with explaining(f"with NaN in the {place} element of {name}"):
                return _require_nans(trial, trial.run(args), spoilt)
    pytest.skip(f"in this case no NaN in {name} reaches an output")


def _nans_of_reference(trial: Trial, args: Arguments) -> calling.Results:
    true = magnitudes.exact_results(trial.spec, args)
    return {name: tensor.isnan() for name, tensor in true.items() if tensor.isnan().any()}


def _require_nans(trial: Trial, results: calling.Results, wanted: calling.Results) -> None:
    for name in (name for name in wanted if name in results):
        if (swallowed := wanted[name] & ~results[name].float().isnan()).any():
            axes = locate.axes_of(trial.spec.results[name].axes, swallowed.shape)
            raise Fault(f"{name} is a number where the reference is NaN: {locate.whereabouts(axes, swallowed)}")
