"""The timing comparison in two real processes, on the stand-in GPU."""

import contextlib
import dataclasses
import json

import pytest

from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.gate import Settings, interval, selftest, speed, timing
from kernelgate.gate.messages import BenchmarkId, Estimate, Pace
from kernelgate.gate.sides import Side, on_all
from kernelgate.isolation import trees

from ._gated import Repository
from ._timed import STAND_IN

KERNELS = ("same", "slower", "hungry", "wrong", "lingering", "cached", "tiring", "impossible")


def timed_suite(folder, *kernels):
    repository = Repository.create(folder, *kernels)
    repository.write("kernels/_fake.py", STAND_IN)
    for name in kernels:
        repository.edit(f"kernels/{name}.py", "import torch", "import torch\nfrom ._fake import linger, spend")
        repository.edit(f"kernels/{name}.py", "    return", "    spend(2e-5, x)\n    linger(1.5e-4)\n    return")
    return repository


@pytest.fixture(scope="module")
def benchmarks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    repository = timed_suite(folder / "user", *KERNELS)
    repository.edit(
        "tests/test_impossible.py",
        "    bench",
        "    work=lambda args, backward: Work(0, 0 if backward else 8e7),\n    bench",
    )
    repository.edit("tests/test_impossible.py", "Output, Spec", "Output, Spec, Work")
    base = trees.copy_working_tree(repository.root, folder / "base")
    repository.edit("kernels/slower.py", "2e-5", "2.11e-5")
    repository.edit("kernels/hungry.py", "x * 2", "torch.cat([x * 2, x.new_zeros(2**21)])[: len(x)]")
    repository.edit("kernels/wrong.py", "x * 2", "x * 2.1")
    repository.edit("kernels/lingering.py", "1.5e-4", "1.7e-4")
    for name in ("cached", "tiring"):
        repository.edit(f"kernels/{name}.py", "def ", "kept = []\n\ndef ")
    repository.edit(
        "kernels/cached.py", "return x * 2", "kept.append(x.detach() * 2)\n    return kept[0] + (x - x.detach()) * 2"
    )
    repository.edit("kernels/tiring.py", "return x * 2", "kept.append(0)\n    return x * (2 if len(kept) < 80 else 0)")
    repository.edit("kernels/impossible.py", "2e-5", "2e-6")
    head = trees.copy_working_tree(repository.root, folder / "head")
    with contextlib.closing(Side(base)) as one, contextlib.closing(Side(head)) as other:

        def make(kernel, **settings):
            inventories = on_all([one, other], "worker:describe", "cpu", kernel)
            return speed.Benchmarks(kernel, (one, other), tuple(inventories), "cuda", Settings(**settings))

        yield make


def statuses(compared):
    return {(finding.topic, finding.subject.split()[-1]): finding.status for finding in compared.benchmarks()}


def test_identical_code_passes_in_both_directions(benchmarks):
    expected = {
        (topic, direction): "passed"
        for topic in ("speed", "host time", "memory")
        for direction in ("forward", "backward")
    }
    assert statuses(benchmarks("same")) == expected


def test_a_slowdown_of_five_percent_fails_in_the_pass_that_has_it(benchmarks):
    found = statuses(benchmarks("slower"))
    assert (found["speed", "forward"], found["speed", "backward"]) == ("failed", "passed")


def test_a_higher_threshold_lets_that_slowdown_through(benchmarks):
    assert statuses(benchmarks("slower", threshold=0.08))["speed", "forward"] == "passed"


def test_twenty_microseconds_on_the_host_fail_if_new_processes_agree(benchmarks, monkeypatch):
    closed = []
    monkeypatch.setattr(Side, "close", lambda side: closed.append(side))
    found = statuses(benchmarks("lingering"))
    assert [found["host time", "forward"], found["host time", "backward"]] == ["failed", "passed"]
    assert (found["speed", "forward"], len(closed)) == ("passed", 2)
    assert statuses(benchmarks("lingering", host_threshold=0.2))["host time", "forward"] == "passed"


@pytest.mark.parametrize(("head", "status"), [([0.9, 1.0, 1.2], "not measured"), ([0.9, 1.1, 1.2], "not judged")])
def test_an_unsure_host_time_blocks_only_if_it_looks_slower(head, status):
    assert (
        speed.time_finding("kernel", "host time", "case", interval.Comparison([1.0] * 12, head * 4, 0.05)).status
        == status
    )


@pytest.mark.parametrize(
    ("device", "growth", "outcome"), [(2e-5, 6e-6, "within"), (2e-5, 1e-5, "slower"), (0.1, 5e-4, "within")]
)
def test_host_time_may_always_grow_a_little(device, growth, outcome):
    base, head = (lambda name, samples, *_, time=time: [time] * samples for time in (2e-5, 2e-5 + growth))
    comparison = timing.on_host([base, head], [Estimate(device, 2e-5, 0)] * 2, Settings())
    assert comparison.outcome == outcome


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [("cached", "that of an earlier call"), ("tiring", "wrong in a later call"), ("impossible", "can't reach")],
)
def test_a_fooled_timing_fails_with_its_cause_and_in_base_is_not_measured(benchmarks, kernel, cause):
    fooled = benchmarks(kernel)
    last = list(fooled.benchmarks())[-1]
    assert (last.status, last.topic, cause in last.summary) == ("failed", "speed", True), last
    last = list(dataclasses.replace(fooled, sides=fooled.sides[::-1]).benchmarks())[-1]
    assert last.status == "not measured"


def test_clearly_higher_peak_memory_fails(benchmarks):
    assert statuses(benchmarks("hungry"))["memory", "forward"] == "failed"


@pytest.mark.parametrize(("kernel", "status"), [("hungry", "failed"), ("same", "passed")])
def test_without_a_gpu_memory_is_judged_on_the_largest_small_case(benchmarks, kernel, status):
    (finding,) = benchmarks(kernel).small_case_memory()
    assert (finding.status, finding.subject) == (status, "large bfloat16 on the CPU")
    assert finding.figures["base"] >= 2 * 4001 * 2


def test_the_first_sample_on_new_tensors_is_thrown_away(benchmarks):
    side = benchmarks("same").sides[0]
    side.call("bench:enter", "cpu", BenchmarkId("same", "headline", "bfloat16"), False)
    side.call("bench:arm", False)
    assert side.call("bench:block", Pace(3, 1e-4, afresh=True)) == pytest.approx([2.2e-5] * 3, rel=0.1)


def test_a_benchmark_that_is_left_out_or_redefined_is_not_shown_as_passed(benchmarks):
    assert statuses(benchmarks("same", skipped_benchmarks=["head"])) == {("speed", "headline"): "not measured"}
    base, head = benchmarks("same").inventories
    resized = dataclasses.replace(head.benchmarks["headline"], params={"n": "10"})
    head = dataclasses.replace(head, benchmarks={"headline": resized, "added": resized})
    found = statuses(dataclasses.replace(benchmarks("same"), inventories=(base, head)))
    assert found == {("speed", "headline"): "not measured", ("speed", "added"): "not measured"}


def test_a_wrong_result_fails_and_is_never_timed(benchmarks):
    assert statuses(benchmarks("wrong")) == {("checks", "triton"): "failed"}


@pytest.mark.parametrize(
    ("base", "head", "status"),
    [
        (Fault("wrong"), None, "not measured"),
        (Unsupported("D=256"), Unsupported("D=256"), "not measured"),
        (None, Unsupported("D=256"), "failed"),
        (Fault("wrong"), Fault("wrong"), "failed"),
        (None, SetupError("no room"), "not judged"),
        (SetupError("no room"), None, "not judged"),
    ],
)
def test_a_benchmark_that_one_side_cannot_run_never_passes(base, head, status):
    assert speed.refusal("kernel", "case", base, head).status == status


def test_the_self_test_plants_five_percent_and_tells_it_from_none(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(selftest, "IDENTICAL_REPEATS", 4)
    monkeypatch.setattr(selftest, "REPEATS", 4)
    repository = timed_suite(tmp_path / "user", "same")
    assert selftest.run(repository.root, ["same"], Settings(device="cpu", output=tmp_path))
    printed = capsys.readouterr().out
    for line in ("  identical: 0 slower, 4 within", "host identical: 0 slower, 4 within", "host planted: 4 slower"):
        assert line in printed
    planted = json.loads((tmp_path / "self-test.json").read_text())["kernels"]["same"]["planted"]
    assert [interval.Comparison(**found).change for found in planted] == pytest.approx([0.05] * 4, abs=0.012)


def test_the_self_test_allows_one_miss_and_no_false_alarm():
    within, slower = (interval.Comparison([1.0] * 10, [time] * 10, 0.03) for time in (1.0, 1.05))
    good = {"identical": [within] * 20, "planted": [slower] * 19 + [within]}
    good |= {f"host {name}": found for name, found in good.items()}
    assert selftest.trusted(good)
    for name, found in good.items():
        assert not selftest.trusted(good | {name: [*found[1:], within if "planted" in name else slower]})
