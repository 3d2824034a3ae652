"""Turns the arguments of `assert_correct` and `check_kernel` into a trial and the tensors to call it with."""

import contextlib
import dataclasses
import functools
import inspect
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelgate import interpreter
from kernelgate.choices import Choice
from kernelgate.errors import Fault, suggest
from kernelgate.expected import Rounding, is_float8
from kernelgate.numerics import calling
from kernelgate.records import Record
from kernelgate.runtime import guarding, layouts
from kernelgate.spec import Function, Impl, Input, Output, Precision, Spec
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import Row
from kernelgate.trial import Call, Trial

_LIMITS = {"rms": 0.6, "max": 4.0, "bias": 0.1}


@dataclasses.dataclass
class Example:
    """One call of a kernel, in the form that the checks take.

    Args:
        name: what messages call the kernel.
        trial: its spec has no cases, and its function takes the tensors by keyword.
        args: every tensor of the call, by name. They are the caller's own, so work on copies.
        ordinary: whether the limits on `rms` and `bias` apply.
    """

    name: str
    trial: Trial
    args: dict[str, Tensor]
    ordinary: bool
    _dtypes: Mapping[str, torch.dtype]

    def ready(self) -> contextlib.AbstractContextManager[None]:
        """Returns the context in which the kernel can run: on a CPU, that of the patched interpreter."""
        return _ready(self.trial.device)

    def verify(self) -> Call:
        """Judges the call in guarded memory. Call this first: only then does the spec know the outputs' dtypes."""
        trial = self.trial
        made = guarding.attempt(trial, self.args, functools.partial(_gradients, trial), layouts.surrounded_as_it_is)
        trial.spec = _with_dtypes(trial.spec, made.results, self._dtypes)
        try:
            trial.assess(made, self.ordinary, float64=True)
        except Fault as fault:
            failed = {measure.metric for measure in trial.record.measures if measure.share > 1}
            if not failed or "max" in failed:
                raise
            hint = "If the inputs aren't random, their errors may go together: pass ordinary=False."
            raise Fault(f"{fault}\n{hint}") from None
        return made


def example_of(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    in_place: Collection[str] = (),
    write_only: Collection[str] = (),
    used_up: Collection[str] = (),
    choices: Mapping[str, Choice] | None = None,
    precision: Precision = None,
    ordinary: bool = True,
    limits: Mapping[str, float] | None = None,
    check_dtype: bool = True,
    seed: int = 0,
) -> Example:
    """Returns the example that the arguments of `assert_correct` describe. It doesn't call the kernel."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list of arguments, such as (x,), not {type(args).__name__}")
    if any(isinstance(names, str) for names in (in_place, write_only, used_up)):
        raise TypeError("in_place, write_only and used_up each take a list of names, such as ['x']")
    for key in (limits or {}).keys() - _LIMITS.keys():
        raise ValueError(f"limits: unknown key '{key}'; {suggest(key, _LIMITS)}")
    call = _FlatCall(kernel, args, kwargs or {})
    wanted = call.outputs_of(reference, [*in_place, *write_only])
    changes = {"in_place": in_place, "write_only": write_only, "used_up": used_up}
    spec = _spec(call, reference, wanted, changes, choices or {}, precision)
    dtypes = [tensor.dtype for tensor in calling.floats(call.inputs).values() if not is_float8(tensor.dtype)]
    dtype = max(dtypes, key=lambda dtype: Rounding(dtype).unit, default=torch.bfloat16)
    device = max((tensor.device for tensor in call.inputs.values()), key=lambda device: device.type != "cpu")
    function = call.flat(kernel, list(wanted))
    impl = Implementation(Impl("kernel", lambda: function, partial=False), function, own=True)
    trial = Trial(spec, impl, dtype, device, Row({**_LIMITS, **(limits or {})}, {}), seed, Record("", "", ""))
    dtypes_given = call.dtypes_of(reference) if check_dtype else {}
    return Example(getattr(kernel, "__name__", "the kernel"), trial, call.inputs, ordinary, dtypes_given)


class _FlatCall:
    """A call with nested arguments and results, seen as named tensors in and a tuple of tensors out."""

    def __init__(self, kernel: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            parameters = list(inspect.signature(kernel).parameters.values())
        except ValueError:
            parameters = []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._positional = [names[at] if at < len(names) else f"arg{at}" for at in range(len(args))]
        self._args = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self.inputs = calling.tensors(self._args)
        if not self.inputs:
            raise ValueError("there is no tensor among the arguments")
        self._root = "result" if "out" in self._args else "out"
        self._returned: dict[str, str] = {}
        """The input that each output is, where the reference returns the new values in place of writing them."""

    def apply(self, function: Function, inputs: Mapping[str, Tensor]) -> Any:
        """Calls `function` with the tensors `inputs` in the places of the original ones."""
        named = calling.with_tensors(self._args, inputs)
        return function(*[named.pop(name) for name in self._positional], **named)

    def named(self, returned: Any) -> dict[str, Tensor]:
        """Returns the tensors in what a function `returned`, by name."""
        leaves = calling.flattened({self._root: returned})
        for name, leaf in leaves.items():
            if leaf is not None and not isinstance(leaf, Tensor):
                raise TypeError(f"{name} is a {type(leaf).__name__}, but only tensors can be compared")
        return {self._returned.get(name, name): leaf for name, leaf in leaves.items() if leaf is not None}

    def flat(self, function: Function, names: Sequence[str]) -> Function:
        """Wraps `function` to take the tensors by keyword, and to return a tuple of the outputs `names`."""

        def flattened(**inputs: Tensor) -> tuple[Tensor, ...]:
            found = self.named(self.apply(function, inputs)) or {name: inputs[name] for name in self._returned.values()}
            if found.keys() != set(names):
                raise Fault(f"it returned ({', '.join(found)}), but the reference returns ({', '.join(names)})")
            return tuple(found[name] for name in names)

        return flattened

    def outputs_of(self, reference: Function, updated: Collection[str]) -> dict[str, Tensor]:
        """Returns what `reference` gives in float64, and notes whether those are the new values of `updated`."""
        wide = calling.map_floats(self.inputs, Tensor.double)
        copies = calling.cloned(wide)
        try:
            returned = self.apply(reference, copies)
        except RuntimeError as error:
            error.add_note("The reference is given float64 tensors, and must keep to the dtype of its inputs.")
            raise
        outputs, new = self.named(returned), calling.select(copies, updated)
        alike = [tensor.shape for tensor in outputs.values()] == [tensor.shape for tensor in new.values()]
        if alike and all(calling.is_untouched(tensor, wide[name]) for name, tensor in new.items()):
            self._returned = dict(zip(outputs, new, strict=True))
        return self.named(returned)

    def dtypes_of(self, reference: Function) -> dict[str, torch.dtype]:
        """Returns the dtypes that `reference` gives for the inputs as they are, or none if PyTorch can't run that."""
        try:
            with torch.no_grad():
                returned = self.apply(reference, calling.cloned(self.inputs))
        except RuntimeError:
            return {}
        return {name: tensor.dtype for name, tensor in self.named(returned).items()}


def _by_keyword(**inputs: Tensor) -> None:
    """The signature of a flattened function."""


def _spec(
    call: _FlatCall,
    reference: Function,
    wanted: Mapping[str, Tensor],
    changes: Mapping[str, Collection[str]],
    choices: Mapping[str, Choice],
    precision: Precision,
) -> Spec:
    def selected(option: str, names: Collection[str], known: Mapping[str, Tensor]) -> Collection[str]:
        for name in names:
            if not calling.select(known, [name]):
                raise ValueError(f"{option}: there is no tensor '{name}'; {suggest(name, known)}")
        return calling.select(known, names)

    in_place, write_only = (selected(option, changes[option], call.inputs) for option in ("in_place", "write_only"))
    used_up = selected("used_up", changes["used_up"], {**call.inputs, **wanted})
    selected("choices", choices, wanted)
    if not (wanted or in_place or write_only):
        raise ValueError("the reference returns no tensor, and no input is in_place or write_only: nothing to compare")

    def flat_choice(choice: Choice) -> Choice:
        return dataclasses.replace(choice, scores=lambda **inputs: call.apply(choice.scores, inputs))

    inputs = [
        Input(
            name,
            (),
            f"the gradient of {name}" if tensor.requires_grad and name not in write_only else None,
            tensor.dtype,
            in_place=name in in_place,
            write_only=name in write_only,
            used_up_by="forward" if name in used_up else None,
            precision=precision,
        )
        for name, tensor in call.inputs.items()
    ]
    outputs = [
        Output(
            name,
            (),
            tensor.dtype,
            tensor.requires_grad,
            precision=precision,
            choice=flat_choice(choices[name]) if name in choices else None,
            grad_used_up=name in used_up and tensor.requires_grad,
        )
        for name, tensor in wanted.items()
    ]
    flat = call.flat(reference, list(wanted))
    return Spec(kernel=_by_keyword, inputs=inputs, outputs=outputs, make_inputs=dict, cases=(), reference=flat)


@contextlib.contextmanager
def _ready(device: torch.device) -> Iterator[None]:
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        from kernelgate.runtime import launches

        interpreter.install()
        with launches.stand_in_timer(run=False):
            yield
    else:
        yield


def _gradients(trial: Trial, outputs: calling.Results) -> calling.Results:
    """An output such as `lse` may be meant to carry no gradient. That none carries one is a fault."""
    grads = trial.gradients(outputs)
    return {name: grad for name, grad in grads.items() if outputs[name].requires_grad} or grads


def _with_dtypes(spec: Spec, results: calling.Results, dtypes: Mapping[str, torch.dtype]) -> Spec:
    """Returns `spec` with the dtypes of `results`, which must fit the reference's `dtypes`."""
    outputs = [dataclasses.replace(output, dtype=results[output.name].dtype) for output in spec.outputs]
    for name, want in calling.select(dtypes, results).items():
        if not _may_stand_for(got := results[name].dtype, want, [each.dtype for each in spec.inputs if each.dtype]):
            raise Fault(f"{name} is {got}, but the reference's is {want}. If that is meant, pass check_dtype=False")
    return dataclasses.replace(spec, outputs=outputs)


def _may_stand_for(got: torch.dtype, want: torch.dtype, inputs: Collection[torch.dtype]) -> bool:
    """A reference may leave out the last cast: to the dtype of an input, or to or from FP8."""
    if not got.is_floating_point or not want.is_floating_point:
        return got.is_floating_point == want.is_floating_point
    return got == want or (got.itemsize < want.itemsize and (got in inputs or any(map(is_float8, [got, *inputs]))))
