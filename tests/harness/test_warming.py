"""Compiling ahead makes a test's calls, and leaves all judging to the test."""

import contextlib
from pathlib import Path

from kernelgate.checks import warming
from kernelgate.checks.searching import Target
from kernelgate.plugin.gpu_lock import Presence
from kernelgate.plugin.warming import start, when_due
from kernelgate.suite import Location

from . import _tiny_suite
from .running import eventually

# It notes each call, and returns a wrong result once the file `go` is there.
KERNEL = """
import os, pathlib, time

def halve(x):
    folder = pathlib.Path(__file__).parents[1]
    print(len(x), os.getpid(), file=open(folder / "calls", "a"), flush=True)
    deadline = time.monotonic() + 120
    while not (folder / "go").exists() and time.monotonic() < deadline:
        time.sleep(0.02)
    return x
"""


def started(folder):
    _tiny_suite.make(folder, {"kernels/halve.py": KERNEL, "calls": ""})
    target = Target(Location(folder, folder / "tolerances.toml"), "halve", "triton", "bfloat16", "cpu")
    jobs = [warming.Job(target, "strict", case, True, 0) for case in ("R900", "R70")]
    return contextlib.closing(start(jobs, 120, folder / "presence"))


def calls(folder):
    return dict(line.split() for line in (folder / "calls").read_text().splitlines())


def test_the_calls_are_made_and_a_wrong_result_stops_nothing(tmp_path):
    with started(tmp_path):
        (tmp_path / "go").touch()
        assert eventually(lambda: "70" in calls(tmp_path), 120)
    assert list(calls(tmp_path)) == ["900", "70"]
    assert len(set(calls(tmp_path).values())) == 1


def test_its_process_ends_for_a_test_that_is_short_of_memory_and_another_goes_on_afterwards(tmp_path):
    with started(tmp_path):
        assert eventually(lambda: calls(tmp_path), 120)
        with contextlib.closing(Presence(tmp_path / "presence")) as starved:
            starved.wait_until_alone(1)
            (tmp_path / "go").touch()
            assert eventually(lambda: not Path("/proc", calls(tmp_path)["900"]).exists(), 120)
            assert list(calls(tmp_path)) == ["900"]
        assert eventually(lambda: "70" in calls(tmp_path), 120)


def test_each_workers_first_tests_are_compiled_first():
    assert when_due(7, workers=3) == [0, 2, 4, 1, 3, 5, 6]
    assert when_due(3, workers=1) == [0, 1, 2]
