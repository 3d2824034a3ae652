"""A pytest plugin for the gate's runs. It notes which code each process loaded, and how every test ended.

A copy of this file is loaded beside any release of kernelgate, or none, so it imports nothing from there.
"""

import contextlib
import json
import os
import sys
import uuid
from pathlib import Path

import pytest

_FOLDER, _ONLY = "KERNELGATE_WITNESS", "KERNELGATE_WITNESS_ONLY"
"""Where each process leaves its file, and a JSON file that lists the only modules to collect."""

_outcomes: dict[str, tuple[str, str]] = {}
_WEIGHTS = {"passed": 0, "skipped": 1, "failed": 2}
_wanted = pytest.StashKey[frozenset[Path]]()


def pytest_ignore_collect(collection_path: Path, config: pytest.Config) -> bool | None:
    """pytest's own rules still say which of the wanted files are tests."""
    if _ONLY not in os.environ:
        return None
    if _wanted not in config.stash:
        files = [Path(name) for name in json.loads(Path(os.environ[_ONLY]).read_bytes())]
        config.stash[_wanted] = frozenset(path for file in files for path in (file, *file.parents))
    return collection_path not in config.stash[_wanted] or None


def pytest_runtest_logreport(report: pytest.TestReport | pytest.CollectReport) -> None:
    earlier = _outcomes.get(report.nodeid, ("passed", ""))[0]
    if _WEIGHTS.get(report.outcome, -1) >= _WEIGHTS[earlier] + (earlier != "passed"):
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        _outcomes[report.nodeid] = report.outcome, reason


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        pytest_runtest_logreport(report)


def pytest_sessionfinish() -> None:
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    libraries: set[str] = set()
    with contextlib.suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        libraries = {line[line.index("/") :] for line in lines if "x" in line.split()[1] and "/" in line}
    seen = {
        "modules": {name: file for name, file in files.items() if isinstance(file, str) and os.path.isabs(file)},
        "libraries": sorted(libraries),
        "outcomes": _outcomes,
    }
    Path(os.environ[_FOLDER], f"{uuid.uuid4().hex}.json").write_text(json.dumps(seen))
