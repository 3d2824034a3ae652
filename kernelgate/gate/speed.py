"""Compares the time and the peak memory of base and head, on every benchmark that both have."""

import functools
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelgate.errors import Fault, Unsupported
from kernelgate.gate import host_time, interval
from kernelgate.gate.findings import Finding, Status
from kernelgate.gate.messages import RUNS_ON_A_CPU, Estimate, Inventory, Pace, Problem
from kernelgate.gate.settings import Settings
from kernelgate.gate.sides import ERRORS, Side, gist, on_all, on_each

_BLOCK_SECONDS, _MOST_SAMPLES = 0.004, 9
# A call this long spans so much memory and time that neither its addresses nor a switch of process matter.
_LONG_SECONDS = 0.01
# The GPU's allocator may hand out up to 1 MiB more than was asked for. The CPU's is exact.
_GPU_SLACK_BYTES, _CPU_SLACK_BYTES = 2**21, 2**12


def pace_for(estimates: Sequence[Estimate]) -> Pace:
    seconds = min(estimate.seconds for estimate in estimates)
    samples = min(math.ceil(_BLOCK_SECONDS / seconds), _MOST_SAMPLES)
    return Pace(samples, max(estimate.host_seconds for estimate in estimates), afresh=seconds < _LONG_SECONDS)


def block_of(side: Side, pace: Pace) -> interval.Block:
    return functools.partial(side.call, "bench:block", pace)


def time_finding(kernel: str, subject: str, comparison: interval.Comparison) -> Finding:
    threshold = f"{comparison.threshold * 100:g}%"
    verdicts: dict[str, tuple[Status, str]] = {
        "within": ("passed", ""),
        "slower": ("failed", f"slower by more than {threshold}: "),
        "unsure": ("not judged", f"too noisy, or too near {threshold}, to tell: "),
    }
    status, words = verdicts[comparison.outcome]
    figures = dict(zip(("low", "high"), comparison.interval, strict=True), change=comparison.change)
    figures |= {"base": statistics.median(comparison.base), "head": statistics.median(comparison.head)}
    return Finding(status, kernel, "speed", f"{words}{comparison}", subject, figures=figures)


def memory_finding(kernel: str, subject: str, base: int, head: int, threshold: float, slack: int) -> Finding:
    higher = head > max(base * (1 + threshold), base + slack)
    summary = f"{base / 2**20:.5g} → {head / 2**20:.5g} MiB"
    if higher:
        summary = f"higher by more than {threshold * 100:g}%: {summary}"
    figures: dict[str, float] = {"base": base, "head": head}
    return Finding("failed" if higher else "passed", kernel, "memory", summary, subject, figures=figures)


class _Refused(Exception):
    """A side has nothing to time. The arguments are base's error and head's."""


@dataclass(frozen=True)
class Benchmarks:
    """Those of one kernel, on both sides."""

    kernel: str
    sides: tuple[Side, Side]
    inventories: tuple[Inventory, Inventory]
    """Base's, then head's."""
    device: str
    settings: Settings
    _slower_on_host: set[Problem] = field(default_factory=set, init=False)
    """Once there is one, the verdict stands, and later ones are not confirmed in new processes."""

    def benchmarks(self) -> Iterator[Finding]:
        base, head = self.inventories
        if not base.benchmarks and not head.benchmarks:
            yield Finding("not measured", self.kernel, "speed", "it has no benchmark")
        impls = [name for name in base.backends if name in head.backends]
        differentiable = base.differentiable and head.differentiable
        for case in {**base.benchmarks, **head.benchmarks}:
            before, after = base.benchmarks.get(case), head.benchmarks.get(case)
            dtypes = [dtype for dtype in before.dtypes if dtype in after.dtypes] if before and after else []
            if any(text in case for text in self.settings.skipped_benchmarks):
                yield Finding("not measured", self.kernel, "speed", "left out by --skip-benchmark", case)
            elif not (before and after and before.is_same_problem(after) and dtypes and impls):
                why = "base and head don't define it alike" if before else "it is new"
                yield Finding("not measured", self.kernel, "speed", why, case)
            else:
                for problem in (Problem(self.kernel, case, dtype, impl) for dtype in dtypes for impl in impls):
                    # Back ends share the backward pass of the public function.
                    yield from self._run(problem, problem.impl == impls[0] and differentiable)
        on_each(self.sides, "bench:clear")

    def small_case_memory(self) -> Iterator[Finding]:
        """For a run without a GPU, on the largest case that it can run."""
        base, head = self.inventories
        sizes = {
            case: sum(map(math.prod, item.shapes.values()))
            for case, item in base.cases.items()
            if item.dtypes and item.demands >= RUNS_ON_A_CPU and head.cases.get(case) == item
        }
        if not sizes:
            yield Finding("not measured", self.kernel, "memory", "base and head define no small case alike")
            return
        case = max(sizes, key=sizes.__getitem__)
        problem = Problem(self.kernel, case, base.cases[case].dtypes[0])
        try:
            before, after = on_all(self.sides, "worker:host_peak", problem)
        except ERRORS as error:
            yield Finding("not judged", self.kernel, "memory", gist(error), case, str(error))
        else:
            subject = f"{case} {problem.dtype} on the CPU"
            yield memory_finding(self.kernel, subject, before, after, self.settings.memory_threshold, _CPU_SLACK_BYTES)

    def _run(self, problem: Problem, differentiate: bool) -> Iterator[Finding]:
        subject = f"{problem.case} {problem.dtype} {problem.impl}"
        try:
            self._enter(problem, differentiate)
            for direction in ["forward", "backward"] if differentiate else ["forward"]:
                backward, of_pass = direction == "backward", f"{subject} {direction}"
                estimates = self._arm(backward)
                yield from self._device_time(of_pass, estimates)
                if not all(estimate.times_host for estimate in estimates):
                    why = "one side's kernelgate is too old to measure it"
                    yield Finding("not measured", self.kernel, "host time", why, of_pass)
                    continue
                comparison = self._host_time(estimates)
                if host_time.may_be_bias(comparison) and not self._slower_on_host:
                    # A process keeps its luck with hashes and addresses for life, so two new ones must agree.
                    for side in self.sides:
                        side.close()
                    self._enter(problem, differentiate)
                    comparison = self._host_time(self._arm(backward))
                if comparison.outcome == "slower":
                    self._slower_on_host.add(problem)
                yield host_time.finding(self.kernel, of_pass, comparison)
            return
        except _Refused as refused:
            errors = refused.args
            yield refusal(self.kernel, subject, *errors)
        except ERRORS as error:
            yield Finding("not judged", self.kernel, "speed", f"timing broke off: {gist(error)}", subject, str(error))
            errors = (error, error)
        # A fault may have ended a CUDA context.
        for side, cause in zip(self.sides, errors, strict=True):
            if isinstance(cause, Fault) and not _is_invalid_timing(cause):
                side.close()

    def _enter(self, problem: Problem, differentiate: bool) -> None:
        on_each(self.sides, "bench:clear")
        # In turn: a kernel that tunes itself must have the GPU to itself while it does.
        errors = [side.attempt("bench:enter", self.device, problem, differentiate) for side in self.sides]
        if any(errors):
            raise _Refused(*errors)

    def _call(self, side: Side, function: str, *args: Any) -> Any:
        try:
            return side.call(function, *args)
        except Fault as fault:
            if _is_invalid_timing(fault):
                raise _Refused(*(fault if other is side else None for other in self.sides)) from None
            raise

    def _arm(self, backward: bool) -> list[Estimate]:
        return [self._call(side, "bench:arm", backward) for side in self.sides]

    def _device_time(self, subject: str, estimates: Sequence[Estimate]) -> Iterator[Finding]:
        settings = self.settings
        before, after = (estimate.peak_bytes for estimate in estimates)
        yield memory_finding(self.kernel, subject, before, after, settings.memory_threshold, _GPU_SLACK_BYTES)
        base, head = (functools.partial(self._call, side, "bench:block", pace_for(estimates)) for side in self.sides)
        comparison = interval.compare(base, head, settings.threshold, settings.patience, random.Random())
        yield time_finding(self.kernel, subject, comparison)

    def _host_time(self, estimates: Sequence[Estimate]) -> interval.Comparison:
        base, head = (functools.partial(self._call, side) for side in self.sides)
        return host_time.compare(base, head, estimates, self.settings, random.Random())


def _is_invalid_timing(error: Exception | None) -> bool:
    return getattr(error, "invalid_timing", False)


def refusal(kernel: str, subject: str, base: Exception | None, head: Exception | None) -> Finding:
    """Why a benchmark isn't timed, given what checking it raised on each side."""
    error = head or base
    assert error is not None
    finding = Finding("not measured", kernel, "speed", gist(error), subject, str(error))
    if head and _is_invalid_timing(head):
        return replace(finding, status="failed", summary=f"not timed, since {gist(head)}")
    if isinstance(head, Fault):
        return replace(finding, status="failed", topic="checks", summary=f"not timed, as it fails: {gist(head)}")
    if isinstance(base, Fault | Unsupported):
        return replace(finding, summary=f"base has no right result to time: {gist(base)}")
    if isinstance(head, Unsupported):
        return replace(finding, status="failed", topic="coverage", summary=f"newly unsupported: {gist(head)}")
    return replace(finding, status="not judged", summary=f"{gist(error)}; --skip-benchmark leaves it out")


# Released under this name.
Race = Benchmarks
