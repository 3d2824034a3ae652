"""Can this machine be trusted to time? Identical code must pass, and a planted slowdown must not."""

import contextlib
import dataclasses
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.gate import host_time, interval, speed
from kernelgate.gate.messages import Pace, Problem
from kernelgate.gate.settings import Settings
from kernelgate.gate.sides import Side, on_all
from kernelgate.isolation import processes, trees
from kernelgate.records import write_atomically

FORMAT, VERSION = "kernelgate-gate-self-test", 2
REPEATS, MISSES_ALLOWED = 20, 1
IDENTICAL_REPEATS = 100
PLANTED, PLANTED_HOST_SECONDS = 0.05, 20e-6
_FIRST_GUESS_HERTZ = 1.7e9
# Both sides spin, since launching even an empty kernel takes more than 5% of a call of 20 µs.
_LEAST_SPIN = 200
_CALIBRATION_ROUNDS = (20, 40, 60)


def run(root: Path, kernels: Sequence[str], settings: Settings) -> bool:
    """Times the first benchmark of each kernel, forward, in two copies of the working tree."""
    results: dict[str, dict[str, list[interval.Comparison]]] = {}
    with processes.scratch() as scratch, contextlib.ExitStack() as stack:
        first = trees.copy_working_tree(root, Path(scratch, "base"))
        pair = (first, first.copy(Path(scratch, "head")))
        sides = [stack.enter_context(contextlib.closing(Side(tree))) for tree in pair]
        try:
            machine = on_all(sides, "worker:start", settings.device)[0]
            device = machine.device
            print(", ".join(f"{name} {value}" for name, value in machine.environment.items()))
            problems = [_headline(sides, device, kernel) for kernel in kernels]
            for problem in problems:
                results[problem.kernel] = _try(sides, device, problem, settings)
                if settings.output:
                    _save(results, settings.output / "self-test.json")
        except (Fault, Unsupported) as error:
            raise SetupError(f"the self-test needs kernels that work: {error}") from None
    return all(
        trusted(found["identical"], found["planted"])
        and trusted_on_host(found["host identical"], found["host planted"])
        for found in results.values()
    )


def trusted(identical: Sequence[interval.Comparison], planted: Sequence[interval.Comparison]) -> bool:
    misses = sum(comparison.outcome != "slower" for comparison in planted)
    return misses <= MISSES_ALLOWED and all(comparison.outcome == "within" for comparison in identical)


def trusted_on_host(identical: Sequence[interval.Comparison], planted: Sequence[interval.Comparison]) -> bool:
    """An alarm is whatever would block a change."""
    misses = sum(comparison.outcome != "slower" for comparison in planted)
    return misses <= MISSES_ALLOWED and all(comparison.change <= comparison.threshold for comparison in identical)


def _headline(sides: Sequence[Side], device: str, kernel: str) -> Problem:
    benchmarks = on_all(sides, "worker:describe", device, kernel)[0].benchmarks
    on_all(sides, "worker:locate", device, kernel)
    for case, item in benchmarks.items():
        if item.dtypes:
            return Problem(kernel, case, item.dtypes[0])
    raise SetupError(f"{kernel} has no benchmark")


def _try(
    sides: Sequence[Side], device: str, problem: Problem, settings: Settings
) -> dict[str, list[interval.Comparison]]:
    on_all(sides, "bench:clear")
    for side in sides:
        side.call("bench:enter", device, problem, False)
    estimates = [side.call("bench:arm", False) for side in sides]
    pace, shuffler = speed.pace_for(estimates), random.Random()
    print(f"{problem.kernel} {problem.case} {problem.dtype}: {pace.samples} samples a block", flush=True)
    quick = dataclasses.replace(pace, spin=_LEAST_SPIN)
    slow = _calibrated(sides[0], quick, estimates[0].seconds, shuffler)
    print(f"  realised slowdown, within one process: {_within(sides[1], quick, slow, 60, shuffler)}")

    def on_device(base_pace: Pace, head_pace: Pace) -> Callable[[Side, Side], interval.Comparison]:
        return lambda base, head: interval.compare(
            speed.block_of(base, base_pace),
            speed.block_of(head, head_pace),
            settings.threshold,
            settings.patience,
            shuffler,
        )

    def on_host(delay: float) -> Callable[[Side, Side], interval.Comparison]:
        return lambda base, head: host_time.compare(base.call, head.call, estimates, settings, shuffler, delay)

    experiments = {
        "identical": (on_device(pace, pace), IDENTICAL_REPEATS),
        "planted": (on_device(quick, slow), REPEATS),
        "host identical": (on_host(0.0), IDENTICAL_REPEATS),
        "host planted": (on_host(PLANTED_HOST_SECONDS), REPEATS),
    }
    found = {}
    for name, (compare, repeats) in experiments.items():
        started = time.monotonic()
        # The processes swap roles, so that a bias between them counts both ways.
        found[name] = [compare(sides[repeat % 2], sides[1 - repeat % 2]) for repeat in range(repeats)]
        print(f"  {name}: {_summary(found[name])}; {time.monotonic() - started:.1f} s", flush=True)
    return found


def _within(side: Side, quick: Pace, slow: Pace, rounds: int, shuffler: random.Random) -> interval.Comparison:
    medians = interval.measure(speed.block_of(side, quick), speed.block_of(side, slow), rounds, shuffler)
    return interval.Comparison(*medians, PLANTED)


def _calibrated(side: Side, quick: Pace, seconds: float, shuffler: random.Random) -> Pace:
    """Corrects the spin in one process, where the bias that is under test can't enter."""
    share = PLANTED
    for rounds in (*_CALIBRATION_ROUNDS, 0):
        slow = dataclasses.replace(quick, spin=_LEAST_SPIN + max(0, round(share * seconds * _FIRST_GUESS_HERTZ)))
        if rounds:
            share += PLANTED - _within(side, quick, slow, rounds, shuffler).change
    return slow


def _summary(comparisons: Sequence[interval.Comparison]) -> str:
    outcomes = Counter(comparison.outcome for comparison in comparisons)
    changes = [comparison.change for comparison in comparisons]
    rounds = [len(comparison.base) for comparison in comparisons]
    lower, _, upper = statistics.quantiles(change for comparison in comparisons for change in comparison.changes)
    call = statistics.median(seconds for comparison in comparisons for seconds in comparison.base)
    bias = (statistics.median(changes[::2]) - statistics.median(changes[1::2])) / 2
    return (
        f"{outcomes['slower']} slower, {outcomes['within']} within, {outcomes['unsure']} unsure; "
        f"a call {call * 1e6:,.1f} µs; threshold {statistics.median(found.threshold for found in comparisons):.1%}; "
        f"change {statistics.median(changes):+.2%} ({min(changes):+.2%} to {max(changes):+.2%}); "
        f"bias between the processes {bias:+.2%}; a round's quartiles {lower:+.2%} and {upper:+.2%}; "
        f"{min(rounds)} to {max(rounds)} rounds"
    )


def _save(results: dict[str, dict[str, list[interval.Comparison]]], path: Path) -> None:
    data = {"format": FORMAT, "version": VERSION, "kernels": results}
    write_atomically(path, json.dumps(data, default=dataclasses.asdict) + "\n")
