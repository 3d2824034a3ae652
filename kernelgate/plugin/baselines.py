"""Makes pytest-benchmark's saved runs name their GPU, and comparisons refuse another GPU or a lost benchmark."""

from typing import Any

import pytest

from kernelgate.plugin.benchmarks import awaits_tuning
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings
from kernelgate.runtime import devices

VERSION = 1
"""The version of our part of pytest-benchmark's JSON: `machine_info.kernelgate` and each `extra_info`."""

_SAVED = pytest.StashKey[set[str]]()
_MISSING = pytest.StashKey[list[str]]()


def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: dict[str, Any]) -> None:
    machine_info["kernelgate"] = {"version": VERSION, **devices.environment(config.stash[CONTEXT].device)}


def pytest_benchmark_compare_machine_info(
    config: pytest.Config, machine_info: dict[str, Any], compared_benchmark: dict[str, Any]
) -> None:
    if not config.option.benchmark_only:
        raise pytest.UsageError("--benchmark-compare needs --benchmark-only: no other run times anything")
    now = machine_info["kernelgate"]["device"]
    then = compared_benchmark["machine_info"].get("kernelgate", {}).get("device", "a device that it doesn't name")
    if now != then:
        raise pytest.UsageError(f"can't compare across GPU models: this is {now}, and the saved run is from {then}")
    config.stash.setdefault(_SAVED, set()).update(saved["fullname"] for saved in compared_benchmark["benchmarks"])


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    """Finds the benchmarks that only one side of a comparison has, which pytest-benchmark ignores."""
    config = session.config
    if _SAVED not in config.stash:
        return
    timed = {bench.fullname for bench in vars(config)["_benchmarksession"].benchmarks if bench}
    lost, new = sorted(config.stash[_SAVED] - timed), sorted(timed - config.stash[_SAVED])
    config.stash[_MISSING] = [
        *(f"in the saved run, but not timed now: {name}" for name in lost),
        *(f"timed now, but not in the saved run: {name}" for name in new),
    ]
    # What the user left out on purpose is named, but fails nothing.
    settings = Settings.of(config)
    chosen = settings.kernel or settings.impl or settings.dtype or settings.case
    narrowed = chosen or config.option.keyword or config.option.file_or_dir
    selected = {item.nodeid for item in session.items}
    untuned = {item.nodeid for item in session.items if awaits_tuning(item)}
    missed = [name for name in lost if name not in untuned and (name in selected or not narrowed)]
    if config.option.benchmark_compare_fail and missed:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if missing := config.stash.get(_MISSING, []):
        terminalreporter.section("benchmarks missing from the comparison")
        for line in missing:
            terminalreporter.line(line)
