"""Runs pytest in several trees at once: first on the kernels' tests, and then as a user would, for all the others."""

import functools
import glob
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelgate.gate.change import PYTEST_SETTINGS
from kernelgate.isolation import processes, runs, trees
from kernelgate.isolation.trees import Tree
from kernelgate.records import Record, Run, write_atomically
from kernelgate.suite import kernel_modules, tolerances

LOG_HEADING = "kernelgate gate: the output of pytest\n"
_SHARED_FILES = ("pyproject.toml", "setup.cfg", "tox.ini")
_NO_TESTS = 5
_NO_RESULT = "no result: it ran for longer than --hang-timeout, or its process died"


@dataclass(frozen=True)
class PytestRun:
    run: Run = field(default_factory=lambda: Run({}, []))
    trouble: str = ""
    """The end of pytest's output, if it went wrong in a way for which no test takes the blame."""
    tests: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The outcome and message of each test, and "collected" for a kernel's module in place of its tests."""
    modules: frozenset[tuple[str, Path]] = frozenset()
    """The name and file of each module that its processes imported."""
    libraries: frozenset[Path] = frozenset()

    def of(self, kernel: str) -> list[Record]:
        return [record for record in self.run.records if record.kernel == kernel]

    def clears(self, kernel: str) -> bool:
        outcomes = {record.outcome for record in self.of(kernel)}
        return not self.trouble and "passed" in outcomes and "failed" not in outcomes


def of_kernels(
    wanted: Mapping[str, tuple[Tree, Sequence[str]]], options: Sequence[str], output: Path, save: bool = True
) -> dict[str, PytestRun]:
    """Runs the tests of the `wanted` kernels of each tree, or else of all. Logs go to `output`, and runs to `save`."""
    requests = {}
    for name, (tree, kernels) in wanted.items():
        chosen = [*map(str, _modules(tree, kernels)), *(runs.option("kernel", kernel) for kernel in kernels)]
        command = tree.pytest(*chosen, *options, "--witness-keep=all")
        requests[name] = tree, runs.Request(command, tree.environment(), tree.root)
    done = _run(requests, output, kernels_only=True)
    for name, result in done.items():
        if save and result.run.records:
            result.run.save(output / f"{name}.json")
    return done


def projects(tree: Tree) -> list[Path]:
    """Where a user would start pytest: the suite, the top, and the outermost folders with settings of their own."""
    files = [path for path in trees.files(tree.top) if path.name in (*PYTEST_SETTINGS, tolerances.FILE_NAME)]
    files = [path for path in files if path.is_file() and not trees.is_ignored_copy(path)]
    # A pyproject.toml or the like may say nothing about pytest.
    folders = {path.parent for path in files if path.name not in _SHARED_FILES or b"pytest" in path.read_bytes()}
    return list(dict.fromkeys([tree.root, tree.top, *sorted(f for f in folders if folders.isdisjoint(f.parents))]))


def of_project(
    folders: Mapping[str, tuple[Tree, Path, list[str]]], left_out: Sequence[Path], output: Path
) -> dict[str, PytestRun]:
    """Runs a bare `pytest`, with some options, in one folder of each tree. `left_out` is relative to the top."""
    requests = {}
    for name, (tree, folder, options) in folders.items():
        inner = [path for path in projects(tree) if folder in path.parents]
        ignored = [glob.escape(str(tree.top / path)) for path in (*left_out, *inner)]
        command = [sys.executable, "-P", "-m", "pytest", *options, "--continue-on-collection-errors"]
        command += [f"--ignore-glob={path}{below}" for path in ignored for below in ("", "/*")]
        command.append(f"--witness-lock={tree.top.parent}")
        requests[name] = tree, runs.Request(command, tree.environment(only_installed=True), folder)
    return _run(requests, output, kernels_only=False)


def _modules(tree: Tree, kernels: Sequence[str] = ()) -> list[Path]:
    return [path for kernel in kernels or trees.kernels_of(tree) for path in kernel_modules(tree.root, kernel)]


def _run(requests: Mapping[str, tuple[Tree, runs.Request]], output: Path, kernels_only: bool) -> dict[str, PytestRun]:
    """Runs each tree's request under the witness, which keeps its notes in a folder for that run."""
    notes = {name: Path(tempfile.mkdtemp(dir=tree.private)) for name, (tree, _) in requests.items()}
    watched = []
    for name, (tree, request) in requests.items():
        command = [*request.command, "--color=no", "-p", "kernelgate.gate.witness", f"--witness-folder={notes[name]}"]
        command += [f"--witness-kernel-module={path}" for path in _modules(tree)]
        if not (log := output / f"{name}.log").exists():
            write_atomically(log, LOG_HEADING)
        watched.append(replace(request, command=command, log=log, hang=functools.partial(_overdue, notes[name])))
    with processes.scratch() as scratch:
        finished = dict(zip(requests, runs.run_together(watched, scratch), strict=True))
    return {name: _read(tree, finished[name], notes[name], kernels_only) for name, (tree, _) in requests.items()}


def _logs(notes: Path) -> Iterator[tuple[list[bytes], float]]:
    """The whole lines that each process has logged, and the seconds since its last."""
    for path in notes.glob("*.log"):
        if lines := path.read_bytes().split(b"\n")[:-1]:
            yield lines, time.time() - path.stat().st_mtime


def _overdue(notes: Path) -> str:
    """Names what has been running for longer than it may."""
    for lines, age in _logs(notes):
        name, outcome, seconds = json.loads(lines[-1])
        if outcome == "running" and seconds and age > seconds:
            return f"hang: {name} had no result after {seconds} s (see --hang-timeout)"
    return ""


def _read(tree: Tree, finished: runs.Finished, notes: Path, kernels_only: bool) -> PytestRun:
    run = finished.run or Run({}, [])
    run = replace(run, records=[replace(record, test=tree.neutral(record.test)) for record in run.records])
    logs = [list(map(json.loads, lines)) for lines, _ in _logs(notes)]
    entries = [entry for log in logs for entry in log if entry[1] not in ("running", "idle")]
    entries += [(log[-1][0], "failed", _NO_RESULT) for log in logs if log[-1][1] == "running" and "::" in log[-1][0]]
    checked = {name for name, outcome, _ in entries if outcome == "collected"}
    tests = {
        tree.neutral(name): (outcome, message)
        for name, outcome, message in sorted(entries, key=lambda entry: entry[1] == "failed")
        if outcome in ("failed", "collected") or name.partition("::")[0] not in checked
    }
    blamed = any(record.outcome == "failed" or record.skip_cause == "memory held" for record in run.records)
    if kernels_only:
        whole = bool(run.records) and finished.status == blamed
    else:
        whole = finished.status in ((0, 1) if blamed or "failed" in dict(tests.values()) else (0, _NO_TESTS))
    loaded = [json.loads(path.read_bytes()) for path in notes.glob("*.json")]
    return PytestRun(
        run,
        "" if whole and loaded else f"{finished.tail}\n{finished.hang or f'pytest ended with {finished.status}'}",
        tests,
        frozenset((name, Path(file).resolve()) for each in loaded for name, file in each["modules"].items()),
        frozenset(Path(file) for each in loaded for file in each["libraries"]),
    )
