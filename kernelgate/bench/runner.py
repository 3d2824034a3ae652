"""Checks implementations on one benchmark case, and then times them: for `--benchmark-only` and for the gate alike.

This runs in a process of its own, which holds one case at a time.
"""

import contextlib
import dataclasses
import functools
import gc
import math
import pickle
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
import torch._functorch.config

from kernelgate.bench import InvalidTiming, plausibility, timing
from kernelgate.bench.checked import CheckedCall
from kernelgate.bench.workload import Workload
from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.numerics import calling
from kernelgate.recording import replay
from kernelgate.records import Record, Timing
from kernelgate.runtime.loading import Target
from kernelgate.spec import Case, Impl, Spec
from kernelgate.suite import Location
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial

COMPILED = "compiled"
_COPY = ""

Result = tuple[Record, list[float]]
"""A benchmark's outcome and figures, and its samples in seconds."""


@dataclass(frozen=True)
class BenchmarkCase:
    """One pass on one case in one dtype. All implementations are timed on it together."""

    where: Location
    kernel: str
    case_id: str
    dtype: torch.dtype
    backward: bool
    seed: int = 0
    device: str = "cuda"
    pickled_case: bytes = field(default=b"", compare=False)
    """A case from the command line or from a recording. It can be read only after the suite has been imported."""

    def case(self) -> Case:
        listed = self._target("").suite.specs[self.kernel].benchmarks
        if self.pickled_case:
            return pickle.loads(self.pickled_case)
        for case in listed:
            if case.id == self.case_id:
                return case
        raise SetupError(f"{self.kernel} has no benchmark '{self.case_id}'")

    def trial(self, name: str, record: Record | None = None) -> Trial:
        """Returns a trial of the implementation to time. Without a `name`, it is the kernel's public function."""
        # A compiled backward pass may otherwise free its saved tensors, and then refuses `retain_graph`.
        torch._functorch.config.donated_buffer = False
        trial = self._target("" if name == COMPILED else name).trial(self.case_id, self.seed, record)
        if self.pickled_case and replay.call_of(case := self.case()):
            trial.spec = replay.spec_for(trial.spec, [case])
        return dataclasses.replace(trial, impl=compiled_rival(trial.spec)) if name == COMPILED else trial

    def _target(self, name: str) -> Target:
        return Target(self.where, self.kernel, name, dtype_name(self.dtype), self.device)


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
        """The device time from a few first samples, which also show that unseen values take no longer."""
        return plausibility.check_unseen_values(self.call, self.watch)

    def sample(self) -> float:
        """Times one call on the device. Like the methods below, it raises InvalidTiming if the result is wrong."""
        watch = self.watch
        self.call.prepare()
        seconds = watch.sample()
        self.call.judge()
        return seconds

    def host_samples(self, count: int) -> list[float]:
        """Times `count` calls on the host. Only the last is judged, since judging spoils the CPU's caches."""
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
        """Raises InvalidTiming if the time is less than the hardware allows. `time_together` checks that itself."""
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
    """Returns why `impl` is excused from being timed, if it is."""
    return {**spec.waives, **impl.declared.waives}.get("benchmark", "")


_workloads: dict[BenchmarkCase, Workload] = {}
_entries: dict[tuple[BenchmarkCase, str], Entry] = {}


def compile_only(case: BenchmarkCase, name: str) -> None:
    """Calls the implementation of this `name` on `case` once, so that its kernels are in the caches on disk."""
    trial = case.trial(name)
    from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

    torch.compiler.reset()
    # Every configuration is compiled, but none is chosen: on a busy GPU the choice would be poor, and might be stored.
    with launches.tuning_afresh():
        args = trial.inputs(**case.case().params)
        if case.backward:
            args = calling.with_leaves(trial.spec, args)
        outputs = trial.forward(args)
        if case.backward:
            trial.backward(args, outputs, trial.gradients(outputs), retain=True)


def clear() -> None:
    _entries.clear()
    _workloads.clear()
    # An exception's frames may hold tensors in a cycle. Older objects are too many to search for each case.
    gc.collect(1)
    torch.cuda.empty_cache()


def check(case: BenchmarkCase, name: str, record: Record | None = None) -> Entry:
    """Checks the implementation of this `name` on `case`, notes its errors in `record`, and keeps it for timing.

    Raises Fault if the result is wrong, or InvalidTiming if the first few samples don't time the work.
    """
    trial = case.trial(name, record)
    if reason := waiver(trial.spec, trial.impl):
        raise Unsupported(f"its benchmarks are waived: {reason}")
    both_passes = dataclasses.replace(case, backward=False)
    if both_passes not in _workloads:
        clear()
        # Each shape is another graph of the same function, of which only a few are allowed.
        torch.compiler.reset()
        _workloads[both_passes] = Workload(case.trial(""), case.case())
    source = trial.impl.declared.source
    found = Entry(CheckedCall(_workloads[both_passes], trial, case.backward), source() if source else "")
    _ = found.first_seconds
    if not found.watch.ever_hid_host:
        trial.record.note("its time includes the host's, since it waits for the device or takes over 10 ms to return")
    _entries[case, name] = found
    return found


def enter(case: BenchmarkCase, name: str, record: Record) -> Record:
    """Like `check`, but returns `record` with the outcome, and raises nothing for a wrong or declined call."""
    with _noting_outcome(record):
        check(case, name, record)
    return record


@contextlib.contextmanager
def _noting_outcome(record: Record) -> Iterator[None]:
    """Ends the block at a call that can't be timed, and says why in `record`."""
    try:
        yield
    except Unsupported as reason:
        record.outcome, record.message = "unsupported", str(reason)
    except InvalidTiming as fault:
        record.outcome, record.message = "failed", f"not timed, since {fault}"
    except Fault as fault:
        record.outcome, record.message = "failed", f"not timed, since its result is wrong:\n{fault}"
    except torch.OutOfMemoryError as error:
        record.outcome, record.message = "skipped", f"doesn't fit in memory: {'.'.join(str(error).split('. ')[1:2])}"


def _sample_until_failed(entry: Entry) -> float:
    """Lets the others go on when one entry fails."""
    if entry.call.trial.record.outcome == "passed":
        with _noting_outcome(entry.call.trial.record):
            return entry.sample()
    return math.nan


def time_together(case: BenchmarkCase, names: Sequence[str], seconds_each: float) -> dict[str, Result]:
    """Times the checked implementations in turns. The record of each gets its figures, or why it has none."""
    entries = {name: _entries[case, name] for name in names}
    work = plausibility.work_of(entries[names[0]].call)
    copy, factor = timing.copy_moving(work.bytes)
    samplers = {name: functools.partial(_sample_until_failed, entry) for name, entry in entries.items()}
    samples = timing.interleaved({**samplers, _COPY: timing.Stopwatch(copy).sample}, seconds_each)
    for name, entry in entries.items():
        record, seconds = entry.call.trial.record, statistics.median(samples[name])
        if record.outcome != "passed":
            continue
        with _noting_outcome(record):
            plausibility.check_reachable(entry.call, seconds, min(samples[_COPY]) * factor)
            record.timing = Timing(
                case=case.case_id,
                direction="backward" if case.backward else "forward",
                seconds=seconds,
                host_seconds=entry.watch.host_seconds,
                peak_bytes=entry.peak_bytes(),
                flops=work.flops,
                bytes=work.bytes,
                copy_seconds=statistics.median(samples[_COPY]) * factor,
                matmul_rate=timing.matmul_rate(),
                source=entry.source,
                wall_seconds=entry.watch.wall_seconds,
            )
    return {name: (entry.call.trial.record, samples[name]) for name, entry in entries.items()}
