"""Compiling ahead makes a test's calls, and leaves all judging to the test."""

import contextlib
import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from kernelgate.bench.precompile import CompilerPool
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock, warming
from kernelgate.plugin.warming import when_due
from kernelgate.runtime import compiling, launches
from kernelgate.runtime.loading import Target
from kernelgate.suite import Location

from . import _tiny_suite
from .running import eventually, run_pytest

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


@pytest.fixture
def started(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_lock.CardLocks, "of", lambda _: gpu_lock.CardLocks(tmp_path))

    def start(check="strict", variants=("R900", "R70")):
        spec = _tiny_suite.SPEC.replace("import Case,", "import Domain, Size, Case,")
        spec = spec.replace("    waives=", '    domain=Domain({"rows": Size(1, 300)}),\n    waives=')
        _tiny_suite.make(tmp_path, {"kernels/halve.py": KERNEL, "tests/test_halve.py": spec, "calls": ""})
        target = Target(Location(tmp_path, tmp_path / "tolerances.toml"), "halve", "triton", "bfloat16", "cpu")
        pool = CompilerPool(1, 2**40, 120, functools.partial(warming._give_way, None))
        for variant in variants:
            pool.compile(0, warming.make_calls, target, True, check, variant, 0, tmp_path)
        return pool

    return start


def calls(folder):
    return dict(line.split() for line in (folder / "calls").read_text().splitlines())


def test_the_calls_are_made_and_a_wrong_result_stops_nothing(tmp_path, started):
    with started():
        (tmp_path / "go").touch()
        assert eventually(lambda: "70" in calls(tmp_path), 120)
    assert list(calls(tmp_path)) == ["900", "70"]
    assert len(set(calls(tmp_path).values())) == 1


def test_its_process_ends_for_a_test_that_is_short_of_memory_and_another_goes_on_afterwards(tmp_path, started):
    with started():
        assert eventually(lambda: calls(tmp_path), 120)
        starved = gpu_lock.CardLocks(tmp_path)
        starved.wait_until_alone(1)
        try:
            (tmp_path / "go").touch()
            assert eventually(lambda: not Path("/proc", calls(tmp_path)["900"]).exists(), 120)
            assert list(calls(tmp_path)) == ["900"]
        finally:
            starved.release()
        assert eventually(lambda: "70" in calls(tmp_path), 120)


def test_each_workers_first_tests_are_compiled_first():
    assert when_due(7, workers=3) == [0, 2, 4, 1, 3, 5, 6]
    assert when_due(3, workers=1) == [0, 1, 2]


def compiled_by_launches(claims, sizes):
    """In a process without the interpreter: how many kernels its launches compile, and what they leave in `out`."""

    @triton.jit
    def fill_kernel(out, SIZE: tl.constexpr):
        tl.store(out + tl.arange(0, SIZE), 1.0)

    out, compiled = torch.zeros(64, device="cuda" if torch.cuda.is_available() else "cpu"), []
    with contextlib.ExitStack() as stack:
        if not out.is_cuda:
            stack.enter_context(compiling.compile_only(90))
            stack.enter_context(mock.patch.object(triton.compiler.CompiledKernel, "run", None))
        stack.enter_context(mock.patch.object(triton.knobs.compilation, "listener", lambda **_: compiled.append(1)))  # noqa: PT008
        stack.enter_context(launches.compiling_once(claims))
        for size in sizes:
            fill_kernel[(1,)](out, size)
    return len(compiled), float(out.sum())


def test_one_process_compiles_each_kernel_and_none_runs_it(tmp_path):
    for sizes, compiled in [((16, 32, 16), 2), ((32, 64), 1)]:
        with contextlib.closing(Sidecar(120)) as sidecar:
            assert sidecar.call(compiled_by_launches, tmp_path, sizes) == (compiled, 0)


def test_a_check_goes_on_past_a_wrong_result_to_its_later_calls(tmp_path, started):
    with started("changed_dtype", ["R33"]):
        (tmp_path / "go").touch()
        assert eventually(lambda: len((tmp_path / "calls").read_text().splitlines()) == 2, 120)


def test_the_search_goes_on_to_each_of_its_draws(tmp_path, started):
    with started("search", ["pairs-0"]):
        (tmp_path / "go").touch()
        assert eventually(lambda: len((tmp_path / "calls").read_text().splitlines()) >= 3, 120)


# A CPU run of 10 tests or more counts as a long one on a GPU with a spare core.
AS_IF_LONG = """
import os, pathlib, time, pytest, torch
from kernelgate.plugin import gpu_lock, warming

pytest_plugins = ["kernelgate.plugin"]
warming._is_wanted = lambda config, tests: tests >= 10
os.sched_getaffinity = lambda _: range(2)
torch.cuda.mem_get_info = lambda _: (2**40, 2**40)
gpu_lock.CardLocks.of = lambda _: gpu_lock.CardLocks(pathlib.Path())

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    deadline = time.monotonic() + 120
    while not os.path.exists("calls") and time.monotonic() < deadline:
        time.sleep(0.05)
    pathlib.Path("last").write_text(item.session.items[-1].name)
    return True
"""


@pytest.mark.parametrize("options", [["-n0"], ["-n1"]], ids=" ".join)
def test_a_long_run_starts_calls_before_any_test_and_leaves_the_loose_check_for_last(tmp_path, options):
    spec = _tiny_suite.SPEC.replace("probe=rows == 33", "probe=rows == 33, loose=rows == 70")
    files = {"conftest.py": AS_IF_LONG, "kernels/halve.py": KERNEL, "tests/test_halve.py": spec, "go": ""}
    process = run_pytest(*options, environment=_tiny_suite.ON_A_CPU, cwd=_tiny_suite.make(tmp_path, files))
    assert (tmp_path / "last").read_text().startswith("test_loose["), process.stdout
    assert (tmp_path / "calls").exists()
