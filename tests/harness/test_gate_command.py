"""`kernelgate gate` from end to end, on the CPU."""

from xml.etree import ElementTree

import pytest

from ._gated import Repository, found, gate


@pytest.fixture(scope="module")
def bad_change(tmp_path_factory):
    """One change with something wrong in each of several kernels, to a suite in a subfolder."""
    folder = tmp_path_factory.mktemp("bad")
    kernels = ("colluding", "laxer", "broken", "gone", "untouched")
    repository = Repository.create(folder / "user", *kernels, folder="gpu/suite")
    repository.edit("kernels/colluding.py", "x * 2", "x * 3")
    repository.edit("references/colluding.py", "x * 2", "x * 3")
    repository.write("tolerances.toml", "\n[laxer.bfloat16.dx]\nstrict = { max = 9 }\n", "a")
    repository.edit("tests/test_laxer.py", '        Case("large", dict(n=4001)),\n', "")
    repository.edit("tests/test_laxer.py", "dict(n=1000)", "dict(n=10)")
    repository.write("kernels/broken.py", "def (\n", "a")
    repository.git("rm", *(f"gpu/suite/{name}.py" for name in ("kernels/gone", "references/gone", "tests/test_gone")))
    table = (repository.root / "tolerances.toml").read_text().split("\n\n")
    repository.write("tolerances.toml", "\n\n".join(rows for rows in table if "[gone." not in rows))
    repository.add_kernel("fresh")
    before = repository.snapshot()
    done, report = gate(repository.root / "kernels", folder / "out", "--base=main", "--device=cpu")
    assert done.returncode == 1
    return report, folder / "out", before == repository.snapshot()


def test_a_change_to_the_table_picks_every_kernel(bad_change):
    assert list(bad_change[0]["kernels"]) == ["broken", "colluding", "fresh", "gone", "laxer", "untouched"]
    assert not found(bad_change[0], "untouched", "failed")


def test_the_users_tree_index_and_branches_are_left_alone(bad_change):
    assert bad_change[2]


def test_a_reference_that_is_bent_to_fit_the_kernel_is_caught_by_bases_checks(bad_change):
    topics = [topic for topic, *_ in found(bad_change[0], "colluding", "failed")]
    assert topics == ["tolerances"] * 4 + ["base's checks"] * 2
    assert ("checks", "", "2 of 2 tests passed") in found(bad_change[0], "colluding", "passed")


def test_a_loosened_limit_a_removed_case_and_a_shrunken_benchmark_each_fail(bad_change):
    assert found(bad_change[0], "laxer", "failed") == [
        ("coverage", "case large", "it was removed"),
        ("coverage", "benchmark headline", "it is another problem under the same id: n from 1000 to 10"),
        ("coverage", "1 of base's tests (strict)", "removed"),
        ("tolerances", "[laxer.bfloat16.dx]", "strict.max was loosened from 4 to 9"),
    ]


def test_a_kernel_that_no_longer_imports_is_a_regression(bad_change):
    ((topic, _, summary),) = found(bad_change[0], "broken", "failed")
    assert topic == "checks"
    assert "SyntaxError" in summary


def test_a_removed_kernel_fails(bad_change):
    assert [topic for topic, *_ in found(bad_change[0], "gone", "failed")] == ["coverage"]


def test_an_untracked_kernel_is_new_and_is_checked_but_not_compared(bad_change):
    assert found(bad_change[0], "fresh", "note") == [("setup", "", "new: base has no such kernel")]
    assert found(bad_change[0], "fresh", "passed") == [("checks", "", "2 of 2 tests passed")]
    assert [topic for topic, *_ in found(bad_change[0], "fresh", "not measured")] == ["speed", "memory"]


def test_the_three_reports_agree(bad_change):
    report, output, _ = bad_change
    failures = sum(finding["status"] == "failed" for finding in report["findings"])
    assert len(ElementTree.parse(output / "gate.xml").findall(".//failure")) == failures
    assert "## kernelgate: regression" in (output / "gate.md").read_text()


def test_a_harmless_change_passes_on_the_cpu_without_a_claim_about_speed(tmp_path):
    repository = Repository.create(tmp_path / "user", "double", "apart")
    repository.write("kernels/_adding.py", "def add(a, b):\n    return a + b\n")
    repository.write("kernels/double.py", "from ._adding import add\n\ndef double(x):\n    return add(x, x)\n")
    done, report = gate(repository.root, tmp_path / "out", "--base=HEAD", "--device=cpu")
    assert done.stdout.splitlines()[-1] == "kernelgate gate: pass, without judging the speed of double"
    assert [topic for topic, *_ in found(report, "double", "passed")] == ["checks", "memory"]
    # A kernel that imports no changed file is tested, but not compared with base.
    assert [topic for topic, *_ in found(report, "apart", "passed")] == ["checks"]
    # Under one judge, head's kernels are checked once.
    assert sorted(path.name for path in (tmp_path / "out").glob("*.log")) == ["base.log", "head.log"]


def test_the_flag_accepts_a_new_skip_and_a_looser_row_and_shows_both(tmp_path):
    repository = Repository.create(tmp_path / "user", "double")
    repository.write("tests/test_double_more.py", "import pytest\n\ndef test_own(trial):\n    assert trial.dtype\n")
    repository.commit()
    repository.edit("tests/test_double_more.py", "assert trial.dtype", "pytest.skip('flaky')")
    repository.edit("tolerances.toml", "rms = 0.6", "rms = 0.7")
    done, report = gate(repository.root, tmp_path / "out", "--base=HEAD", "--device=cpu", "--accept-judge-changes")
    assert done.returncode == 0
    accepted = [summary for *_, summary in found(report, "double", "accepted")]
    assert accepted == ["newly skipped: flaky", "strict.rms was loosened from 0.6 to 0.7"]
    assert [topic for topic, *_ in found(report, "double", "passed")] == ["checks", "base's checks"]


def test_no_change_passes_at_once_and_earlier_reports_are_none(tmp_path):
    Repository.create(tmp_path, "double")
    for _ in range(2):
        done, report = gate(tmp_path, tmp_path / "out", "--base=HEAD", "--device=cuda")
        assert (done.returncode, report["findings"]) == (0, [])
        assert "nothing was run" in done.stdout


def test_without_a_gpu_it_cannot_judge_unless_the_cpu_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("KERNELGATE_DEVICE", raising=False)
    repository = Repository.create(tmp_path / "user", "double")
    repository.edit("kernels/double.py", "x * 2", "x + x")
    done, _ = gate(repository.root, tmp_path / "out", "--base=HEAD")
    assert done.returncode == 2
    assert "--device cpu" in done.stdout


@pytest.mark.parametrize("ref", ["nonsense", "--all", "", "HEAD:conftest.py"])
def test_a_bad_ref_cannot_be_judged(tmp_path, ref):
    repository = Repository.create(tmp_path / "user", "double")
    done, _ = gate(repository.root, tmp_path / "out", f"--base={ref}")
    assert done.returncode == 2
    assert f"{ref!r} names no commit" in done.stdout


@pytest.mark.parametrize(("messages", "theirs"), [("", 0), ("PROTOCOL = 99\n", 99)])
def test_a_tree_whose_kernelgate_has_another_protocol_cannot_be_judged(tmp_path, messages, theirs):
    repository = Repository.create(tmp_path / "user", "double")
    repository.write("kernelgate/__init__.py", "")
    repository.write("kernelgate/gate/messages.py", messages)
    repository.commit()
    repository.git("rm", "-r", "kernelgate")
    done, _ = gate(repository.root, tmp_path / "out", "--base=HEAD")
    assert done.returncode == 2
    assert f"base holds a kernelgate with gate protocol {theirs}" in done.stdout
    assert "Merge the upgrade of kernelgate by itself" in done.stdout


def test_a_shallow_clone_is_named_as_the_cause(tmp_path):
    repository = Repository.create(tmp_path / "user", "double")
    repository.commit()
    repository.git("clone", "--quiet", "--depth=1", repository.top.as_uri(), tmp_path / "clone")
    done, _ = gate(tmp_path / "clone", tmp_path / "out", "--base=HEAD~1")
    assert done.returncode == 2
    assert "shallow clone" in done.stdout
