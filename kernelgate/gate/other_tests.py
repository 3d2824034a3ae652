"""Runs the repository's other tests, if they can import what changed."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate.gate import checking, judges
from kernelgate.gate.checking import Seen
from kernelgate.gate.findings import Finding, Topic
from kernelgate.isolation import runs, trees
from kernelgate.isolation.imports import Imports
from kernelgate.isolation.trees import Tree
from kernelgate.report.terminal import grouped
from kernelgate.suite import tolerances

_RAN_TO_THE_END = (0, 1, 5)
_STARTS_A_PROJECT = (tolerances.FILE_NAME, *(name for name in judges.PYTEST_READS if name != "conftest.py"))
_LONGEST_SUMMARY = 200


@dataclass
class Result:
    """Of one tree. Tests are named from the suite's folder if they lie in it, and else from the top."""

    outcomes: dict[str, tuple[str, str]] = field(default_factory=dict)
    trouble: str = ""
    seen: list[Seen] = field(default_factory=list)


def affected(tree: Tree, changed: Sequence[Path]) -> dict[Path, list[Path]]:
    """By the folder in which pytest is to start, the Python files that the change can reach, less the kernels' own."""
    imports = Imports(tree.top, [place for place in judges.places(tree) if place.name == "kernelgate"])
    of_kernels = {path for kernel in trees.kernels_of(tree) for path in trees.modules_of(tree, kernel)}
    table = (tree.root / tolerances.FILE_NAME).relative_to(tree.top)
    # No import shows who reads a file of another kind.
    everything = any(path.suffix != ".py" and path != table for path in changed)
    wanted = []
    for path in sorted(imports.sources):
        if _may_hold_tests(tree.top / path) and tree.top / path not in of_kernels:
            reached = imports.reached_from([path, *(folder / "conftest.py" for folder in path.parents)])
            if everything or not reached.isdisjoint(changed):
                wanted.append(tree.top / path)
    return grouped(wanted, lambda path: _project(tree, path))


def _may_hold_tests(path: Path) -> bool:
    """`python_files` may name any file."""
    named = path.match("test_*.py") or path.match("*_test.py")
    return named or (path.name != "conftest.py" and b"def test" in path.read_bytes())


def _project(tree: Tree, path: Path) -> Path:
    inside = (folder for folder in path.parents if folder.is_relative_to(tree.top))
    return next((folder for folder in inside if any((folder / name).is_file() for name in _STARTS_A_PROJECT)), tree.top)


def run(
    sides: Mapping[str, tuple[Tree, Mapping[Path, list[Path]]]], device: str | None, logs: Path
) -> dict[str, Result]:
    """In one process for each tree, since these tests weren't written to be spread over workers."""
    results = {name: Result() for name in sides}
    waiting = {name: list(projects.items()) for name, (_, projects) in sides.items()}
    command = [sys.executable, "-P", "-m", "pytest", ".", "--color=no", "--continue-on-collection-errors"]
    command += [runs.option("device", device)] if device else []
    while batch := {name: projects.pop() for name, projects in waiting.items() if projects}:
        jobs = [
            checking.Job(sides[name][0], command, folder, logs / f"{name}.log", files)
            for name, (folder, files) in batch.items()
        ]
        for name, job, (finished, seen) in zip(batch, jobs, checking.run_jobs(jobs), strict=True):
            place = "" if job.folder == job.tree.root else f"{job.folder.relative_to(job.tree.top)}/".removeprefix("./")
            results[name].outcomes |= {place + test: outcome for test, outcome in seen.outcomes.items()}
            results[name].seen.append(seen)
            if finished.status not in _RAN_TO_THE_END or not seen.modules:
                results[name].trouble = checking.trouble_of(finished)
    return results


def outcomes(topic: Topic, result: Result, base: Result) -> Iterator[Finding]:
    """What fails on base too may only lack something on this machine, and so doesn't count against the change."""
    for test, (outcome, message) in result.outcomes.items():
        if outcome == "failed":
            errors = [line[1:].strip() for line in message.splitlines() if line.startswith("E ")]
            summary = (errors or message.strip().splitlines() or ["it failed"])[0][:_LONGEST_SUMMARY]
            if base.outcomes.get(test, ("", ""))[0] == "failed":
                yield Finding("not measured", "", topic, f"base fails it too: {summary}", test)
            else:
                yield Finding("failed", "", topic, summary, test, message)
    if result.trouble:
        summary = "the other tests' run did not go through"
        yield Finding("not judged" if base.trouble else "failed", "", topic, summary, detail=result.trouble)
    elif passed := sum(outcome == "passed" for outcome, _ in result.outcomes.values()):
        yield Finding("passed", "", topic, f"{passed} of {len(result.outcomes)} other tests passed")


def lapses(base: Result, head: Result) -> Iterator[Finding]:
    """Tests that pass on base, and that head doesn't run."""
    passed = [test for test, (outcome, _) in base.outcomes.items() if outcome == "passed"]
    # A module that no longer imports has failed already.
    broken = {test for test, (outcome, _) in head.outcomes.items() if outcome == "failed"}
    gone = [test for test in passed if test.partition("::")[0] not in broken and not head.trouble]
    for outcome, tests in grouped(gone, lambda test: head.outcomes.get(test, ("removed", ""))[0]).items():
        if outcome in ("removed", "skipped"):
            summary = "newly skipped" if outcome == "skipped" else outcome
            yield Finding("failed", "", "coverage", summary, f"{len(tests)} of base's other tests", "\n".join(tests))
