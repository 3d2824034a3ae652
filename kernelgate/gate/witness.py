"""The pytest plugin of the gate's runs. Each process logs its tests, and at the end the code that it loaded.

A line of the log is [name, outcome, message]. A last line of [name, "running", seconds] says what the process is doing
and how long that may take, so that the gate can end a hang and name the test that crashed.
"""

import fcntl
import json
import os
import re
import sys
import uuid
from collections.abc import Generator
from pathlib import Path

import pytest

_HANG_SECONDS, _LOADING_SECONDS = 300, 30


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--witness-folder", type=Path, help="where each process leaves its log")
    parser.addoption("--witness-lock", help="a folder to lock while tests run")
    parser.addoption("--witness-kernel-module", type=Path, action="append", default=[], help="a kernel's test module")
    parser.addoption("--witness-keep", choices=("all", "some", "none"), help="which tests of those modules to run")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    # A conftest.py may hang too, and it is loaded before the option is known.
    given = re.findall(r"--(?:kernelgate-)?hang-timeout[= ](\d+)", " ".join(map(str, args)))
    witness = _Witness(early_config, int(given[-1]) if given else _HANG_SECONDS)
    early_config.pluginmanager.register(witness, "kernelgate_witness")


class _Witness:
    def __init__(self, config: pytest.Config, seconds: int) -> None:
        self._config, self._options, self._seconds = config, config.known_args_namespace, seconds
        self._path = self._options.witness_folder / f"{uuid.uuid4().hex}.log"
        self._file = self._path.open("ab", buffering=0)
        self._reports: list[pytest.TestReport] = []
        self._log("pytest's start", "running", seconds + _LOADING_SECONDS)

    def _log(self, node: str = "", outcome: str = "idle", message: object = "") -> None:
        file, separator, test = node.partition("::")
        # pytest's root may lie above the suite, whose tests keep their names when it moves.
        if file and os.path.lexists(path := self._config.rootpath / file):
            file = os.path.relpath(path, self._config.invocation_params.dir)
        self._file.write(json.dumps([file + separator + test, outcome, message]).encode() + b"\n")

    def _log_report(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        message = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        self._log(report.nodeid, report.outcome, message)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        self._log(collector.nodeid.partition("::")[0] or "collection", "running", self._seconds + _LOADING_SECONDS)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._log_report(report)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """Of the kernels' tests, "some" are the first of each function: another test may leave state that breaks it."""
        keep, modules = self._options.witness_keep, set(self._options.witness_kernel_module)
        if keep == "all":
            return
        checked = {item for item in items if item.path in modules}
        for module in {item.nodeid.partition("::")[0] for item in checked}:
            self._log(module, "collected")
        runnable = [item for item in reversed(items) if item in checked and not item.get_closest_marker("skip")]
        first = {item.nodeid.partition("[")[0]: item for item in runnable}
        dropped = checked.difference(first.values() if keep == "some" and len(checked) < len(items) else ())
        items[:] = [item for item in items if item not in dropped]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> None:
        """The trees take turns, since ordinary tests may want a port or a file to themselves."""
        self._log()
        if self._options.witness_lock and not hasattr(self._config, "workerinput"):
            fcntl.flock(os.open(self._options.witness_lock, os.O_RDONLY), fcntl.LOCK_EX)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        self._reports.clear()
        # kernelgate's own plugin watches a kernel's tests, and knows when they only wait for the GPU.
        self._log(item.nodeid, "running", None if item.path in self._options.witness_kernel_module else self._seconds)
        result = yield
        for report in sorted(self._reports, key=lambda each: (not each.failed, not each.skipped))[:1]:
            self._log_report(report)
        self._log()
        return result

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._log("pytest's exit", "running", self._seconds + _LOADING_SECONDS)
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        modules = {name: file for name, file in files.items() if isinstance(file, str) and os.path.isabs(file)}
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        libraries = [line[line.index("/") :] for line in maps if "x" in line.split()[1] and "/" in line]
        self._path.with_suffix(".json").write_text(json.dumps({"modules": modules, "libraries": libraries}))

    def pytest_unconfigure(self) -> None:
        # A worker may end long before the run does.
        if hasattr(self._config, "workerinput"):
            self._log()
