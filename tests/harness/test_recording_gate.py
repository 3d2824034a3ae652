"""The gate judges a change on the recordings in its repository."""

import contextlib

import pytest

from kernelgate import SetupError
from kernelgate.gate import Settings, recordings, speed
from kernelgate.gate.change import Change
from kernelgate.gate.sides import Side, on_all
from kernelgate.isolation import trees
from kernelgate.recording.file import Recording

from ._gated import Repository, found, gate
from ._recorded import record_doubling
from .test_gate_speed import timed_suite

SERVED = "tests/recordings/served.safetensors"


def test_a_fault_at_a_served_shape_fails_even_if_the_change_records_anew(tmp_path):
    repository = Repository.create(tmp_path / "user", "double", "huge")
    parts = [tmp_path / "double", tmp_path / "huge"]
    record_doubling(repository.root, parts[0], [100, 777])
    record_doubling(repository.root, parts[1], [2**23], kernel="huge")
    Recording.joined(map(Recording.load, parts)).save(repository.root / "calls")
    repository.commit()
    repository.edit("kernels/double.py", "x * 2", "x * (3 if len(x) == 777 else 2)")
    record_doubling(repository.root, "calls", [100])
    options = ["--base=main", "--device=cpu", "--cases=calls", "--workers=1", "--skip-tests=."]
    _, report = gate(repository.root, tmp_path / "out", *options)
    assert report["exit_status"] == 1
    assert found(report, "", "failed") == [("coverage", "calls", "the recording was changed")]
    assert {(topic, "777-" in test) for topic, test, _ in found(report, "double", "failed")} == {
        ("base's checks", True)
    }
    assert ("checks", "calls", "1 of 1 tests passed") in found(report, "double", "passed")
    assert ("checks", "calls", "all its calls need a GPU") in found(report, "huge", "not measured")
    assert not found(report, "huge", "failed")


def test_a_damaged_removed_or_outside_recording_is_never_passed_over(tmp_path):
    repository = Repository.create(tmp_path / "user", "double")
    record_doubling(repository.root, SERVED, [100])
    repository.commit()
    (repository.root / SERVED).unlink()
    repository.write("tests/recordings/new.safetensors", "cut short")
    change = Change.between(repository.root, repository.git("rev-parse", "HEAD").strip(), tmp_path / "scratch")
    (kept,), findings = recordings.of_change(change, [])
    assert (kept.in_base, kept.in_head) == (True, False)
    assert [(each.status, each.summary.split(": ")[0]) for each in findings] == [
        ("not judged", "tests/recordings/new.safetensors is not a recording"),
        ("failed", "the recording was removed"),
    ]
    for path, message in [(tmp_path / "calls", "only from the repository"), (repository.root / "typo", "neither")]:
        with pytest.raises(SetupError, match=message):
            recordings.of_change(change, [path])


def test_a_slowdown_at_a_served_shape_fails(tmp_path):
    root = (repository := timed_suite(tmp_path / "user", "double")).root
    record_doubling(root, SERVED, [100, 777], trained=[100])
    base = trees.copy_working_tree(root, tmp_path / "base")
    repository.edit("kernels/double.py", "2e-5", "2.2e-5 if len(x) == 777 else 2e-5")
    head = trees.copy_working_tree(root, tmp_path / "head")
    with contextlib.closing(Side(base)) as one, contextlib.closing(Side(head)) as other:
        inventories = on_all([one, other], "worker:describe", "cpu", "double")
        benchmarks = speed.Benchmarks("double", (one, other), tuple(inventories), "cuda", Settings())
        findings = [each for each in benchmarks.recorded(root / SERVED, SERVED) if each.topic == "speed"]
    assert {(each.subject[:3], each.subject.split()[-1]): each.status for each in findings} == {
        ("100", "forward"): "passed",
        ("100", "backward"): "passed",
        ("777", "forward"): "failed",
    }
