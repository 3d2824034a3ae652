"""Can this machine be trusted to time? Identical code must pass, and a planted slowdown must not."""

import contextlib
import dataclasses
import functools
import json
import random
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.gate import Settings, interval, timing
from kernelgate.gate.interval import Comparison
from kernelgate.gate.messages import BenchmarkId, Pace
from kernelgate.gate.sides import Side, on_all
from kernelgate.isolation import processes, trees
from kernelgate.records import write_atomically

FILE_NAME, FORMAT, VERSION = "self-test.json", "kernelgate-gate-self-test", 2
REPEATS, IDENTICAL_REPEATS, MISSES_ALLOWED = 20, 100, 1
PLANTED, PLANTED_HOST_SECONDS = 0.05, 20e-6
_FIRST_GUESS_HERTZ = 1.7e9
# Both sides spin, since launching even an empty kernel takes more than 5% of a call of 20 µs.
_LEAST_SPIN = 200


def run(root: Path, kernels: Sequence[str], settings: Settings) -> bool:
    """Times the first benchmark of the `kernels` in two copies of the suite at `root`. Returns whether to trust it."""
    results = {}
    with processes.scratch() as scratch, contextlib.ExitStack() as stack:
        trees.add_ignored_files(first := trees.copy_working_tree(root, scratch / "base"))
        sides = [stack.enter_context(contextlib.closing(Side(tree))) for tree in (first, first.copy(scratch / "head"))]
        try:
            machine = on_all(sides, "worker:start", settings.device)[0]
            print(", ".join(f"{name} {value}" for name, value in machine.environment.items()))
            for target in [_first_benchmark(sides, machine.device, kernel) for kernel in kernels]:
                results[target.kernel] = _experiments(sides, machine.device, target, settings)
                if settings.output:
                    data = {"format": FORMAT, "version": VERSION, "kernels": results}
                    write_atomically(settings.output / FILE_NAME, json.dumps(data, default=dataclasses.asdict) + "\n")
        except (Fault, Unsupported) as error:
            raise SetupError(f"the self-test needs kernels that work: {error}") from None
    return all(map(trusted, results.values()))


def trusted(found: Mapping[str, Sequence[Comparison]]) -> bool:
    """Whether, in the experiments `found`, no identical code would block a change and nearly every slowdown would."""
    alarms = [each for each in found["identical"] if each.outcome != "within"]
    alarms += [each for each in found["host identical"] if each.change > each.threshold]
    misses = [sum(each.outcome != "slower" for each in found[name]) for name in ("planted", "host planted")]
    return not alarms and max(misses) <= MISSES_ALLOWED


def _first_benchmark(sides: Sequence[Side], device: str, kernel: str) -> BenchmarkId:
    benchmarks = on_all(sides, "worker:describe", device, kernel)[0].benchmarks
    on_all(sides, "worker:locate", device, kernel)
    for case, benchmark in benchmarks.items():
        if benchmark.dtypes:
            return BenchmarkId(kernel, case, benchmark.dtypes[0])
    raise SetupError(f"{kernel} has no benchmark")


def _experiments(
    sides: Sequence[Side], device: str, target: BenchmarkId, settings: Settings
) -> dict[str, list[Comparison]]:
    on_all(sides, "bench:clear")
    for side in sides:
        side.call("bench:enter", device, target, False)
    estimates = [side.call("bench:arm", False) for side in sides]
    pace = timing.pace_for(estimates)
    print(f"{target.kernel} {target.case} {target.dtype}: {pace.samples} samples a block", flush=True)
    spinning = _calibrated(sides[0], pace, estimates[0].seconds)
    print(f"  realised slowdown, within one process: {_slowdown(sides[1], spinning, 60).described('ms')}")
    experiments = {
        "identical": lambda calls: timing.on_device(calls, [pace, pace], settings),
        "planted": lambda calls: timing.on_device(calls, spinning, settings),
        "host identical": lambda calls: timing.on_host(calls, estimates, settings),
        "host planted": lambda calls: timing.on_host(calls, estimates, settings, PLANTED_HOST_SECONDS),
    }
    found = {}
    for name, compare in experiments.items():
        started, repeats = time.monotonic(), REPEATS if "planted" in name else IDENTICAL_REPEATS
        # The processes swap roles, so that a bias between them counts both ways.
        found[name] = [compare([sides[repeat % 2].call, sides[1 - repeat % 2].call]) for repeat in range(repeats)]
        print(f"  {name}: {_summary(found[name])}; {time.monotonic() - started:.1f} s", flush=True)
    return found


def _calibrated(side: Side, pace: Pace, seconds: float) -> list[Pace]:
    """Two paces whose spins differ by `PLANTED` of a call. One process measures them, so that no bias can enter."""
    share = PLANTED
    for rounds in (20, 40, 60, 0):
        spins = (0, max(0, round(share * seconds * _FIRST_GUESS_HERTZ)))
        paces = [dataclasses.replace(pace, spin=_LEAST_SPIN + spin) for spin in spins]
        if rounds:
            share += PLANTED - _slowdown(side, paces, rounds).change
    return paces


def _slowdown(side: Side, paces: Sequence[Pace], rounds: int) -> Comparison:
    quick, slow = (functools.partial(side.call, "bench:block", pace) for pace in paces)
    return Comparison(*interval.measure(quick, slow, rounds, random.Random()), PLANTED)


def _summary(comparisons: Sequence[Comparison]) -> str:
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
