"""The test that most kernels ship with: `allclose` with 1e-2, on one regular shape."""

import torch

from kernelgate.checks import Subject
from kernelgate.errors import Fault
from kernelgate.numerics import calling
from kernelgate.spec import Case
from kernelgate.trial import Trial

TOLERANCE = 1e-2


def regularity(subject: Subject, case: Case) -> tuple[bool, int]:
    """Greatest for a case named regular-..., else for the one whose inputs' sizes are the largest powers of 2."""
    sizes = [size for tensor in calling.tensors(subject.sketch(case)).values() for size in tensor.shape]
    return case.id.startswith("regular"), sum(size.bit_length() for size in sizes if size.bit_count() == 1)


def allclose(trial: Trial, case: Case) -> None:
    """Every output and gradient, against the float32 reference."""
    call = trial.attempt(trial.inputs(**case.params), trial.gradients)
    expected = trial.expect(call.args, call.results, call.grads)
    for name, actual in call.results.items():
        value, sample = expected[name].value.double(), expected[name].sample
        if not torch.allclose((sample.take(actual) if sample else actual).double(), value, TOLERANCE, TOLERANCE):
            raise Fault(f"{name} is not within {TOLERANCE} of the reference")
