"""`--after`: a test that passes alone is repeated in a fresh process, after the tests that ran before it failed."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Generator
from pathlib import Path

import pytest

from kernelgate import suite
from kernelgate.errors import Fault, SetupError
from kernelgate.plugin import gpu_lock, history, settings, watchdog
from kernelgate.plugin.collection import RECORD
from kernelgate.plugin.context import CONTEXT, is_worker
from kernelgate.records import Record, Run

_TAIL_LINES = 15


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
    """The test's record from there, and how many ran before it."""
    config, record = item.config, item.stash[RECORD]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_XDIST_WORKER")}
    with tempfile.TemporaryDirectory(prefix="kernelgate-replay-") as folder:
        saved = Path(folder, "run.json")
        ours = [f"--kernelgate-replay={history.name(item)}", f"--kernelgate-kernel={record.kernel}"]
        ours += [f"--kernelgate-save-run={saved}", f"--basetemp={folder}/tmp"]
        if config.pluginmanager.has_plugin("cacheprovider"):
            ours.append(f"--override-ini=cache_dir={folder}/cache")
        given = [str(argument) for argument in config.invocation_params.args]
        end = given.index("--") if "--" in given else len(given)
        done = subprocess.run(
            [sys.executable, "-P", "-m", "pytest", *given[:end], *ours, *given[end:]],
            cwd=config.invocation_params.dir,
            env=environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        records = Run.load(saved).records if saved.exists() else []
    for again in records:
        if again.test == record.test:
            return again, len(records) - 1
    tail = "\n".join(done.stdout.strip().splitlines()[-_TAIL_LINES:])
    raise Fault(f"passes alone, and the earlier tests could not be repeated:\n{tail}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    """The fresh process has one worker, so that a crash is a result too. It goes on to the end, and asks nothing."""
    if settings.value(config, "replay"):
        vars(config.option).update(usepdb=False, trace=False, maxfail=0, xmlpath=None, stepwise=False)
        if not is_worker(config):
            watchdog.die_with_parent()
            vars(config.option).update(numprocesses=1, dist="load")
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
