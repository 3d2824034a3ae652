"""Keeps several processes drawing until the time is up, replaces those that die, and shows the progress."""

import contextlib
import dataclasses
import itertools
import math
import shlex
import sys
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path

from kernelgate.checks.searching import Target
from kernelgate.errors import Fault, SetupError
from kernelgate.fuzz import worker
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.records import Record
from kernelgate.report import text

_PROGRESS_SECONDS = 10


@dataclass(frozen=True)
class Plan:
    targets: list[Target]
    seed: int
    seconds: float
    draws: float
    most_failures: int
    without: tuple[str, ...]
    hang_timeout: float
    selection: list[str]
    """The options that chose the targets and the ways of calling."""
    pytest: list[str]
    """The start of a command that runs the same suite."""


class Campaign:
    """Each process has a seed of its own and numbers its draws from 0, so its whole history can be run again."""

    def __init__(self, plan: Plan, scratch: Path) -> None:
        self._plan, self._scratch = plan, scratch
        self._seeds, self._lock = itertools.count(plan.seed), threading.Lock()
        self._began, self._started, self._stopping = time.monotonic(), 0, False
        self._worst: dict[tuple[str, ...], tuple[float, Record]] = {}
        self._totals: dict[tuple[str, str, str], Record] = {}
        self._declining: dict[Target, Record] = {}
        self.failures: list[Record] = []
        self.ways: Counter[str] = Counter()
        self.peak_bytes = 0
        self.obstacle: SetupError | None = None
        """What ended it early, if anything did."""

    def run(self, jobs: int) -> None:
        """Ctrl-C ends it early, and keeps what was found, also if it comes while the processes are being ended."""
        try:
            self._run(jobs)
        except SetupError as error:
            self.obstacle = error
        except KeyboardInterrupt:
            self._say("interrupted")

    def _run(self, jobs: int) -> None:
        with ThreadPoolExecutor(jobs) as pool, contextlib.ExitStack() as stack:
            timeout = self._plan.hang_timeout
            sidecars = [
                stack.enter_context(contextlib.closing(Sidecar(timeout, option="--hang-timeout"))) for _ in range(jobs)
            ]
            stack.callback(setattr, self, "_stopping", True)
            running = {pool.submit(self._work, sidecar, slot) for slot, sidecar in enumerate(sidecars)}
            while running:
                done, running = wait(running, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                for future in done:
                    future.result()
                self._say(f"{self.ways.total():,} draws, {len(self.failures)} failed")

    @property
    def records(self) -> list[Record]:
        """Each target's count, each draw that holds a worst error, and every failure."""
        worst = {id(record): dataclasses.replace(record, draws=0) for _, record in self._worst.values()}
        return [*self._totals.values(), *worst.values(), *self._declining.values(), *self.failures]

    def _may_start(self) -> bool:
        plan = self._plan
        with self._lock:
            self._started += 1
            over = self._started > plan.draws or time.monotonic() - self._began > plan.seconds
            failed = len(self.failures) >= plan.most_failures
            return not (self._stopping or over or failed or len(self._declining) == len(plan.targets))

    def _work(self, sidecar: Sidecar, slot: int) -> None:
        plan = self._plan
        while True:
            seed = next(self._seeds)
            for number in itertools.count():
                target = plan.targets[(seed + number) % len(plan.targets)]
                if not self._may_start():
                    return
                if not self._one(sidecar, self._job(target, slot, seed, number)):
                    break
            # What a failure leaves behind must not be blamed on later draws.
            sidecar.close()

    def _job(self, target: Target, slot: int, seed: int, number: int) -> worker.Job:
        start = shlex.join([*self._plan.pytest, f"--kernel={target.kernel}", f"--impl={target.impl}"])
        placed = dataclasses.replace(target, worker=slot)
        return worker.Job(placed, seed, number, self._plan.without, start, self._scratch / str(slot))

    def _one(self, sidecar: Sidecar, job: worker.Job) -> bool:
        """Says whether the process may go on."""
        job.note.unlink(missing_ok=True)
        try:
            record, peak = sidecar.call(worker.draw, job)
        except Fault as death:
            if self._stopping:
                return False
            sidecar.close()
            record, peak = sidecar.call(worker.explain_death, job, str(death)), 0
        record.test = f"{record.kernel} {record.impl} {record.dtype}: seed {job.seed}, draw {job.number}"
        history = ["-n1", f"--seed={job.seed}", f"--draws={job.number + 1}"]
        record.rerun = shlex.join(["kernelgate", "fuzz", *self._plan.selection, *history])
        with self._lock:
            self.peak_bytes = max(self.peak_bytes, peak)
            self._count(dataclasses.replace(job.target, worker=0), record)
        return record.outcome != "failed"

    def _count(self, target: Target, record: Record) -> None:
        subject = (record.kernel, record.impl, record.dtype)
        if record.outcome == "unsupported":
            self._declining[target] = record
            return
        if record.outcome == "failed":
            self.failures.append(record)
            print(text.plain(f"\nFAILED {record.test}\n{record.message}\n\nrerun: {record.rerun}\n"), flush=True)
            return
        blank = Record(" ".join(subject), record.kernel, "search", record.impl, record.dtype, device=record.device)
        total = self._totals.setdefault(subject, blank)
        total.draws, total.seconds = total.draws + record.draws, total.seconds + record.seconds
        self.ways[record.variant.rpartition(" ")[2].replace(":", ",").partition(",")[0]] += record.draws
        for note in record.notes:
            total.note(note)
        for measure in record.measures:
            # Calibration needs the worst error of small tensors and that of large ones, which get less slack.
            key = (
                *subject,
                measure.output,
                measure.metric,
                str(measure.slack and math.floor(math.log2(measure.slack))),
            )
            if key not in self._worst or measure.value > self._worst[key][0]:
                self._worst[key] = (measure.value, record)

    def _say(self, progress: str) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {progress}", file=sys.stderr, flush=True)
