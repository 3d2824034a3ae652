"""The command line, and the setting up of a run from it."""

import argparse
import faulthandler
import functools
import logging
import os
from pathlib import Path

import pytest
import torch

from kernelgate.isolation import trees
from kernelgate.plugin import crash_recovery, neighbours, replay, watchdog
from kernelgate.plugin.context import CONTEXT, Context, as_usage_error, is_worker
from kernelgate.plugin.settings import Settings, add_option
from kernelgate.records import Run
from kernelgate.runtime import devices

_MARKS = (
    "own_code: applies to the suite's own implementations, not to peers or an outside --impl",
    neighbours.GPU_MARK_LINE,
    f"{neighbours.GPU}: the same, for a repository that has a gpu mark of its own",
    "dtypes(*dtypes): limits the `trial` fixture to these among the table's dtypes",
)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    add = functools.partial(add_option, parser, pluginmanager)
    repeatable = functools.partial(add, action="append", default=[])
    repeatable("kernel", metavar="NAME", help="only this kernel's tests; repeatable")
    repeatable("impl", metavar="NAME|FILE.py:FUNCTION|MODULE:FUNCTION", help="test this in place of ours; repeatable")
    repeatable("dtype", metavar="NAME", help="only this dtype's tests; repeatable")
    add("device", choices=devices.CHOICES, help=f"where kernels run (default: ${devices.VARIABLE}, else auto)")
    add("tolerances", type=Path, metavar="FILE", help="another tolerance table")
    add("seed", type=int, default=0, metavar="N", help="other inputs (default: 0)")
    add("seeds", type=_count, default=1, metavar="N", help="repeat each test with N seeds, from --seed upwards")
    repeatable("case", metavar="TEXT", help="run these parameters through the checks, or time them; repeatable")
    repeatable("cases", type=Path, metavar="FILE", help="the same for the calls of a recording; repeatable")
    add("kinds", type=_count, metavar="N", help="with --cases: the kinds of call to take (default: 64; 24 to time)")
    add("calling", metavar="TEXT", help="with --case: only the search, in this calling mode")
    add("after", type=replay.checked, metavar="TESTS", help="from a rerun command: earlier tests to repeat if need be")
    add("replay", help=argparse.SUPPRESS)
    add("all-failures", action="store_true", help="show every failure, and not one of each cause")
    add("save-run", type=Path, metavar="FILE", help="save every result as JSON, for `kernelgate report`")
    add("save-failures", type=Path, metavar="DIR", help="write each failure's tensors, and a script that shows it")
    add("hang-timeout", type=_count, default=300, metavar="SECONDS", help="fail a test after this (default: 300)")
    add("tune-peers", action="store_true", help="with --benchmark-only, also time peers that tune for each shape")
    add("no-precompile", action="store_true", help="with --benchmark-only, don't compile on all cores first")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)
    if not config.stash.get(neighbours.WANTED, False):
        return
    watchdog.keep_stderr(config)
    # pytest would attach its handler to this logger, and print hundreds of its lines with each failure.
    logging.getLogger("torch.__trace").disabled = "TORCH_TRACE" not in os.environ
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        # Each worker would start a thread for every core.
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // workers))
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # A kernel may crash on import, which is before pytest turns this on.
    if not faulthandler.is_enabled():
        faulthandler.enable(file=2)
    settings, here = Settings.of(config), config.invocation_params.dir
    if settings.tune_peers and not config.option.benchmark_only:
        raise pytest.UsageError("--tune-peers needs --benchmark-only: no other run times anything")
    if settings.cases and settings.case:
        raise pytest.UsageError("--case and --cases each replace a spec's cases: give only one of them")
    if settings.kinds and not settings.cases:
        raise pytest.UsageError("--kinds says how much of a recording to take, and needs --cases")
    with as_usage_error():
        if settings.save_run and not is_worker(config):
            Run.check_target(here / settings.save_run)
        with crash_recovery.importing(config, "the kernels"):
            config.stash[CONTEXT] = Context.of(config)
    config.add_cleanup(config.stash[CONTEXT].sidecar.close)


def pytest_sessionstart(session: pytest.Session) -> None:
    """In a copy of a tree, as the gate and the audit make, proves that the code under test came from that copy."""
    if CONTEXT in session.config.stash and session.config.pluginmanager.has_plugin(trees.PLUGIN):
        with as_usage_error():
            trees.prove_imports(spec.kernel for spec in session.config.stash[CONTEXT].suite.specs.values())
