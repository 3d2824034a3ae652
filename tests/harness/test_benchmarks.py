"""`--benchmark-only` from end to end, on a stand-in GPU whose clock knows each implementation's time."""

import json

import pytest

from .running import run_pytest, saved_run

PLUGIN = """
import os, torch
from kernelgate.bench import runner, timing
from kernelgate.runtime import devices
from kernelgate.isolation import sidecar

activate = devices.activate
devices.choose = lambda request: "cuda"
devices.activate = lambda kind, worker=0: activate("cpu")
devices.name = lambda device: os.environ.get("CARD", "Card A")
timing.copy_moving = lambda nbytes: (lambda: 1e-4, 1.0)
timing.matmul_rate = lambda: 1e14
timing.peak_bytes = lambda call: 2**21

class Stopwatch:
    host_seconds, wall_seconds, ever_hid_host = 3e-5, 5e-5, True
    def __init__(self, call):
        self.seconds = 1e-4 if isinstance(call(), float) else float(os.environ.get("SECONDS_EACH", 4e-4))
    def sample(self):
        return self.seconds

def call_here(self, function, *args):
    error, result = sidecar.outcome(function, args)
    if error:
        raise error
    return result

timing.Stopwatch, sidecar.Sidecar.call = Stopwatch, call_here
"""

SPEC = """
import os
from kernelgate.spec import Case, Impl, Input, Output, Spec

def double(x):
    return x * 2

def absent():
    raise ImportError("not installed")

def broken(x):
    raise RuntimeError("out of order")

def slow(x):
    return (x + x).detach()

slow.tunes_slowly = True

SPEC = Spec(
    kernel=double, inputs=[Input("x", ("i",), grad="dx")], outputs=[Output("y", ("i",), differentiable=True)],
    make_inputs=lambda draw, n=64: dict(x=draw.normal(n)), cases=[Case("small", probe=True)], reference=double,
    benchmarks=[Case("large", rivals=("forward", "wrong", "broken", "absent", "slow", "excused"))],
    peers=[
        Impl("forward", lambda: lambda x: (x + x).detach(), source=lambda: "v1"),
        Impl("broken", lambda: broken), Impl("wrong", lambda: lambda x: x * 2.1), Impl("absent", absent),
        Impl("slow", lambda: slow), Impl("excused", lambda: os.abort, waives={"benchmark": "it is for debugging"}),
    ],
)
"""

TABLE = "[double.bfloat16]\nstrict = { rms = 0.6, max = 4, bias = 0.1 }\nloose = { atol = 0.08, rtol = 0.08 }\n"
TABLE += TABLE.replace("bfloat16", "float16")
OPTIONS = ("-p", "stand_in_gpu", "--benchmark-only")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    (folder / "tests").mkdir()
    (folder / "tests" / "test_double.py").write_text(SPEC)
    (folder / "conftest.py").write_text('pytest_plugins = ["kernelgate.plugin"]')
    (folder / "tolerances.toml").write_text(TABLE)
    (folder / "stand_in_gpu.py").write_text(PLUGIN)
    (folder / "mine.py").write_text("def double(x): return x * 2.1")
    return folder


@pytest.fixture(scope="module")
def baseline(folder):
    return saved_run(folder, *OPTIONS, "--benchmark-save=base", cwd=folder)


def test_only_right_results_are_timed_and_the_rest_are_listed(baseline):
    process, run = baseline
    assert process.returncode == 0, process.stdout
    timed = {(record.impl, record.variant) for record in run.records if record.timing}
    assert timed == {("triton", "large-forward"), ("triton", "large-backward"), ("forward", "large-forward")}
    for text in ("0.4000", "25% of copy", "its result is wrong", "out of order", "absent is absent", "no backward"):
        assert text in process.stdout.partition("= kernelgate =")[2]


def test_a_peer_that_tunes_slowly_is_named_and_timed_only_on_request(folder, baseline):
    assert "slow tunes slowly for each shape, and is timed only with --tune-peers" in baseline[0].stdout
    _, run = saved_run(folder, *OPTIONS, "--tune-peers", "-k", "slow", cwd=folder)
    assert [record.variant for record in run.records if record.timing] == ["large-forward"]


def test_progress_and_a_waiver_are_shown(baseline):
    assert "s] timed 0 of 8 benchmarks; next is double large-forward" in baseline[0].stdout
    assert "it is for debugging" in baseline[0].stdout.partition("= kernelgate =")[2]


def test_ones_own_shapes_are_timed_in_the_dtype_that_is_named(folder):
    options = ("--kernel=double", "--case=n=300", "--case=n=0", "--dtype=float16", "-k", "triton")
    process, run = saved_run(folder, *OPTIONS, *options, cwd=folder)
    assert process.returncode == 0, process.stdout
    assert {(record.dtype, record.variant): record.timing.bytes for record in run.records} == {
        ("float16", "n300-forward"): 2 * 600,
        ("float16", "n300-backward"): 3 * 600,
        ("float16", "n0-forward"): 0,
        ("float16", "n0-backward"): 0,
    }


def test_pytest_benchmark_saves_device_times_with_the_gpu_and_versions(folder, baseline):
    saved = json.loads(next(folder.glob(".benchmarks/*/*.json")).read_text())
    assert saved["machine_info"]["kernelgate"].keys() >= {"version", "device", "torch", "triton"}
    assert [benchmark["stats"]["median"] for benchmark in saved["benchmarks"]] == pytest.approx([4e-4] * 3)


def test_a_comparison_across_gpu_models_is_refused(folder, baseline):
    process = run_pytest(*OPTIONS, "--benchmark-compare", cwd=folder, environment={"CARD": "Card B"})
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "this is Card B, and the saved run is from Card A" in process.stdout


def test_a_slowdown_fails_a_comparison(folder, baseline):
    comparing = ("--benchmark-compare", "--benchmark-compare-fail=median:3%")
    process = run_pytest(*OPTIONS, *comparing, cwd=folder, environment={"SECONDS_EACH": "4.2e-4"})
    assert process.returncode != 0
    assert "Performance has regressed" in process.stdout


def test_a_wrong_impl_fails_and_benchmarks_missing_from_a_comparison_are_named(folder, baseline):
    process = run_pytest(*OPTIONS, "--benchmark-compare", "--kernel=double", "--impl=mine.py:double", cwd=folder)
    assert process.returncode == pytest.ExitCode.TESTS_FAILED
    assert "not timed, since its result is wrong" in process.stdout
    assert "not timed now: tests/test_double.py::test_benchmark[forward-bfloat16-large-forward]" in process.stdout
