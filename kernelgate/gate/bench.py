"""One side of a timing comparison. It runs in that tree's process, and holds one checked problem at a time."""

import copy
import functools

import torch

from kernelgate.bench import timing
from kernelgate.errors import SetupError
from kernelgate.gate import worker
from kernelgate.gate.messages import Glance, Pace, Problem
from kernelgate.numerics import calling
from kernelgate.spec import Arguments
from kernelgate.trial import Grads


class _Bench:
    def __init__(self, device: str, problem: Problem, differentiate: bool) -> None:
        trial = self._trial = worker.trial_of(device, problem)
        case = next(case for case in trial.spec.benchmarks if case.id == problem.case)
        call = trial.attempt(trial.inputs(**case.params), trial.gradients if differentiate else None)
        trial.assess(call, case.ordinary, case.float64)
        self._args, self._grads = call.args, call.grads
        self._spin: int | None = None

    def arm(self, backward: bool) -> Glance:
        self._backward = backward
        self._call = self._bind(self._args, self._grads)
        self._watch = timing.Stopwatch(self._run)
        # A process's first sample also sets up the stopwatch.
        seconds = min(self._watch.sample(), self._watch.sample())
        return Glance(seconds, self._watch.host_seconds, timing.peak_bytes(self._call))

    def block(self, pace: Pace) -> list[float]:
        self._watch.host_seconds, self._spin = pace.host_seconds, pace.spin
        if not pace.afresh:
            return [self._watch.sample() for _ in range(pace.samples)]
        # Where tensors lie changes a kernel's time, and would favour one process for as long as they stayed there.
        # A deep copy keeps strides, offsets and shared storage.
        settled = self._call
        self._call = self._bind(self._args | copy.deepcopy(calling.tensors(self._args)), copy.deepcopy(self._grads))
        samples = [self._watch.sample() for _ in range(1 + pace.samples)]
        self._call = settled
        torch.cuda.empty_cache()
        return samples[1:]

    def _bind(self, args: Arguments, grads: Grads) -> timing.Timed:
        if not self._backward:
            return functools.partial(self._trial.forward, args)
        leaves = calling.with_leaves(self._trial.spec, args)
        return functools.partial(self._trial.backward, leaves, self._trial.forward(leaves), grads, retain=True)

    def _run(self) -> None:
        self._call()
        if self._spin is not None:
            torch.cuda._sleep(self._spin)


_current: list[_Bench] = []


def clear() -> None:
    for bench in _current:
        # It is part of a cycle, through its stopwatch, and the room is needed at once.
        vars(bench).clear()
    _current.clear()
    torch.cuda.empty_cache()


def enter(device: str, problem: Problem, differentiate: bool) -> None:
    """Raises Fault if the result is wrong."""
    try:
        _current.append(_Bench(device, problem, differentiate))
    except torch.OutOfMemoryError:
        raise SetupError("it doesn't fit in the GPU's memory beside the other side") from None
    torch.cuda.empty_cache()


def arm(backward: bool) -> Glance:
    return _current[-1].arm(backward)


def block(pace: Pace) -> list[float]:
    return _current[-1].block(pace)
