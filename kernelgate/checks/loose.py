"""Whether the kernel can replace a model's own code: `allclose` against the compiled formula in the input dtype."""

import functools

import pytest
import torch

from kernelgate.checks import Subject, Variant, check
from kernelgate.expected import Expected, is_float8
from kernelgate.numerics import calling, compare
from kernelgate.numerics.precision import Compiled, true_float32
from kernelgate.search.limits import Limits
from kernelgate.spec import Case, Function, Spec
from kernelgate.trial import Trial


@functools.cache
def _compiled_reference(spec: Spec) -> Function:
    return spec.compiled or Compiled(spec.low_precision or spec.reference)


def _variants(subject: Subject) -> list[Variant]:
    return [Variant(case) for case in subject.cases(lambda case: case.loose)]


def _plain_case(limits: Limits, _: Case) -> Case | None:
    """Returns a case without options such as a scale, which could make the logits large."""
    return limits.plainest


@check(_variants, stand_in=_plain_case)
def loose(trial: Trial, case: Case) -> None:
    """Compares the floating-point outputs with those of the compiled formula."""
    args = trial.inputs(**case.params)
    with torch.no_grad(), true_float32():
        results = trial.run(args)
        theirs = calling.call_reference(trial.spec, _compiled_reference(trial.spec), args)
    # A rounded intermediate rightly tips a choice, or an FP8 value to its neighbour, which is up to 25% away.
    results = {name: tensor for name, tensor in calling.floats(results).items() if not is_float8(tensor.dtype)}
    if not results:
        pytest.skip("its results are integers or FP8, which only the strict check judges")
    trial.judge_by(
        lambda name, actual, expected, limits: compare.loose(name, actual, expected.value, limits),
        results,
        {name: Expected(value, value) for name, value in theirs.items()},
    )
