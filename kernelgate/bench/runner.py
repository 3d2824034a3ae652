"""Checks implementations on one benchmark case, and then times them side by side. This runs in a sidecar."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kernelgate.bench import timing
from kernelgate.draw import Draw, stable_seed
from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import calling, compare
from kernelgate.records import Record, Timing
from kernelgate.runtime import devices
from kernelgate.spec import Arguments, Case, Impl, Spec, Work
from kernelgate.suite import Location, Suite, implementations
from kernelgate.suite.implementations import Implementation
from kernelgate.trial import Trial

COMPILED = "compiled"
_COPY = ""


@dataclass(frozen=True)
class Contest:
    """What is timed together."""

    where: Location
    kernel: str
    case_id: str
    dtype: torch.dtype
    backward: bool
    seed: int = 0


@dataclass(frozen=True)
class Entry:
    """A call whose result has been checked."""

    call: timing.Timed
    source: str


def compiled_rival(spec: Spec) -> Implementation:
    """The formula as a model author would write it, with all that `torch.compile` can do for one shape."""
    function = torch.compile(
        spec.low_precision or spec.reference, fullgraph=True, dynamic=False, mode="max-autotune-no-cudagraphs"
    )
    declared = Impl(COMPILED, lambda: function, approximate="it rounds its intermediates to the input dtype")
    return Implementation(declared, function, own=False)


class _Arena:
    def __init__(self, contest: Contest) -> None:
        self.device, self.suite = devices.activate("cuda"), _suite(contest.where, contest.kernel)
        self.contest, self.spec = contest, self.suite.specs[contest.kernel]
        self.case: Case = next(case for case in self.spec.benchmarks if case.id == contest.case_id)
        self.seed = stable_seed(contest.kernel, contest.case_id, contest.seed)
        self.args: Arguments = self.spec.make_inputs(Draw(contest.dtype, self.device, self.seed), **self.case.params)
        self.entries: dict[str, Entry] = {}
        self.grads: dict[str, torch.Tensor] = {}
        self.work = Work(0, 0)

    def enter(self, name: str, record: Record) -> None:
        spec, backward = self.spec, self.contest.backward
        impl = compiled_rival(spec) if name == COMPILED else implementations.load(spec, name)
        row = self.suite.rows(spec.name)[record.dtype]
        trial = Trial(spec, impl, self.contest.dtype, self.device, row, self.seed, record)
        args = calling.with_leaves(spec, self.args) if backward else self.args
        outputs = trial.forward(args)
        call: timing.Timed = functools.partial(trial.forward, args)
        if backward:
            self.grads = self.grads or trial.gradients(outputs)
            call = functools.partial(trial.backward, args, outputs, self.grads, retain=True)
        # What is checked is the very call that is timed, and not its first run alone.
        call()
        found = call()
        assert isinstance(found, dict)
        if not found:
            raise Unsupported("it has no backward pass")
        results = calling.detached(outputs | found)
        expected = trial.expect(self.args, results, self.grads, self.case.float64)
        if impl.declared.approximate:
            record.note(f"timed after a coarser check, since {impl.declared.approximate}")
            trial.judge_by(compare.coarse, results, expected)
        else:
            trial.judge(results, expected, self.case.ordinary)
        traffic = [*calling.tensors(self.args).values(), *results.values()]
        self.work = spec.work(self.args, backward) if spec.work else Work(0, sum(tensor.nbytes for tensor in traffic))
        self.entries[name] = Entry(call, impl.declared.source() if impl.declared.source else "")


@functools.cache
def _suite(where: Location, kernel: str) -> Suite:
    # A compiled backward pass may otherwise free its saved tensors, and can then run only once.
    torch._functorch.config.donated_buffer = False
    return where.load(kernel)


_arenas: dict[Contest, _Arena] = {}


def _arena(contest: Contest) -> _Arena:
    if contest not in _arenas:
        _arenas.clear()
        torch.compiler.reset()
        torch.cuda.empty_cache()
        _arenas[contest] = _Arena(contest)
    return _arenas[contest]


def enter(contest: Contest, name: str, record: Record) -> Record:
    """Checks an implementation, and keeps it for `race` if it is right. The record comes back with the outcome."""
    try:
        _arena(contest).enter(name, record)
    except Unsupported as reason:
        record.outcome, record.message = "unsupported", str(reason)
    except Fault as fault:
        record.outcome, record.message = "failed", f"not timed, since its result is wrong:\n{fault}"
    except torch.OutOfMemoryError as error:
        record.outcome, record.message = "skipped", f"doesn't fit in memory: {'.'.join(str(error).split('. ')[1:2])}"
    return record


def entry(contest: Contest, name: str) -> Entry:
    return _arena(contest).entries[name]


def race(contest: Contest, names: Sequence[str], seconds_each: float) -> dict[str, tuple[Timing, list[float]]]:
    """Each entry's figures and samples."""
    arena = _arena(contest)
    copy, factor = timing.copy_moving(arena.work.bytes)
    watches = {name: timing.Stopwatch(arena.entries[name].call) for name in names}
    samples = timing.interleaved({**watches, _COPY: timing.Stopwatch(copy)}, seconds_each)
    results = {}
    for name, watch in watches.items():
        figures = Timing(
            case=contest.case_id,
            direction="backward" if contest.backward else "forward",
            seconds=statistics.median(samples[name]),
            host_seconds=watch.host_seconds,
            peak_bytes=timing.peak_bytes(arena.entries[name].call),
            flops=arena.work.flops,
            bytes=arena.work.bytes,
            copy_seconds=statistics.median(samples[_COPY]) * factor,
            matmul_rate=timing.matmul_rate(),
            source=arena.entries[name].source,
        )
        results[name] = figures, samples[name]
    return results
