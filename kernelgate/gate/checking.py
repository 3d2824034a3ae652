"""Runs the checks in several trees at once, and says what came of each run."""

import contextlib
import os
import signal
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.gate.findings import Finding, Status, Topic
from kernelgate.isolation import trees
from kernelgate.isolation.trees import Tree
from kernelgate.records import Measure, Record, Run
from kernelgate.report.terminal import grouped

_TAIL_LINES = 40
_GROWTH, _NOTABLE_SHARE = 1.1, 0.02


@dataclass(frozen=True)
class Checked:
    """One run of pytest."""

    run: Run
    trouble: str = ""
    """The end of its output, if it went wrong in a way for which no test takes the blame."""

    def of(self, kernel: str) -> list[Record]:
        return [record for record in self.run.records if record.kernel == kernel]

    def clears(self, kernel: str) -> bool:
        outcomes = {record.outcome for record in self.of(kernel)}
        return not self.trouble and "passed" in outcomes and "failed" not in outcomes


def run_all(
    jobs: Mapping[str, tuple[Tree, Sequence[str]]], device: str, workers: int, folder: Path
) -> dict[str, Checked]:
    """Each job is a tree with its kernels. Its output and its saved run are left in `folder`, under its name."""
    processes = {}
    with contextlib.ExitStack() as stack:
        for name, (tree, kernels) in jobs.items():
            modules = [path.relative_to(tree.root) for each in kernels for path in trees.modules_of(tree, each)]
            options = [f"--device={device}", f"--save-run={folder / name}.json", "--color=no"]
            options += [f"--numprocesses={max(1, workers // len(jobs))}", *(f"--kernel={each}" for each in kernels)]
            command = tree.pytest(*map(str, modules), *options)
            processes[name] = stack.enter_context(_started(command, tree, folder / f"{name}.log"))
        statuses = {name: process.wait() for name, process in processes.items()}
    return {name: _read(folder / name, status) for name, status in statuses.items()}


@contextlib.contextmanager
def _started(command: list[str], tree: Tree, log: Path) -> Iterator["subprocess.Popen[bytes]"]:
    """In a process group of its own, so that no worker outlives an interrupted gate or disturbs the timing."""
    with log.open("wb") as output:
        process = subprocess.Popen(
            command,
            cwd=tree.root,
            env=tree.environment(),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _read(stem: Path, status: int) -> Checked:
    saved = stem.with_suffix(".json")
    run = Run.load(saved) if saved.exists() else Run({}, [])
    if run.records and status == any(record.outcome == "failed" for record in run.records):
        return Checked(run)
    lines = stem.with_suffix(".log").read_text(errors="replace").strip().splitlines()
    return Checked(run, "\n".join([*lines[-_TAIL_LINES:], f"pytest's exit status was {status}"]))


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
        left_out = [record for record in records if record.outcome in ("skipped", "unsupported")]
        for reason, group in grouped(left_out, lambda record: record.message.partition("\n")[0]).items():
            yield Finding("not measured", kernel, topic, reason, f"{len(group)} skipped")


def error_growth(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Compares each check's worst error over the tests that pass on both sides, and names the most that grew."""
    common = {record.test for record in base if record.outcome == "passed"}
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
