"""Runs `kernelgate fuzz`: keeps several processes drawing, replaces those that die, and collects their results."""

import dataclasses
import itertools
import math
import shlex
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass
from pathlib import Path

from kernelgate.errors import Fault, SetupError
from kernelgate.isolation.pool import Pool
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.records import Record
from kernelgate.report import text
from kernelgate.runtime.loading import Target
from kernelgate.search import fuzz_worker
from kernelgate.search.fuzz_worker import DrawRequest
from kernelgate.search.modes import FindVariants

_PROGRESS_SECONDS = 10


@dataclass
class Campaign:
    """Each process has a seed of its own and numbers its draws from 0, so that its whole history can be run again."""

    targets: list[Target]
    find_variants: FindVariants
    seed: int
    seconds: float
    most_draws: float
    most_failures: int
    without: tuple[str, ...]
    selection: list[str]
    """The options that chose the targets and the calling modes."""
    pytest: list[str]
    """The start of a command that runs the same suite."""

    def __post_init__(self) -> None:
        self._seeds, self._lock = itertools.count(self.seed), threading.Lock()
        self._began, self._started = time.monotonic(), 0
        self._worst: dict[tuple[object, ...], tuple[float, Record]] = {}
        self._totals: dict[tuple[str, str, str], Record] = {}
        self._declining: dict[Target, Record] = {}
        self.failures: list[Record] = []
        self.passed = self.peak_bytes = 0
        self.obstacle: SetupError | None = None
        """What ended it early, if anything did."""

    def run(self, processes: int, hang_timeout: float, scratch: Path) -> None:
        """Draws in so many `processes`, which keep notes in `scratch`. Ctrl-C ends it, and keeps what was found."""
        try:
            with Pool(Sidecar(hang_timeout, option="--hang-timeout") for _ in range(processes)) as self._pool:
                running = {self._pool.submit(self._work, slot, scratch / str(slot)) for slot in range(processes)}
                while running:
                    done, running = wait(running, _PROGRESS_SECONDS, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    self._say(f"{self.passed:,} draws, {len(self.failures)} failed")
        except SetupError as error:
            self.obstacle = error
        except KeyboardInterrupt:
            self._say("interrupted")

    @property
    def records(self) -> list[Record]:
        """Each target's count, each draw that holds a worst error, and every failure."""
        worst = {id(record): dataclasses.replace(record, draws=0) for _, record in self._worst.values()}
        return [*self._totals.values(), *worst.values(), *self._declining.values(), *self.failures]

    def _may_start(self) -> bool:
        with self._lock:
            self._started += 1
            over = self._started > self.most_draws or time.monotonic() - self._began > self.seconds
            failed = len(self.failures) >= self.most_failures
            return not (self._pool.closed or over or failed or len(self._declining) == len(self.targets))

    def _work(self, sidecar: Sidecar, slot: int, note: Path) -> None:
        seed, number = next(self._seeds), 0
        while self._may_start():
            target = self.targets[(seed + number) % len(self.targets)]
            command = shlex.join([*self.pytest, f"--kernel={target.kernel}", f"--impl={target.impl}"])
            placed = dataclasses.replace(target, worker=slot)
            request = DrawRequest(placed, self.find_variants, seed, number, self.without, command, note)
            note.unlink(missing_ok=True)
            try:
                record, peak = sidecar.call(fuzz_worker.draw, request)
            except Fault as death:
                if self._pool.closed:
                    return
                sidecar.close()
                record, peak = sidecar.call(fuzz_worker.explain_death, request, str(death)), 0
            number += 1
            record.test = f"{record.kernel} {record.impl} {record.dtype}: seed {seed}, draw {request.number}"
            history = ["-n1", f"--seed={seed}", f"--draws={number}"]
            record.rerun = shlex.join(["kernelgate", "fuzz", *self.selection, *history])
            with self._lock:
                self.peak_bytes = max(self.peak_bytes, peak)
                self._count(target, record)
            if record.outcome == "failed":
                # What a failure leaves behind must not be blamed on later draws.
                sidecar.close()
                seed, number = next(self._seeds), 0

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
        self.passed += record.draws
        for note in record.notes:
            total.note(note)
        for measure in record.measures:
            # Calibration needs the worst error of small tensors and that of large ones, which get less slack.
            size_class = measure.slack and math.floor(math.log2(measure.slack))
            key = (*subject, measure.output, measure.metric, str(size_class))
            if key not in self._worst or measure.value > self._worst[key][0]:
                self._worst[key] = (measure.value, record)

    def _say(self, progress: str) -> None:
        print(f"[{time.monotonic() - self._began:4.0f} s] {progress}", file=sys.stderr, flush=True)
