"""One implementation in one dtype, put to the test: inputs → call → comparison → record."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernelgate.draw import Draw, stable_seed
from kernelgate.errors import Fault, Unsupported
from kernelgate.expected import Expected
from kernelgate.numerics import calling, compare, expecting, in_place, judging, summary
from kernelgate.numerics.calling import Results
from kernelgate.numerics.judging import Rule, Screen
from kernelgate.numerics.transcript import Transcript
from kernelgate.records import Record
from kernelgate.spec import Arguments, Case, Query, Spec
from kernelgate.suite import Suite
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import Row, dtype_name

Grads = Mapping[str, Tensor]
"""Incoming gradients by output name."""

_NO_BACKWARD = "backward is unsupported"


@dataclass(frozen=True)
class Call:
    args: Arguments
    """With the values from before the call."""
    grads: Grads
    results: Results
    _unread_checks: list[Callable[[], None]] = field(default_factory=list, repr=False, compare=False)

    def require_unchanged(self) -> None:
        """Waits for the device, the first time, and raises if the call changed what it may only read."""
        while self._unread_checks:
            self._unread_checks.pop(0)()


@dataclass
class Trial:
    """The `trial` fixture."""

    spec: Spec
    impl: Implementation
    dtype: torch.dtype
    device: torch.device
    row: Row
    seed: int
    record: Record
    observers: list[Callable[[Arguments], contextlib.AbstractContextManager[Any]]] = field(default_factory=list)
    """Entered around each call of the implementation, with its arguments."""
    spoiled_process: bool = False
    """Set while a failure would leave this process unfit for further tests."""
    transcript: Transcript | None = None
    """For `--save-failures`."""
    summarises: bool = False
    """Whether the record gets figures on each reference, which only the gate reads."""

    @classmethod
    def of(
        cls,
        suite: Suite,
        kernel: str,
        impl: Implementation,
        dtype: torch.dtype,
        device: torch.device,
        inputs: str,
        seed: int = 0,
        record: Record | None = None,
    ) -> "Trial":
        """The values depend on the kernel, on `inputs`, such as a case's id, and on `seed` alone."""
        name = dtype_name(str(dtype))
        record = record or Record("", kernel, "", impl.name, name)
        row = suite.rows(kernel)[name]
        return cls(suite.specs[kernel], impl, dtype, device, row, stable_seed(kernel, inputs, seed), record)

    @functools.cached_property
    def draw(self) -> Draw:
        return Draw(self.dtype, self.device, self.seed)

    @property
    def waives(self) -> dict[str, str]:
        """The checks from which the spec or the implementation is excused, each with its reason."""
        return {**self.spec.waives, **self.impl.declared.waives}

    def start_over(self) -> None:
        """The same values are drawn again."""
        vars(self).pop("draw", None)
        if self.transcript:
            self.transcript.clear()

    def inputs(self, **params: Any) -> Arguments:
        return self.spec.make_inputs(self.draw, **params)

    def gradients(self, results: Results) -> dict[str, Tensor]:
        """Random incoming gradients for the differentiable outputs."""
        outputs = calling.among(results, [output.name for output in self.spec.outputs if output.differentiable])
        grads = {
            name: Draw(tensor.dtype, self.device, stable_seed(self.seed, name)).normal(*tensor.shape)
            for name, tensor in outputs.items()
        }
        return calling.lacking(grads, calling.absent_from(results))

    def run(self, args: Arguments, grads: Grads | None = None) -> Results:
        """The outputs, and with `grads` also the gradients."""
        return self.attempt(args, (lambda _: grads) if grads else None).results

    def attempt(
        self, args: Arguments, make_grads: Callable[[Results], Grads] | None, trainable: Collection[str] | None = None
    ) -> Call:
        """One forward call, then one backward call if `make_grads` gives gradients for its outputs.

        All differentiable inputs ask for a gradient, or those that are `trainable`. Whatever the call may change has
        its old values again afterwards.
        """
        call = self._start_call(args, make_grads, trainable)
        call.require_unchanged()
        return call

    def _start_call(
        self, args: Arguments, make_grads: Callable[[Results], Grads] | None, trainable: Collection[str] | None = None
    ) -> Call:
        spec = self.spec
        given = leaves = in_place.without_overlap(spec, args)
        differentiate = make_grads is not None and spec.differentiable
        if differentiate:
            leaves = calling.with_leaves(spec, given, trainable)
            differentiate = any(leaf.requires_grad for leaf in calling.differentiable_inputs(spec, leaves).values())
        grads: Grads = {}
        with (
            in_place.lending_inputs(spec, given) as inputs,
            contextlib.ExitStack() as loans,
            contextlib.ExitStack() as observers,
        ):
            for observer in self.observers:
                observers.enter_context(observer(given))
            outputs, lent = self.forward(leaves), [inputs]
            results, absent = inputs.after_forward(outputs), dict(calling.absent_from(outputs))
            if make_grads is not None and differentiate:
                grads = make_grads(outputs)
                incoming = loans.enter_context(in_place.lending_gradients(spec, grads))
                lent.insert(0, incoming)
                found = self.backward(leaves, outputs, grads)
                results = results | inputs.apart(incoming.apart(found))
                if not found:
                    absent |= calling.absent_from(found)
                    grads = calling.lacking({}, dict.fromkeys(spec.results, _NO_BACKWARD))
            observers.close()
            checks = [loan.start_last_check() for loan in lent]
        return Call(args, grads, calling.lacking(results, absent), checks)

    def forward(self, args: Arguments) -> Results:
        """The bare call, which may change inputs and never waits for the device.

        Someone else's function that declines is asked again without its optional outputs.
        """
        asked = [] if self.impl.own else [out for out in calling.asked_outputs(self.spec, args) if out.only_if]
        options = list(dict.fromkeys(output.only_if for output in asked))
        function = self.impl.function
        if self.transcript:
            function = self.transcript.watching(function, {id(x): name for name, x in calling.tensors(args).items()})
        for dropped in (some for count in range(len(options) + 1) for some in itertools.combinations(options, count)):
            fewer = {name: False if name in dropped else value for name, value in args.items()}
            try:
                results = calling.call(self.spec, function, fewer, self.impl.cannot_ask)
            except NotImplementedError as error:
                if not self.impl.partial:
                    raise
                reason = str(error) or "no reason given"
                continue
            if self.transcript:
                self.transcript.note_outputs(results)
            missing = [output.name for output in asked if not calling.among(results, [output.name])]
            absent = {name: f"{name} is unsupported" for name in missing}
            for note in absent.values():
                self.record.note(note)
            return calling.lacking(results, absent)
        raise Unsupported(reason)

    def backward(self, leaves: Arguments, outputs: Results, grads: Grads, retain: bool = False) -> Results:
        """The bare backward pass. Empty, with a note in the record, if the implementation has none."""
        if self.transcript:
            self.transcript.before_backward(calling.wanted_gradients(self.spec, leaves), outputs, grads, retain)
        try:
            found = calling.backward(self.spec, leaves, outputs, grads, retain)
        except NotImplementedError:
            if not self.impl.partial:
                raise
            found = {}
        if self.transcript:
            self.transcript.note_gradients(found)
        if not found:
            if not self.impl.partial:
                raise Fault(f"{' and '.join(grads) or 'the result'} carries no gradient")
            self.record.note(_NO_BACKWARD)
            return calling.lacking({}, {tensor.grad: _NO_BACKWARD for tensor in self.spec.inputs if tensor.grad})
        return found

    def expect(
        self, args: Arguments, results: Results, grads: Grads | None = None, float64: bool = False
    ) -> Mapping[str, Expected]:
        def widened(tensors: Mapping[str, Any]) -> Arguments:
            return calling.map_floats(tensors, lambda tensor: tensor.to(torch.float64 if float64 else torch.float32))

        actual = calling.lacking(self._outputs(results), calling.absent_from(results))
        return expecting.answer(self.spec, Query(widened(args), widened(grads or {}), self.dtype, actual, self.seed))

    def judge(
        self,
        results: Results,
        expected: Mapping[str, Expected],
        ordinary: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Applies the strict rule to each of `results`, which are in `dtype` if that is given."""
        rule = functools.partial(compare.strict, ordinary=ordinary)
        self.judge_by(rule, results, expected, dtype, screen=functools.partial(compare.screen, ordinary=ordinary))

    def judge_by(
        self,
        rule: Rule,
        results: Results,
        expected: Mapping[str, Expected],
        dtype: torch.dtype | None = None,
        *,
        screen: Screen | None = None,
    ) -> None:
        if unknown := [name for name in results if name not in expected]:
            raise ValueError(f"`expected` gives no value for {', '.join(unknown)}")
        started = [self._start(rule, screen, name, actual, expected[name], dtype) for name, actual in results.items()]
        problems = [problem() for problem in started]
        if any(problems):
            raise Fault("\n".join(filter(None, problems)))

    def assess(self, call: Call, ordinary: bool = False, float64: bool = False) -> None:
        try:
            try:
                expected = self.expect(call.args, call.results, call.grads, float64)
            finally:
                # Only now, so that the device had work meanwhile. A changed input outranks the reference's error.
                call.require_unchanged()
        except (RuntimeError, LookupError, ValueError) as error:
            if call.grads and not isinstance(error, torch.OutOfMemoryError):
                # The incoming gradients were made like the outputs, so it may be an output that is misshapen.
                absent = calling.absent_from(call.results)
                self.assess(Call(call.args, {}, calling.lacking(self._outputs(call.results), absent)), False, float64)
            raise
        for name in (output.name for output in self.spec.outputs if output.is_list):
            got, wanted = len(calling.among(call.results, [name])), len(calling.among(expected, [name]))
            if got != wanted and name not in calling.absent_from(call.results):
                raise Fault(f"{name} holds {got} tensors, but should hold {wanted}")
        self.judge(call.results, expected, ordinary)

    def verify(self, args: Arguments, ordinary: bool = False, float64: bool = False) -> Call:
        """Runs forward and backward, and applies the strict rule to everything."""
        call = self._start_call(args, self.gradients)
        if not all(tensor.is_floating_point() for tensor in calling.tensors(args).values()):
            # A changed index could lead the reference out of bounds.
            call.require_unchanged()
        self.assess(call, ordinary, float64)
        return call

    def verify_case(self, case: Case) -> Call:
        return self.verify(self.inputs(**case.params), case.ordinary, case.float64)

    def _outputs(self, results: Results) -> Results:
        return calling.among(results, [*(output.name for output in self.spec.outputs), *self.spec.updated])

    def _start(
        self,
        rule: Rule,
        screen: Screen | None,
        name: str,
        actual: Tensor,
        expected: Expected,
        dtype: torch.dtype | None,
    ) -> Callable[[], str]:
        result, sample = self.spec.results[name], expected.sample
        shape = tuple(sample.shape if sample else expected.value.shape)
        if actual.shape != shape:
            if self.transcript:
                self.transcript.demand(name, actual, "shape", shape)
            return lambda: f"{name} has shape {tuple(actual.shape)}, but should have {shape}"
        if actual.dtype != (dtype := dtype or result.dtype or self.dtype):
            if self.transcript:
                self.transcript.demand(name, actual, "dtype", dtype)
            return lambda: f"{name} is {actual.dtype}, but should be {dtype}"
        if actual.device.type != self.device.type:
            return lambda: f"{name} is on {actual.device}, but the inputs are on {self.device}"
        expected = judging.with_precision(expected, result, actual.dtype, self.dtype)
        if self.summarises and name not in self.record.references:
            self.record.references[name] = summary.of(expected, actual.dtype)
        limits = self.row.for_output(result.name)
        return judging.start(rule, screen, name, result, actual, expected, limits, self.record, self.transcript)


@contextlib.contextmanager
def explaining(context: str | Callable[[], str]) -> Iterator[None]:
    """Says under which conditions a failure came about. A function is asked only then."""
    try:
        yield
    except Exception as error:
        text = context() if callable(context) else context
        if isinstance(error, Fault):
            raise Fault(f"{text}:\n{error}") from None
        error.add_note(text)
        raise
