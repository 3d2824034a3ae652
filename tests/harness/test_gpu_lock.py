import contextlib
import subprocess
import sys
import weakref

import pytest
import torch

from kernelgate.checks import Subject, Variant
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import Plan
from kernelgate.suite import implementations

from . import _tiny_suite
from .running import run_check, saved_run, trial_of


def needs(context, case_id):
    spec = context.suite.specs["attention"]
    case = next(case for case in spec.cases if case.id.startswith(case_id))
    return gpu_lock.bytes_needed(
        Plan(Subject(spec, implementations.public(spec), torch.bfloat16, True), 0, Variant(case))
    )


def test_on_a_24_gb_card_a_large_case_takes_the_lock_or_is_skipped_with_its_size(context, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (21 * 2**30, 24 * 2**30))
    assert needs(context, "Sq64-") == 0
    assert 2**31 < needs(context, "B4-Sq16384") < 21 * 2**30
    gpu_lock.require_memory(context.device, needs(context, "B4-Sq16384"))
    with pytest.raises(pytest.skip.Exception, match=r"needs about \d+\.\d GiB; 21\.0 of the GPU's 24\.0 are free"):
        gpu_lock.require_memory(context.device, needs(context, "B65-Sq8192"))


FREE_UNITS = """
import fcntl, sys
with open(sys.argv[1], "a") as file:
    for unit in range(12):
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, unit)
            print(unit)
        except OSError:
            pass
"""


@pytest.mark.parametrize(("wanted", "left"), [(5, 7), (40, 0)])
def test_a_lock_keeps_its_share_from_other_processes_until_it_ends(tmp_path, wanted, left):
    def free():
        return len(subprocess.check_output([sys.executable, "-c", FREE_UNITS, tmp_path / "lock"]).split())

    with gpu_lock.holding(tmp_path / "lock", wanted, capacity=12):
        assert free() == left
    assert free() == 12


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


RUNNING_TEST = """
import fcntl, sys
file = open(sys.argv[1], "a+")
fcntl.lockf(file, fcntl.LOCK_SH, 1, 0)
print(flush=True)
while True:
    fcntl.lockf(file, fcntl.LOCK_UN, 1, 1)
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 1)
    except OSError:
        open(sys.argv[2], "w")
        break
"""


def test_a_starved_test_shuts_the_door_and_waits_for_those_that_are_running(tmp_path):
    presence = gpu_lock.Presence(tmp_path / "lock")
    command = [sys.executable, "-c", RUNNING_TEST, tmp_path / "lock", tmp_path / "ended"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        presence.wait_until_alone(20)
        ended = (tmp_path / "ended").exists()
        other.kill()
    presence.close()
    assert ended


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
