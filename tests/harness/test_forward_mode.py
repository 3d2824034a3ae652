"""A suite's own kernel may refuse a forward-mode derivative, but may not get it wrong or drop it."""

import pytest
import torch

from kernelgate import Case, Fault, Input, Output, Spec
from kernelgate.suite import implementations

from .running import run_check, trial_for


@torch.library.custom_op("harness::product", mutates_args=())
def custom_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * b


def refusing(a, b):
    if torch.autograd.forward_ad._current_level >= 0:
        raise RuntimeError("there is no forward mode")
    return a * b


def check(context, kernel, differentiable=True):
    spec = Spec(
        kernel=kernel,
        inputs=[Input(name, ("row",), f"d{name}" if differentiable else None) for name in "ab"],
        outputs=[Output("out", ("row",), differentiable=differentiable)],
        make_inputs=lambda draw: {"a": draw.normal(67), "b": draw.normal(67)},
        cases=[Case("small", probe=True)],
        reference=lambda a, b: a * b,
    )
    trial = trial_for(context, spec, kernel)
    trial.impl = implementations.public(spec)
    run_check(trial, "forward_mode")


@pytest.mark.parametrize("differentiable", [True, False])
@pytest.mark.parametrize("kernel", [lambda a, b: a * b, refusing], ids=["right", "refused"])
def test_a_derivative_that_is_right_or_refused_passes(context, kernel, differentiable):
    check(context, kernel, differentiable)


@pytest.mark.parametrize(
    ("kernel", "differentiable", "message"),
    [
        (lambda a, b: custom_product(a, b), True, "tangent for a it returned:\na derivative of zero for out"),
        (lambda a, b: custom_product(a, b), False, "a derivative of zero"),
        (lambda a, b: a * b.detach(), True, "tangent for b it returned:\na derivative of zero"),
        (lambda a, b: (a * b + (a * b).detach()) / 2, True, "a wrong derivative"),
    ],
    ids=["custom operator", "forward-only custom operator", "one input", "halved"],
)
def test_a_derivative_that_is_dropped_or_wrong_fails(context, kernel, differentiable, message):
    with pytest.raises(Fault, match=message):
        check(context, kernel, differentiable)
