"""The command line, and the setting up of a run from it."""

import argparse
import contextlib
import faulthandler
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from kernelgate.errors import SetupError
from kernelgate.isolation import trees
from kernelgate.plugin import crash_recovery, history, neighbours, watchdog
from kernelgate.plugin.context import CONTEXT, Context, is_worker
from kernelgate.plugin.settings import Settings, add_option
from kernelgate.records import Run
from kernelgate.report import text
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
    add("kernel", action="append", default=[], metavar="NAME", help="only this kernel's tests; repeatable")
    add(
        "impl",
        action="append",
        default=[],
        metavar="NAME|FILE.py:FUNCTION|MODULE:FUNCTION",
        help="test this back end, peer or function in place of ours; repeatable",
    )
    add("dtype", action="append", default=[], metavar="NAME", help="only this dtype's tests; repeatable")
    add("device", choices=devices.CHOICES, help=f"where kernels run (default: ${devices.VARIABLE}, else auto)")
    add("tolerances", type=Path, metavar="FILE", help="another tolerance table")
    add("seed", type=int, default=0, metavar="N", help="other inputs (default: 0)")
    add("seeds", type=_count, default=1, metavar="N", help="repeat each test with N seeds, from --seed upwards")
    add(
        "case",
        action="append",
        default=[],
        metavar="TEXT",
        help="run these parameters through the checks, or time them; repeatable",
    )
    add("calling", metavar="TEXT", help="with --case: only the search, in this calling mode")
    add("after", type=history.checked, metavar="TESTS", help="from a rerun command: earlier tests to repeat if need be")
    add("replay", help=argparse.SUPPRESS)
    add("all-failures", action="store_true", help="show every failure, and not one of each cause")
    add("save-run", type=Path, metavar="FILE", help="save every result as JSON, for `kernelgate report`")
    add("save-failures", type=Path, metavar="DIR", help="write each failure's tensors, and a script that shows it")
    add("hang-timeout", type=_count, default=300, metavar="SECONDS", help="fail a test after this (default: 300)")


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
        Context.share_cores(workers)
    try:
        if (target := Settings.of(config).save_run) and not is_worker(config):
            Run.check_target(config.invocation_params.dir / target)
        with _watching_imports(config):
            config.stash[CONTEXT] = Context.of(config)
        config.add_cleanup(config.stash[CONTEXT].sidecar.close)
    except SetupError as error:
        raise pytest.UsageError(text.plain(str(error))) from None


def pytest_sessionstart(session: pytest.Session) -> None:
    """In a copy of a tree, as the gate and the audit make, proves that the code under test came from that copy."""
    if CONTEXT in session.config.stash and session.config.pluginmanager.has_plugin(trees.PLUGIN):
        try:
            trees.prove_imports(spec.kernel for spec in session.config.stash[CONTEXT].suite.specs.values())
        except SetupError as error:
            raise pytest.UsageError(str(error)) from None


@contextlib.contextmanager
def _watching_imports(config: pytest.Config) -> Iterator[None]:
    """Reports a crash or a hang while the kernels are imported, which is before pytest's own handler starts."""
    with contextlib.ExitStack() as stack:
        if not faulthandler.is_enabled():
            faulthandler.enable(file=2)
            stack.callback(faulthandler.disable)
        if not (config.option.usepdb or config.option.trace):
            stack.enter_context(crash_recovery.importing(config, "the kernels"))
        yield
