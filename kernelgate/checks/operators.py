"""The kernel works inside a model: its operators are registered properly, and it compiles without a graph break."""

from typing import Any

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kernelgate.checks import Subject, Variant, check, each_probe_of_public_function
from kernelgate.expected import is_float8
from kernelgate.numerics.precision import Compiled
from kernelgate.runtime.memory import OperatorMode
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial

_ALL_BUT_SCHEMA = ("test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


class _CustomOperators(OperatorMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_custom(operator):
            self.calls.append((operator, args, kwargs or {}))
        return operator(*args, **kwargs or {})


def _operator_calls(trial: Trial, args: Arguments) -> list[tuple[Any, Any, Any]]:
    with _CustomOperators() as seen:
        trial.attempt(args, trial.gradients)
    if not seen.calls:
        pytest.skip("the kernel registers no operator with torch.library")
    return seen.calls


def _variants(subject: Subject) -> list[Variant]:
    return each_probe_of_public_function(subject)[:1]


@check(_variants, interface=True)
def opcheck(trial: Trial, case: Case) -> None:
    """Runs `torch.library.opcheck` on each custom operator that a call uses."""
    for number, (operator, args, kwargs) in enumerate(_operator_calls(trial, trial.inputs(**case.params))):
        # Only the forward operator is differentiable: there is no gradient of a gradient.
        if number:
            args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
        if any(is_float8(x.dtype) for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)):
            trial.record.note("opcheck's test of the schema was left out, since it can't compare FP8 tensors")
            torch.library.opcheck(operator, args, kwargs, test_utils=_ALL_BUT_SCHEMA)
        else:
            torch.library.opcheck(operator, args, kwargs)


@check(_variants, interface=True)
def torch_compile(trial: Trial, case: Case) -> None:
    """Judges a kernel that has custom operators under `torch.compile(fullgraph=True)`."""
    args = trial.inputs(**case.params)
    _operator_calls(trial, args)
    # Inductor would add nothing on a CPU but a minute of start-up.
    backend = "inductor" if trial.device.type == "cuda" else "aot_eager"
    trial.with_function(Compiled(trial.impl.function, dynamic=False, backend=backend)).verify(args, case.ordinary)
