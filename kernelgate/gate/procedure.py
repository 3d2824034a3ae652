"""The gate's steps: compare the specs, run the kernels' tests in each tree, run the other tests, and time."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import Settings, outcomes, provenance, pytest_runs, recordings, speed, weakening
from kernelgate.gate.change import Change
from kernelgate.gate.findings import Finding, Verdict
from kernelgate.gate.messages import Inventory
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.gate.sides import Side, gist, on_all, on_each
from kernelgate.isolation import runs, trees
from kernelgate.report import replayed, text
from kernelgate.suite import tolerances

BASE, HEAD, CROSSED = "base", "head", "crossed"
_MOST_WORKERS, _BYTES_A_WORKER = 16, 2**32


class Procedure:
    """Adds its findings on a change to the verdict. The crossed tree has head's kernels and base's judge."""

    def __init__(self, change: Change, verdict: Verdict, settings: Settings, scratch: Path) -> None:
        self._change, self._verdict, self._settings = change, verdict, settings
        self._output, self._started = settings.output or scratch, time.time()
        self._sides = {BASE: Side(change.base), HEAD: Side(change.head)}
        if change.of_judge and change.of_kernels and trees.kernels_of(change.base):
            self._sides[CROSSED] = Side(change.crossed(scratch / CROSSED))
        self._inventories: dict[str, dict[str, Inventory]] = {BASE: {}, HEAD: {}, CROSSED: {}}
        """By tree, then by kernel: those that were picked, and that load there."""

    def run(self) -> None:
        change, verdict = self._change, self._verdict
        verdict.kernels = change.picked([*change.of_kernels, *change.of_judge])
        old = set(verdict.kernels).intersection(trees.kernels_of(change.base))
        if old and change.of_judge:
            files = "\n".join(map(str, change.of_judge))
            verdict.add(Finding("note", "", "setup", "the change edits files of its own judge", detail=files))
        self._recordings, faults = recordings.of_change(change, self._settings.recordings)
        verdict.add(*faults)
        with contextlib.ExitStack() as stack:
            for side in self._sides.values():
                stack.callback(side.close)
            self._say("loading the specs")
            needed = [side for name, side in self._sides.items() if old or name == HEAD]
            machine = on_all(needed, "worker:start", self._settings.device, bool(verdict.kernels))[-1]
            self._device, verdict.environment = machine.device, machine.environment
            for kernel in verdict.kernels:
                verdict.add(*self._compare_specs(kernel))
            self._free_bytes = machine.free_bytes
            results = self._test_kernels()
            # A run that left no record gets its finding under no kernel's name.
            tested = [record.kernel for record in results[HEAD].run.records] if results else []
            for kernel in dict.fromkeys([*self._inventories[HEAD], *tested]) or [""] * bool(results):
                verdict.add(*self._compare_runs(kernel, results))
            for recorded in self._recordings:
                verdict.add(*self._test_recording(recorded))
            verdict.add(*self._test_the_rest())
            timed = change.picked(change.of_kernels)
            for kernel in self._inventories[HEAD]:
                for finding in self._time(kernel, results, kernel in old, kernel in timed):
                    verdict.add(finding)
                    if finding.topic == "speed" and finding.subject:
                        self._say(f"{kernel} {finding.subject}: {finding.summary}")

    def _compare_specs(self, kernel: str) -> Iterator[Finding]:
        names = [name for name, side in self._sides.items() if kernel in trees.kernels_of(side.tree)]
        if HEAD not in names:
            yield Finding("failed", kernel, "coverage", "the kernel was removed, with its rows, cases and benchmarks")
            return
        if BASE not in names:
            yield Finding("note", kernel, "setup", "new: base has no such kernel")
        sides = [self._sides[name] for name in names]
        found = dict(zip(names, on_each(sides, "worker:describe", self._device, kernel), strict=True))
        errors = {name: found.pop(name) for name in names if isinstance(found[name], Exception)}
        for name, inventory in found.items():
            self._inventories[name][kernel] = inventory
            source = self._sides[name].call("worker:locate", self._device, kernel)
            if name == HEAD and BASE in names and source in self._change.of_judge:
                summary = f"{source} is both the kernel and its judge: move the kernel to kernels/"
                yield Finding("not judged", kernel, "setup", summary)
        if error := errors.get(BASE):
            yield Finding("not judged", kernel, "setup", f"base doesn't load: {gist(error)}", detail=str(error))
        if error := errors.get(HEAD):
            # If base doesn't load either, the fault may be the machine's.
            summary = f"head doesn't load: {gist(error)}"
            yield Finding("not judged" if BASE in errors else "failed", kernel, "checks", summary, detail=str(error))
            return
        for check, why in found[HEAD].waivers.items():
            yield Finding("not measured", kernel, "checks", f"waived: {why}", check)
        if BASE not in found:
            return
        if error := errors.get(CROSSED):
            summary = f"base's spec doesn't load with head's kernel: {gist(error)}"
            yield Finding("failed", kernel, "base's checks", summary, detail=str(error))
        yield from weakening.in_spec(kernel, found[BASE], found[HEAD])
        losses = self._sides[HEAD].attempt("worker:domain_losses", self._device, kernel, found[BASE].domain)
        for loss in [f"base's draws raise {gist(losses)}"] if isinstance(losses, Exception) else losses:
            yield Finding("failed", kernel, "coverage", loss, "the domain")

    def _test_kernels(self) -> dict[str, PytestRun]:
        """Head runs every kernel. Base runs the picked ones, to show which skips are new and which errors grew."""
        loading = self._inventories[HEAD]
        wanted = {
            name: (side.tree, kernels)
            for name, side in self._sides.items()
            if (kernels := [kernel for kernel in self._inventories[name] if kernel in loading])
        }
        # A kernel that doesn't load has its finding already, and would stop a run of them all.
        present = trees.kernels_of(self._change.head)
        if present and all(kernel in loading for kernel in present if kernel in self._verdict.kernels):
            wanted[HEAD] = self._change.head, []
        self._say(f"running the kernels' tests in these trees: {', '.join(wanted)}")
        results = pytest_runs.of_kernels(wanted, self._options(len(wanted)), self._output)
        return self._proven(results, compared=bool(loading))

    def _options(self, trees: int) -> list[str]:
        """pytest's options for each of so many `trees` that run at once."""
        room = self._free_bytes // _BYTES_A_WORKER if self._device == "cuda" else _MOST_WORKERS
        workers = self._settings.workers or min(len(os.sched_getaffinity(0)), _MOST_WORKERS, room)
        return [runs.option("device", self._device), f"--numprocesses={max(1, workers // (trees or 1))}"]

    def _test_recording(self, recorded: recordings.Recorded) -> Iterator[Finding]:
        """Replays one version of a recording on the picked kernels. Base's also runs under base's judge."""
        yield from recorded.without_a_kernel(trees.kernels_of(self._change.head))
        kernels = [kernel for kernel in recorded.kernels if kernel in self._inventories[HEAD]]
        wanted = {
            name: (side.tree, loading)
            for name, side in self._sides.items()
            if (loading := [kernel for kernel in kernels if kernel in self._inventories[name]])
            if name == HEAD or recorded.in_base
        }
        if not wanted:
            return
        self._say(f"replaying {recorded.name} in these trees: {', '.join(wanted)}")
        options = [*self._options(len(wanted)), runs.option("cases", recorded.path)]
        results = self._proven(pytest_runs.of_kernels(wanted, options, self._output, save=False), compared=False)
        base, head = results.get(BASE, PytestRun()), results[HEAD]
        for kernel in kernels:
            crossed = results.get(CROSSED) if kernel in self._inventories[CROSSED] else None
            yield from recorded.findings(kernel, base, head, crossed, self._change.head)
        yield from (Finding("note", "", "checks", line, recorded.name) for line in replayed.coverage(head.run))

    def _proven(self, results: dict[str, PytestRun], compared: bool) -> dict[str, PytestRun]:
        """If a run used another copy of the changed code, neither a pass nor a failure says anything."""
        for name, result in results.items():
            tree, changed = self._sides[name].tree, self._change.of_kernels
            for doubt in provenance.doubts(tree, result, changed, self._started, compared and name == HEAD):
                raise SetupError(doubt)
        return results

    def _compare_runs(self, kernel: str, results: dict[str, PytestRun]) -> Iterator[Finding]:
        head, picked = results[HEAD], kernel in self._inventories[HEAD]
        base = results[BASE] if picked and kernel in self._inventories[BASE] else None
        yield from outcomes.of_kernel(kernel, "checks", head, base.of(kernel) if base else [], picked)
        if base is None:
            return
        if base.trouble:
            yield Finding("not judged", kernel, "setup", "base's own run did not go through", detail=base.trouble)
            return
        # If the kernels are the same, base's own run shows how head's kernels fare under base's judge.
        crossed = None if self._change.of_kernels else base
        if kernel in self._inventories[CROSSED]:
            crossed = results[CROSSED] = _without_new_options(results[CROSSED], kernel, head)
        if not head.trouble:
            yield from self._weakenings(kernel, base, head, crossed)
        if crossed:
            yield from outcomes.of_kernel(kernel, "base's checks", crossed, base.of(kernel), True)
        same_judge = crossed if crossed and self._change.of_kernels else head
        yield from outcomes.error_growth(kernel, base.of(kernel), same_judge.of(kernel))

    def _weakenings(
        self, kernel: str, base: PytestRun, head: PytestRun, crossed: PytestRun | None
    ) -> Iterator[Finding]:
        """A looser table or magnitude would show again in each later comparison, and is reported only once."""
        inventory, before, after = self._inventories[BASE][kernel], base.of(kernel), head.of(kernel)
        displaced = self._sides[HEAD].attempt("worker:displaced_tests", self._device, kernel, inventory)
        yield from weakening.in_tests(kernel, before, after, () if isinstance(displaced, Exception) else displaced)
        # pytest's settings may name another table than the suite's own.
        tables = [
            (side.root / tolerances.FILE_NAME, Path(result.run.environment["tolerances"]))
            for side, result in ((self._change.base, base), (self._change.head, head))
        ]
        rows: list[Finding] = []
        for paths in zip(*tables, strict=True):
            old, new = (tolerances.load(path)[kernel.lower()] for path in paths)
            rows += [each for each in weakening.in_rows(kernel, old, new, inventory.outputs) if each not in rows]
        yield from rows
        if all(finding.status == "note" for finding in rows):
            yield from weakening.in_limits(kernel, before, after)
        magnitudes = list(weakening.in_magnitudes(kernel, before, after))
        yield from magnitudes or weakening.in_errors(kernel, crossed.of(kernel) if crossed else [], after)
        if self._change.of_kernels and (crossed or not self._change.of_judge):
            yield from weakening.in_references(kernel, before, (crossed or head).of(kernel))

    def _test_the_rest(self) -> Iterator[Finding]:
        """Runs `pytest` as a user would, in each project of the repository."""
        head = self._change.head
        for side in self._sides.values():
            trees.add_ignored_files(side.tree, builds=True)
        skipped = [Path(os.path.relpath(path, head.origin)) for path in self._settings.skipped_tests]
        yield from (Finding("not measured", "", "checks", "left out by --skip-tests", str(path)) for path in skipped)
        # Failures of the kernels' tests would only be reported twice.
        keep = {HEAD: "none" if self._verdict.having("failed") else "some"}
        for folder in (path.relative_to(head.top) for path in pytest_runs.projects(head)):
            if any(map(folder.is_relative_to, skipped)):
                continue
            in_suite, wanted = head.top / folder == head.root, {}
            for name, side in self._sides.items():
                if (start := side.tree.root if in_suite else side.tree.top / folder).is_dir():
                    options = [runs.option("device", self._device), f"--witness-keep={keep.get(name, 'none')}"]
                    wanted[name] = side.tree, start, options
            self._say(f"running the other tests in {head.origin / folder}")
            results = self._proven(pytest_runs.of_project(wanted, skipped, self._output), compared=False)
            base, place = results.get(BASE, PytestRun()), "" if in_suite else f"{folder}/".removeprefix("./")
            yield from outcomes.of_others("checks", results[HEAD], base, place)
            if CROSSED in results:
                yield from outcomes.of_others("base's checks", results[CROSSED], base, place)
            yield from weakening.in_other_tests(base, results[HEAD], head.top / folder, bool(self._change.of_kernels))

    def _time(self, kernel: str, results: dict[str, PytestRun], old: bool, changed: bool) -> Iterator[Finding]:
        if kernel not in self._inventories[BASE]:
            why = "base doesn't load" if old else "the kernel is new, so there is nothing to compare it with"
        elif not results[HEAD].clears(kernel):
            why = "it didn't pass its checks"
        elif not changed:
            why = "only its judge changed, so both sides have the same code"
        else:
            # Base's spec makes the inputs and base's stopwatch times both, wherever they can.
            rival = CROSSED if kernel in self._inventories[CROSSED] and results[CROSSED].clears(kernel) else HEAD
            sides = (self._sides[BASE], self._sides[rival])
            inventories = (self._inventories[BASE][kernel], self._inventories[rival][kernel])
            benchmarks = speed.Benchmarks(kernel, sides, inventories, self._device, self._settings)
            if self._device == "cpu":
                yield Finding("not measured", kernel, "speed", "this run is on the CPU, which judges all but speed")
            yield from benchmarks.small_case_memory() if self._device == "cpu" else benchmarks.benchmarks()
            for recorded in self._recordings if self._device != "cpu" else ():
                if kernel in recorded.kernels:
                    yield from benchmarks.recorded(recorded.path, recorded.name)
            # Some modules are imported on first use.
            on_all(sides, "worker:locate", self._device, kernel)
            return
        yield Finding("not measured", kernel, "speed", why)
        yield Finding("not measured", kernel, "memory", why)

    def _say(self, words: str) -> None:
        print(text.plain(f"[{time.time() - self._started:4.0f} s] {words}"), file=sys.stderr, flush=True)


def _without_new_options(crossed: PytestRun, kernel: str, head: PytestRun) -> PytestRun:
    """Base's cases can't vary an option that head adds, so head's own run of that check stands."""
    if any((record.check, record.outcome) == ("options_varied", "passed") for record in head.of(kernel)):
        kept = [record for record in crossed.run.records if (record.kernel, record.check) != (kernel, "options_varied")]
        return replace(crossed, run=replace(crossed.run, records=kept))
    return crossed
