"""Hands the mutants out to workers, and shows the progress."""

import contextlib
import math
import queue
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

from kernelgate.audit.hunt import Fate, Hunt
from kernelgate.audit.mutants import Mutant
from kernelgate.audit.worker import Worker

_PATIENCE_SECONDS = 5.0
"""Most mutants die sooner. The others are put off to the end, since a survivor costs a run of the whole suite."""


def decide(hunt: Hunt, mutants: Sequence[Mutant], jobs: int, start: Callable[[], Worker]) -> dict[Mutant, Fate]:
    fates = {mutant: hunt.fate(mutant) for mutant in mutants}
    undecided = [mutant for mutant, fate in fates.items() if fate.verdict == "undecided"]
    if len(undecided) < len(mutants):
        print(f"Resuming: {len(mutants) - len(undecided)} of {len(mutants)} mutants are decided.", file=sys.stderr)
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
    began = time.monotonic()

    def pursue(mutant: Mutant, patience: float) -> tuple[Mutant, Fate]:
        worker = idle.get()
        try:
            return mutant, hunt.pursue(worker, mutant, patience)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stack:
        # On any error the workers are ended first, which frees the threads that wait for them.
        for _ in undecided[:jobs]:
            idle.put(stack.enter_context(contextlib.closing(start())))
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        fresh = [mutant for mutant in undecided if not fates[mutant].passed]
        running = {pool.submit(pursue, mutant, _PATIENCE_SECONDS) for mutant in fresh}
        later = [mutant for mutant in undecided if fates[mutant].passed]
        running |= {pool.submit(pursue, mutant, math.inf) for mutant in later}
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for mutant, fate in (future.result() for future in done):
                fates[mutant] = fate
                if fate.verdict == "undecided":
                    running.add(pool.submit(pursue, mutant, math.inf))
                _show(mutant, fate, Counter(other.verdict for other in fates.values()), time.monotonic() - began)
    return fates


def _show(mutant: Mutant, fate: Fate, counts: Counter[str], seconds: float) -> None:
    news = {
        "undecided": f"put off after {len(fate.passed)} tests",
        "killed": f"killed by {fate.killer.rpartition('::')[2]}",
        "survived": "SURVIVED",
        "invalid": "doesn't compile",
    }[fate.verdict]
    progress = f"{counts.total() - counts['undecided']}/{counts.total()}, {seconds:.0f} s"
    print(
        f"[{progress}] {mutant.name.id} {mutant.file}:{mutant.line} {mutant.kind}: {news}", file=sys.stderr, flush=True
    )
