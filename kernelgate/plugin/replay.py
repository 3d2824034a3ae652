"""`--after`: a test that passes alone is repeated in a fresh process, after the tests that ran before it failed."""

import os
import sys
from collections.abc import Generator

import pytest

from kernelgate import suite
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import processes, runs
from kernelgate.plugin import gpu_lock, history, settings, watchdog
from kernelgate.plugin.collection import RECORD
from kernelgate.plugin.context import CONTEXT, is_worker
from kernelgate.records import Record


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    yield
    config = item.config
    if RECORD not in item.stash or not settings.value(config, "after") or settings.value(config, "replay"):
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
        command += [runs.option("replay", history.name(item)), runs.option("kernel", record.kernel)]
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
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """Gives the fresh pytest one worker, so that a crash is a result too."""
    if settings.value(config, "replay") and not is_worker(config):
        vars(config.option).update(numprocesses=1, dist="load", xmlpath=None)
    return (yield)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if settings.value(config, "replay"):
        root, kernel = config.stash[CONTEXT].suite.location.root, settings.value(config, "kernel")[-1]
        config.args = [str(path) for path in suite.kernel_modules(root, kernel)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    everything = list(items)
    yield
    if target := settings.value(config, "replay"):
        try:
            wanted = history.named(f"{settings.value(config, 'after')},{target}", everything)
        except SetupError as error:
            raise pytest.UsageError(f"--after: {error}") from None
        items[:] = [*(item for item in wanted if item is not wanted[-1]), wanted[-1]]
