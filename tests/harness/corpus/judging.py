"""Runs one case: the correct kernel, its wrong variants, and faults planted in its results."""

import contextlib
import dataclasses
import functools
import io
import random
import time
import traceback
import warnings
from dataclasses import dataclass, field

import torch

from kernelgate import Call, Fault, assert_correct
from kernelgate.example import example_of
from kernelgate.numerics import calling

from . import Unavailable, planting
from .losses import PASSES_WIDENED


@dataclass
class Outcome:
    """`verdict` is passed, failed, unjudged (yet), or "not run" if the kernel itself raised."""

    id: str
    held_out: bool
    verdict: str
    message: str = ""
    caught: list = field(default_factory=list)
    missed: list = field(default_factory=list)
    seconds: float = 0.0
    call: bytes = b""


class _Remembering:
    """Answers that keep their draws, so that each planted fault costs only its comparisons."""

    def __init__(self, answers):
        self._answers, self._runs = answers, {}

    def __getattr__(self, name):
        return getattr(self._answers, name)

    def after(self, *args, **kwargs):
        key = args, *kwargs.items()
        found, rest = self._runs.setdefault(key, ([], self._answers.after(*args, **kwargs)))
        yield from list(found)
        for answer in rest:
            found.append(answer)
            yield answer


def _saved(call):
    file = io.BytesIO()
    parts = (call.args, call.grads, call.results)
    torch.save([{name: x.detach().to("cpu", copy=True) for name, x in part.items()} for part in parts], file)
    return file.getvalue()


def _example(problem):
    return example_of(problem.kernel, problem.reference, problem.args, problem.kwargs, **problem.options)


def _judged(outcome, example, call):
    try:
        example.assess(call)
        return dataclasses.replace(outcome, verdict="passed", call=b"")
    except Fault as fault:
        return dataclasses.replace(outcome, verdict="failed", message=str(fault))


def run(case, device, seed, faults, defer=False):
    """Yields what is known of a case, each time that grows. With `defer`, it stops after the kernel's call."""
    start, outcome = time.process_time(), Outcome(case.id, case.held_out, "failed")
    try:
        with warnings.catch_warnings(action="ignore"), _one_configuration():
            for outcome in _steps(case, device, seed, faults, defer):
                yield dataclasses.replace(outcome, seconds=time.process_time() - start)
    except Unavailable as error:
        yield dataclasses.replace(outcome, verdict="not run", message=str(error))
    except Exception:
        yield dataclasses.replace(outcome, verdict="failed", message=traceback.format_exc(-4)[-2000:])


def _one_configuration():
    from kernelgate.runtime import launches

    return launches.forcing()


def _steps(case, device, seed, faults, defer):
    problem = case.problem(device, seed)
    example = _example(problem)
    with example.ready():
        try:
            call = example.attempt()
        except Exception:
            _require_that_it_runs(problem)
            raise
        yield (outcome := Outcome(case.id, case.held_out, "unjudged", call=_saved(call)))
        if defer:
            return
        outcome = _judged(outcome, example, call)
        if outcome.verdict == "failed" and case.group == "opinfo" and _passes_widened(problem, case.dtype):
            outcome.message += f"\n{PASSES_WIDENED}"
        yield outcome
        if outcome.verdict != "passed" or not faults:
            return
        answers = _Remembering(example.trial.answers(call, float64=True))
        declared = problem.options.get("precision")
        working = example.trial.dtype if declared in (None, "inputs") else declared
        for name, results in planting.planted(call.results, working, random.Random(f"{case.id}/{seed}"), faults):
            wrong = Call(call.args, call.grads, results)
            _note(outcome, name, functools.partial(example.trial.assess_by, answers, wrong, example.ordinary, True))
        for name, kernel in problem.wrong.items():
            _note(
                outcome,
                name,
                functools.partial(
                    assert_correct, kernel, problem.reference, problem.args, problem.kwargs, **problem.options
                ),
            )
        yield outcome


def _passes_widened(problem, dtype):
    kernel = problem.kernel

    def widened(*args, **kwargs):
        kwargs = {name: torch.float32 if x is dtype else x for name, x in kwargs.items()}
        wide = calling.map_floats({"args": args, "kwargs": kwargs}, torch.Tensor.float)
        return calling.map_floats({"": kernel(*wide["args"], **wide["kwargs"])}, lambda x: x.to(dtype))[""]

    try:
        assert_correct(widened, problem.reference, problem.args, problem.kwargs, check_dtype=False, **problem.options)
    except (AssertionError, RuntimeError):
        return False
    return True


def _note(outcome, fault, judge):
    try:
        judge()
        outcome.missed.append(fault)
    except AssertionError:
        outcome.caught.append(fault)


def _require_that_it_runs(problem):
    """Raises Unavailable if the kernel fails without kernelgate too, as one for another device does."""
    try:
        args = calling.cloned({"args": list(problem.args), "kwargs": problem.kwargs})
        outputs = calling.tensors({"out": problem.kernel(*args["args"], **args["kwargs"])}).values()
        if trained := [x for x in outputs if x.requires_grad]:
            torch.autograd.backward(trained, [torch.ones_like(x) for x in trained])
    except Exception as error:
        raise Unavailable(f"{type(error).__name__}: {str(error)[-300:]}") from None


def run_again(case, seed, saved):
    """Judges on the CPU a call that was `saved` on any device."""
    call, problem = Call(*torch.load(io.BytesIO(saved))), case.problem("cpu", seed)
    example = _example(problem)
    if any(each.kernel.requires_grad for each in example.trial.parameters):
        # Only a call of the kernel finds which parameters are trained.
        with example.ready(), contextlib.suppress(Fault):
            example.attempt()
    spec = example.trial.spec
    outputs = [
        dataclasses.replace(
            x, dtype=call.results[x.name].dtype, differentiable=x.name in call.grads, grad_used_up=False
        )
        for x in spec.outputs
    ]
    example.trial.spec = dataclasses.replace(spec, outputs=outputs)
    return _judged(Outcome(case.id, case.held_out, "unjudged"), example, call)
