"""One tensor in several roles, as q, k and v are in self-attention without projections."""

import dataclasses

import pytest

from kernelgate.checks import Subject, Variant, check, first_probe
from kernelgate.expected import Expected
from kernelgate.numerics import calling
from kernelgate.records import grouped
from kernelgate.spec import Arguments, Case, Input, Spec
from kernelgate.trial import Trial, explaining


def _alike(spec: Spec, args: Arguments) -> list[list[Input]]:
    """Returns the sets of inputs that could be one tensor."""
    tensors = calling.floats(args)
    free = [each for each in spec.inputs if each.name not in spec.writable and each.range != "fixed"]
    inputs = [each for each in free if each.name in tensors and tensors[each.name].numel()]
    groups = grouped(
        inputs, lambda each: (tensors[each.name].shape, tensors[each.name].dtype, bool(each.grad), str(each.range))
    )
    return [group for group in groups.values() if len(group) > 1]


def _variants(subject: Subject) -> list[Variant]:
    """The probe, and the first small case in which even more inputs have one shape."""

    def roles(case: Case) -> int:
        return sum(map(len, _alike(subject.spec, subject.meta_inputs(case))))

    probes = [variant.case for variant in first_probe(subject)]
    small = subject.cases(lambda case: case.ordinary and case.small)
    best = [max([*probes, *small], key=roles)] if probes else []
    return [Variant(case) for case in {case.id: case for case in [*probes, *best]}.values() if roles(case)]


@check(_variants)
def shared_tensor(trial: Trial, case: Case) -> None:
    """Passes one tensor as all inputs of its shape, and requires the sum of their gradients."""
    args = trial.inputs(**case.params)
    if not (groups := _alike(trial.spec, args)):
        pytest.skip("no two inputs have one shape")

    def shared(values: Arguments) -> Arguments:
        return calling.with_tensors(values, {each.name: values[group[0].name] for group in groups for each in group})

    with explaining(f"with one tensor as {', and one as '.join(' and '.join(e.name for e in g) for g in groups)}"):
        # The other inputs and the incoming gradients may be changed by the call.
        leaves = shared(calling.with_leaves(trial.spec, calling.cloned(args, trial.spec.writable)))
        outputs = trial.forward(leaves)
        results = calling.cloned(calling.detached(outputs))
        grads = trial.gradients(outputs)
        found = trial.backward(leaves, outputs, trial.gradients(outputs)) if grads else {}
        results |= calling.detached(found)
        expected = dict(trial.expect(shared(args), results, grads if found else {}, case.float64))
        for first, *others in ([str(each.grad) for each in group] for group in groups if group[0].grad in found):
            expected[first] = _sum([expected[name] for name in (first, *others)])
            results = {name: tensor for name, tensor in results.items() if name not in others}
        trial.judge(results, expected)


def _sum(parts: list[Expected]) -> Expected:
    """Autograd adds the parts as they were rounded, and rounds again each time, so the magnitudes add up."""
    value = sum((part.value for part in parts[1:]), parts[0].value)
    magnitude = sum((part.magnitude for part in parts[1:]), parts[0].magnitude)
    return dataclasses.replace(parts[0], value=value, magnitude=magnitude, terms=max(part.terms for part in parts))
