"""Compares the time and the peak memory of base and head, on every benchmark that both have."""

import functools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kernelgate.bench import InvalidTiming
from kernelgate.errors import Fault, Unsupported
from kernelgate.gate import Settings, interval, timing
from kernelgate.gate.findings import Finding, Status, Topic
from kernelgate.gate.messages import SMALL, STRICT, BenchmarkId, Inventory
from kernelgate.gate.sides import ERRORS, Side, gist, on_all, on_each

# No two processes that run the same code differ by this much on the host.
_BEYOND_BIAS = 0.3
# The GPU's allocator may hand out up to 1 MiB more than was asked for. The CPU's is exact.
_GPU_SLACK_BYTES, _CPU_SLACK_BYTES = 2**21, 2**12


def time_finding(kernel: str, topic: Topic, subject: str, comparison: interval.Comparison) -> Finding:
    """The finding on a `comparison`, whose `topic` is "speed" for the device's time, or "host time"."""
    threshold, on_host = f"{comparison.threshold * 100:.3g}%", topic == "host time"
    # A busy host must not block a change that shows no sign of being slower.
    unsure: Status = "not measured" if on_host and comparison.change <= comparison.threshold else "not judged"
    verdicts: dict[str, tuple[Status, str]] = {
        "within": ("passed", ""),
        "slower": ("failed", f"slower{' on the host' * on_host} by more than {threshold}: "),
        "unsure": (unsure, f"too noisy, or too near {threshold}, to tell: "),
    }
    status, words = verdicts[comparison.outcome]
    figures = dict(zip(("low", "high"), comparison.interval, strict=True), change=comparison.change)
    figures |= {"base": statistics.median(comparison.base), "head": statistics.median(comparison.head)}
    summary = words + comparison.described("µs" if on_host else "ms")
    return Finding(status, kernel, topic, summary, subject, figures=figures)


class _Refused(Exception):
    """A side has nothing to time. The arguments are base's error and head's."""


@dataclass(frozen=True)
class Benchmarks:
    """Compares the benchmarks of one kernel."""

    kernel: str
    sides: tuple[Side, Side]
    inventories: tuple[Inventory, Inventory]
    """Base's, then head's."""
    device: str
    settings: Settings
    _slower_on_host: set[BenchmarkId] = field(default_factory=set, init=False)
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
            elif not (before and after and not before.differences(after) and dtypes and impls):
                why = "base and head don't define it alike" if before else "it is new"
                yield Finding("not measured", self.kernel, "speed", why, case)
            else:
                for target in (BenchmarkId(self.kernel, case, dtype, impl) for dtype in dtypes for impl in impls):
                    # Back ends share the backward pass of the public function.
                    yield from self._run(target, target.impl == impls[0] and differentiable)
        on_each(self.sides, "bench:clear")

    def recorded(self, path: Path, name: str) -> Iterator[Finding]:
        """Compares the public function on the calls of the recording at `path`, of this `name`. Base picks them."""
        targets = self.sides[0].attempt("worker:recorded_benchmarks", self.device, self.kernel, path)
        if isinstance(targets, Exception):
            yield Finding("not judged", self.kernel, "speed", f"base can't replay it: {gist(targets)}", name)
            return
        for target, differentiate in targets:
            if any(text in target.case for text in self.settings.skipped_benchmarks):
                yield Finding("not measured", self.kernel, "speed", "left out by --skip-benchmark", target.case)
            else:
                yield from self._run(target, differentiate)
        on_each(self.sides, "bench:clear")

    def small_case_memory(self) -> Iterator[Finding]:
        """Compares peak memory without a GPU, on the largest case that a CPU runs."""
        base, head = self.inventories
        sizes = {
            case: sum(map(math.prod, item.shapes.values()))
            for case, item in base.cases.items()
            if item.dtypes and item.demands >= {SMALL, STRICT} and case in head.cases
            if not item.differences(head.cases[case]) and item.dtypes[0] in head.cases[case].dtypes
        }
        if not sizes:
            yield Finding("not measured", self.kernel, "memory", "base and head define no small case alike")
            return
        case = max(sizes, key=sizes.__getitem__)
        target = BenchmarkId(self.kernel, case, base.cases[case].dtypes[0])
        try:
            before, after = on_all(self.sides, "worker:host_peak", target)
        except ERRORS as error:
            yield Finding("not judged", self.kernel, "memory", gist(error), case, str(error))
        else:
            yield self._memory(f"{case} {target.dtype} on the CPU", before, after, _CPU_SLACK_BYTES)

    def _memory(self, subject: str, base: int, head: int, slack: int) -> Finding:
        threshold = self.settings.memory_threshold
        higher = head > max(base * (1 + threshold), base + slack)
        verdict = f"higher by more than {threshold * 100:g}%: " if higher else ""
        summary = f"{verdict}{base / 2**20:.5g} → {head / 2**20:.5g} MiB"
        figures: dict[str, float] = {"base": base, "head": head}
        return Finding("failed" if higher else "passed", self.kernel, "memory", summary, subject, figures=figures)

    def _run(self, target: BenchmarkId, differentiate: bool) -> Iterator[Finding]:
        subject = f"{target.case} {target.dtype} {target.impl}"
        calls = [functools.partial(self._call, side) for side in self.sides]
        try:
            self._enter(target, differentiate)
            for direction in ["forward", "backward"] if differentiate else ["forward"]:
                backward, of_pass = direction == "backward", f"{subject} {direction}"
                base, head = estimates = [call("bench:arm", backward) for call in calls]
                yield self._memory(of_pass, base.peak_bytes, head.peak_bytes, _GPU_SLACK_BYTES)
                device = timing.on_device(calls, [timing.pace_for(estimates)] * 2, self.settings)
                yield time_finding(self.kernel, "speed", of_pass, device)
                host = timing.on_host(calls, estimates, self.settings)
                if host.threshold < host.change < host.threshold + _BEYOND_BIAS and not self._slower_on_host:
                    # Hashes and addresses can favour a process for as long as it lives, so two new ones must agree.
                    for side in self.sides:
                        side.close()
                    self._enter(target, differentiate)
                    host = timing.on_host(calls, [call("bench:arm", backward) for call in calls], self.settings)
                if host.outcome == "slower":
                    self._slower_on_host.add(target)
                yield time_finding(self.kernel, "host time", of_pass, host)
            return
        except _Refused as refused:
            errors = refused.args
            yield refusal(self.kernel, subject, *errors)
        except ERRORS as error:
            yield Finding("not judged", self.kernel, "speed", f"timing broke off: {gist(error)}", subject, str(error))
            errors = (error, error)
        # A fault may have ended a CUDA context.
        for side, cause in zip(self.sides, errors, strict=True):
            if isinstance(cause, Fault) and not isinstance(cause, InvalidTiming):
                side.close()

    def _enter(self, target: BenchmarkId, differentiate: bool) -> None:
        on_each(self.sides, "bench:clear")
        # In turn: a kernel that tunes itself must have the GPU to itself while it does.
        errors = [side.attempt("bench:enter", self.device, target, differentiate) for side in self.sides]
        if any(errors):
            raise _Refused(*errors)

    def _call(self, side: Side, function: str, *args: Any) -> Any:
        try:
            return side.call(function, *args)
        except InvalidTiming as fault:
            raise _Refused(*(fault if other is side else None for other in self.sides)) from None


def refusal(kernel: str, subject: str, base: Exception | None, head: Exception | None) -> Finding:
    """Says why the benchmark `subject` of `kernel` isn't timed, from the errors that `base` and `head` raised."""
    error = head or base
    assert error is not None
    finding = Finding("not measured", kernel, "speed", gist(error), subject, str(error))
    if isinstance(head, InvalidTiming):
        return replace(finding, status="failed", summary=f"not timed, since {gist(head)}")
    if isinstance(head, Fault):
        return replace(finding, status="failed", topic="checks", summary=f"not timed, as it fails: {gist(head)}")
    if isinstance(base, Fault | Unsupported):
        return replace(finding, summary=f"base has no right result to time: {gist(base)}")
    if isinstance(head, Unsupported):
        return replace(finding, status="failed", topic="coverage", summary=f"newly unsupported: {gist(head)}")
    return replace(finding, status="not judged", summary=f"{gist(error)}; --skip-benchmark leaves it out")
