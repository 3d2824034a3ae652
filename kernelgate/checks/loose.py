"""Whether the kernel can replace a model's own code: `allclose` against the compiled formula in the input dtype."""

import contextlib
import functools
import logging
from pathlib import Path

import pytest
import torch

from kernelgate.checks import Subject, Variant, check
from kernelgate.expected import Expected, is_float8
from kernelgate.numerics import calling, compare
from kernelgate.numerics.precision import Compiled, true_float32
from kernelgate.search.limits import Limits
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial, explaining

_compiled = functools.cache(Compiled)


def _formula(trial: Trial, args: Arguments) -> tuple[calling.Results, str]:
    """Returns the results of the compiled formula. One that can't be compiled runs as it is, with a reason."""
    spec = trial.spec
    if spec.compiled:
        return calling.call_reference(spec, spec.compiled, args), ""
    formula, level = spec.low_precision or spec.reference, logging.root.manager.disable
    # Dynamo logs the whole graph of a function that it can't trace.
    logging.disable(logging.ERROR)
    try:
        return calling.call_reference(spec, _compiled(formula), args), ""
    except torch._dynamo.exc.TorchDynamoException as error:
        frames, cause = getattr(error, "real_stack", None), type(error).__name__
        cause += f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    finally:
        logging.disable(level)
    return calling.call_reference(spec, formula, args), (
        f"loose ran the formula uncompiled, since torch.compile can't make one graph of it ({cause}), as happens "
        "where it calls .tolist() or .item(). Give the spec a `low_precision` without those, or a `compiled`"
    )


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
        theirs, uncompiled = _formula(trial, args)
    # A rounded intermediate rightly tips a choice, or an FP8 value to its neighbour, which is up to 25% away.
    results = {name: tensor for name, tensor in calling.floats(results).items() if not is_float8(tensor.dtype)}
    if not results:
        pytest.skip("its results are integers or FP8, which only the strict check judges")
    if uncompiled:
        trial.record.note(uncompiled)
    with explaining(uncompiled) if uncompiled else contextlib.nullcontext():
        trial.judge_by(
            lambda name, actual, expected, limits: compare.loose(name, actual, expected.value, limits),
            results,
            {name: Expected(value, value) for name, value in theirs.items()},
        )
