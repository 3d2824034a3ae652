"""A loss may use any one output alone, and a kernel without a backward pass must say so."""

import dataclasses
from collections.abc import Iterator

import pytest
import torch

from kernelgate.checks import Subject, Variant, check, each_probe_of_public_function
from kernelgate.errors import Fault, Unsupported
from kernelgate.expected import is_float8
from kernelgate.numerics import calling, compare
from kernelgate.records import Record
from kernelgate.spec import Arguments, Case, declared_name
from kernelgate.trial import Call, Grads, Trial, explaining


def _variants(subject: Subject) -> Iterator[Variant]:
    names = [output.name for output in subject.spec.outputs if output.differentiable]
    for case in subject.probes if len(names) > 1 else []:
        yield from (Variant(case, name, {"output": name}) for name in names)


@check(_variants)
def single_gradient(trial: Trial, case: Case, output: str) -> None:
    """Judges a backward pass in which only `output` has an incoming gradient."""

    def alone(results: calling.Results) -> Grads:
        grads = trial.gradients(results)
        if reason := calling.missing_from(results).get(output):
            raise Unsupported(reason)
        if not (own := calling.select(grads, [output])):
            pytest.skip(f"this case doesn't ask for {output}")
        return own

    call = trial.attempt(trial.inputs(**case.params), alone)
    if not call.grads:
        pytest.skip(f"{output} carries no gradient")
    zeros = {name: torch.zeros_like(grad) for name, grad in trial.gradients(call.results).items()}
    with explaining(f"with a gradient for {output} alone"):
        trial.assess(Call(call.args, {**zeros, **call.grads}, call.results))


@check(each_probe_of_public_function, interface=True)
def gradient_contract(trial: Trial, case: Case) -> None:
    """Requires that exactly the outputs which the spec calls differentiable carry a gradient."""
    leaves = calling.map_floats(trial.inputs(**case.params), lambda tensor: tensor.requires_grad_())
    try:
        results = trial.forward(leaves)
    except RuntimeError:
        if trial.spec.differentiable:
            raise
        # Refusing inputs that want a gradient, as `out=` does, is one way to say so, if the plain call works.
        trial.run(calling.map_floats(leaves, torch.Tensor.detach))
        return
    for name, tensor in calling.select(results, [output.name for output in trial.spec.outputs]).items():
        if trial.spec.results[name].differentiable:
            if not tensor.requires_grad:
                raise Fault(f"{name} must carry a gradient, since the spec calls it differentiable")
            continue
        if trial.spec.differentiable and tensor.requires_grad:
            raise Fault(f"{name} must carry no gradient")
        try:
            tensor.double().sum().backward(retain_graph=True)
        except RuntimeError:
            continue
        with explaining(f"a backward pass through {name} must raise, since the spec doesn't call it differentiable"):
            _require_right_gradients(trial, calling.map_floats(leaves, torch.Tensor.detach), name)
        trial.record.note("it has gradients that the spec doesn't declare, which get only a coarse check")


def _require_right_gradients(trial: Trial, args: Arguments, output: str) -> None:
    """Checks undeclared gradients coarsely. Plain PyTorch has them anyway, which is harmless if they are right."""
    spec = trial.spec
    wide = {declared_name(name) for name, tensor in calling.floats(args).items() if not is_float8(tensor.dtype)}
    inputs = [
        dataclasses.replace(each, grad=f"the gradient of {each.name}")
        if each.name in wide and not each.write_only
        else each
        for each in spec.inputs
    ]
    outputs = [dataclasses.replace(each, differentiable=each.name == declared_name(output)) for each in spec.outputs]
    spec = dataclasses.replace(spec, inputs=inputs, outputs=outputs, expected=None)
    derived = dataclasses.replace(trial, spec=spec, record=Record("", spec.name, ""))
    call = derived.attempt(args, derived.gradients)
    gradients = calling.select(call.results, [each.grad for each in inputs if each.grad])
    derived.judge_by(compare.coarse, gradients, derived.expect(args, call.results, call.grads))
