"""Can this replace what a model does today? `allclose` against the compiled formula in the input dtype."""

import functools

import torch

from kernelgate.checks import Subject, Variant, check
from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare
from kernelgate.numerics.precision import Compiled, true_float32
from kernelgate.spec import Case, Function, Spec
from kernelgate.trial import Trial


@functools.cache
def compiled_reference(spec: Spec) -> Function:
    return spec.compiled or Compiled(spec.low_precision or spec.reference)


def variants(subject: Subject) -> list[Variant]:
    return [Variant(case) for case in subject.cases(lambda case: case.loose)]


@check(variants)
def loose(trial: Trial, case: Case) -> None:
    args = trial.inputs(**case.params)
    with torch.no_grad(), true_float32():
        results = trial.run(args)
        theirs = calling.call(trial.spec, compiled_reference(trial.spec), args)
    trial.judge_by(
        lambda name, actual, expected, limits: compare.loose(name, actual, expected.value, limits),
        results,
        {name: Expected(value, value) for name, value in theirs.items()},
    )
