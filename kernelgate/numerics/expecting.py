"""Asks a spec what a call should have given, and fills in what its own `expected` leaves to the defaults."""

import dataclasses

from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare
from kernelgate.numerics.perturbation import expected_by_perturbation, scores_by_perturbation
from kernelgate.numerics.precision import true_float32
from kernelgate.spec import Query, Spec


@true_float32()
def answer(spec: Spec, query: Query) -> dict[str, Expected]:
    """Returns the expected value of each of `spec`'s results, for the call that `query` describes."""
    if spec.expected:
        copies = calling.cloned(query.args, spec.changed_by_forward)
        found = calling.flattened(spec.expected(dataclasses.replace(query, args=copies)))
    else:
        found = expected_by_perturbation(spec, query)
    before = calling.select(calling.tensors(query.args), [tensor.name for tensor in spec.inputs if tensor.in_place])
    for name, old in before.items():
        if name in found and (new := found[name]).kept is None:
            old = new.sample.take(old) if new.sample else old
            found[name] = dataclasses.replace(new, kept=compare.same_values(old, new.value.to(old.device)))
    for output in spec.outputs:
        if output.choice and output.name in found and (each := found[output.name]).scores is None:
            if each.sample:
                raise ValueError(f"`expected` gives a sample of {output.name}, so it must give the `scores` as well")
            found[output.name] = dataclasses.replace(each, scores=scores_by_perturbation(spec, output.choice, query))
    return found
