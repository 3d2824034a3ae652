"""Hands the mutants out to workers, and shows the progress."""

import contextlib
import math
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from kernelgate.audit.mutant_runs import MutantResult, MutantRunner
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import Worker

_PATIENCE_SECONDS = 5.0
"""Most mutants die sooner. The others are put off to the end, since a survivor costs a run of the whole suite."""


def decide(
    runner: MutantRunner, mutants: Sequence[Mutant], jobs: int, start: Callable[[], Worker]
) -> dict[Mutant, MutantResult]:
    results = {mutant: runner.result(mutant) for mutant in mutants}
    undecided = [mutant for mutant, result in results.items() if result.verdict == "undecided"]
    if len(undecided) < len(mutants):
        print(f"Resuming: {len(mutants) - len(undecided)} of {len(mutants)} mutants are decided.", file=sys.stderr)
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    began = time.monotonic()

    def judge(mutant: Mutant, patience: float) -> tuple[Mutant, MutantResult]:
        worker = idle.get()
        try:
            return mutant, runner.judge(worker, mutant, patience)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stack:
        # On any error the workers are ended first, which frees the threads that wait for them.
        for _ in undecided[:jobs]:
            idle.put(stack.enter_context(contextlib.closing(start())))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        fresh = [mutant for mutant in undecided if not results[mutant].passed]
        running = {pool.submit(judge, mutant, _PATIENCE_SECONDS) for mutant in fresh}
        later = [mutant for mutant in undecided if results[mutant].passed]
        running |= {pool.submit(judge, mutant, math.inf) for mutant in later}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for mutant, result in (future.result() for future in done):
                results[mutant] = result
                if result.verdict == "undecided":
                    running.add(pool.submit(judge, mutant, math.inf))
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
