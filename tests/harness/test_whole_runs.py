"""pytest on someone's own kernel, as a user runs it."""

import shlex
import sys

import pytest

from . import _tiny_suite
from .running import run_pytest, saved_run

MINE = """
import ctypes, time
from tests.harness import plain

def attend(q, k, v, window=17, *, scale=None):
    if q.shape[1] == 63:
        ctypes.string_at(0)
    if q.shape[1] == 62:
        time.sleep(600)
    if q.shape[1] == 1:
        raise NotImplementedError("too short")
    return plain.sliding_window(q, k, v, 32 if window == 33 else window, scale=scale).detach()

def nothing(*args, **kwargs):
    raise NotImplementedError("not yet")

attend.repeatable = False
"""
SOME = "bfloat16 and (test_first_call or test_strict and (N1-H1 or N63- or N62- or N65- or window33))"


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    path = tmp_path_factory.mktemp("user") / "mine.py"
    path.write_text(MINE)
    return path


@pytest.fixture(scope="module")
def troubled(mine):
    options = ["--kernel=sliding_window", f"--impl={mine}:attend", "--device=cpu", "--seed=7", "--hang-timeout=15"]
    process, run = saved_run(mine.parent, *options, "-k", SOME)
    return process, {record.variant: record for record in run.records if record.check == "strict"}


def test_a_crash_and_a_hang_each_fail_one_test_and_the_others_give_true_results(troubled):
    process, records = troubled
    assert process.returncode == pytest.ExitCode.TESTS_FAILED
    assert "segmentation fault" in records["N63-H1-D64"].message
    assert "hang: no result after 15 s" in records["N62-H2-D64"].message
    assert "time.sleep(600)" in records["N62-H2-D64"].message
    assert records["N65-H1-D64"].outcome == "passed"
    assert "3 failed, 2 passed, 1 skipped" in process.stdout


def test_the_summary_lists_what_was_declined_waived_and_not_covered(troubled):
    summary = troubled[0].stdout.partition("= kernelgate =")[2]
    assert "sliding_window  bfloat16       5       3        1" in summary
    for sentence in ("too short", "backward is unsupported", "repeatability is waived", "A CPU run does not cover"):
        assert sentence in summary


def test_the_rerun_command_gives_the_same_failure(troubled, tmp_path):
    failed = troubled[1]["N257-H1-D64-window33"]
    assert f"rerun: {failed.rerun}" in troubled[0].stdout
    _, run = saved_run(tmp_path, *shlex.split(failed.rerun)[1:], "-n0")
    assert [record.message for record in run.records] == [failed.message]


def test_a_run_in_which_everything_is_declined_fails_even_on_a_tx_worker(mine):
    options = ["--kernel=sliding_window", f"--impl={mine}:nothing", "--device=cpu", "-k", "strict and float32"]
    process = run_pytest(*options, f"--tx=popen//python={sys.executable}//id=far")
    assert process.returncode == pytest.ExitCode.TESTS_FAILED
    assert "each worker chooses its own device" in process.stdout
    assert "CPU (Triton's interpreter)" in process.stdout
    assert "No numerical check ran" in process.stdout


def test_a_worker_in_a_folder_of_its_own_gets_the_paths_of_the_command_line(tmp_path):
    here, there = (_tiny_suite.make(tmp_path / name, {}) for name in ("here", "there"))
    test = f"{here}/tests/test_halve.py::test_strict[triton-bfloat16-R33]"
    process = run_pytest(f"--tx=popen//chdir={there}", "--tolerances", "tolerances.toml", test, cwd=here)
    assert "1 passed" in process.stdout
