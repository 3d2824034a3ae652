"""Makes a spec with one probe out of an example, and runs the generic checks on it."""

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Check, Subject, Variant, all_checks, ranges, skip_if_waived
from kernelgate.draw import Draw
from kernelgate.errors import Fault, Unsupported, suggest
from kernelgate.example import Example
from kernelgate.numerics import calling, magnitudes, verdicts
from kernelgate.numerics.expecting import Answers
from kernelgate.plugin import frames
from kernelgate.records import Record, grouped
from kernelgate.report import causes
from kernelgate.search.running import device_error
from kernelgate.spec import Arguments, Case, Spec
from kernelgate.standalone.control import Control, dense_copy, is_part_of
from kernelgate.standalone.values import Values, copies
from kernelgate.trial import Call, Trial

# The first call is both `strict` and `guarded_memory`, and the other two take their values from a spec.
_LEFT_OUT = ("strict", "guarded_memory", "changed_option", "changed_dtype")
# These look for gross faults. The limits on averages would only give so many calls more chances to fail by bad luck.
_ON_OTHER_VALUES = ("new_values", "repeated_calls", "changed_strides", "two_calls", "scaled_loss", "cuda_graph")
_HUGE_FACTOR = 64
_MOST_REMEMBERED = 4

Test = Callable[["_ExampleTrial"], None]


@dataclass(frozen=True)
class Declarations:
    """The keywords that `check_kernel` adds to those of `assert_correct`."""

    layouts: Mapping[str, Any]
    ranges: Mapping[str, Any]
    unused: Mapping[str, Any]
    repeatable: bool
    waives: Mapping[str, str]

    def applied_to(self, spec: Spec, args: Mapping[str, Tensor]) -> Spec:
        """Returns `spec` with these declarations. Raises ValueError for one that names none of `args`, or no check."""
        if not isinstance(self.waives, Mapping):
            raise TypeError("waives must give a reason for each check, as in {'cuda_graph': 'why'}")
        checks = [each.name for each in all_checks() if each.name not in _LEFT_OUT]
        for name in self.waives.keys() - {*checks}:
            raise ValueError(f"waives: '{name}' can't be waived; {suggest(name, checks)}")
        inputs = {each.name: each for each in spec.inputs}
        for option, attribute in {"layouts": "layout", "ranges": "range", "unused": "unused"}.items():
            if not isinstance(given := getattr(self, option), Mapping):
                raise TypeError(f"{option} takes a dict whose keys are inputs, not a {type(given).__name__}")
            for name, value in given.items():
                if not (chosen := calling.select(args, [name])):
                    raise ValueError(f"{option}: there is no input '{name}'; {suggest(name, args)}")
                inputs |= {each: replace(inputs[each], **{attribute: value}) for each in chosen}
        for name, tensor in args.items():
            if isinstance(bounds := inputs[name].range, tuple | list) and not ranges.within(tensor, *bounds):
                raise ValueError(f"ranges: {name} has values outside {bounds}")
        return replace(spec, inputs=list(inputs.values()), waives=self.waives)


@dataclass
class _ExampleTrial(Trial):
    """A trial whose reference has only been seen to work on the example.

    Args:
        passed: calls on its values that have passed, from the first on.
        latest: holds the latest call, which a failure is about.
    """

    passed: list[Call] = field(default_factory=list)
    latest: list[Call] = field(default_factory=list)

    def forward(self, args: Arguments) -> calling.Results:
        self.latest[:] = [Call(args, {}, {})]
        return super().forward(args)

    def assess(self, call: Call, ordinary: bool = False, float64: bool = False, certain: bool = False) -> None:
        """A call that repeats the bits of one that has passed needs no reference. Most do, and it may be slow."""
        if any(all(map(is_part_of, vars(call).values(), vars(each).values())) for each in self.passed):
            return
        try:
            super().assess(call, ordinary, float64, certain)
        except verdicts.TooWide:
            pytest.skip("on these values the reference is too ill-conditioned to judge by")
        if ordinary and len(self.passed) < _MOST_REMEMBERED and is_part_of(call.args, self.passed[0].args):
            self.passed.append(dense_copy(call))

    def answers(self, call: Call, float64: bool = False) -> Answers:
        """The reference may need contiguous inputs, as `view` does."""
        args = {
            name: x.contiguous() if self.passed[0].args[name].is_contiguous() else x for name, x in call.args.items()
        }
        self.latest[:] = [call]
        return super().answers(Call(args, {name: x.contiguous() for name, x in call.grads.items()}, call.results), True)


def run(example: Example, declared: Declarations, arguments: Sequence[Any]) -> list[Record]:
    """Returns the record of each test of `example`, whose call has these `arguments` and is so `declared`."""
    first, device = example.trial, example.trial.device
    first.spec = declared.applied_to(first.spec, example.args)
    first.record = _record("strict")
    with contextlib.ExitStack() as stack:
        stack.enter_context(magnitudes.same_random_numbers(example.args))
        stack.enter_context(example.ready())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(_release_memory)
        try:
            call = example.verify()
        except Fault as fault:
            _note_failure(first.record, fault)
            return [first.record, _not_run("all other checks", "they start from this call")]
        records = [first.record, _record("guarded_memory")]
        if _draws_random_numbers(first, example.args):
            return [*records, _not_run("all other checks", "it draws random numbers, so its calls can't be compared")]
        stack.enter_context(_compiling_freely())
        runner = _Runner(example, call, declared.repeatable, [len(x) for x in arguments if isinstance(x, list | tuple)])
        gaps = list(runner.gaps())
        for record, test in runner.tests():
            records.append(record)
            if not runner.run(record, test):
                records.append(
                    _not_run("all further checks", "that failure has spoilt the GPU's state: restart Python")
                )
                break
    return [*records, *gaps, _not_run("other shapes, options and dtypes", "they need a spec")]


class _Runner:
    """Runs the checks on an `example` whose first `call` has passed. `lists` is that of `Values`."""

    def __init__(self, example: Example, call: Call, repeatable: bool, lists: Sequence[int]) -> None:
        first, args = example.trial, calling.detached(example.args)
        self._args, self._ordinary = args, example.ordinary
        # It gets the checks of an outside kernel, and may decline nothing but a layout.
        impl = replace(first.impl, declared=replace(first.impl.declared, repeatable=repeatable), own=False)
        settings: dict[str, Any] = {each.name: getattr(first, each.name) for each in dataclasses.fields(Trial)}
        self._template = replace(_ExampleTrial(**settings), impl=impl, passed=[replace(call, args=args)])
        self._values = Values(first.spec, args, lists, self._is_right)
        inputs = [
            replace(each, range="fixed") if each.name in self._values.fixed else each for each in first.spec.inputs
        ]
        self._template.spec = replace(
            first.spec,
            inputs=[replace(each, axes=_axes(args.get(each.name))) for each in inputs],
            outputs=[replace(each, axes=_axes(call.results[each.name])) for each in first.spec.outputs],
            cases=[Case("", probe=True, ordinary=example.ordinary, float64=True)],
        )
        self._control = Control(self._trial(_record("")), self._template.passed[0])

    def tests(self) -> Iterator[tuple[Record, Test]]:
        """Yields each test with its record. CUDA graphs come last, since a capture that fails spoils the process."""
        trial = self._trial(_record(""))
        subject = Subject(trial.spec, trial.impl, trial.dtype, first_dtype=True)
        for check in sorted(all_checks(), key=lambda check: check.needs == "cuda"):
            for variant in check.variants(subject) if check.name not in _LEFT_OUT else ():
                if check.name in _ON_OTHER_VALUES:
                    variant = replace(variant, case=replace(variant.case, ordinary=False))
                if variant.id == "mean-3":
                    variant = replace(variant, options={"change": functools.partial(ranges.off_centre, trial.spec)})
                if check.name == "huge_offsets" and trial.device.type == "cuda":
                    # An offset that overflows then stays within our memory, and leaves the CUDA context alive.
                    variant = replace(variant, options={**variant.options, "margin": 2**31})
                yield _record(check.name, variant.id), functools.partial(_run_variant, check, variant)
            for name, tensor in calling.floats(self._args).items() if check.name == "value_range" else ():
                if name not in self._values.fixed and tensor.numel():
                    yield _record(check.name, f"huge-{name}"), functools.partial(self._huge_values, name)

    def run(self, record: Record, test: Test) -> bool:
        """Runs `test` and fills in its `record`. Returns whether the process is fit for more."""
        trial = self._trial(record)
        try:
            skip_if_waived(trial, record.check)
            test(trial)
        except pytest.skip.Exception as skip:
            record.outcome, record.message = "skipped", skip.msg or ""
        except Unsupported as reason:
            record.outcome, record.message = "unsupported", str(reason)
        except Exception as error:
            fit = not (trial.spoiled_process or device_error(trial.device))
            if fit and (excuse := self._control.excuse(record, error, trial.latest)):
                record.outcome, record.message, record.measures, record.heat_maps = "skipped", excuse, [], []
            else:
                _note_failure(record, error)
        return not (trial.spoiled_process or device_error(trial.device))

    def gaps(self) -> Iterator[Record]:
        """Yields what the checks leave out, since the example's inputs may have structure."""
        for why, names in grouped(self._values.structured, self._values.structured.__getitem__).items():
            yield _not_run(f"other ranges of {', '.join(names)}", f"{why}. Give bounds in `ranges` to have them tried")
        if names := self._values.unchanged:
            yield _not_run(f"new values of {', '.join(names)}", "none are known to be safe")

    def _trial(self, record: Record) -> _ExampleTrial:
        """Returns a trial whose first inputs have the example's values, and whose later ones have others."""
        numbers = itertools.count()

        def make_inputs(draw: Draw) -> Arguments:
            if draw.device.type == "meta":
                return calling.map_floats(self._args, lambda tensor: tensor.to("meta"))
            return self._values.variation(next(numbers))

        spec = replace(self._template.spec, make_inputs=make_inputs)
        return replace(self._template, spec=spec, record=record, observers=[], latest=[])

    def _is_right(self, args: Arguments) -> bool:
        with contextlib.suppress(Exception, pytest.skip.Exception):
            self._trial(_record("")).verify(args, self._ordinary)
            return True
        return False

    def _huge_values(self, name: str, trial: _ExampleTrial) -> None:
        """Requires finite results, as a softmax has that subtracts its maximum. Too much cancels to ask for more."""
        args = trial.inputs()
        huge = args | {name: ranges.everywhere(trial.spec, args, _HUGE_FACTOR)[name]}
        if huge[name] is args[name]:
            pytest.skip("its range doesn't allow these values")
        trial.latest[:] = [call := trial.attempt(huge, trial.gradients)]
        if spoilt := self._control.spoilt(call.results):
            raise Fault(f"with {name} times {_HUGE_FACTOR}:\n{spoilt[0]} holds NaN or ±∞ where the reference doesn't")


def _run_variant(check: Check, variant: Variant, trial: Trial) -> None:
    if check.needs not in (None, trial.device.type):
        pytest.skip("it needs a GPU")
    # The caller's filters may turn a warning of Dynamo's into an error.
    with warnings.catch_warnings(action="ignore"):
        check.call(trial, variant)


def _axes(tensor: Tensor | None) -> tuple[str, ...]:
    return () if tensor is None else tuple(f"axis {dim}" for dim in range(tensor.dim()))


@contextlib.contextmanager
def _compiling_freely() -> Iterator[None]:
    """Lets a kernel under `torch.compile` have a graph for each layout, and then drops them: Dynamo allows few."""
    from torch._dynamo import config, convert_frame, eval_frame, reset_code

    def graphs() -> dict[CodeType, int]:
        codes = filter(None, (each() for each in convert_frame.input_codes.seen))
        return {code: len(eval_frame._debug_get_cache_entry_list(code)) for code in codes}

    before = graphs()
    try:
        with config.patch(recompile_limit=256):
            yield
    finally:
        for code, _ in graphs().items() - before.items():
            reset_code(code)


def _release_memory() -> None:
    # This fails after a failed capture, which is then the error to show.
    with contextlib.suppress(RuntimeError):
        torch.cuda.empty_cache()


def _draws_random_numbers(trial: Trial, args: Arguments) -> bool:
    def states() -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if trial.device.type == "cuda" else [])]

    before = states()
    trial.run(copies(calling.detached(args), {}))
    return not all(map(torch.equal, before, states()))


def _record(check: str, variant: str = "") -> Record:
    return Record("", "", check, variant=variant)


def _not_run(what: str, reason: str) -> Record:
    return replace(_record(what), outcome="skipped", message=reason)


def _note_failure(record: Record, error: Exception) -> None:
    is_fault = isinstance(error, Fault)
    record.outcome, record.message = "failed", str(error) if is_fault else frames.of(error)
    first_line = str(error) if is_fault else f"{type(error).__name__}{frames.place(record.message)}"
    record.cause = causes.from_measures(record) or causes.from_message(first_line)
