import contextlib
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from kernelgate.checks import Subject, Variant
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import TrialPlan
from kernelgate.suite import implementations

from . import _tiny_suite
from .running import eventually, run_check, saved_run, trial_of


def needs(context, case_id):
    spec = context.suite.specs["attention"]
    case = next(case for case in spec.cases if case.id.startswith(case_id))
    return gpu_lock.bytes_needed(
        TrialPlan(Subject(spec, implementations.public(spec), torch.bfloat16, True), 0, Variant(case))
    )


def test_a_small_case_needs_no_room_and_a_large_one_does(context):
    assert needs(context, "Sq64-") == 0
    assert 2**31 < needs(context, "B4-Sq16384") < 21 * 2**30 < needs(context, "B65-Sq8192")


# A CPU run counts as one on a card of 24 GiB, on which the cases R900 and R500 need 30 and 10.
AS_IF_ON_A_CARD = """
import types, pytest, torch
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.context import CONTEXT

pytest_plugins = ["kernelgate.plugin"]
torch.cuda.mem_get_info = lambda _: ({free} * 2**30, 24 * 2**30)
torch.cuda.get_device_properties = lambda _: types.SimpleNamespace(uuid="stand-in", total_memory=24 * 2**30)
torch.cuda.device_count = lambda: 1
gpu_lock._PATIENCE_SECONDS = 0.1
gpu_lock.bytes_needed = lambda plan: {{"R900": 30, "R500": 10}}.get(plan.variant.id, 0) * 2**30

@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(request):
    request.config.stash[CONTEXT].device = torch.device("cpu")
    try:
        return (yield)
    finally:
        request.config.stash[CONTEXT].device = torch.device("cuda")

@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item):
    try:
        return (yield)
    finally:
        item.config.stash[CONTEXT].device = torch.device("cpu")
"""


@pytest.mark.parametrize(("free", "skips", "status"), [(21, ["memory"], 0), (5, ["memory held", "memory"], 1)])
def test_what_does_not_fit_is_skipped_with_its_size_and_held_memory_fails_the_run(tmp_path, free, skips, status):
    _tiny_suite.make(tmp_path, {"conftest.py": AS_IF_ON_A_CARD.format(free=free)})
    environment = _tiny_suite.ON_A_CPU | {"TMPDIR": str(tmp_path)}
    process, run = saved_run(tmp_path, "-n0", "-k", "test_strict and bfloat16", cwd=tmp_path, environment=environment)
    skipped = [record for record in run.records if record.outcome != "passed"]
    assert ([record.skip_cause for record in skipped], process.returncode) == (skips, status), process.stdout
    assert skipped[-1].message == f"needs about 30.0 GiB; {free}.0 of the GPU's 24.0 are free"
    assert not list(tmp_path.glob("kernelgate-*-stand-in/running-*"))


OTHER_TEST = """
import pathlib, sys
from kernelgate.plugin.gpu_lock import CardLocks
locks = CardLocks(pathlib.Path(sys.argv[1]))
for line in sys.stdin:
    locks.release()
    if line != "end\\n":
        locks.acquire(large=line == "large\\n")
    pathlib.Path(sys.argv[1], "state").write_text(line.strip())
"""


@pytest.fixture
def other_test(tmp_path):
    """Tells a test in another process to start as "large" or "small", or to "end". Returns whether it has."""
    (tmp_path / "state").touch()
    with subprocess.Popen([sys.executable, "-c", OTHER_TEST, tmp_path], stdin=subprocess.PIPE, text=True) as process:

        def tell(state):
            print(state, file=process.stdin, flush=True)
            return lambda: (tmp_path / "state").read_text() == state

        tell.kill = process.kill
        yield tell
        process.kill()


def test_large_tests_take_turns_while_small_ones_run(tmp_path, other_test):
    locks = gpu_lock.CardLocks(tmp_path)
    locks.acquire(large=True)
    assert eventually(other_test("small"), 120)
    started = other_test("large")
    assert not eventually(started, 0.5)
    locks.release()
    assert eventually(started, 20)
    other_test.kill()
    # The crash has freed its turn.
    locks.acquire(large=True)
    locks.release()


def test_a_starved_test_waits_for_those_that_are_running_and_lets_none_start(tmp_path, other_test):
    locks = gpu_lock.CardLocks(tmp_path)
    locks.acquire(large=False)
    assert eventually(other_test("small"), 120)
    began = time.monotonic()
    threading.Timer(0.5, other_test, ["large"]).start()
    locks.wait_until_alone(60)
    assert 0.5 <= time.monotonic() - began < 60
    assert not eventually(lambda: (tmp_path / "state").read_text() == "large", 0.5)
    locks.release()
    assert eventually(lambda: (tmp_path / "state").read_text() == "large", 20)


@pytest.mark.parametrize(
    ("total", "free", "free_when_alone", "cause"),
    [(80, 40, 40, ""), (24, 20, 20, "memory"), (32, 26, 26, "memory"), (80, 9, 9, "memory held"), (80, 9, 70, "")],
)
def test_memory_counts_as_held_only_on_a_large_enough_card_once_our_own_tests_have_ended(
    monkeypatch, total, free, free_when_alone, cause
):
    readings = [free]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (readings[-1] * 2**30, total * 2**30))
    assert gpu_lock.shortage(None, 30 * 2**30, 5, lambda: readings.append(free_when_alone), patience=0.05) == cause


SHORT_OF_MEMORY = """
import torch

seen = []

def halve(x):
    seen.append(x.clone())
    if len(seen) <= {failures}:
        raise torch.OutOfMemoryError("the card is full")
    assert torch.equal(seen[0], x)
    return x / 2
"""


@pytest.mark.parametrize(("failures", "outcome"), [(1, "passed"), (2, "failed")])
def test_a_test_that_runs_out_of_memory_is_repeated_once_on_the_same_values(tmp_path, failures, outcome):
    _tiny_suite.make(tmp_path, {"kernels/halve.py": SHORT_OF_MEMORY.format(failures=failures)})
    process, run = saved_run(tmp_path, "-n0", "-k", "test_strict and bfloat16 and R70", cwd=tmp_path)
    (record,) = run.records
    assert record.outcome == outcome, process.stdout
    assert "repeated alone" in process.stdout
    assert ("the card is full" in record.message) == (outcome == "failed")


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("check", ["strict", "huge_offsets"])
def test_a_check_keeps_no_tensor_once_it_has_ended(context, check):
    trial, seen = trial_of(context, "attn_residual_merge", "triton"), []
    run_check(trial, check)

    def noting(args):
        seen.extend(weakref.ref(tensor.untyped_storage()) for tensor in args.values() if torch.is_tensor(tensor))
        return contextlib.nullcontext()

    trial.observers.append(noting)
    run_check(trial, check)
    # The storages themselves would take hours to print.
    assert [reference() is None for reference in seen] == [True] * 4
