"""Runs the checks in several trees at once, and says what came of each run."""

import json
import tempfile
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgate.gate.findings import Finding, Status, Topic
from kernelgate.isolation import runs, trees
from kernelgate.isolation.trees import Tree
from kernelgate.records import Measure, Record, Run
from kernelgate.report.terminal import grouped

LOG_HEADING = "kernelgate gate: the output of pytest\n"

# The plugin is never imported here, since that would load pytest.
_WITNESS = Path(__file__).with_name("witness.py")
_WITNESS_FOLDER, _WITNESS_ONLY = "KERNELGATE_WITNESS", "KERNELGATE_WITNESS_ONLY"
_GROWTH, _NOTABLE_SHARE = 1.1, 0.02
_TOLD_APART = ("memory held", "waived")


@dataclass(frozen=True)
class Seen:
    """What the processes of one run of pytest witnessed."""

    modules: frozenset[tuple[str, Path]] = frozenset()
    libraries: frozenset[Path] = frozenset()
    outcomes: dict[str, tuple[str, str]] = field(default_factory=dict)
    """Each test's outcome and message."""


@dataclass(frozen=True)
class Checked:
    """One run of pytest."""

    run: Run
    trouble: str = ""
    """The end of its output, if it went wrong in a way for which no test takes the blame."""
    seen: Seen = field(default_factory=Seen)

    def of(self, kernel: str) -> list[Record]:
        return [record for record in self.run.records if record.kernel == kernel]

    def clears(self, kernel: str) -> bool:
        outcomes = {record.outcome for record in self.of(kernel)}
        return not self.trouble and "passed" in outcomes and "failed" not in outcomes


@dataclass(frozen=True)
class Job:
    tree: Tree
    command: Sequence[str]
    folder: Path
    log: Path
    only: Collection[Path] | None = None
    """The only files to collect."""


def run_jobs(jobs: Sequence[Job]) -> list[tuple[runs.Finished, Seen]]:
    requests, notes = [], []
    for job in jobs:
        environment = job.tree.environment()
        notes.append(Path(tempfile.mkdtemp(prefix="witness-", dir=job.tree.private)))
        environment[_WITNESS_FOLDER] = str(notes[-1])
        environment.pop(_WITNESS_ONLY, None)
        if job.only is not None:
            (notes[-1] / "only").write_text(json.dumps(list(map(str, job.only))))
            environment[_WITNESS_ONLY] = str(notes[-1] / "only")
        if not job.log.exists():
            job.log.write_text(LOG_HEADING)
        requests.append(runs.Request(job.command, environment, job.folder, job.log, [_WITNESS]))
    finished = runs.run_together(requests, jobs[0].tree.private) if jobs else []
    return [(each, _seen(job.tree, folder)) for job, each, folder in zip(jobs, finished, notes, strict=True)]


def _seen(tree: Tree, folder: Path) -> Seen:
    notes = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    every = [(tree.neutral(test), *result) for note in notes for test, result in note["outcomes"].items()]
    return Seen(
        frozenset((name, Path(file).resolve()) for note in notes for name, file in note["modules"].items()),
        frozenset(Path(file) for note in notes for file in note["libraries"]),
        {test: (outcome, message) for test, outcome, message in sorted(every, key=lambda each: each[1] == "failed")},
    )


def run_all(
    jobs: Mapping[str, tuple[Tree, Sequence[str]]], device: str, workers: int, folder: Path
) -> dict[str, Checked]:
    """Each job is a tree with its kernels. Its output and its saved run are left in `folder`, under its name."""
    prepared = []
    for name, (tree, kernels) in jobs.items():
        modules = [path.relative_to(tree.root) for each in kernels for path in trees.modules_of(tree, each)]
        options = [runs.option("device", device), *(runs.option("kernel", each) for each in kernels)]
        options += ["--color=no", f"--numprocesses={max(1, workers // len(jobs))}"]
        prepared.append(Job(tree, tree.pytest(*map(str, modules), *options), tree.root, folder / f"{name}.log"))
    done = dict(zip(jobs, run_jobs(prepared), strict=True))
    for name, (finished, _) in done.items():
        if finished.run and finished.run.records:
            finished.run.save(folder / f"{name}.json")
    return {name: _checked(jobs[name][0], *each) for name, each in done.items()}


def _checked(tree: Tree, finished: runs.Finished, seen: Seen) -> Checked:
    run = finished.run or Run({}, [])
    run = replace(run, records=[replace(record, test=tree.neutral(record.test)) for record in run.records])
    blamed = any(record.outcome == "failed" or record.skip_cause == "memory held" for record in run.records)
    return Checked(run, "" if run.records and finished.status == blamed else trouble_of(finished), seen)


def trouble_of(finished: runs.Finished) -> str:
    return f"{finished.tail}\npytest's exit status was {finished.status}"


def outcomes(kernel: str, topic: Topic, checked: Checked, base: Sequence[Record] = ()) -> Iterator[Finding]:
    records = checked.of(kernel)
    failed_before = {record.test for record in base if record.outcome == "failed"}
    for record in records:
        if record.outcome == "failed":
            summary = record.message.partition("\n")[0] + " (base fails it too)" * (record.test in failed_before)
            rerun = f"\n\nrerun: {record.rerun}" if topic == "checks" else ""
            yield Finding("failed", kernel, topic, summary, record.test, record.message + rerun)
    counts = Counter(record.outcome for record in records)
    if checked.trouble:
        # A run that left no result may have been killed, which says nothing about the kernels.
        status: Status = "failed" if checked.run.exit_status else "not judged"
        yield Finding(status, kernel, topic, "the run did not go through", detail=checked.trouble)
    elif checked.clears(kernel):
        yield Finding("passed", kernel, topic, f"{counts['passed']} of {len(records)} tests passed")
    elif not counts["failed"]:
        yield Finding("failed", kernel, topic, "no test ran")
    if topic == "checks":
        if held := [record for record in records if record.skip_cause == "memory held"]:
            yield Finding("not judged", kernel, topic, held[0].message, f"{len(held)} skipped")
        left_out = [r for r in records if r.outcome in ("skipped", "unsupported") and r.skip_cause not in _TOLD_APART]
        for reason, group in grouped(left_out, lambda record: record.message.partition("\n")[0]).items():
            yield Finding("not measured", kernel, topic, reason, f"{len(group)} skipped")


def error_growth(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Compares each check's worst error over the tests that pass on both sides, and names the most that grew."""
    common = {record.test for record in base if record.outcome == "passed" and record.check != "search"}
    common &= {record.test for record in head if record.outcome == "passed"}
    before, after = (_worst([record for record in side if record.test in common]) for side in (base, head))
    grown = [
        (key, old, new)
        for key, new in after.items()
        if (old := before.get(key))
        and new.value > max(_GROWTH * old.value, old.value + _NOTABLE_SHARE * (new.limit + new.slack))
    ]
    reported = set()
    for (subject, impl, check), old, new in sorted(grown, key=lambda entry: entry[1].value - entry[2].value):
        if subject not in reported:
            reported.add(subject)
            summary = f"grew from {old.value:.3g} to {new.value:.3g}, {new.share:.0%} of the limit ({check}, {impl})"
            yield Finding("note", kernel, "errors", summary, subject, figures={"base": old.value, "head": new.value})


def _worst(records: Sequence[Record]) -> dict[tuple[str, str, str], Measure]:
    measures = [(record, measure) for record in records for measure in record.measures]
    return {
        (f"{record.dtype} {measure.output} {measure.metric}", record.impl, record.check): measure
        for record, measure in sorted(measures, key=lambda pair: pair[1].value)
    }
