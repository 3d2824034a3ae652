"""Search a kernel's domain with fresh seeds, in parallel, for as long as there is time.

Exits with 1 if a draw failed. Each failure is shrunk, and printed with the commands that repeat it.
"""

import argparse
import contextlib
import datetime
import math
import os
import secrets
from pathlib import Path

from kernelgate import suite
from kernelgate.errors import Fault, SetupError, suggest
from kernelgate.isolation import processes
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.records import Run
from kernelgate.report import terminal
from kernelgate.suite import bundled, tolerances

_MINUTES = 10
_MOST_JOBS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--kernel", action="append", default=[], metavar="NAME", help="only this kernel; repeatable")
    add("--impl", action="append", default=[], metavar="NAME|FILE.py:FUNCTION", help="in place of ours; repeatable")
    add("--dtype", action="append", default=[], metavar="NAME", help="only this dtype; repeatable")
    add("--without", action="append", default=[], metavar="CHECK", help="leave out this calling mode, or `layout`")
    add("--minutes", type=float, metavar="M", help=f"start no draw after this long (default: {_MINUTES})")
    add("--draws", type=int, metavar="N", help="stop after this many draws")
    add("--max-failures", type=int, default=10, metavar="N", help="stop after this many failures (default: 10)")
    add("--seed", type=int, metavar="N", help="the first process's seed (default: a fresh one)")
    add("-n", "--jobs", type=int, metavar="N", help=f"processes (default: one a core, at most {_MOST_JOBS})")
    add("--device", choices=("auto", "cuda", "cpu"), help="where kernels run")
    add("--tolerances", type=Path, metavar="FILE", help="another tolerance table")
    add("--hang-timeout", type=float, default=300, metavar="SECONDS", help="fail a draw after this (default: 300)")
    add("--save-run", type=Path, metavar="FILE", help="keep the failures and worst errors, for report and calibrate")


def main(options: argparse.Namespace) -> int:
    # These import torch, which other commands do without.
    from kernelgate.checks.search import find_variants
    from kernelgate.search import fuzz_worker, fuzzing, modes

    for name in ("minutes", "draws", "max_failures", "jobs", "hang_timeout"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            raise SetupError(f"--{name.replace('_', '-')} must be a number above 0, not {value}")
    for name in set(options.without) - (optional := {*modes.WEIGHTS, "layout"} - {"strict"}):
        raise SetupError(f"--without {name}: there is no such calling mode; {suggest(name, sorted(optional))}")
    if options.save_run:
        Run.check_target(options.save_run)
    try:
        root, command = suite.find_root([Path.cwd()]), ["pytest"]
    except SetupError:
        root, command = bundled.ROOT, ["kernelgate", "run"]
    where = suite.Location(root, (options.tolerances or root / tolerances.FILE_NAME).resolve())
    with contextlib.closing(Sidecar(options.hang_timeout)) as sidecar:
        try:
            asked = options.kernel, options.impl, options.dtype, options.device
            targets, environment, not_covered = sidecar.call(fuzz_worker.survey, where, *asked)
        except Fault as error:
            raise SetupError(f"the suite doesn't load: {error}") from None

    shared = [f"--device={targets[0].device}", *([f"--tolerances={options.tolerances}"] if options.tolerances else [])]
    chosen = [f"--{name}={each}" for name in ("kernel", "impl", "dtype", "without") for each in getattr(options, name)]
    search = fuzzing.Campaign(
        targets=targets,
        find_variants=find_variants,
        seed=secrets.randbelow(10**9) if options.seed is None else options.seed,
        seconds=60 * (options.minutes or (math.inf if options.draws else _MINUTES)),
        most_draws=options.draws or math.inf,
        most_failures=options.max_failures,
        without=tuple(options.without),
        selection=[*chosen, *shared],
        pytest=[*command, *shared],
    )
    print(f"{', '.join(f'{name} {value}' for name, value in environment.items())}; seed {search.seed}", flush=True)
    with processes.interruptible(), processes.scratch("kernelgate-fuzz-") as scratch:
        search.run(options.jobs or min(len(os.sched_getaffinity(0)), _MOST_JOBS), options.hang_timeout, scratch)

    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    environment |= {"tolerances": str(where.table_path), "date": date}
    left_out = [f"left out by --without: {', '.join(options.without)}"] if options.without else []
    run = Run(environment, search.records, int(bool(search.failures)), [*not_covered, *left_out])
    print(*terminal.summary(run), sep="\n")
    if search.peak_bytes:
        print(f"No draw held more than {search.peak_bytes / 2**30:.2f} GiB of the GPU's memory.")
    print(f"kernelgate fuzz: {search.passed:,} draws passed, and {len(search.failures)} failed")
    if options.save_run:
        run.save(options.save_run)
    if search.obstacle:
        raise search.obstacle
    if not search.passed and not search.failures:
        raise SetupError("no draw was run, so this proves nothing")
    return run.exit_status
