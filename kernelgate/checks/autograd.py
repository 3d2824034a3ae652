"""Drives autograd as models do: frozen inputs, inference, several calls and passes, a scaled loss."""

from collections.abc import Iterator

import pytest
import torch

from kernelgate.checks import Subject, Variant, check, each_probe, first_probe
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.spec import Arguments, Case, declared_name
from kernelgate.trial import Call, Trial, explaining

_FLOAT16_MAX = torch.finfo(torch.float16).max


def _training_variants(subject: Subject) -> list[Variant]:
    """Returns a variant for each differentiable input, on the first probe that has it."""
    probes: dict[str, Case] = {}
    for case in subject.probes if subject.spec.differentiable and subject.in_full else []:
        for name in calling.differentiable_inputs(subject.spec, subject.meta_inputs(case)):
            probes.setdefault(declared_name(name), case)
    return [Variant(case, name, {"name": name}) for name, case in probes.items() if len(probes) > 1]


@check(_training_variants)
def frozen_inputs(trial: Trial, case: Case, name: str) -> None:
    """Judges a call in which only the input `name` requires a gradient."""
    with explaining(f"when {name} alone requires a gradient"):
        call = trial.attempt(trial.inputs(**case.params), trial.gradients, trainable=[name])
        trial.assess(call, case.ordinary, case.float64)


def _inference_variants(subject: Subject) -> Iterator[Variant]:
    modes = ["none", "no_grad", "inference_mode"] if subject.spec.differentiable else ["inference_mode"]
    for probe in first_probe(subject):
        yield from (Variant(probe.case, mode, {"mode": mode}) for mode in modes)


@check(_inference_variants)
def inference(trial: Trial, case: Case, mode: str) -> None:
    """Judges a call without gradients. In the `mode` "no_grad", its inputs do require them."""
    scope = {"none": torch.enable_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}[mode]
    with explaining("when no input requires a gradient" if mode == "none" else f"under torch.{mode}"):
        with scope():
            args = trial.inputs(**case.params)
            call = trial.attempt(calling.with_leaves(trial.spec, args) if mode == "no_grad" else args, None)
        with torch.no_grad():
            trial.assess(call, case.ordinary, case.float64)


def _differentiable_probe(subject: Subject) -> list[Variant]:
    return first_probe(subject) if subject.spec.differentiable else []


class _Graph:
    """A forward call whose backward passes are still to come."""

    def __init__(self, trial: Trial, args: Arguments) -> None:
        self._trial = trial
        self._args = calling.cloned(args)
        self._leaves = calling.with_leaves(trial.spec, args)
        self._outputs = trial.forward(self._leaves)
        # A result may lie in an input that the backward pass uses up.
        self._results = calling.cloned(self._outputs) if trial.spec.used_up_inputs else self._outputs

    def backward(self, sign: int = 1, retain: bool = False) -> Call:
        grads = self._trial.gradients(self._outputs)
        if sign < 0:
            grads = {name: -grad for name, grad in grads.items()}
        kept = calling.cloned(grads)
        if not (found := self._trial.backward(self._leaves, self._outputs, grads, retain)):
            raise Unsupported("it has no backward pass")
        return Call(self._args, kept, calling.detached(self._results | found))


@check(_differentiable_probe)
def backward_twice(trial: Trial, case: Case) -> None:
    """Runs two backward passes of one call, and judges the first last: neither may spoil the other."""
    if used_up := trial.spec.used_up_inputs:
        pytest.skip(f"one backward pass may use up {' and '.join(used_up)}")
    graph = _Graph(trial, trial.inputs(**case.params))
    try:
        first = graph.backward(retain=True)
    except RuntimeError as error:
        if "donated buffer" not in str(error):
            raise
        raise Unsupported("torch.compile frees its saved tensors in the first backward pass") from None
    with explaining("in a second backward pass, after retain_graph=True"):
        trial.assess(graph.backward(sign=-1), case.ordinary, case.float64)
    with explaining("in the first of two backward passes, judged after the second"):
        trial.assess(first, case.ordinary, case.float64)


@check(_differentiable_probe)
def two_calls(trial: Trial, case: Case) -> None:
    """Runs two forward passes and then both backward passes, as two layers of one shape do."""
    graphs = [_Graph(trial, trial.inputs(**case.params)) for _ in range(2)]
    calls = [graph.backward(sign) for graph, sign in zip(graphs, (1, -1), strict=True)]
    for which, call in zip(("first", "second"), calls, strict=True):
        with explaining(f"in the {which} of two calls of one shape, whose backward passes came after both"):
            trial.assess(call, case.ordinary, case.float64)


def _float16_probes(subject: Subject) -> list[Variant]:
    return each_probe(subject) if subject.spec.differentiable and subject.dtype == torch.float16 else []


@check(_float16_probes)
def scaled_loss(trial: Trial, case: Case) -> None:
    """Scales the incoming gradients as a loss scaler does, until the true gradients fill half of float16's range."""
    args = trial.inputs(**case.params)
    plain = trial.attempt(args, trial.gradients)
    if not plain.grads:
        raise Unsupported("it has no backward pass")
    expected = trial.expect(plain.args, plain.results, plain.grads, case.float64)
    names = list(calling.select(plain.results, [tensor.grad for tensor in trial.spec.inputs if tensor.grad]))
    if any(expected[name].sample for name in names):
        pytest.skip("the reference covers only a part of the gradients, so their largest is unknown")
    # What a correct kernel may round on the way, before it cancels, has to fit as well.
    true = _largest([part for name in names for part in (expected[name].value, expected[name].magnitude)])
    if not (peak := max(2 * true, 1.1 * _largest(list(plain.grads.values())))):
        pytest.skip("there is no gradient to scale")
    factor = _FLOAT16_MAX / peak

    def scaled(results: calling.Results) -> dict[str, torch.Tensor]:
        grads = trial.gradients(results)
        for grad in grads.values():
            # In place, to keep its layout.
            grad.copy_(grad.float() * factor)
        return grads

    with explaining(f"with the loss scaled by {factor:,.0f}, so that the true gradients reach {true * factor:,.0f}"):
        trial.assess(trial.attempt(args, scaled), case.ordinary, case.float64)


def _largest(tensors: list[torch.Tensor]) -> float:
    return max((float(tensor.abs().max()) for tensor in tensors if tensor.numel()), default=0.0)
