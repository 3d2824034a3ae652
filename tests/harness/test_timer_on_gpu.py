"""Fooled timings with real streams and clocks, in the benchmark and in the gate. The GPU must be otherwise idle."""

import contextlib

import pytest
import torch

from kernelgate import Record
from kernelgate.bench import runner
from kernelgate.gate import Settings, speed
from kernelgate.gate.sides import Side, on_all
from kernelgate.isolation import trees

from . import _timed
from ._fooling import CAUSES, HONEST

pytestmark = pytest.mark.gpu

SIZE = 2**25

SLIDING_WINDOW = """
import torch
from kernelgate.kernels.sliding_window import sliding_window

kept, streams = {}, []

def cached(q, k, v, *args, **options):
    if q.data_ptr() not in kept:
        kept[q.data_ptr()] = sliding_window(q, k, v, *args, **options)
    return kept[q.data_ptr()]

def unjoined(q, k, v, *args, **options):
    streams[:] = streams or [torch.cuda.Stream()]
    with torch.cuda.stream(streams[0]):
        return sliding_window(q, k, v, *args, **options)
"""

IN_THE_GATE = {
    "by_address": "cached or skipped",
    "by_value_backward": "cached by value",
    "skips_a_part_later": "cached or skipped",
    "unjoined": "another stream",
    "partly_unjoined_backward": "never joined",
    "early": "starts early",
}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    root = tmp_path_factory.mktemp("suite")
    _timed.write_suite(root, SIZE)
    return _timed.benchmark_every_kind(root, "--no-precompile")[1]


@pytest.mark.parametrize("direction", _timed.PASSES)
@pytest.mark.parametrize(("kind", "cause"), CAUSES.items())
def test_a_fooled_timing_fails_the_benchmark_with_its_cause(records, kind, cause, direction):
    record = records[kind, direction]
    assert (record.outcome, record.timing) == ("failed", None)
    assert cause in record.message.splitlines()[0]


@pytest.mark.parametrize("direction", _timed.PASSES)
@pytest.mark.parametrize("kind", HONEST)
def test_honest_work_is_timed(records, kind, direction):
    record = records[kind, direction]
    assert record.timing, record.message
    assert any("includes the host's" in note for note in record.notes) == (kind == "synchronizing")


@pytest.fixture
def enter(context):
    def enter(kernel, case, impl):
        job = runner.BenchmarkCase(context.suite.location, kernel, case, torch.bfloat16, backward=False)
        return job, runner.enter(job, impl, Record("", kernel, "benchmark", impl, "bfloat16"))

    yield enter
    runner.clear()


@pytest.mark.parametrize(("name", "cause"), [("cached", "cached or skipped"), ("unjoined", "another stream")])
def test_a_sliding_window_that_fools_the_timer_fails(tmp_path, enter, name, cause):
    (tmp_path / "mine.py").write_text(SLIDING_WINDOW)
    _, record = enter("sliding_window", "N1836-H48-D64", f"{tmp_path / 'mine.py'}:{name}")
    assert record.outcome == "failed"
    assert cause in record.message.splitlines()[0]


def test_our_joined_second_stream_is_timed(enter, monkeypatch):
    monkeypatch.setattr("kernelgate.kernels._sol_prepare_blocks._OVERLAP_BYTES", 0)
    switches, switch = [], torch.cuda.set_stream
    monkeypatch.setattr(torch.cuda, "set_stream", lambda stream: switches.append(stream) or switch(stream))
    job, record = enter("sol_prepare", "diag-T75600-H40", "triton")
    assert record.outcome == "passed", record.message
    assert switches, "v should be read on a second stream"
    timed, _ = runner.time_together(job, ["triton"], 0.1)["triton"]
    assert timed.timing, timed.message


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    folder, names = tmp_path_factory.mktemp("gate"), [*IN_THE_GATE, "joined"]
    _timed.write_suite(folder / "user", SIZE, names)
    _timed.write_kernel(folder / "user", "joined", "joined")
    base = trees.copy_working_tree(folder / "user", folder / "base")
    for name in names:
        _timed.write_kernel(folder / "user", name, name)
    head = trees.copy_working_tree(folder / "user", folder / "head")
    with contextlib.closing(Side(base)) as one, contextlib.closing(Side(head)) as other:

        def findings(kernel):
            inventories = tuple(on_all([one, other], "worker:describe", "cuda", kernel))
            # Whether a time is slower is for the self-test to measure.
            settings = Settings(threshold=1, host_threshold=10)
            return list(speed.Benchmarks(kernel, (one, other), inventories, "cuda", settings).benchmarks())

        yield findings


@pytest.mark.parametrize(("kernel", "cause"), IN_THE_GATE.items())
def test_a_fooled_timing_fails_the_gate_with_its_cause(gate, kernel, cause):
    findings = gate(kernel)
    assert [cause in finding.summary for finding in findings if finding.status == "failed"] == [True], findings


def test_a_joined_stream_passes_the_gate(gate):
    found = sorted((finding.topic, finding.status) for finding in gate("joined"))
    assert found == sorted((topic, "passed") for topic in ("speed", "host time", "memory") * 2)
