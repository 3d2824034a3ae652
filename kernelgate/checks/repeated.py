"""Repeats a call on strided and broadcast inputs, with new values, in each calling mode.

A kernel that remembers what it did in one call, and does it again in the next, may be right only the first time.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Subject, Variant, check, first_probe, skip_if_waived
from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import calling
from kernelgate.numerics.precision import Compiled
from kernelgate.runtime import layouts
from kernelgate.runtime.redrawing import redrawn, refill
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial, explaining

Arrangement = Mapping[str, layouts.Layout]
"""A layout for some inputs, by name. The others are dense."""


@dataclass(frozen=True)
class CallingMode:
    """One way in which a model calls a kernel."""

    name: str
    description: str
    scope: Callable[[torch.device], contextlib.AbstractContextManager[Any]]
    backward: bool = False
    compiled: bool = False


_MODES = (
    CallingMode("gradients", "with gradients enabled", lambda _: torch.enable_grad(), backward=True),
    CallingMode("no_grad", "under torch.no_grad", lambda _: torch.no_grad()),
    CallingMode("inference_mode", "under torch.inference_mode", lambda _: torch.inference_mode()),
    # This is a torch function mode.
    CallingMode("default_device", "with a default device", lambda device: device),
    CallingMode("compile", "under torch.compile", lambda _: torch.no_grad(), compiled=True),
    CallingMode("compile_gradients", "under torch.compile, with gradients", lambda _: torch.enable_grad(), True, True),
)


def _variants(subject: Subject) -> list[Variant]:
    modes = [mode for mode in _MODES if subject.spec.differentiable or not (mode.backward and mode.compiled)]
    return [Variant(probe.case, mode.name, {"mode": mode}) for probe in first_probe(subject) for mode in modes]


@check(_variants, interface=True)
def repeated_calls(trial: Trial, case: Case, mode: CallingMode) -> None:
    """Judges several calls of one shape and strides in the calling `mode`, for each arrangement of the inputs."""
    if mode.name == "inference_mode":
        skip_if_waived(trial, "inference")
    accepted = False
    if "layout" not in trial.waives:
        for together in _arrangements(trial, case, mode):
            if _repeat_if_accepted(trial, case, mode, together):
                accepted = True
                continue
            trial.record.note("layouts that it declines were left out of the repeated calls")
            for name, layout in together.items():
                accepted |= _repeat_if_accepted(trial, case, mode, {name: layout})
    if not accepted:
        _repeat(trial, case, mode, {})


def _arrangements(trial: Trial, case: Case, mode: CallingMode) -> Iterator[Arrangement]:
    """Yields all inputs with gaps between their elements; then each in turn broadcast, beside dense rows with gaps.

    Each mode has gaps of its own width. A cache that is keyed by strides is therefore filled in this mode, whatever
    tests ran before.
    """
    gap = _MODES.index(mode) + 2
    spec, every = trial.spec, calling.tensors(trial.spec.meta_inputs(trial.dtype, case.params))
    if not (tensors := {name: x for name, x in every.items() if layouts.may_have_gaps(spec, name, x)}):
        return
    yield {x: functools.partial(layouts.with_gaps, gap=gap, dense_rows=bool(spec.layout_of(x))) for x in tensors}
    if mode.compiled and mode.backward:
        # Each arrangement would take seconds to compile.
        return
    rows: Arrangement = dict.fromkeys(tensors, functools.partial(layouts.with_gaps, gap=gap, dense_rows=True))
    # One at a time, since the rounding errors of two repeated inputs would be correlated.
    may_repeat = [name for name, x in tensors.items() if layouts.broadcast in layouts.allowed_layouts(spec, name, x)]
    for name in may_repeat:
        yield {**rows, name: lambda x: layouts.with_gaps(x[:1], gap, dense_rows=True).expand(x.shape)}
    if not may_repeat:
        yield rows


def _repeat_if_accepted(trial: Trial, case: Case, mode: CallingMode, arrangement: Arrangement) -> bool:
    with contextlib.suppress(Unsupported):
        _repeat(trial, case, mode, arrangement)
        return True
    return False


def _repeat(trial: Trial, case: Case, mode: CallingMode, arrangement: Arrangement) -> None:
    if not mode.compiled:
        return _judge_calls(trial, case, mode, arrangement)
    try:
        # This back end is quick, and leaves the arithmetic of plain PyTorch as it is.
        _judge_calls(_compiled(trial, "aot_eager"), case, mode, arrangement)
    except Fault:
        if not _needs_its_own_compilation(trial, case):
            raise
        _judge_calls(_compiled(trial, "inductor"), case, mode, arrangement)


def _needs_its_own_compilation(trial: Trial, case: Case) -> bool:
    """Whether it is right only thanks to a `torch.compile` inside it, which ours replaces: fusion saves roundings."""

    def passes(stance: str) -> bool:
        with contextlib.suppress(Exception), torch.compiler.set_stance(stance):
            trial.verify_case(case)
            return True
        return False

    return not passes("force_eager") and passes("default")


def _compiled(trial: Trial, backend: str) -> Trial:
    """Returns a trial of the compiled implementation. It skips the test if only the eager call works."""
    eager = trial.impl.function
    compiled = Compiled(eager, dynamic=False, backend=backend)

    def function(*args: Any, **kwargs: Any) -> Any:
        try:
            # Dynamo warns of what it can't trace.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return compiled(*args, **kwargs)
        except Fault:
            raise
        except Exception as error:
            kind = type(error).__name__
        # Dynamo hides the implementation's own errors, such as the one that declines a layout.
        eager(*args, **kwargs)
        pytest.skip(f"torch.compile can't make one graph of it ({kind})")

    return trial.with_function(function)


def _judge_calls(trial: Trial, case: Case, mode: CallingMode, arrangement: Arrangement) -> None:
    """Judges a first call, a second with new tensors, and a third with new values in those tensors."""

    def new_gradients(outputs: calling.Results) -> dict[str, Tensor]:
        return calling.map_floats(trial.gradients(outputs), lambda x: trial.draw.normal(*x.shape, dtype=x.dtype))

    def judge(args: Arguments, which: str) -> None:
        strides = {name: tensor.stride() for name, tensor in calling.tensors(args).items()}
        places = ", ".join(f"{name} at strides {strides[name]}" for name in arrangement) or "dense inputs"
        with explaining(f"{mode.description}, with {places}, in {which}"):
            with layouts.refusable(trial) if arrangement else contextlib.nullcontext(), mode.scope(trial.device):
                call = trial.attempt(args, new_gradients if mode.backward else None)
            with torch.set_grad_enabled(mode.backward):
                trial.assess(call, case.ordinary and not _has_broadcast(args), case.float64)

    def arranged(values: Arguments) -> Arguments:
        values = calling.without_nan(values)
        tensors = calling.tensors(values)
        with mode.scope(trial.device):
            return calling.with_tensors(values, {name: place(tensors[name]) for name, place in arrangement.items()})

    first = trial.inputs(**case.params)
    judge(arranged(first), "the first call")
    args = arranged(redrawn(trial, case.params, first, step=1))
    judge(args, "a second call, with new tensors")
    # A cache may record its second call, and replay it in the third. Broadcast inputs add nothing to that.
    if not _has_broadcast(args) and "new_values" not in trial.waives:
        # Another integer option would be compiled anew.
        values = redrawn(trial, case.params, first, step=2, longer=not mode.compiled)
        with mode.scope(trial.device):
            args = refill(args, values)
        judge(args, "a third call, with new values in the second's tensors")


def _has_broadcast(args: Arguments) -> bool:
    return any(0 in tensor.stride() for tensor in calling.tensors(args).values())
