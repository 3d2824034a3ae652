"""Hands the mutants out to workers, and shows the progress."""

import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, wait

from kernelgate.audit.mutant_runs import MutantResult, MutantRunner
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import Worker
from kernelgate.isolation.pool import Pool

_PATIENCE_SECONDS = 5.0
"""Most mutants die sooner. The others are put off to the end, since a survivor costs a run of the whole suite."""


def decide(
    runner: MutantRunner, mutants: Sequence[Mutant], jobs: int, start: Callable[[], Worker]
) -> dict[Mutant, MutantResult]:
    """Judges the `mutants` that the journal hasn't, on up to `jobs` workers that `start` makes. Returns all results."""
    results = {mutant: runner.result(mutant) for mutant in mutants}
    undecided = [mutant for mutant, result in results.items() if result.verdict == "undecided"]
    if len(undecided) < len(mutants):
        print(f"Resuming: {len(mutants) - len(undecided)} of {len(mutants)} mutants are decided.", file=sys.stderr)
    began = time.monotonic()
    with Pool(start() for _ in undecided[:jobs]) as pool:
        running = {
            pool.submit(runner.judge, mutant, math.inf if results[mutant].passed else _PATIENCE_SECONDS): mutant
            for mutant in sorted(undecided, key=lambda mutant: bool(results[mutant].passed))
        }
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                mutant = running.pop(future)
                result = results[mutant] = future.result()
                if result.verdict == "undecided":
                    running[pool.submit(runner.judge, mutant, math.inf)] = mutant
                _show(mutant, result, Counter(other.verdict for other in results.values()), time.monotonic() - began)
    return results


def _show(mutant: Mutant, result: MutantResult, counts: Counter[str], seconds: float) -> None:
    news = {
        "undecided": f"put off after {len(result.passed)} tests",
        "killed": f"killed by {result.killer.rpartition('::')[2]}",
        "survived": "SURVIVED",
        "invalid": "doesn't compile",
    }[result.verdict]
    progress = f"{counts.total() - counts['undecided']}/{counts.total()}, {seconds:.0f} s"
    print(
        f"[{progress}] {mutant.name.id} {mutant.file}:{mutant.line} {mutant.kind}: {news}", file=sys.stderr, flush=True
    )
