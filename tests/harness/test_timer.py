"""A timer that isn't fooled, on the stand-in GPU. test_timer_on_gpu.py tries the same with real streams."""

import dataclasses
import itertools
import pickle
import threading
import time
import types

import pytest
import torch

from kernelgate import Case, Expected, Fault, Input, Output, Record, SetupError, Spec, Trial, Work
from kernelgate.bench import InvalidTiming, plausibility, precompile, runner, snapshots, timing
from kernelgate.bench.checked import CheckedCall
from kernelgate.bench.workload import Buffers, Workload
from kernelgate.runtime import loading
from kernelgate.suite import implementations

from . import _timed
from ._fooling import CAUSES, HONEST

IN_THIS_PROCESS = """
from kernelgate.isolation import sidecar

def call_here(self, function, *args):
    error, result = sidecar.outcome(function, args)
    if error:
        raise error
    return result

devices.choose, sidecar.Sidecar.call = lambda request: "cuda", call_here
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    root = tmp_path_factory.mktemp("suite")
    _timed.write_suite(root, 4000)
    (root / "stand_in_gpu.py").write_text(_timed.STAND_IN + IN_THIS_PROCESS)
    return _timed.benchmark_every_kind(root, "-p", "stand_in_gpu")[1]


@pytest.mark.parametrize("direction", _timed.PASSES)
@pytest.mark.parametrize(("kind", "cause"), CAUSES.items())
def test_a_fooled_timing_fails_with_its_cause(records, kind, cause, direction):
    record = records[kind, direction]
    assert (record.outcome, record.timing) == ("failed", None)
    assert cause in record.message.splitlines()[0]


@pytest.mark.parametrize("direction", _timed.PASSES)
@pytest.mark.parametrize("kind", HONEST)
def test_honest_work_is_timed_beside_them(records, kind, direction):
    record = records[kind, direction]
    assert record.outcome == "passed", record.message
    assert record.timing.seconds == pytest.approx(2.2e-5, rel=0.02)
    assert any("includes the host's" in note for note in record.notes) == (kind == "synchronizing")


def make_trial(context, function, **changes):
    def double(x):
        return 2 * x

    spec = Spec(
        kernel=double,
        inputs=[Input("x", ("i",), grad="dx")],
        outputs=[Output("out", ("i",), differentiable=True)],
        make_inputs=lambda draw: {"x": draw.normal(100)},
        cases=[],
        reference=double,
    )
    impl = dataclasses.replace(implementations.public(spec), function=function)
    row, record = context.suite.rows("attention")["bfloat16"], Record("", "double", "")
    return Trial(dataclasses.replace(spec, **changes), impl, torch.bfloat16, torch.device("cpu"), row, 0, record)


def checked_call(trial, backward=False):
    return CheckedCall(Workload(trial, Case("case")), trial, backward)


def test_saved_tensors_may_be_used_up(context):
    class UsesUp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out, ctx.factor = 2 * x, torch.full_like(x, 2)
            x.data.zero_()
            return out

        @staticmethod
        def backward(ctx, grad):
            return ctx.factor.mul_(grad)

    for backward in (False, True):
        call = checked_call(make_trial(context, UsesUp.apply), backward)
        results = [next(iter(call().values())).clone() for _ in range(4)]
        call.judge()
        assert torch.equal(results[0], results[2])
        assert not torch.equal(results[0], results[1])


def test_no_freed_snapshot_holds_a_right_result(context, monkeypatch):
    taken, take = [], snapshots.take
    monkeypatch.setattr(snapshots, "take", lambda tensor: taken.append(take(tensor)) or taken[-1])
    call = checked_call(make_trial(context, lambda x: x + x))
    for with_snapshot in (True, False):
        call()
        if with_snapshot:
            call.snapshot()
        call.judge()
    of_results = [tensor for tensor in taken if tensor.dtype == torch.bfloat16]
    assert [bool(tensor.isnan().all()) for tensor in of_results] == [True] * 5


def test_skipped_work_is_not_taken_for_an_early_stream_when_old_memory_is_right(context):
    calls, old_memory = itertools.count(), {}

    def skips_the_end(x):
        number, out, draw = next(calls), 2 * x, tuple(x.tolist())
        if number < 3:
            old_memory[draw] = out[90:].clone()
        else:
            # The first skip finds other values there, and later ones find the right result of the same draw.
            out[90:] = old_memory.get(draw, 7) if number > 3 else 7
        return out

    call = checked_call(make_trial(context, skips_the_end))
    call()
    with pytest.raises(InvalidTiming, match="cached or skipped, at least in part"):
        call.judge()


@pytest.mark.parametrize(("reads_actual", "count"), [(False, 2), (True, 6)])
def test_a_reference_is_shared_unless_it_depends_on_the_results(context, reads_actual, count):
    queries = []

    def expected(query):
        queries.append(query.actual.get("out") if reads_actual else None)
        return {"out": Expected(2 * query.args["x"], query.args["x"].abs())}

    trial = make_trial(context, lambda x: x + x, expected=expected)
    workload = Workload(trial, Case("case"))
    for _ in range(3):
        CheckedCall(workload, trial, backward=False)
    assert len(queries) == count


def test_buffers_keep_layouts_and_versions_and_never_blank_integers():
    def draw(number):
        fused = torch.full((4, 2), float(number))
        fp8, broadcast = fused[0].to(torch.float8_e4m3fn), fused[:1].clone().expand(3, 2)
        return {"a": fused[:, 0], "b": fused[:, 1], "fp8": fp8, "broadcast": broadcast, "index": torch.tensor([number])}

    buffers = Buffers(draw(1))
    before = [(tensor.data_ptr(), tensor.stride(), tensor._version) for tensor in buffers.tensors.values()]
    buffers.fill(draw(2))
    assert all((tensor.float() == 2).all() for tensor in buffers.tensors.values())
    buffers.blank()
    assert [name for name, tensor in buffers.tensors.items() if tensor.float().any()] == ["index"]
    assert [(tensor.data_ptr(), tensor.stride(), tensor._version) for tensor in buffers.tensors.values()] == before


@pytest.mark.parametrize("part", [(-1, slice(None)), (slice(None), 0)], ids=["last-row", "first-column"])
def test_a_snapshot_of_a_large_result_sees_one_row_or_column(part):
    result = torch.ones(2048, 1024, dtype=torch.bfloat16).T
    checked = snapshots.Checked(snapshots.take(result), rtol=0.08)
    snapshots.poison(result[part])
    assert checked.unwritten(snapshots.take(result))


@pytest.mark.parametrize(
    ("work", "seconds", "reachable"),
    [
        (Work(0, 4e8), 1e-4 / 1.13, True),
        (Work(0, 4e8), 3e-5, False),
        (Work(8e11, 200), 8e-4, True),
        (Work(8e11, 200), 4e-4, False),
    ],
)
def test_a_time_beyond_the_ceilings_is_refused(context, monkeypatch, work, seconds, reachable):
    monkeypatch.setattr(timing, "matmul_rate", lambda: 8e14)
    call = checked_call(make_trial(context, lambda x: x + x, work=lambda args, backward: work))
    if reachable:
        plausibility.check_reachable(call, seconds, work.bytes / 4e12)
    else:
        with pytest.raises(InvalidTiming, match="the hardware can't reach this time"):
            plausibility.check_reachable(call, seconds, work.bytes / 4e12)


def test_a_small_kernel_may_be_launched_faster_than_a_copy(context):
    plausibility.check_reachable(checked_call(make_trial(context, lambda x: x + x)), 3e-6, 8e-6)


def test_a_case_that_the_specs_file_lacks_comes_with_the_job(context, monkeypatch):
    monkeypatch.setattr(loading, "load_suite", lambda *_: context.suite)
    job = runner.BenchmarkCase(context.suite.location, "attention", "mine", torch.bfloat16, False)
    with pytest.raises(SetupError, match="attention has no benchmark 'mine'"):
        job.case()
    assert dataclasses.replace(job, pickled_case=pickle.dumps(Case("mine", {"B": 3}))).case().params == {"B": 3}


def test_compiling_stays_within_the_memory_and_outlives_a_crash(monkeypatch):
    running, together, lock = [], [], threading.Lock()

    def call(_, function, args):
        (job,) = args
        with lock:
            running.append(job)
            together.append(list(running))
        time.sleep(0.02)
        with lock:
            running.remove(job)
        if job.impl == "0":
            raise Fault("the process died")

    monkeypatch.setattr(precompile, "Sidecar", lambda *_, **__: types.SimpleNamespace(call=call, close=lambda: None))
    sizes = enumerate([1, 6, 6, 50, 1, 1, 3])
    jobs = [types.SimpleNamespace(impl=str(number), nbytes=gib * 2**30) for number, gib in sizes]
    with precompile.CompilerPool(4, 14 * 2**30, 60) as pool:
        for future in [pool.compile(job.nbytes, print, job) for job in jobs]:
            future.result()
    assert sorted(group[-1].impl for group in together) == [job.impl for job in jobs]
    assert all(len(group) == 1 or sum(job.nbytes for job in group) <= 10 * 2**30 for group in together)
    assert max(map(len, together)) > 1


def test_wall_time_counts_the_wait_for_the_device_and_host_time_does_not(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, queued=0.0)

    def call():
        clock.now, clock.queued = clock.now + 3e-5, 1e-4

    def synchronize():
        clock.now, clock.queued = clock.now + clock.queued, 0.0

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timing, "synchronize", synchronize)
    watch = timing.Stopwatch(call)
    assert (watch.host_seconds, watch.wall_seconds) == pytest.approx((3e-5, 1.3e-4))
