"""Turns the arguments of `assert_correct` and `check_kernel` into a trial and the tensors to call it with."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from kernelgate import interpreter
from kernelgate.choices import Choice
from kernelgate.errors import Fault, SetupError, suggest
from kernelgate.expected import Expected, coarsest, is_float8, is_inexact, real_dtype
from kernelgate.numerics import calling, captured, compare, magnitudes, verdicts
from kernelgate.numerics.calling import Results
from kernelgate.numerics.captured import Captured, Parameter
from kernelgate.numerics.flat import FlatCall
from kernelgate.records import Record
from kernelgate.runtime import guarding, layouts
from kernelgate.spec import Arguments, Function, Impl, Input, Output, Precision, Query, Spec
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import Row
from kernelgate.trial import Call, Trial

_LIMITS = {"rms": 0.6, "max": 4.0, "bias": 0.1}
_NAMES = ("in_place", "write_only", "used_up", "nondifferentiable", "ill_conditioned", "outputs")


class Options(TypedDict, total=False):
    """The keywords of `assert_correct`, which describes them."""

    in_place: Collection[str]
    write_only: Collection[str]
    used_up: Collection[str]
    nondifferentiable: Collection[str]
    ill_conditioned: Collection[str]
    choices: Mapping[str, Choice] | None
    precision: Precision
    expected: Callable[[Query], Mapping[str, Expected]] | None
    outputs: Sequence[str] | None
    ordinary: bool
    limits: Mapping[str, float] | None
    check_dtype: bool
    seed: int


def example_of(
    kernel: Function,
    reference: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    **options: Unpack[Options],
) -> "Example":
    """Returns the example that the arguments of `assert_correct` describe. It doesn't call the kernel."""
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple or list of arguments, such as (x,), not {type(args).__name__}")
    for key in options.keys() - Options.__optional_keys__:
        raise TypeError(f"unknown keyword '{key}'; {suggest(key, Options.__annotations__)}")
    for key in _NAMES:
        if isinstance(names := options.get(key), str):
            raise TypeError(f"{key} takes a list of names, such as [{names!r}]")
    for key in (options.get("limits") or {}).keys() - _LIMITS.keys():
        raise ValueError(f"limits: unknown key '{key}'; {suggest(key, _LIMITS)}")
    return Example(kernel, reference, FlatCall(kernel, args, kwargs or {}, options.get("outputs")), options)


class Example:
    """One call of a kernel, in the form that the checks take. `example_of` makes it.

    Attributes:
        name: what messages call the kernel.
        trial: its spec has no cases, and its function takes the tensors by keyword.
        args: every tensor of the call, by name. They are the caller's own, so work on copies.
        ordinary: whether the limits on `rms` and `bias` apply.
    """

    def __init__(self, kernel: Function, reference: Function, call: FlatCall, options: Options) -> None:
        self.name = getattr(
            kernel, "__name__", type(kernel).__name__ if isinstance(kernel, nn.Module) else "the kernel"
        )
        self.args, self.ordinary = call.inputs, options.get("ordinary", True)
        self._kernel, self._call, self._options = kernel, call, options
        self._ours = captured.reachable(kernel, call.args)
        self._seen = seen = _FirstLook(reference, call, options)
        ours = captured.paired(self._ours, [*seen.state.values()])
        for name, each in seen.state.items():
            if each not in ours:
                raise ValueError(
                    f"the reference writes to {name}, and the kernel holds no tensor with its values. "
                    "Pass it to both as an argument, and declare it `in_place`"
                )
        self._flat = call.flat(kernel, list(seen.outputs), {name: ours[each] for name, each in seen.state.items()})
        frozen = captured.paired(self._ours, [each for each in seen.held if each.tensor.is_floating_point()])
        weights = [each.tensor for each in frozen.values() if isinstance(each.tensor, nn.Parameter)]
        dtypes = [
            real_dtype(x.dtype)
            for x in [*self.args.values(), *weights]
            if is_inexact(x.dtype) and not is_float8(x.dtype)
        ]
        self.trial = Trial(
            _spec(call, seen, options),
            Implementation(Impl("kernel", lambda: self._flat, partial=False), self._flat, own=True),
            coarsest(dtypes or [torch.bfloat16]),
            max((tensor.device for tensor in self.args.values()), key=lambda device: device.type != "cpu"),
            Row({**_LIMITS, **(options.get("limits") or {})}, {}),
            options.get("seed", 0),
            Record("", "", ""),
            parameters=[Parameter(mine.tensor, theirs.tensor) for theirs, mine in frozen.items()],
            draws=verdicts.HASTY_DRAWS,
            may_load_unwritten=True,
        )

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """Returns the context in which the kernel can run: on a CPU, that of the patched interpreter."""
        with contextlib.ExitStack() as stack:
            if self.trial.device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
                from kernelgate.runtime import launches

                interpreter.install()
                stack.enter_context(launches.stand_in_timer(run=False))
            try:
                yield
            except (RuntimeError, ValueError) as error:
                if self.trial.device.type != "cpu" or not any(
                    x in str(error) for x in ("active drivers", "cpu tensor?")
                ):
                    raise
                raise SetupError(
                    "a Triton kernel takes CPU tensors only under its interpreter. Set TRITON_INTERPRET=1 before "
                    "Triton is imported, in the environment or at the top of conftest.py. kernelgate then patches "
                    "the interpreter to round as a GPU does, and to check every load and store"
                ) from error

    def verify(self) -> Call:
        """Judges the call in guarded memory. Call this first: only then does the spec know the kernel's results."""
        made = self.attempt()
        self.assess(made)
        return made

    def attempt(self) -> Call:
        """Makes the call of `verify`, and completes the trial from what the kernel returns."""
        trial, first = self.trial, self.trial.impl
        trial.impl = dataclasses.replace(first, function=self._first_call)
        try:
            with magnitudes.same_random_numbers(self.args):
                made = guarding.attempt(trial, self.args, trial.gradients, layouts.surrounded_as_it_is)
        finally:
            trial.impl = first
        self._require_no_other_gradient()
        return made

    def assess(self, made: Call) -> None:
        """Judges the call that `attempt` has `made`."""
        try:
            self.trial.assess(made, self.ordinary, float64=True, certain=True)
        except verdicts.TooWide:
            raise
        except Fault as fault:
            failed = {measure.metric for measure in self.trial.record.measures if measure.share > 1}
            hints = ["If the inputs aren't random, their errors may go together: pass ordinary=False."] * (
                bool(failed) and "max" not in failed
            )
            exact = [
                each.name
                for each in self.trial.spec.outputs
                if not each.choice and not is_inexact(made.results[each.name].dtype)
            ]
            if any(measure.share > 1 and measure.output in exact for measure in self.trial.record.measures):
                hints.append("If rounding may tip an integer result, as at a tie, say how it is decided in `choices`.")
            raise Fault("\n".join([str(fault), *hints])) from None

    def _first_call(self, **inputs: Tensor) -> tuple[Tensor, ...]:
        """Calls the kernel, and holds its outputs' dtypes, and what they train, against the reference's."""
        returned = self._flat(**inputs)
        outputs = dict(zip([each.name for each in self.trial.spec.outputs], returned, strict=True))
        if self._options.get("check_dtype", True):
            self._seen.require_dtypes(outputs, [self.trial.dtype, *(x.dtype for x in inputs.values())])
        judged = {name: x for name, x in outputs.items() if name not in self._options.get("nondifferentiable", ())}
        trains = any(x.requires_grad for x in [*self.args.values(), *outputs.values()]) or isinstance(
            self._kernel, nn.Module
        )
        if lost := [name for name, x in judged.items() if not x.requires_grad and self._seen.has_gradient(name)]:
            complaint = (
                f"{' and '.join(lost)} carries no gradient, but the reference's does. "
                f"If that is meant, pass nondifferentiable={lost}, or test under torch.no_grad()"
            )
            if trains:
                raise Fault(complaint)
            warnings.warn(f"only the forward pass is judged: {complaint}", stacklevel=2)
        both = [name for name, x in judged.items() if x.requires_grad and name in self._seen.differentiable]
        self._only_ours = [name for name, x in judged.items() if x.requires_grad and name not in both]
        self._trained = self._judged(captured.trained_by(judged.values(), inputs.values(), self._ours))
        self._pair_parameters(bool(both))
        declared = [
            dataclasses.replace(
                each,
                dtype=outputs[each.name].dtype,
                differentiable=each.name in both,
                grad_used_up=each.grad_used_up and each.name in both,
            )
            for each in self.trial.spec.outputs
        ]
        self.trial.spec = dataclasses.replace(self.trial.spec, outputs=declared)
        return returned

    def _judged(self, weights: Sequence[Captured]) -> list[Captured]:
        left_out = self._options.get("nondifferentiable", ())
        return [each for each in weights if each.name not in left_out and each.path not in left_out]

    def _pair_parameters(self, backward: bool) -> None:
        theirs = self._judged(self._seen.trained) if backward else []
        pairs = captured.paired(self._trained, theirs)
        # One that the kernel holds, but doesn't train, gets zeros.
        pairs |= captured.paired(
            [x for x in self._ours if x.tensor.requires_grad and x not in pairs.values()],
            [x for x in theirs if x not in pairs],
        )
        alone = [("reference", each) for each in theirs if each not in pairs]
        alone += [("kernel", each) for each in self._trained if backward and each not in pairs.values()]
        for side, each in alone:
            raise Fault(
                f"only the {side} gives a gradient to {each.name}, of shape {tuple(each.tensor.shape)}: the other "
                "trains no tensor with its values. Give both the same weights, with requires_grad. To leave it "
                f"unjudged, pass nondifferentiable={sorted({each.name for _, each in alone})}"
            )
        inputs = list(self.trial.spec.inputs)
        for other, mine in pairs.items():
            name = f"the parameter {mine.name}" if mine.name in self.args else mine.name
            grad = _gradient_name(name, self._options)
            inputs.append(Input(name, (), grad, mine.tensor.dtype, precision=self._options.get("precision")))
            self.trial.parameters.append(Parameter(mine.tensor, other.tensor, grad))
        self.trial.spec = dataclasses.replace(self.trial.spec, inputs=inputs)
        results = self.trial.spec.results
        self.trial.ill_conditioned = _selected("ill_conditioned", self._options, results)

    def _require_no_other_gradient(self) -> None:
        """Raises Fault if a gradient flows through an output of which the reference has none."""
        trial, spec = self.trial, self.trial.spec
        if not (names := self._only_ours):
            return
        outputs = [
            dataclasses.replace(each, differentiable=each.name in names, grad_used_up=False) for each in spec.outputs
        ]
        trial = dataclasses.replace(trial, spec=dataclasses.replace(spec, outputs=outputs))
        leaves = calling.with_leaves(spec, calling.cloned({name: x.detach() for name, x in self.args.items()}))
        results, weights = trial.forward(leaves), {each.name: each.tensor for each in self._trained}
        found = calling.backward(spec, leaves, results, trial.gradients(results), parameters=weights)
        if any(x.count_nonzero() for x in found.values()):
            raise Fault(
                f"the reference's {' and '.join(names)} carries no gradient, so the kernel's can't be judged. Take the "
                f"reference out of torch.no_grad(), or if that is meant, pass nondifferentiable={names}"
            )


class _FirstLook:
    """What a first forward call shows of the reference.

    Attributes:
        outputs: the dtype of each.
        differentiable: those of them that require a gradient.
        held: the tensors that it holds itself.
        trained: the tensors beside the arguments that get a gradient.
        state: those that it changes, by name.
    """

    def __init__(self, reference: Function, call: FlatCall, options: Options) -> None:
        self._reference, self._call = reference, call
        self._updated = [*_selected("in_place", options, call.inputs), *_selected("write_only", options, call.inputs)]
        self._changed = [*self._updated, *calling.select(call.inputs, options.get("used_up", ()))]
        self._filled = calling.select(call.inputs, options.get("write_only", ()))
        self.held = captured.reachable(reference, call.args)
        run = magnitudes.Reference(self._formula, call.inputs, {}, self._changed)
        self.outputs, self._widened = run.dtypes, run.widened
        if (names := options.get("outputs")) is not None and len(names) != len(self.outputs):
            raise ValueError(f"outputs has {len(names)} names, but the reference returns {len(self.outputs)} tensors")
        written = {x.untyped_storage().data_ptr() for x in run.overwritten} - {
            x.untyped_storage().data_ptr() for x in call.inputs.values()
        }
        self.state = {each.name: each for each in self.held if _has_changed(each, written)}
        for each in self.state.values():
            each.put_back()
        self.flat = call.flat(reference, list(self.outputs), self.state)

    def _leaves(self, inputs: Arguments) -> Arguments:
        trained = [name for name, x in self._call.inputs.items() if x.requires_grad and name not in self._filled]
        return {name: x.requires_grad_(name in trained) for name, x in inputs.items()}

    def _formula(self, inputs: Arguments, _: Mapping[str, Tensor]) -> Results:
        call, given = self._call, calling.writable(self._leaves(inputs), inputs)
        before = calling.cloned(calling.select(given, self._updated))
        returned = call.apply(self._reference, given)
        outputs = call.named(returned)
        alike = [tensor.shape for tensor in outputs.values()] == [tensor.shape for tensor in before.values()]
        if alike and all(calling.is_untouched(given[name], old) for name, old in before.items()):
            call.stands_for = dict(zip(outputs, before, strict=True))
            outputs = call.named(returned)
        self.differentiable = [name for name, x in outputs.items() if x.requires_grad]
        self.trained = captured.trained_by(outputs.values(), inputs.values(), self.held)
        return outputs

    def has_gradient(self, name: str) -> bool:
        """Whether a gradient other than zero flows through the output `name`."""

        def formula(inputs: Arguments, _: Mapping[str, Tensor]) -> Results:
            output = self.flat(**calling.writable(self._leaves(inputs), inputs))[list(self.outputs).index(name)]
            leaves = [x for x in (*inputs.values(), *(each.tensor for each in self.trained)) if x.requires_grad]
            found = torch.autograd.grad(
                output, leaves, torch.randn_like(output), retain_graph=True, materialize_grads=True
            )
            return {str(at): x.count_nonzero() for at, x in enumerate(found)}

        return name in self.differentiable and any(
            magnitudes.Reference(formula, self._call.inputs, {}, self._changed).values.values()
        )

    def require_dtypes(self, outputs: Results, inputs: Collection[torch.dtype]) -> None:
        """Raises Fault unless the kernel's `outputs` have dtypes that fit the reference's, or its `inputs`'."""
        largest = max(x.numel() for x in self._call.inputs.values())
        for name, dtype in self.outputs.items() if not self._widened else ():
            got, reduced = outputs[name].dtype, outputs[name].numel() < largest
            if not _may_stand_for(got, dtype, inputs, reduced) and not _may_stand_for(
                got, want := self._own_dtype(name) or got, inputs, reduced
            ):
                raise Fault(f"{name} is {got}, but the reference's is {want}. If that is meant, pass check_dtype=False")

    def _own_dtype(self, name: str) -> torch.dtype | None:
        """Returns the dtype of an output when PyTorch itself runs the reference, if it can."""
        with contextlib.suppress(RuntimeError), torch.no_grad():
            return self.flat(**calling.cloned(self._call.inputs))[list(self.outputs).index(name)].dtype
        return None


def _has_changed(each: Captured, written: Collection[int]) -> bool:
    """Whether a held tensor lies in `written` storage, or was replaced, other than by a cache that has grown."""
    if (now := each.now) is each.tensor:
        return now.layout == torch.strided and now.untyped_storage().data_ptr() in written
    return now is not None and now.shape == each.tensor.shape and not compare.same_values(now, each.tensor).all()


def _by_keyword(**inputs: Tensor) -> None:
    """The signature of a flattened function."""


def _selected(option: str, options: Mapping[str, Any], known: Mapping[str, Any]) -> Collection[str]:
    """Returns the names in `known` that `option` lists, and raises ValueError if it lists another."""
    for name in options.get(option) or ():
        if not calling.select(known, [name]):
            raise ValueError(f"{option}: there is no tensor '{name}'; {suggest(name, known)}")
    return list(calling.select(known, options.get(option) or ()))


def _gradient_name(name: str, options: Options) -> str:
    return f"d{name}" if options.get("expected") else f"the gradient of {name}"


def _spec(call: FlatCall, seen: _FirstLook, options: Options) -> Spec:
    in_place, write_only = (_selected(option, options, call.inputs) for option in ("in_place", "write_only"))
    used_up = _selected("used_up", options, {**call.inputs, **seen.outputs})
    choices, precision, expected = options.get("choices") or {}, options.get("precision"), options.get("expected")
    _selected("choices", options, seen.outputs)
    if not (seen.outputs or seen.state or in_place or write_only):
        raise ValueError("the reference returns no tensor, and no input is in_place or write_only: nothing to compare")

    def flat_choice(choice: Choice) -> Choice:
        return dataclasses.replace(choice, scores=lambda **inputs: call.apply(choice.scores, inputs))

    def flat_expected(query: Query) -> Mapping[str, Expected]:
        assert expected is not None
        return expected(dataclasses.replace(query, args=call.nested(query.args)))

    inputs = [
        Input(
            name,
            (),
            _gradient_name(name, options)
            if tensor.requires_grad and torch.is_grad_enabled() and name not in write_only
            else None,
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
            dtype,
            is_inexact(dtype),
            precision=precision,
            choice=flat_choice(choices[name]) if name in choices else None,
            grad_used_up=name in used_up and is_inexact(dtype),
        )
        for name, dtype in (seen.outputs | {name: each.tensor.dtype for name, each in seen.state.items()}).items()
    ]
    return Spec(
        kernel=_by_keyword,
        inputs=inputs,
        outputs=outputs,
        make_inputs=dict,
        cases=(),
        reference=seen.flat,
        expected=expected and flat_expected,
    )


def _may_stand_for(got: torch.dtype, want: torch.dtype, inputs: Collection[torch.dtype], reduced: bool) -> bool:
    """A reference may leave out the last cast: to an input's dtype, to or from FP8, or if `reduced`, to float32."""
    if not is_inexact(got) or not is_inexact(want) or got.is_complex != want.is_complex:
        return not is_inexact(got) and not is_inexact(want)
    if got.itemsize < want.itemsize:
        return (
            real_dtype(got) in map(real_dtype, inputs)
            or any(map(is_float8, [got, *inputs]))
            or (reduced and got == torch.float32)
        )
    return got == want or (reduced and got == torch.float32)
