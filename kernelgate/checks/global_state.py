"""PyTorch's global state, which a model sets for its own reasons: autocast, and the default dtype."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelgate.checks import Subject, Variant, check, each_probe
from kernelgate.errors import Fault
from kernelgate.runtime.counting import counting_launches
from kernelgate.spec import Case
from kernelgate.trial import Call, Trial, explaining

_OTHER_HALF = {torch.bfloat16: torch.float16}


def _first_probe_in_each_dtype(subject: Subject) -> list[Variant]:
    return each_probe(subject)[:1]


class _OperatorsExempt(TorchFunctionMode):
    """A mode in which code still finds autocast enabled, but PyTorch's own operators cast nothing."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "autocast" in getattr(function, "__name__", ""):
            return function(*args, **kwargs or {})
        with torch.autocast(self._device_type, enabled=False):
            return function(*args, **kwargs or {})


@check(_first_probe_in_each_dtype)
def autocast(trial: Trial, case: Case) -> None:
    """Judges a call under autocast, which covers only the forward pass, as PyTorch advises."""
    args = trial.inputs(**case.params)

    def attempt(inner: Callable[[], contextlib.AbstractContextManager[Any]]) -> Call:
        def function(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(trial.device.type, torch.bfloat16), inner():
                return trial.impl.function(*args, **kwargs)

        return trial.with_function(function).attempt(args, trial.gradients)

    with explaining("under torch.autocast to bfloat16"):
        with counting_launches() as launches:
            call = attempt(contextlib.nullcontext)
        if not launches and not _passes(trial, call, case):
            # Plain PyTorch does as autocast tells it. Its dtypes must hold, and any cast of its own is a fault.
            exempt = attempt(lambda: _OperatorsExempt(trial.device.type))
            if all(tensor.dtype == exempt.results[name].dtype for name, tensor in call.results.items()):
                trial.assess(exempt, case.ordinary, case.float64)
                return trial.record.note("autocast lowers the precision of its PyTorch operators")
        trial.assess(call, case.ordinary, case.float64)


def _passes(trial: Trial, call: Call, case: Case) -> bool:
    """Whether `call` passes the strict rule. This leaves nothing in the record."""
    unrecorded = dataclasses.replace(trial, record=dataclasses.replace(trial.record, measures=[], heat_maps=[]))
    with contextlib.suppress(Fault):
        unrecorded.assess(call, case.ordinary, case.float64)
        return True
    return False


@check(_first_probe_in_each_dtype)
def default_dtype(trial: Trial, case: Case) -> None:
    """Sets a 16-bit default dtype other than the inputs', which exposes a buffer that has no dtype of its own."""
    dtype = _OTHER_HALF.get(trial.dtype, torch.bfloat16)

    @contextlib.contextmanager
    def changed(_: object) -> Iterator[None]:
        before = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            yield
        finally:
            torch.set_default_dtype(before)

    with explaining(f"after torch.set_default_dtype({dtype})"):
        observed = dataclasses.replace(trial, observers=[*trial.observers, changed])
        call = observed.attempt(trial.inputs(**case.params), trial.gradients)
        trial.assess(call, case.ordinary, case.float64)
