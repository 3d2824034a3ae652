"""Runs that must end, whatever the tests do, and leave no process behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from . import _tiny_suite
from ._tiny_suite import ON_A_CPU
from .running import eventually, run_pytest, saved_run

TROUBLE = """
    import ctypes, time, pytest
    from kernelgate.plugin import crash_recovery

    @pytest.fixture
    def warmed_up():
        time.sleep(600)

    @pytest.fixture
    def crashes_afterwards():
        yield
        ctypes.string_at(0)

    def test_own_setup(warmed_up):
        pass

    def test_own_teardown(crashes_afterwards, request):
        crash_recovery.announce(request.node, "about to tidy up")

    def test_own_last():
        pass
"""


def test_fixtures_that_hang_or_crash_fail_one_test_each_even_where_xdist_would_repeat_it(tmp_path):
    _tiny_suite.make(tmp_path, {"tests/test_halve_more.py": TROUBLE})
    options = ["--hang-timeout=10", "-n1", "--dist=loadfile", "-k", "test_own"]
    process, run = saved_run(tmp_path, *options, cwd=tmp_path, environment=ON_A_CPU)
    assert (process.returncode, process.stdout.count("replacing crashed worker")) == (1, 2), process.stdout
    last, setup, teardown = run.records
    assert last.outcome == "passed"
    assert (setup.outcome, setup.cause) == ("failed", "hang at test_halve_more.py:7")
    assert teardown.message.startswith("about to tidy up\nthe process died")


def test_crashes_count_toward_maxfail(tmp_path):
    crashing = "import ctypes\n" + "".join(f"def test_own{number}(): ctypes.string_at(0)\n" for number in range(4))
    _tiny_suite.make(tmp_path, {"tests/test_halve_more.py": crashing})
    process, run = saved_run(tmp_path, "--maxfail=2", "-k", "test_own", cwd=tmp_path, environment=ON_A_CPU)
    assert [record.outcome for record in run.records] == ["failed", "failed"], process.stdout
    assert "stopping after 2 failures" in process.stdout


def test_a_crash_on_import_ends_the_run_and_leaves_the_saved_run(tmp_path):
    saved = '{"format": "kernelgate-run", "version": 2, "records": ["of yesterday"]}'
    _tiny_suite.make(tmp_path, {"tests/test_halve_more.py": "import ctypes\nctypes.string_at(0)\n", "run.json": saved})
    done = run_pytest("--save-run", "run.json", cwd=tmp_path, environment=ON_A_CPU)
    assert done.returncode == pytest.ExitCode.INTERRUPTED, done.stdout
    assert "died before it had collected the tests" in done.stdout
    assert 'test_halve_more.py", line 2' in done.stdout
    assert (tmp_path / "run.json").read_text() == saved


def test_a_hang_on_import_ends_the_run(tmp_path):
    _tiny_suite.make(tmp_path, {"kernels/halve.py": "import time\ntime.sleep(600)\n"})
    done = run_pytest("--hang-timeout=1", cwd=tmp_path, environment=ON_A_CPU)
    assert done.returncode == pytest.ExitCode.INTERRUPTED, done.stdout
    assert "importing the kernels: hang: no result after 1 s" in done.stdout


def test_a_forgotten_file_name_after_save_run_costs_no_test_module(tmp_path):
    _tiny_suite.make(tmp_path, {})
    done = run_pytest("--save-run", "tests/test_halve.py", cwd=tmp_path, environment=ON_A_CPU)
    assert done.returncode == pytest.ExitCode.USAGE_ERROR
    (line,) = done.stdout.strip().splitlines()
    assert "test_halve.py exists, and is not a saved run" in line
    assert (tmp_path / "tests/test_halve.py").read_text() == _tiny_suite.SPEC


STUCK = """
    import ctypes, os, pathlib

    def test_own_stuck():
        pathlib.Path("draft").write_text(str(os.getpid()))
        os.rename("draft", "pid")
        ctypes.PyDLL(None).sleep(600)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_worker_that_is_stuck_in_native_code_ends_with_the_run(tmp_path):
    _tiny_suite.make(tmp_path, {"tests/test_halve_more.py": STUCK})
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-k", "test_own"]
    with subprocess.Popen(command, cwd=tmp_path, env=inherited | ON_A_CPU, stdout=subprocess.DEVNULL) as run:
        started = eventually((tmp_path / "pid").exists, 300)
        run.kill()
    assert started
    worker = int((tmp_path / "pid").read_text())
    if not eventually(lambda: not is_running(worker), 10):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("the worker outlived the run")
