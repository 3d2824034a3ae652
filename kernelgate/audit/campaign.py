"""Hands the mutants out to workers, and shows the progress."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed

from kernelgate.audit.mutant_runs import MutantResult, MutantRunner
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import Worker
from kernelgate.isolation.pool import Pool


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
        running = {pool.submit(runner.judge, mutant): mutant for mutant in undecided}
        for decided, future in enumerate(as_completed(running), len(mutants) - len(undecided) + 1):
            mutant = running[future]
            result = results[mutant] = future.result()
            killed = f"killed by {result.killer.rpartition('::')[2]}"
            news = {"killed": killed, "survived": "SURVIVED", "invalid": "doesn't compile"}[result.verdict]
            progress = f"{decided}/{len(mutants)}, {time.monotonic() - began:.0f} s"
            print(f"[{progress}] {mutant.name.id} {mutant.file}:{mutant.line} {mutant.kind}: {news}", file=sys.stderr)
    return results
