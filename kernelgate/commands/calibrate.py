"""Measure the errors of correct implementations, and propose the strict limits that they justify.

Runs the suite over many seeds, or reads saved runs. Exits with 1 if an implementation failed and was left out, and with
2 if nothing was counted.
"""

import argparse
import sys
from pathlib import Path

from kernelgate import calibration, suite
from kernelgate.calibration import editing, printing
from kernelgate.errors import SetupError, suggest
from kernelgate.isolation import processes, runs
from kernelgate.records import Run
from kernelgate.suite import tolerances

_SEEDS = 20
_CUT_SHORT = 2
"""From this status on, pytest was interrupted, broke down or had no test."""
# These cost much, and measure no strict error that other checks don't.
_LEFT_OUT = "not (test_compiles[ or test_opcheck[ or test_torch_compile[ or test_refusal[)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="*", type=Path, metavar="RUN.json", help="read these, saved by --save-run, and run nothing")
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel's rows; repeatable")
    add("--dtype", action="append", default=[], metavar="NAME", help="only this dtype's rows; repeatable")
    add("--tolerances", type=Path, metavar="FILE", help="another tolerance table")
    add("--trust", action="append", default=[], metavar="IMPL", help="count it although it failed tests; repeatable")
    add("--write", action="store_true", help="put the proposed values into the table")
    add = parser.add_argument_group("measuring").add_argument
    add("--impl", action="append", metavar="NAME|FILE.py:FUNCTION", help="measure this beside ours; repeatable")
    add("--seeds", metavar="N", help=f"how many seeds (default: {_SEEDS})")
    add("--device", metavar="auto|cuda|cpu", help="where kernels run")
    add("-n", metavar="WORKERS", help="how many processes")
    add("-k", metavar="EXPRESSION", help="only the tests that match, as in pytest")
    add("--save-run", type=Path, metavar="FILE", help="keep the measurements, to be read again")


def main(options: argparse.Namespace) -> int:
    path = options.tolerances or suite.find_root([Path.cwd()]) / tolerances.FILE_NAME
    rows = _selected(path, options.kernel, options.dtype)
    done = _saved(options) if options.runs else _measured(options, path)
    records = [each for run in done for each in run.records if each.dtype in rows.get(each.kernel.lower(), {})]
    if not any(record.measures for record in records):
        raise SetupError(f"no error was measured for any of these rows of {path}: {', '.join(rows)}")
    for name in set(options.trust) - (impls := {record.impl for record in records}):
        raise SetupError(f"--trust {name}: no such implementation was measured; {suggest(name, sorted(impls))}")

    evidence = calibration.gather(records, options.trust)
    found = calibration.worst_errors(evidence, rows)
    proposal = calibration.propose(found, rows)
    print(*printing.report(evidence, found, proposal, rows), sep="\n")
    if not proposal:
        cause = "every implementation was left out" if evidence.distrusted and not found else "no strict error counts"
        raise SetupError(f"nothing was counted, and so nothing written: {cause}")
    if evidence.distrusted:
        print("Nothing was written, and nothing can be while an implementation is left out.")
        return 1
    whole = {(each.kernel, each.dtype) for run in done if run.exit_status < _CUT_SHORT for each in run.records}
    if partial := sorted({f"[{r.kernel}.{r.dtype}]" for r in records if (r.kernel, r.dtype) not in whole}):
        raise SetupError(f"nothing was written: a run that was cut short is all that measured {', '.join(partial)}")
    if not options.write:
        print("Nothing was written: --write does that.")
    elif editing.rewrite(path, proposal):
        print(f"Wrote {path}.")
    else:
        print(f"{path} holds these values already.")
    return 0


def _selected(path: Path, kernels: list[str], dtypes: list[str]) -> tolerances.Table:
    """The rows of these `kernels` and `dtypes` in the table at `path`. An empty list selects all."""
    table = tolerances.load(path)
    for name in kernels:
        if name.lower() not in table:
            raise SetupError(f"--kernel {name}: {path} has no such row; {suggest(name, table)}")
    table = {name.lower(): table[name.lower()] for name in kernels} or table
    known = dict.fromkeys(dtype for rows in table.values() for dtype in rows)
    for name in dtypes:
        if tolerances.dtype_name(name) not in known:
            raise SetupError(f"--dtype {name}: there is no such row; {suggest(name, known)}")
    wanted = set(map(tolerances.dtype_name, dtypes)) or known
    return {kernel: {dtype: rows[dtype] for dtype in rows if dtype in wanted} for kernel, rows in table.items()}


def _saved(options: argparse.Namespace) -> list[Run]:
    for name in ("impl", "seeds", "device", "n", "k", "save_run"):
        if getattr(options, name) is not None:
            flag = f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"
            raise SetupError(f"{flag} is for measuring, but with saved runs nothing is run")
    return list(map(Run.load, options.runs))


def _measured(options: argparse.Namespace, table_path: Path) -> list[Run]:
    """Runs pytest on each --impl first, so that a misspelt one is refused at once, and then on our own."""
    if options.save_run:
        Run.check_target(options.save_run)
    tests = suite.find_root([Path.cwd()]) / "tests"
    command = [sys.executable, "-m", "pytest", str(tests), "-q", "--tb=no"]
    command += ["-k", f"{_LEFT_OUT} and ({options.k})" if options.k else _LEFT_OUT]
    if options.n:
        command.append(f"-n{options.n}")
    chosen = [("tolerances", table_path), ("seeds", options.seeds or _SEEDS), ("device", options.device)]
    chosen += [*(("kernel", name) for name in options.kernel), *(("dtype", name) for name in options.dtype)]
    command += [runs.option(name, value) for name, value in chosen if value]
    others = [runs.option("impl", name) for name in options.impl or []]
    done: list[Run] = []
    status = _CUT_SHORT
    try:
        with processes.interruptible(), processes.scratch("kernelgate-calibrate-") as scratch:
            for impls in [others, []] if others else [[]]:
                (finished,) = runs.run_together([runs.Request([*command, *impls])], scratch, save_on_interrupt=True)
                done += [finished.run] if finished.run else []
                if finished.status == runs.INTERRUPTED:
                    raise KeyboardInterrupt
                if not finished.run or finished.run.exit_status >= _CUT_SHORT:
                    raise SetupError(f"pytest did not run its tests to the end (exit status {finished.status})")
        status = max(run.exit_status for run in done)
        return done
    finally:
        _save(done, status, options.save_run)


def _save(done: list[Run], status: int, path: Path | None) -> None:
    if path and (records := [record for run in done for record in run.records]):
        try:
            Run(done[-1].environment, records, status, done[-1].not_covered).save(path)
            print(f"Saved {len(records):,} tests in {path}.", file=sys.stderr)
        except SetupError as error:
            # The measurements took long, and the report on them is still worth having.
            print(error, file=sys.stderr)
