"""A loss may use any one output alone, and a kernel without a backward pass must say so."""

from collections.abc import Iterator

import pytest
import torch

from kernelgate.checks import Subject, Variant, check, each_probe_of_public_function
from kernelgate.errors import Fault
from kernelgate.numerics import calling
from kernelgate.spec import Case
from kernelgate.trial import Call, Trial, explaining


def variants(subject: Subject) -> Iterator[Variant]:
    names = [output.name for output in subject.spec.outputs if output.differentiable]
    for case in subject.probes if len(names) > 1 else []:
        yield from (Variant(case, name, {"output": name}) for name in names)


@check(variants)
def single_gradient(trial: Trial, case: Case, output: str) -> None:
    call = trial.attempt(trial.inputs(**case.params), lambda results: {output: trial.gradients(results)[output]})
    if not call.grads:
        pytest.skip(f"{output} carries no gradient")
    zeros = {name: torch.zeros_like(grad) for name, grad in trial.gradients(call.results).items()}
    with explaining(f"with a gradient for {output} alone"):
        trial.assess(Call(call.args, {**zeros, **call.grads}, call.results))


@check(each_probe_of_public_function, interface=True)
def gradient_contract(trial: Trial, case: Case) -> None:
    """Exactly the outputs that the spec calls differentiable pass a gradient on."""
    leaves = calling.map_floats(trial.inputs(**case.params), lambda tensor: tensor.requires_grad_())
    for name, tensor in trial.forward(leaves).items():
        if trial.spec.results[name].differentiable:
            if not tensor.requires_grad:
                raise Fault(f"{name} must carry a gradient, since the spec calls it differentiable")
            continue
        if trial.spec.differentiable and tensor.requires_grad:
            raise Fault(f"{name} must carry no gradient")
        try:
            tensor.sum().backward()
        except RuntimeError:
            continue
        raise Fault(f"a backward pass through {name} must raise, since the spec doesn't call it differentiable")
