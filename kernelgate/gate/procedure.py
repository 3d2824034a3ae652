"""The steps once the kernels are picked: compare the judges, run the checks in each tree, then time."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import checking, judges, loosening, other_tests, provenance, speed, weakening
from kernelgate.gate.change import Change
from kernelgate.gate.findings import Finding, Verdict
from kernelgate.gate.messages import Inventory, Item
from kernelgate.gate.settings import Settings
from kernelgate.gate.sides import Side, gist, on_all, on_each
from kernelgate.isolation import trees
from kernelgate.isolation.trees import Tree
from kernelgate.report import text
from kernelgate.suite import tolerances

BASE, HEAD, CROSSED = "base", "head", "crossed"
_MOST_WORKERS, _BYTES_A_WORKER = 16, 2**32


class Procedure:
    def __init__(self, change: Change, verdict: Verdict, settings: Settings, scratch: Path) -> None:
        self._change, self._verdict, self._settings, self._scratch = change, verdict, settings, scratch
        self._started = time.time()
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
        if not verdict.kernels:
            return verdict.add(*self._other_tests(self._settings.device))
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
            for name, checked in runs.items():
                self._prove(name, checked.seen)
            for kernel in self._inventories[HEAD]:
                verdict.add(*self._compare_runs(kernel, runs))
            verdict.add(*self._other_tests(self._device))
            for kernel in self._inventories[HEAD]:
                for finding in self._time(kernel, runs, kernel in old):
                    verdict.add(finding)
                    if finding.topic == "speed" and finding.subject:
                        self._say(f"{kernel} {finding.subject}: {finding.summary}")

    def _prove(self, side: str, seen: checking.Seen) -> None:
        """If another copy ran, neither a pass nor a failure says anything about the change."""
        for doubt in provenance.doubts(self._sides[side].tree, seen, self._change.of_kernels, self._started):
            raise SetupError(doubt)

    def _other_tests(self, device: str | None) -> Iterator[Finding]:
        change = self._change
        sides = {BASE: (change.base, other_tests.affected(change.base, change.files))}
        # A test that no longer imports the change is run all the same, or it would seem to have been removed.
        known = [path.relative_to(change.base.top) for paths in sides[BASE][1].values() for path in paths]
        for name, side in list(self._sides.items())[1:]:
            sides[name] = side.tree, other_tests.affected(side.tree, [*change.files, *known])
        if not sides[HEAD][1] and not (change.of_kernels and sides[BASE][1]):
            return
        self._say("running the other tests that can import the change")
        results = other_tests.run(sides, device, self._settings.output or self._scratch)
        for name, result in results.items():
            for seen in result.seen:
                self._prove(name, seen)
        yield from other_tests.outcomes("checks", results[HEAD], results[BASE])
        if CROSSED in results:
            yield from other_tests.outcomes("base's checks", results[CROSSED], results[BASE])
        if change.of_kernels:
            yield from other_tests.lapses(results[BASE], results[HEAD])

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
            self._inventories[name][kernel] = _neutral(self._sides[name].tree, result)
            source = self._sides[name].call("worker:locate", self._device, kernel)
            if name == HEAD and BASE in names and source in self._change.of_judge:
                summary = f"{source} is both the kernel and its judge: move the kernel to kernels/"
                yield Finding("not judged", kernel, "setup", summary)
        yield from self._load_errors(kernel, errors)
        if HEAD not in errors:
            waivers = self._inventories[HEAD][kernel].waivers
            yield from (Finding("not measured", kernel, "checks", f"waived: {why}", check) for check, why in waivers)
        if BASE in names and not errors.keys() & {BASE, HEAD}:
            tables = (tolerances.load(self._sides[name].tree.root / tolerances.FILE_NAME) for name in (BASE, HEAD))
            yield from weakening.in_rows(kernel, *(rows[kernel.lower()] for rows in tables))
            base, head = self._inventories[BASE][kernel], self._inventories[HEAD][kernel]
            yield from weakening.in_spec(kernel, base, head)
            if base.has_domain and head.has_domain:
                yield from self._narrowings(kernel)

    def _narrowings(self, kernel: str) -> Iterator[Finding]:
        # As bytes, since reading it here would import torch and the user's modules.
        outline = self._sides[BASE].attempt("worker:domain_outline", self._device, kernel)
        if isinstance(outline, Exception):
            yield Finding("not judged", kernel, "setup", f"base's domain can't be compared: {gist(outline)}")
            return
        losses = self._sides[HEAD].attempt("worker:domain_losses", self._device, kernel, outline)
        for loss in [f"base's draws raise {gist(losses)}"] if isinstance(losses, Exception) else losses:
            yield Finding("failed", kernel, "coverage", f"it is narrower: {loss}", "the domain")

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
            yield from self._loosenings(kernel, runs)
        if kernel in self._inventories[CROSSED]:
            yield from checking.outcomes(kernel, "base's checks", runs[CROSSED], base.of(kernel))
            head = runs[CROSSED]
        elif not self._change.of_kernels:
            # The kernels are the same, so base's own run is that of head's kernels before base's judge.
            yield from checking.outcomes(kernel, "base's checks", base)
        yield from checking.error_growth(kernel, base.of(kernel), head.of(kernel))

    def _loosenings(self, kernel: str, runs: dict[str, checking.Checked]) -> Iterator[Finding]:
        """The first way in which it shows, since a looser table or magnitude also shows in each later one."""
        base, head = runs[BASE].of(kernel), runs[HEAD].of(kernel)
        crossed = runs[CROSSED].of(kernel) if kernel in self._inventories[CROSSED] else []
        known = [each for each in self._verdict.findings if (each.kernel, each.topic) == (kernel, "tolerances")]
        used = [tolerances.load(Path(runs[name].run.environment["tolerances"])) for name in (BASE, HEAD)]
        rows = list(weakening.in_rows(kernel, *(table[kernel.lower()] for table in used)))
        stated = {(each.subject, each.summary) for each in known}
        yield from (each for each in rows if (each.subject, each.summary) not in stated)
        if all(each.status == "note" for each in rows):
            yield from loosening.limits(kernel, base, head)
        same_kernel = crossed if self._change.of_kernels else base
        yield from list(loosening.magnitudes(kernel, base, head)) or loosening.shrunken_errors(
            kernel, same_kernel, head
        )
        if self._change.of_kernels and (crossed or not self._change.of_judge):
            yield from loosening.other_values(kernel, base, crossed or head)

    def _time(self, kernel: str, runs: dict[str, checking.Checked], old: bool) -> Iterator[Finding]:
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
            benchmarks = speed.Benchmarks(kernel, sides, inventories, self._device, self._settings)
            if self._device == "cpu":
                yield Finding("not measured", kernel, "speed", "this run is on the CPU, which judges all but speed")
            yield from benchmarks.small_case_memory() if self._device == "cpu" else benchmarks.benchmarks()
            # Some modules are imported on first use.
            on_all(sides, "worker:locate", self._device, kernel)
            return
        yield Finding("not measured", kernel, "speed", why)
        yield Finding("not measured", kernel, "memory", why)

    def _say(self, words: str) -> None:
        print(text.plain(f"[{time.time() - self._started:4.0f} s] {words}"), file=sys.stderr, flush=True)


def _neutral(tree: Tree, inventory: Inventory) -> Inventory:
    """A path among a case's parameters reads the same in every tree."""

    def neutral(items: dict[str, Item]) -> dict[str, Item]:
        return {
            name: replace(item, params={key: tree.neutral(value) for key, value in item.params.items()})
            for name, item in items.items()
        }

    return replace(inventory, cases=neutral(inventory.cases), benchmarks=neutral(inventory.benchmarks))
