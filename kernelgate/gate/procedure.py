"""The steps once the kernels are picked: compare the judges, run the checks in each tree, then time."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kernelgate.gate import checking, judges, speed, weakening
from kernelgate.gate.change import Change
from kernelgate.gate.findings import Finding, Verdict
from kernelgate.gate.messages import Inventory
from kernelgate.gate.settings import Settings
from kernelgate.gate.sides import Side, gist, on_all, on_each
from kernelgate.isolation import trees
from kernelgate.suite import tolerances

BASE, HEAD, CROSSED = "base", "head", "crossed"
_MOST_WORKERS, _BYTES_A_WORKER = 16, 2**32


class Procedure:
    def __init__(self, change: Change, verdict: Verdict, settings: Settings, scratch: Path) -> None:
        self._change, self._verdict, self._settings, self._scratch = change, verdict, settings, scratch
        self._started = time.monotonic()
        self._sides = {BASE: Side(change.base), HEAD: Side(change.head)}
        self._inventories: dict[str, dict[str, Inventory]] = {BASE: {}, HEAD: {}, CROSSED: {}}
        """By side, then by kernel: only those that load there."""

    def run(self) -> None:
        change, verdict = self._change, self._verdict
        old = set(verdict.kernels).intersection(trees.kernels_of(change.base))
        if old and change.of_judge:
            files = "\n".join(map(str, change.of_judge))
            verdict.add(Finding("note", "", "setup", "the change edits files of its own judge", detail=files))
            if change.of_kernels:
                self._sides[CROSSED] = Side(judges.crossed(change.base, change.head, self._scratch / CROSSED))
        with contextlib.ExitStack() as stack:
            for side in self._sides.values():
                stack.callback(side.close)
            self._say("loading the specs")
            needed = [side for name, side in self._sides.items() if old or name == HEAD]
            machine = on_all(needed, "worker:start", self._settings.device)[-1]
            self._device, verdict.environment = machine.device, machine.environment
            for kernel in verdict.kernels:
                verdict.add(*self._take_stock(kernel))
            runs = self._check(machine.free_bytes)
            for kernel in self._inventories[HEAD]:
                verdict.add(*self._compare_runs(kernel, runs))
                for finding in self._race(kernel, runs, kernel in old):
                    verdict.add(finding)
                    if finding.topic == "speed" and finding.subject:
                        self._say(f"{kernel} {finding.subject}: {finding.summary}")

    def _take_stock(self, kernel: str) -> Iterator[Finding]:
        names = [name for name, side in self._sides.items() if kernel in trees.kernels_of(side.tree)]
        if HEAD not in names:
            yield Finding("failed", kernel, "coverage", "the kernel was removed, with its rows, cases and benchmarks")
            return
        if BASE not in names:
            yield Finding("note", kernel, "setup", "new: base has no such kernel")
        errors = {}
        found = on_each([self._sides[name] for name in names], "worker:describe", self._device, kernel)
        for name, result in zip(names, found, strict=True):
            if isinstance(result, Exception):
                errors[name] = result
                continue
            self._inventories[name][kernel] = result
            source = self._sides[name].call("worker:locate", self._device, kernel)
            if name == HEAD and BASE in names and source in self._change.of_judge:
                summary = f"{source} is both the kernel and its judge: move the kernel to kernels/"
                yield Finding("not judged", kernel, "setup", summary)
        yield from self._load_errors(kernel, errors)
        if BASE in names and not errors.keys() & {BASE, HEAD}:
            tables = (tolerances.load(self._sides[name].tree.root / tolerances.FILE_NAME) for name in (BASE, HEAD))
            yield from weakening.in_rows(kernel, *(rows[kernel.lower()] for rows in tables))
            yield from weakening.in_spec(kernel, self._inventories[BASE][kernel], self._inventories[HEAD][kernel])

    @staticmethod
    def _load_errors(kernel: str, errors: dict[str, Exception]) -> Iterator[Finding]:
        """If base doesn't load either, the fault may be the machine's."""
        if error := errors.get(BASE):
            yield Finding("not judged", kernel, "setup", f"base doesn't load: {gist(error)}", detail=str(error))
        if error := errors.get(HEAD):
            summary = f"head doesn't load: {gist(error)}"
            yield Finding("not judged" if BASE in errors else "failed", kernel, "checks", summary, detail=str(error))
        elif BASE not in errors and (error := errors.get(CROSSED)):
            summary = f"base's spec doesn't load with head's kernel: {gist(error)}"
            yield Finding("failed", kernel, "base's checks", summary, detail=str(error))

    def _check(self, free_bytes: int) -> dict[str, checking.Checked]:
        """Base runs too, since only that shows which skips are new and which errors grew."""
        jobs = {
            name: (side.tree, kernels)
            for name, side in self._sides.items()
            if (kernels := [kernel for kernel in self._inventories[name] if kernel in self._inventories[HEAD]])
        }
        room = free_bytes // _BYTES_A_WORKER if self._device == "cuda" else _MOST_WORKERS
        workers = self._settings.workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS, room)
        if jobs:
            self._say(f"running the checks of {', '.join(jobs[HEAD][1])} in these trees: {', '.join(jobs)}")
        return checking.run_all(jobs, self._device, workers, self._settings.output or self._scratch)

    def _compare_runs(self, kernel: str, runs: dict[str, checking.Checked]) -> Iterator[Finding]:
        head = runs[HEAD]
        base = runs[BASE] if kernel in self._inventories[BASE] else None
        yield from checking.outcomes(kernel, "checks", head, base.of(kernel) if base else [])
        if base is None:
            return
        if base.trouble:
            yield Finding("not judged", kernel, "setup", "base's own run did not go through", detail=base.trouble)
            return
        if not head.trouble:
            yield from weakening.in_runs(kernel, base.of(kernel), head.of(kernel))
        if kernel in self._inventories[CROSSED]:
            yield from checking.outcomes(kernel, "base's checks", runs[CROSSED], base.of(kernel))
            head = runs[CROSSED]
        elif not self._change.of_kernels:
            # The kernels are the same, so base's own run is that of head's kernels before base's judge.
            yield from checking.outcomes(kernel, "base's checks", base)
        yield from checking.error_growth(kernel, base.of(kernel), head.of(kernel))

    def _race(self, kernel: str, runs: dict[str, checking.Checked], old: bool) -> Iterator[Finding]:
        if kernel not in self._inventories[BASE]:
            why = "base doesn't load" if old else "the kernel is new, so there is nothing to compare it with"
        elif not runs[HEAD].clears(kernel):
            why = "it didn't pass its checks"
        elif not self._change.of_kernels:
            why = "only the judge changed, so both sides have the same code"
        else:
            # Base's spec makes the inputs and base's stopwatch times both, wherever they can.
            rival = CROSSED if kernel in self._inventories[CROSSED] and runs[CROSSED].clears(kernel) else HEAD
            sides = (self._sides[BASE], self._sides[rival])
            inventories = (self._inventories[BASE][kernel], self._inventories[rival][kernel])
            race = speed.Race(kernel, sides, inventories, self._device, self._settings)
            if self._device == "cpu":
                yield Finding("not measured", kernel, "speed", "this run is on the CPU, which judges all but speed")
            yield from race.small_case_memory() if self._device == "cpu" else race.benchmarks()
            # Some modules are imported on first use.
            on_all(sides, "worker:locate", self._device, kernel)
            return
        yield Finding("not measured", kernel, "speed", why)
        yield Finding("not measured", kernel, "memory", why)

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._started:4.0f} s] {text}", file=sys.stderr, flush=True)
