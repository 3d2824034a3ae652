"""Tests one implementation in one dtype: it makes the call, asks the reference, compares, and records the errors."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kernelgate.draw import Draw, stable_seed
from kernelgate.errors import Fault
from kernelgate.expected import Expected, Format, is_inexact, real_dtype
from kernelgate.numerics import calling, compare, in_place, judging, locate, partial, summary, verdicts
from kernelgate.numerics.calling import Results
from kernelgate.numerics.captured import Parameter
from kernelgate.numerics.expecting import Answers
from kernelgate.numerics.transcript import Transcript
from kernelgate.numerics.verdicts import Finding
from kernelgate.records import Record
from kernelgate.spec import Arguments, Case, Function, Query, Spec
from kernelgate.suite import Suite
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import Row, dtype_name

Grads = Mapping[str, Tensor]
"""Incoming gradients by output name."""

_NO_BACKWARD = "backward is unsupported"
_MUST_DECLINE = "Where it has none, it must raise NotImplementedError for inputs that require a gradient"


@dataclass(frozen=True)
class Call:
    """One forward call of a trial, with its backward pass if there was one.

    Args:
        args: the arguments, with the values from before the call.
        grads: the incoming gradients by output name. Empty without a backward pass.
        results: the outputs, the new values of updated inputs, and the gradients, by name.
    """

    args: Arguments
    grads: Grads
    results: Results


@dataclass
class Trial:
    """One implementation in one dtype, within one test. This is the `trial` fixture.

    Args:
        spec: the kernel's contract.
        impl: the implementation under test.
        dtype: the dtype under test.
        device: where its tensors lie.
        row: the limits from tolerances.toml.
        seed: decides the values of the inputs and incoming gradients.
        record: receives the errors that are measured, and notes on what was left out.
        observers: each takes a call's arguments, and returns a context manager to put around the call.
        spoiled_process: true while a failure would leave this process unfit for further tests.
        transcript: writes the calls down, for `--save-failures`.
        summarises: whether the record gets figures on each reference, which the gate reads.
        parameters: the weights that the implementation and the reference hold themselves, as modules do.
        draws: after how many draws of noise a result is compared with default magnitudes, until it passes.
        ill_conditioned: the results whose magnitudes may be as wide as they come out.
        may_load_unwritten: whether the implementation may load memory that was never written, if it then ignores it.
    """

    spec: Spec
    impl: Implementation
    dtype: torch.dtype
    device: torch.device
    row: Row
    seed: int
    record: Record
    observers: list[Callable[[Arguments], contextlib.AbstractContextManager[Any]]] = field(default_factory=list)
    spoiled_process: bool = False
    transcript: Transcript | None = None
    summarises: bool = False
    parameters: list[Parameter] = field(default_factory=list)
    draws: tuple[int, ...] = verdicts.DRAWS
    ill_conditioned: Collection[str] = ()
    may_load_unwritten: bool = False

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
        """Returns a trial of `impl` in `dtype` on `device`, with the spec and limits that `suite` has for `kernel`.

        Its values depend only on `kernel`, `seed` and the label `inputs`, such as a case's id. `record` is by default
        a new one.
        """
        record = record or Record("", kernel, "", impl.name, dtype_name(dtype))
        row = suite.rows(kernel)[dtype_name(dtype)]
        return cls(suite.specs[kernel], impl, dtype, device, row, stable_seed(kernel, inputs, seed), record)

    @functools.cached_property
    def draw(self) -> Draw:
        """The source of this trial's random tensors."""
        return Draw(self.dtype, self.device, self.seed)

    @property
    def waives(self) -> dict[str, str]:
        """The checks from which the spec or the implementation is excused, each with its reason."""
        return {**self.spec.waives, **self.impl.declared.waives}

    def with_function(self, function: Function) -> "Trial":
        """Returns a copy that calls `function`, a wrapper around the implementation, and shares this one's record."""
        return replace(self, impl=replace(self.impl, function=function))

    def start_over(self) -> None:
        """Forgets the calls so far, so that the same values are drawn again."""
        vars(self).pop("draw", None)
        if self.transcript:
            self.transcript.clear()

    def inputs(self, **params: Any) -> Arguments:
        """Returns new arguments from the spec's `make_inputs`, which is given `params`."""
        return self.spec.make_inputs(self.draw, **params)

    def gradients(self, results: Results) -> dict[str, Tensor]:
        """Returns a random incoming gradient for each differentiable output in `results`, the same each time."""
        grads = {}
        for name, tensor in calling.differentiable_outputs(self.spec, results).items():
            draw = Draw(real_dtype(tensor.dtype), self.device, stable_seed(self.seed, name))
            grads[name] = (
                torch.view_as_complex(draw.normal(*tensor.shape, 2))
                if tensor.is_complex()
                else draw.normal(*tensor.shape)
            )
        return calling.with_missing(grads, calling.missing_from(results))

    def verify(self, args: Arguments, ordinary: bool = False, float64: bool = False) -> Call:
        """Calls the implementation, forward and backward, and raises Fault unless every result passes the strict rule.

        Args:
            args: the arguments by name.
            ordinary: whether errors are independent, so that the limits on `rms` and `bias` apply too.
            float64: whether the reference works in float64, as extreme values need.
        """
        call = self.attempt(args, self.gradients)
        self.assess(call, ordinary, float64)
        return call

    def verify_case(self, case: Case) -> Call:
        """Verifies a call on new inputs of `case`."""
        return self.verify(self.inputs(**case.params), case.ordinary, case.float64)

    def require_backward_on_probes(self, call: Call) -> None:
        """Raises Fault if `call` had a backward pass, but the implementation silently has none on a probe."""
        trained = self.impl.partial and call.grads and all(x.numel() for x in call.results.values())
        if trained and (other := partial.probe_with(False, self.spec, self.impl, self.dtype, self.device)):
            raise Fault(
                f"the implementation has a backward pass here, but gives no gradient for {other}. {_MUST_DECLINE}"
            )

    def run(self, args: Arguments, grads: Grads | None = None) -> Results:
        """Returns the outputs for `args` without judging them. With incoming `grads`, it returns the gradients too."""
        return self.attempt(args, (lambda _: grads) if grads else None).results

    def attempt(
        self, args: Arguments, make_grads: Callable[[Results], Grads] | None, trainable: Collection[str] | None = None
    ) -> Call:
        """Calls the implementation, and raises Fault if it changes a tensor that it may only read.

        Tensors that it may change have their old values again afterwards.

        Args:
            args: the arguments by name.
            make_grads: takes the outputs, and returns their incoming gradients. With None there is no backward pass.
            trainable: the inputs that require a gradient. By default, all that have one.
        """
        spec = self.spec
        given = in_place.without_overlap(spec, args)
        leaves = calling.with_leaves(spec, given, trainable) if make_grads and spec.differentiable else given
        grads: Grads = {}
        with in_place.lending_inputs(spec, given) as inputs, contextlib.ExitStack() as observers:
            for observer in self.observers:
                observers.enter_context(observer(given))
            outputs = self.forward(leaves)
            # Only now, since an example's first call completes its spec.
            training = self.spec.differentiable and bool(calling.wanted_gradients(spec, leaves) or self._trained)
            inputs.check_forward(outputs)
            results, missing = inputs.keep(outputs), calling.missing_from(outputs)
            if make_grads and training:
                grads = make_grads(outputs)
                with in_place.lending_gradients(spec, grads) as incoming:
                    found = inputs.keep(incoming.keep(self._backward(leaves, outputs, grads)))
                results |= found
        if make_grads and training and not found:
            missing = {**missing, **calling.missing_from(self._excuse_backward(leaves, outputs, grads))}
            grads = calling.with_missing({}, dict.fromkeys(spec.results, _NO_BACKWARD))
        return Call(args, grads, calling.with_missing(results, missing))

    def forward(self, args: Arguments) -> Results:
        """Returns the outputs of a bare forward call on `args`: nothing is watched or restored, and nothing waits."""
        function = self.impl.function
        if self.transcript:
            function = self.transcript.watching(function, {id(x): name for name, x in calling.tensors(args).items()})
        outputs = partial.forward(self.spec, self.impl, function, args)
        if self.transcript:
            self.transcript.note_outputs(outputs)
        for reason in calling.missing_from(outputs).values():
            self.record.note(reason)
        return outputs

    def backward(self, leaves: Arguments, outputs: Results, grads: Grads, retain: bool = False) -> Results:
        """Returns the gradients of a bare backward pass, or none if the implementation is forward-only.

        Args:
            leaves: the forward call's arguments, some of which require a gradient.
            outputs: what it returned.
            grads: the incoming gradients.
            retain: whether another backward pass may follow.
        """
        return self._backward(leaves, outputs, grads, retain) or self._excuse_backward(leaves, outputs, grads)

    def assess(self, call: Call, ordinary: bool = False, float64: bool = False, certain: bool = False) -> None:
        """Raises Fault unless each result of `call` passes the strict rule. `ordinary` and `float64` are `verify`'s.

        A result whose default magnitudes are too wide to judge by raises `TooWide` if the call is `ordinary` or the
        verdict must be `certain`. Otherwise the record gets a note.
        """
        try:
            answers = self.answers(call, float64)
        except (RuntimeError, LookupError, ValueError) as error:
            if call.grads and not isinstance(error, torch.OutOfMemoryError):
                # The incoming gradients were made like the outputs, so it may be an output that is misshapen.
                self.assess(Call(call.args, {}, calling.without_gradients(self.spec, call.results)), False, float64)
            raise
        self.assess_by(answers, call, ordinary, certain)

    def answers(self, call: Call, float64: bool = False) -> Answers:
        """Returns what the spec says of `call`. `float64` is `verify`'s."""
        query = Query(call.args, call.grads, self.dtype, call.results, self.seed)
        return Answers(self.spec, query, float64, self.parameters)

    def assess_by(self, answers: Answers, call: Call, ordinary: bool, certain: bool = False) -> None:
        """Does what `assess` does with `call`, `ordinary` and `certain`, by the `answers` for that call."""
        for name in (output.name for output in self.spec.outputs if output.is_list):
            got, wanted = len(calling.select(call.results, [name])), len(calling.select(answers.names, [name]))
            if got != wanted and name not in calling.missing_from(call.results):
                raise Fault(f"{name} holds {got} tensors, but should hold {wanted}")
        examine = functools.partial(self._examine, functools.partial(compare.strict, ordinary=ordinary), call.results)
        findings = verdicts.settle(answers, examine, call.results, self.draws, ordinary)
        if problems := self._problems(call.results, findings):
            failed = [name for name, finding in findings.items() if not finding.passed]
            # The averages tell rounding from other faults, even where they have no limits.
            examine = functools.partial(self._examine, functools.partial(compare.strict, ordinary=True), call.results)
            dtypes = {tensor.dtype for tensor in calling.tensors(call.args).values()} | {self.dtype}
            if not any(findings[name].final for name in failed):
                problems += filter(None, [verdicts.explanation(answers, examine, failed, dtypes)])
            raise Fault("\n".join(problems))
        blind = {
            name: finding.blind
            for name, finding in findings.items()
            if finding.blind and name not in self.ill_conditioned
        }
        if blind and (ordinary or certain):
            raise verdicts.TooWide(blind)
        for name in blind:
            self.record.note(f"on some inputs {name} is too ill-conditioned to show an error of 10%")

    def expect(
        self, args: Arguments, results: Results, grads: Grads | None = None, float64: bool = False
    ) -> Mapping[str, Expected]:
        """Returns the reference's value and magnitude for each result.

        Args:
            args: the call's arguments.
            results: what the implementation returned, for a contract that defines one output by another.
            grads: the incoming gradients, if the inputs' gradients are wanted too.
            float64: whether the spec's own `expected` works in float64, and not in float32.
        """
        return next(self.answers(Call(args, grads or {}, results), float64).after(verdicts.DRAWS[-1:]))

    def judge(
        self,
        results: Results,
        expected: Mapping[str, Expected],
        ordinary: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Records the errors of `results`, and raises Fault unless each passes the strict rule.

        Args:
            results: the tensors to judge, by name.
            expected: what each should be, as `expect` returns it.
            ordinary: whether the limits on `rms` and `bias` apply too.
            dtype: the dtype that all results must have, in place of the spec's.
        """
        self.judge_by(functools.partial(compare.strict, ordinary=ordinary), results, expected, dtype)

    def judge_by(
        self, rule: judging.Rule, results: Results, expected: Mapping[str, Expected], dtype: torch.dtype | None = None
    ) -> None:
        """Does what `judge` does with `results`, `expected` and `dtype`, by another `rule` than the strict one."""
        findings = {name: self._examine(rule, results, name, expected, None, dtype) for name in results}
        if problems := self._problems(results, findings):
            raise Fault("\n".join(problems))

    @property
    def _trained(self) -> dict[str, Tensor]:
        return {each.grad: each.kernel for each in self.parameters if each.grad}

    def _backward(self, leaves: Arguments, outputs: Results, grads: Grads, retain: bool = False) -> Results:
        if self.transcript:
            self.transcript.before_backward(calling.wanted_gradients(self.spec, leaves), outputs, grads, retain)
        try:
            found = calling.backward(self.spec, leaves, outputs, grads, retain, self._trained)
        except NotImplementedError:
            if not self.impl.partial:
                raise
            found = {}
        if self.transcript:
            self.transcript.note_gradients(found)
        return found

    def _excuse_backward(self, leaves: Arguments, outputs: Results, grads: Grads) -> Results:
        """Notes that a call gave no gradients. That is a fault unless it said so, or never gives any."""
        complaint = f"{' and '.join(grads) or 'the result'} carries no gradient"
        if not self.impl.partial:
            raise Fault(complaint)
        silent = bool(grads) and not any(outputs[name].requires_grad for name in grads)
        # With an empty tensor there may be no gradient to lose.
        filled = all(x.numel() for x in [*grads.values(), *calling.wanted_gradients(self.spec, leaves).values()])
        if silent and filled and (other := partial.probe_with(True, self.spec, self.impl, self.dtype, self.device)):
            raise Fault(f"{complaint}, although the implementation has a backward pass for {other}. {_MUST_DECLINE}")
        self.record.note(_NO_BACKWARD)
        return calling.with_missing({}, {tensor.grad: _NO_BACKWARD for tensor in self.spec.inputs if tensor.grad})

    def _wrong_form(self, name: str, actual: Tensor, expected: Expected, dtype: torch.dtype | None) -> str:
        """Says what is wrong with a result's shape, dtype or device, if anything."""
        shape = tuple(expected.sample.shape if expected.sample else expected.value.shape)
        if actual.shape != shape:
            if self.transcript:
                self.transcript.demand(name, actual, "shape", shape)
            return f"{name} has shape {tuple(actual.shape)}, but should have {shape}"
        result = self.spec.results[name]
        # Autograd gives a gradient the dtype of its input, which may differ from case to case.
        is_gradient = any(each.grad == result.name for each in self.spec.inputs)
        if actual.dtype != (dtype := dtype or (actual.dtype if is_gradient else result.dtype or self.dtype)):
            if self.transcript:
                self.transcript.demand(name, actual, "dtype", dtype)
            return f"{name} is {actual.dtype}, but should be {dtype}"
        if actual.device.type != self.device.type:
            return f"{name} is on {actual.device}, but the inputs are on {self.device}"
        return ""

    def _examine(
        self,
        rule: judging.Rule,
        results: Results,
        name: str,
        answer: Mapping[str, Expected],
        declared: Format | None,
        dtype: torch.dtype | None = None,
    ) -> Finding:
        """Compares one result, and records nothing. See `verdicts.Examine` and `judge_by`."""
        actual, result = results[name], self.spec.results[name]
        if name not in answer:
            lack = (
                "`expected` gives no value for"
                if self.spec.expected
                else "the reference carries no gradient, so there is no"
            )
            raise ValueError(f"{lack} {name}")
        if problem := self._wrong_form(name, actual, answer[name], dtype):
            return Finding(answer[name], problem=problem, final=True)
        declared = declared or judging.declared_format(result, self.dtype)
        expected = judging.with_precision(answer[name], declared, actual.dtype, self.dtype)
        if problem := judging.stray_writes(name, result, actual, expected):
            return Finding(expected, problem=problem)
        comparison = judging.compare_result(rule, name, result, actual, expected, self.row.for_output(result.name))
        if comparison.passed and judging.is_spoilt_outside_sample(actual, expected):
            return Finding(expected, comparison, f"{name} holds NaN or ±∞ outside the part that was compared")
        return Finding(expected, comparison, final=bool(comparison.misplaced) or not is_inexact(actual.dtype))

    def _problems(self, results: Results, findings: Mapping[str, Finding]) -> list[str]:
        """Records the errors of `results`, and says what is wrong with each that has failed."""
        problems = []
        for name, finding in findings.items():
            actual, expected, comparison = results[name], finding.expected, finding.comparison
            if self.summarises and name not in self.record.references:
                self.record.references[name] = summary.of(expected, actual.dtype)
            for measure in comparison.measures if comparison else ():
                self.record.add(measure)
            if comparison and not comparison.passed:
                if self.transcript and not actual.is_complex():
                    self.transcript.compare(name, actual, expected.sample, comparison)
                axes = judging.axes_of(self.spec.results[name], actual, expected)
                axes += [locate.Axis("part", 2, range(2))] * actual.is_complex()
                self.record.heat_maps.append(locate.heat_map(name, axes, comparison.excess))
                problems.append(locate.explain(name, axes, comparison))
            elif finding.problem:
                problems.append(finding.problem)
        return problems


@contextlib.contextmanager
def explaining(context: str | Callable[[], str]) -> Iterator[None]:
    """Adds `context`, the conditions of a check, to any error inside. A function is called only if there is one."""
    try:
        yield
    except Exception as error:
        text = context() if callable(context) else context
        if isinstance(error, Fault):
            raise Fault(f"{text}:\n{error}") from None
        error.add_note(text)
        raise
