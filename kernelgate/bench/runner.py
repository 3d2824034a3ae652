"""Checks implementations on one benchmark case, and then times them: for `--benchmark-only` and for the gate alike.

This runs in a process of its own, which holds one case at a time.
"""

import dataclasses
import functools
import gc
import math
import pickle
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch._functorch.config

from kernelgate.bench import plausibility, timing
from kernelgate.bench.checked import CheckedCall, InvalidTiming
from kernelgate.bench.workload import Workload
from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.records import Record, Timing
from kernelgate.runtime import devices
from kernelgate.spec import Case, Impl, Spec
from kernelgate.suite import Location, Suite, implementations
from kernelgate.suite.implementations import Implementation
from kernelgate.trial import Trial

COMPILED = "compiled"
_COPY = ""


@dataclass(frozen=True)
class BenchmarkCase:
    """What is timed together."""

    where: Location
    kernel: str
    case_id: str
    dtype: torch.dtype
    backward: bool
    seed: int = 0
    device: str = "cuda"
    pickled_case: bytes = field(default=b"", compare=False)
    """A case from the command line. It can be read only after the suite has been imported."""

    def case(self) -> Case:
        listed = _suite(self.where, self.kernel, self.device)[0].specs[self.kernel].benchmarks
        if self.pickled_case:
            return pickle.loads(self.pickled_case)
        for case in listed:
            if case.id == self.case_id:
                return case
        raise SetupError(f"{self.kernel} has no benchmark '{self.case_id}'")

    def trial(self, name: str, record: Record | None = None) -> Trial:
        """Without a name, that of the public function."""
        suite, device = _suite(self.where, self.kernel, self.device)
        spec = suite.specs[self.kernel]
        if name == COMPILED:
            impl = compiled_rival(spec)
        else:
            impl = implementations.load(spec, name) if name else implementations.public(spec)
        return Trial.of(suite, self.kernel, impl, self.dtype, device, self.case_id, self.seed, record)


@dataclass
class Entry:
    """A call whose result has been checked."""

    call: CheckedCall
    source: str

    @functools.cached_property
    def watch(self) -> timing.Stopwatch:
        return timing.Stopwatch(self.call)

    @functools.cached_property
    def first_seconds(self) -> float:
        """From a few samples, which also show that unseen values take no longer."""
        return plausibility.check_unseen_values(self.call, self.watch)

    def sample(self) -> float:
        """Device time. Like all that follows, it raises InvalidTiming if the call's result is wrong."""
        watch = self.watch
        self.call.prepare()
        seconds = watch.sample()
        self.call.judge()
        return seconds

    def host_samples(self, count: int) -> list[float]:
        """Only the last is judged, since judging drives the call's code out of the CPU's caches."""
        samples = []
        for _ in range(count):
            self.call.discard()
            samples.append(timing.host_sample(self.call))
        self.call.judge()
        return samples

    def peak_bytes(self) -> int:
        self.call.load()
        peak = timing.peak_bytes(self.call)
        self.call.judge()
        return peak

    def check_reachable(self) -> None:
        """For an entry that isn't timed beside a copy anyway."""
        copy, factor = timing.copy_moving(plausibility.work_of(self.call).bytes)
        watch = timing.Stopwatch(copy)
        copy_seconds = min(watch.sample() for _ in range(timing.LEAST_ROUNDS)) * factor
        plausibility.check_reachable(self.call, self.first_seconds, copy_seconds)


def compiled_rival(spec: Spec) -> Implementation:
    """The formula as a model author would write it, with all that `torch.compile` can do for one shape."""
    function = torch.compile(
        spec.low_precision or spec.reference, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs"
    )
    declared = Impl(
        COMPILED, lambda: function, repeatable=False, approximate="it rounds its intermediates to the input dtype"
    )
    return Implementation(declared, function, own=False)


def tunes_slowly(impl: Implementation) -> bool:
    """Whether a peer takes many seconds to tune itself for each shape. Its function says so with an attribute."""
    return not impl.own and (impl.name == COMPILED or bool(getattr(impl.function, "tunes_slowly", False)))


def waiver(spec: Spec, impl: Implementation) -> str:
    """Why it is excused from being timed, if it is."""
    return {**spec.waives, **impl.declared.waives}.get("benchmark", "")


@functools.cache
def _suite(where: Location, kernel: str, device: str) -> tuple[Suite, torch.device]:
    activated = devices.activate(device)
    # A compiled backward pass may otherwise free its saved tensors, and then refuses `retain_graph`.
    torch._functorch.config.donated_buffer = False
    return where.load(kernel), activated


_workloads: dict[BenchmarkCase, Workload] = {}
_entries: dict[tuple[BenchmarkCase, str], Entry] = {}


def warm_up(job: BenchmarkCase) -> None:
    """Imports what the first check would. It times nothing, so the GPU may be busy."""
    job.case()
    torch.compiler.reset()


def clear() -> None:
    _entries.clear()
    _workloads.clear()
    # An exception's frames may hold tensors in a cycle. Older objects are too many to search for each case.
    gc.collect(1)
    torch.cuda.empty_cache()


def check(job: BenchmarkCase, name: str, record: Record | None = None) -> Entry:
    """Raises Fault if the result is wrong, or InvalidTiming if the first few samples don't time the work."""
    trial = job.trial(name, record)
    if reason := waiver(trial.spec, trial.impl):
        raise Unsupported(f"its benchmarks are waived: {reason}")
    both_passes = dataclasses.replace(job, backward=False)
    if both_passes not in _workloads:
        clear()
        # Each shape is another graph of the same function, of which only a few are allowed.
        torch.compiler.reset()
        _workloads[both_passes] = Workload(job.trial(""), job.case())
    source = trial.impl.declared.source
    found = Entry(CheckedCall(_workloads[both_passes], trial, job.backward), source() if source else "")
    _ = found.first_seconds
    if not found.watch.ever_hid_host:
        trial.record.note("its time includes the host's, since it waits for the device or takes over 10 ms to return")
    _entries[job, name] = found
    return found


def entry(contest: BenchmarkCase, name: str) -> Entry:
    return _entries[contest, name]


def enter(contest: BenchmarkCase, name: str, record: Record) -> Record:
    """Checks an implementation, and keeps it for `time_together` if it is right. The record gets the outcome."""
    try:
        check(contest, name, record)
    except Unsupported as reason:
        record.outcome, record.message = "unsupported", str(reason)
    except InvalidTiming as fault:
        record.outcome, record.message = "failed", f"not timed, since {fault}"
    except Fault as fault:
        record.outcome, record.message = "failed", f"not timed, since its result is wrong:\n{fault}"
    except torch.OutOfMemoryError as error:
        record.outcome, record.message = "skipped", f"doesn't fit in memory: {'.'.join(str(error).split('. ')[1:2])}"
    return record


@dataclass
class _UntilInvalid:
    """Lets the others go on when one entry fails."""

    entry: Entry
    cause: str = ""

    def sample(self) -> float:
        try:
            return math.nan if self.cause else self.entry.sample()
        except InvalidTiming as fault:
            self.cause = str(fault)
            return math.nan


def time_together(
    contest: BenchmarkCase, names: Sequence[str], seconds_each: float
) -> dict[str, tuple[Timing, list[float]] | Fault]:
    """Each entry's figures and samples, or why its time is not that of the work."""
    samplers = {name: _UntilInvalid(entry(contest, name)) for name in names}
    work = plausibility.work_of(entry(contest, names[0]).call)
    copy, factor = timing.copy_moving(work.bytes)
    samples = timing.interleaved({**samplers, _COPY: timing.Stopwatch(copy)}, seconds_each)
    results: dict[str, tuple[Timing, list[float]] | Fault] = {}
    for name, sampler in samplers.items():
        timed, seconds = sampler.entry, statistics.median(samples[name])
        try:
            if sampler.cause:
                raise InvalidTiming(sampler.cause)
            plausibility.check_reachable(timed.call, seconds, min(samples[_COPY]) * factor)
            peak = timed.peak_bytes()
        except InvalidTiming as fault:
            results[name] = Fault(f"not timed, since {fault}")
            continue
        figures = Timing(
            case=contest.case_id,
            direction="backward" if contest.backward else "forward",
            seconds=seconds,
            host_seconds=timed.watch.host_seconds,
            peak_bytes=peak,
            flops=work.flops,
            bytes=work.bytes,
            copy_seconds=statistics.median(samples[_COPY]) * factor,
            matmul_rate=timing.matmul_rate(),
            source=timed.source,
            wall_seconds=timed.watch.wall_seconds,
        )
        results[name] = figures, samples[name]
    return results


# Released under these names.
Contest, race = BenchmarkCase, time_together
