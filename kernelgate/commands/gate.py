"""Judge the working tree against a git ref: correctness, tolerances, speed and memory.

Exit status 0 is a pass, 1 a regression, and 2 means that it could not judge.
"""

import argparse
import contextlib
import functools
import math
import traceback
from dataclasses import fields, replace
from pathlib import Path

from kernelgate import suite
from kernelgate.errors import SetupError
from kernelgate.gate import Settings, output, reports, selftest
from kernelgate.gate.change import Change
from kernelgate.gate.findings import NO_VERDICT, PASS, Finding, Verdict
from kernelgate.gate.procedure import Procedure
from kernelgate.isolation import git, processes
from kernelgate.records import write_atomically


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (number := float(text)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")


def _percent(text: str) -> float:
    return _positive(text.removesuffix("%")) / 100


def _count(text: str) -> int:
    return math.ceil(_positive(text))


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"there is no {text}")
    return Path(text)


def _absolute(text: str) -> Path:
    """A link keeps its own name, since that is what the repository holds."""
    return Path(text).parent.resolve() / Path(text).name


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
    skip = functools.partial(add, action="append")
    skip("--skip-benchmark", dest="skipped_benchmarks", metavar="TEXT", help="don't time those with this in their id")
    skip("--skip-tests", dest="skipped_tests", type=_existing, metavar="PATH", help="omit these tests of no kernel")
    add("--cases", action="append", dest="recordings", type=_absolute, metavar="FILE", help="judge this recording too")
    add("--workers", type=_count, metavar="N", help="pytest workers in all (default: by cores and GPU memory)")


def main(options: argparse.Namespace) -> int:
    options.output = options.output and options.output.resolve()
    given = {each.name: getattr(options, each.name) for each in fields(Settings)}
    settings = Settings(**{name: value for name, value in given.items() if value is not None})
    names = [selftest.FILE_NAME] if options.self_test else [*output.RUN_FILES, *reports.FILES]
    written = output.prepare(settings.output, names) if settings.output else []
    try:
        with processes.interruptible():
            return _self_test(options.self_test, settings) if options.self_test else _gate(options, settings, written)
    except OSError as error:
        raise SetupError(str(error)) from None


def _self_test(kernels: list[str], settings: Settings) -> int:
    if settings.device == "cpu":
        raise SetupError("the self-test is of timing, and needs a GPU")
    trusted = selftest.run(suite.find_root([Path.cwd()]), kernels, replace(settings, device="cuda"))
    print(f"kernelgate gate: timing on this machine {'can' if trusted else 'can not'} be trusted")
    return PASS if trusted else NO_VERDICT


def _gate(options: argparse.Namespace, settings: Settings, written: list[Path]) -> int:
    verdict = Verdict(options.base, options.accept_judge_changes)
    # An earlier run's report must never be taken for this one's.
    for path in (report_files := [path for path in written if path.name in reports.FILES]):
        path.unlink(missing_ok=True)
    with processes.scratch() as scratch:
        try:
            root = suite.find_root([Path.cwd()])
            verdict.commit = git.resolve(root, verdict.base)
            if (change := Change.between(root, verdict.commit, scratch, written, settings.recordings)).files:
                for path in written:
                    path.unlink(missing_ok=True)
                Procedure(change, verdict, settings, scratch).run()
        except SetupError as error:
            verdict.add(Finding("not judged", "", "setup", str(error)))
        except Exception as error:
            # Python's own exit status would be 1, and so claim a regression.
            summary = f"the gate broke off with {type(error).__name__}"
            verdict.add(Finding("not judged", "", "setup", summary, detail=traceback.format_exc()))
    # The copies are gone by the time that anyone reads a path. head/kernels/x.py still says which file is meant.
    verdict.findings = [
        replace(each, summary=each.summary.replace(f"{scratch}/", ""), detail=each.detail.replace(f"{scratch}/", ""))
        for each in verdict.findings
    ]
    # First, so that a full disk doesn't lose the verdict.
    print(reports.text(verdict), end="")
    for path in report_files:
        write_atomically(path, reports.FILES[path.name](verdict))
    return verdict.exit_status
