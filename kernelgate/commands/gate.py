"""Judge the working tree against a git ref: correctness, tolerances, speed and memory.

Exit status 0 is a pass, 1 a regression, and 2 means that it could not judge.
"""

import argparse
import math
import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kernelgate import suite
from kernelgate.errors import SetupError
from kernelgate.gate import output, reports, selection, selftest
from kernelgate.gate.change import Change
from kernelgate.gate.findings import NO_VERDICT, PASS, Finding, Verdict
from kernelgate.gate.procedure import Procedure
from kernelgate.gate.settings import Settings
from kernelgate.isolation import git, processes
from kernelgate.records import write_atomically


def _positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _percent(text: str) -> float:
    return _positive(text.removesuffix("%")) / 100


def _count(text: str) -> int:
    return math.ceil(_positive(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    task, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    task.add_argument("--base", metavar="REF", help="the commit to compare the working tree with")
    task.add_argument("--self-test", nargs="+", metavar="KERNEL", help="find out how far this GPU's timing is trusted")
    add("--device", choices=("auto", "cuda", "cpu"), help="cpu judges all but speed; otherwise a GPU is required")
    add("--accept-judge-changes", action="store_true", help="accept changes to the table, cases, references and checks")
    add("--output", type=Path, metavar="FOLDER", help="write gate.md, gate.json, gate.xml and each tree's run here")
    add("--threshold", type=_percent, metavar="PERCENT", help="the slowdown that is allowed (default: 3)")
    add("--host-threshold", type=_percent, metavar="PERCENT", help="the same for time on the host (default: 5)")
    add("--memory-threshold", type=_percent, metavar="PERCENT", help="the same for peak memory (default: 10)")
    add("--patience", type=_positive, metavar="SECONDS", help="how long to time a benchmark if unsure (default: 20)")
    add("--skip-benchmark", action="append", metavar="TEXT", help="don't time those with this in their id; repeatable")
    add("--workers", type=_count, metavar="N", help="pytest workers in all (default: by cores and GPU memory)")


def main(options: argparse.Namespace) -> int:
    names = ("threshold", "host_threshold", "memory_threshold", "patience", "workers")
    chosen = {name: getattr(options, name) for name in names}
    settings = Settings(
        device=options.device,
        skipped_benchmarks=options.skip_benchmark or (),
        output=options.output and options.output.resolve(),
        **{name: value for name, value in chosen.items() if value is not None},
    )
    if settings.output:
        output.prepare(
            settings.output, [output.SELF_TEST] if options.self_test else [*reports.FILES, *output.RUN_FILES]
        )
    try:
        with processes.interruptible():
            return _self_test(options.self_test, settings) if options.self_test else _gate(options, settings)
    except OSError as error:
        raise SetupError(str(error)) from None


def _self_test(kernels: list[str], settings: Settings) -> int:
    if settings.device == "cpu":
        raise SetupError("the self-test is of timing, and needs a GPU")
    trusted = selftest.run(suite.find_root([Path.cwd()]), kernels, replace(settings, device="cuda"))
    print(f"kernelgate gate: timing on this machine {'can' if trusted else 'can not'} be trusted")
    return PASS if trusted else NO_VERDICT


def _gate(options: argparse.Namespace, settings: Settings) -> int:
    verdict = Verdict(options.base, options.accept_judge_changes)
    # An earlier run's report must never be taken for this one's.
    _remove(settings, reports.FILES)
    with processes.scratch() as scratch:
        try:
            _judge(verdict, settings, scratch)
        except SetupError as error:
            verdict.add(Finding("not judged", "", "setup", str(error)))
        except Exception as error:
            # Python's own exit status would be 1, and so claim a regression.
            summary = f"the gate broke off with {type(error).__name__}"
            verdict.add(Finding("not judged", "", "setup", summary, detail=traceback.format_exc()))
    verdict.findings = [_without(scratch, finding) for finding in verdict.findings]
    for name, render in reports.FILES.items():
        if settings.output:
            write_atomically(settings.output / name, render(verdict))
    print(reports.text(verdict), end="")
    return verdict.exit_status


def _remove(settings: Settings, names: Iterable[str]) -> None:
    for name in names:
        if settings.output:
            (settings.output / name).unlink(missing_ok=True)


def _judge(verdict: Verdict, settings: Settings, scratch: Path) -> None:
    written = frozenset(settings.output / name for name in (*reports.FILES, *output.RUN_FILES) if settings.output)
    root = suite.find_root([Path.cwd()])
    verdict.commit = git.resolve(root, verdict.base)
    change = Change.between(root, verdict.commit, scratch, written)
    verdict.kernels = selection.affected(change.base, change.head, change.files)
    if change.files:
        _remove(settings, output.RUN_FILES)
        Procedure(change, verdict, settings, scratch).run()


def _without(scratch: Path, finding: Finding) -> Finding:
    """The copies are gone by the time that anyone reads a path. head/kernels/x.py still says which file is meant."""
    summary, detail = (text.replace(f"{scratch}/", "") for text in (finding.summary, finding.detail))
    return replace(finding, summary=summary, detail=detail)
