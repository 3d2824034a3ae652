"""The command line, and the setting up of a run from it."""

import argparse
import functools
import os
from collections.abc import Generator
from pathlib import Path

import pytest

from kernelgate.errors import SetupError
from kernelgate.plugin.context import CONTEXT, Context, is_worker
from kernelgate.plugin.settings import add_option
from kernelgate.runtime import devices

_MARKS = (
    "own_code: applies to the suite's own implementations, not to peers or an outside --impl",
    "gpu: needs a GPU, and is skipped without one",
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
    add("calling", metavar="TEXT", help="with --case: only the search, in this way of calling")
    add("after", metavar="TESTS", help="if the test passes alone, repeat it after these; rerun commands give it")
    add("save-run", type=Path, metavar="FILE", help="save every result as JSON, for `kernelgate report`")
    add("save-failures", type=Path, metavar="DIR", help="write each failure's tensors, and a script that shows it")
    add("hang-timeout", type=_count, default=300, metavar="SECONDS", help="fail a test after this (default: 300)")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """A wrapper, so that it comes before xdist's, in whatever order the plugins were loaded."""
    # A timing in passing would mean nothing.
    config.option.benchmark_skip = not config.option.benchmark_only
    if not is_worker(config):
        _use_workers(config.option)
    return (yield)


def _use_workers(option: argparse.Namespace) -> None:
    """Even without -n, since a process can't outlive its own crash."""
    in_this_process = option.benchmark_only or option.usepdb or option.trace or option.capture == "no"
    if option.numprocesses is None and not option.tx and not in_this_process:
        option.numprocesses = 1
    if option.dist == "no" and (option.numprocesses or option.tx) and not option.usepdb:
        # Neighbouring tests share compiled kernels, and this scheduler keeps them together.
        option.dist = "worksteal"
    if option.maxworkerrestart is None:
        option.maxworkerrestart = str(10**6)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for mark in _MARKS:
        config.addinivalue_line("markers", mark)
    if config.option.help or config.option.markers:
        return
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        Context.share_cores(workers)
    try:
        config.stash[CONTEXT] = Context.of(config)
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None
    config.add_cleanup(config.stash[CONTEXT].close)
