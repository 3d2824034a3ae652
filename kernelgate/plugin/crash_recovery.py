"""A run survives its kernels: a worker that hangs, crashes or loses its CUDA context is replaced, and one test fails.

A worker that can't go on sends the cause on an extra report and exits. xdist then fails the test that it was
running, and hands the rest to a new worker.
"""

import contextlib
import dataclasses
import faulthandler
import os
import sys
import threading
import traceback
from collections.abc import Generator, Iterator
from typing import NoReturn

import pytest
import torch

from kernelgate.plugin import recording
from kernelgate.plugin.collection import RECORD, TRIAL
from kernelgate.plugin.context import CONTEXT, is_worker
from kernelgate.plugin.settings import Settings
from kernelgate.records import Record

_GRACE_SECONDS = 10
_STACK_DEPTH = 8
_DIED = (
    "the process died, as from a segmentation fault or an abort, or hung without releasing Python's lock; "
    "its stack is printed above"
)


_ANNOUNCED = pytest.StashKey[str]()
_WATCH = pytest.StashKey[contextlib.ExitStack]()


def announce(item: pytest.Item, text: str) -> None:
    """Says what a test is about to do, to go before the cause if it then dies or hangs. Restarts the hang timer."""
    item.stash[_ANNOUNCED] = text
    if _WATCH in item.stash:
        item.stash[_WATCH].close()
        item.stash[_WATCH].enter_context(_watchdog(item))
    if is_worker(item.config):
        _send(item, dataclasses.replace(item.stash[RECORD], message=f"{text}\n{_DIED}" if text else ""))


def _send(item: pytest.Item, record: Record) -> None:
    report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup")
    recording.attach(report, record)
    item.ihook.pytest_runtest_logreport(report=report)


def _give_up(item: pytest.Item, why: str) -> NoReturn:
    record = item.stash[RECORD]
    why = "\n".join(filter(None, [item.stash.get(_ANNOUNCED, ""), why]))
    record.outcome, record.message = "failed", why
    if is_worker(item.config):
        _send(item, record)
    else:
        if capture := item.config.pluginmanager.get_plugin("capturemanager"):
            capture.suspend_global_capture()
        print(
            f"\n{item.nodeid}: {why}\nThe run ends here, since it has no worker to replace.",
            file=sys.stderr,
            flush=True,
        )
    os._exit(1)


@contextlib.contextmanager
def _watchdog(item: pytest.Item) -> Iterator[None]:
    seconds, thread = Settings.of(item.config).hang_timeout, threading.get_ident()

    def time_out() -> None:
        stack = "".join(traceback.format_stack(sys._current_frames()[thread], limit=_STACK_DEPTH))
        _give_up(item, f"hang: no result after {seconds} s (see --hang-timeout). It was at:\n{stack}")

    timer = threading.Timer(seconds, time_out)
    timer.daemon = True
    timer.start()
    # Native code that holds the interpreter's lock keeps the timer from running, but not this.
    faulthandler.dump_traceback_later(seconds + _GRACE_SECONDS, exit=True, file=sys.__stderr__ or sys.stderr)
    try:
        yield
    finally:
        timer.cancel()
        faulthandler.cancel_dump_traceback_later()


def _device_error(item: pytest.Item) -> str:
    """An illegal address or the like stays with the process: every later CUDA call would fail too."""
    try:
        if item.config.stash[CONTEXT].on_gpu:
            torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return ""


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    option = item.config.option
    # Benchmarks run in the sidecar, which has a timeout of its own.
    if RECORD not in item.stash or option.benchmark_only or option.usepdb or option.trace:
        return (yield)
    with item.stash.setdefault(_WATCH, contextlib.ExitStack()) as watch:
        watch.enter_context(_watchdog(item))
        try:
            return (yield)
        finally:
            if TRIAL in item.stash and item.stash[TRIAL].spoiled_process:
                _give_up(item, "".join(traceback.format_exception_only(sys.exception())))
            if error := _device_error(item):
                _give_up(item, f"{error}\nThis ends the CUDA context. compute-sanitizer can name the access.")


class _CrashReports:
    """On the controller: gives the report of a crashed test its record, and the cause."""

    def __init__(self) -> None:
        self._running: dict[str, Record] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "setup" and (record := recording.attached(report)):
            self._running[report.nodeid] = record
        elif report.when == "teardown":
            self._running.pop(report.nodeid, None)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if record := self._running.pop(crashitem, None):
            record.outcome, record.message = "failed", record.message or _DIED
            report.longrepr = f"{record.message}\n\nrerun: {record.rerun}"
            report.when, report.location = "call", (report.location[0], None, crashitem.partition("::")[2])
            recording.attach(report, record)


def pytest_configure(config: pytest.Config) -> None:
    if not is_worker(config):
        config.pluginmanager.register(_CrashReports())
