"""A run survives its kernels: a worker that hangs, crashes or loses its CUDA context is replaced, and one test fails.

A worker sends what would be the cause ahead of time, on extra reports. If it then exits, xdist fails the test that it
was running, and hands the rest to a new worker.
"""

import dataclasses
import functools
import os
import sys
import traceback
from typing import NoReturn

import pytest

from kernelgate.plugin import Wrapper, frames, recording, watchdog
from kernelgate.plugin.collection import RECORD, TRIAL
from kernelgate.plugin.context import CONTEXT, is_worker
from kernelgate.plugin.watchdog import WATCHDOG, Watchdog
from kernelgate.records import Record
from kernelgate.report import causes
from kernelgate.search.running import device_error

_DIED = (
    "the process died, as from a segmentation fault or an abort, or hung without releasing Python's lock; "
    "its stack is printed above"
)
_ANNOUNCED = pytest.StashKey[str]()
_IN_CASE = "kernelgate_if_it_dies"


def announce(item: pytest.Item, text: str) -> None:
    """Notes what `item` is about to do, for its message if it then dies or hangs, and restarts its hang timer."""
    item.stash[_ANNOUNCED] = text
    with watchdog.paused(item):
        _send_ahead(item, _DIED, "the process died")


def _send_ahead(item: pytest.Item, why: str, cause: str) -> Record:
    """Sends the controller the record that the test gets if this process ends now, and returns it."""
    record = dataclasses.replace(
        item.stash[RECORD],
        outcome="failed",
        message="\n".join(filter(None, [item.stash.get(_ANNOUNCED, ""), why])),
        traceback="",
        cause=cause,
        rerun=recording.rerun_command(item, failed=True),
    )
    if is_worker(item.config):
        report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup")
        vars(report)[_IN_CASE] = dataclasses.asdict(record)
        item.ihook.pytest_runtest_logreport(report=report)
    return record


def _give_up(item: pytest.Item, why: str) -> NoReturn:
    cause = f"hang{frames.place(why)}" if why.startswith("hang:") else causes.from_message(why)
    record = _send_ahead(item, why, cause)
    if not is_worker(item.config):
        ending = "The run ends here, since it has no worker to replace."
        watchdog.say(item.config, f"{item.nodeid}: {record.message}\n\nrerun: {record.rerun}\n{ending}")
    os._exit(pytest.ExitCode.TESTS_FAILED)


def importing(config: pytest.Config, what: str) -> Watchdog:
    """Returns a watchdog for importing `what`. No test can take the blame for such a hang, so it ends the run."""

    def give_up(why: str) -> NoReturn:
        watchdog.say(config, f"importing {what}: {why}")
        os._exit(pytest.ExitCode.INTERRUPTED)

    return Watchdog(config, give_up)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Wrapper[pytest.CollectReport]:
    with importing(collector.config, collector.nodeid or "the tests"):
        return (yield)


def _watched(item: pytest.Item) -> Wrapper[None]:
    """Wraps one phase of a test. It ends the process if the test hangs, or leaves the process unfit for others."""
    if RECORD not in item.stash or watchdog.debugging(item.config):
        return (yield)
    with Watchdog(item.config, functools.partial(_give_up, item)) as item.stash[WATCHDOG]:
        try:
            return (yield)
        finally:
            del item.stash[WATCHDOG]
            if TRIAL in item.stash and item.stash[TRIAL].spoiled_process:
                _give_up(item, "".join(traceback.format_exception_only(sys.exception())))
            if not item.config.option.benchmark_only and (error := device_error(item.config.stash[CONTEXT].device)):
                _give_up(item, f"{error}\nThis ends the CUDA context. compute-sanitizer can name the access.")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> Wrapper[None]:
    if RECORD in item.stash:
        announce(item, "")
    return (yield from _watched(item))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> Wrapper[None]:
    # Benchmarks run in the sidecar, which has a timeout of its own.
    return (yield) if item.config.option.benchmark_only else (yield from _watched(item))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item) -> Wrapper[None]:
    return (yield from _watched(item))


class _CrashReports:
    """On the controller: gives the report of a crashed test its record, and the cause."""

    def __init__(self) -> None:
        self._by_worker: dict[object, tuple[str, dict[str, object]]] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _IN_CASE in vars(report):
            self._by_worker[vars(report).get("node")] = report.nodeid, vars(report).pop(_IN_CASE)

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        test, data = self._by_worker.pop(vars(report).get("node"), ("", {}))
        if test == crashitem:
            record = Record.from_dict(data)
            report.longrepr = recording.failure_text(record)
            report.when, report.location = "call", (report.location[0], None, crashitem.partition("::")[2])
            recording.attach(report, record)


def pytest_configure(config: pytest.Config) -> None:
    if not is_worker(config):
        config.pluginmanager.register(_CrashReports())
