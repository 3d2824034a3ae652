"""`--after`: a test that passes alone is repeated in a fresh process, after the tests that ran before it failed.

A rerun command names those tests in few characters: each by a hash of its id, and with `A-B` for the tests of one
module from A to B, in the order of a whole run.
"""

import argparse
import hashlib
import itertools
import os
import re
import sys
from collections.abc import Sequence

import pytest

from kernelgate import suite
from kernelgate.errors import Fault
from kernelgate.isolation import processes, runs
from kernelgate.plugin import Wrapper, gpu_lock, watchdog
from kernelgate.plugin.collection import RECORD, dtype_order
from kernelgate.plugin.context import CONTEXT, is_worker
from kernelgate.plugin.settings import Settings
from kernelgate.records import Record

_DIGITS = 6
_RANGE = f"[0-9a-f]{{{_DIGITS}}}(-[0-9a-f]{{{_DIGITS}}})?"

_PREVIOUS = pytest.StashKey[pytest.Item]()
"""The test before this one, if nothing were deselected."""
_RANGES = pytest.StashKey[dict[str, list[list[pytest.Item]]]]()
"""By kernel, the first and last test of each range."""
EARLIER = pytest.StashKey[str]()
"""The same kernel's tests that this process ran before this one, as `--after` takes them."""


def checked(text: str) -> str:
    if not re.fullmatch(f"{_RANGE}(,{_RANGE})*", text):
        raise argparse.ArgumentTypeError(f"must be copied whole from a rerun command, not {text!r}")
    return text


def _name(item: pytest.Item) -> str:
    test = f"{item.path.name}::{item.nodeid.partition('::')[2]}"
    return hashlib.sha256(test.encode(errors="backslashreplace")).hexdigest()[:_DIGITS]


def _named(text: str, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """The tests among `items` that `text`, a value of `--after`, names."""
    by_name = {_name(item): item for item in items}
    found = []
    for ends in (part.split("-") for part in text.split(",")):
        first, item = by_name.get(ends[0]), by_name.get(ends[-1])
        backwards = []
        while item is not None and item is not first:
            backwards.append(item)
            item = item.stash.get(_PREVIOUS, None)
        if item is None:
            raise pytest.UsageError(f"--after: the suite no longer has {'-'.join(ends)}; run it for a new command")
        found += [item, *reversed(backwards)]
    return found


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Wrapper[pytest.CollectReport]:
    """Links each test to the one before it. A module yields all its tests here, even if only some were asked for."""
    report = yield
    if collector.config.stash[CONTEXT].kernel_of(collector.path):
        items = sorted((node for node in report.result if isinstance(node, pytest.Item)), key=dtype_order)
        for previous, item in itertools.pairwise(items):
            item.stash[_PREVIOUS] = previous
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Wrapper[object]:
    # Benchmarks run in the sidecar, each with its rivals.
    if (kernel := item.config.stash[CONTEXT].kernel_of(item.path)) and not item.config.option.benchmark_only:
        ranges = item.config.stash.setdefault(_RANGES, {}).setdefault(kernel, [])
        item.stash[EARLIER] = ",".join("-".join(dict.fromkeys(map(_name, ends))) for ends in ranges)
        if ranges and ranges[-1][1] is item.stash.get(_PREVIOUS, None):
            ranges[-1][1] = item
        else:
            ranges.append([item, item])
    return (yield)


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Wrapper[None]:
    yield
    config, settings = item.config, Settings.of(item.config)
    if RECORD not in item.stash or not settings.after or settings.replay:
        return
    record = item.stash[RECORD]
    watchdog.say(config, f"{item.nodeid} passes alone, so it is repeated after the earlier tests of its process")
    gpu_lock.release(item)
    with watchdog.paused(item):
        again, count = _replayed(item)
    tests = "1 earlier test" if count == 1 else f"{count:,} earlier tests"
    if again.outcome == "passed":
        record.note(f"passes alone, and after {tests} too")
        return
    record.measures, record.heat_maps, record.cause = again.measures, again.heat_maps, again.cause
    verdict = "fails" if again.outcome == "failed" else "doesn't run"
    raise Fault(f"passes alone, but {verdict} after {tests} in the same process:\n{again.traceback or again.message}")


def _replayed(item: pytest.Item) -> tuple[Record, int]:
    """Runs the earlier tests and `item` in a fresh pytest. Returns its record, and how many tests ran before it."""
    config, record = item.config, item.stash[RECORD]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST_WORKER")}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    given = [str(argument) for argument in config.invocation_params.args if argument != "--"]
    with processes.scratch("kernelgate-replay-") as folder:
        command = [sys.executable, "-P", "-m", "pytest", *given, f"--basetemp={folder}/tmp"]
        command += [runs.option("replay", _name(item)), runs.option("kernel", record.kernel)]
        if config.pluginmanager.has_plugin("cacheprovider"):
            command.append(f"--override-ini=cache_dir={folder}/cache")
        request = runs.Request(command, environment, config.invocation_params.dir, folder / "log")
        (finished,) = runs.run_together([request], folder)
    records = finished.run.records if finished.run else []
    for again in records:
        if again.test == record.test:
            return again, len(records) - 1
    raise Fault(f"passes alone, and the earlier tests could not be repeated:\n{finished.tail}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Wrapper[int]:
    """Gives the fresh pytest one worker, so that a crash is a result too."""
    if Settings.of(config).replay and not is_worker(config):
        vars(config.option).update(numprocesses=1, dist="load", xmlpath=None)
    return (yield)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if Settings.of(config).replay:
        root, kernel = config.stash[CONTEXT].suite.location.root, Settings.of(config).kernel[-1]
        config.args = [str(path) for path in suite.kernel_modules(root, kernel)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Wrapper[None]:
    everything, settings = list(items), Settings.of(config)
    yield
    if settings.replay:
        *earlier, target = _named(f"{settings.after},{settings.replay}", everything)
        items[:] = [*(item for item in earlier if item is not target), target]
