"""A suite inside a repository that has tests, options and marks of its own. One run serves most of these."""

import re
import shlex
from xml.etree import ElementTree

import pytest

from kernelgate import cli, suite
from kernelgate.errors import SetupError

from . import _tiny_suite
from ._tiny_suite import write
from .running import run_pytest, saved_run

THEIRS = {
    "pytest.ini": "[pytest]\ntestpaths = tests\nmarkers = gpu: ours means something else\n",
    "tests/conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--device", default="tpu")
            parser.addoption("--seed", default="random")
    """,
    "tests/late/conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--seeds", default="many")
    """,
    "tests/late/test_late.py": """
        def test_theirs_late(pytestconfig):
            assert pytestconfig.getoption("--seeds") == "many"
    """,
    "tests/test_halve.py": """
        import os, sys, pytest

        SPEC = {"openapi": 3}

        @pytest.mark.gpu
        def test_theirs_marked(pytestconfig):
            assert (pytestconfig.option.device, pytestconfig.getoption("--seed")) == ("npu", "random")

        def test_theirs_timed(benchmark):
            benchmark.pedantic(abs, args=(1,), rounds=1)

        def test_theirs_fails():
            raise KeyError("of their own \\udc80")

        def test_untouched():
            assert not {"PYTEST_XDIST_WORKER", "TRITON_INTERPRET"} & os.environ.keys()
            assert "triton" not in sys.modules
    """,
}
OURS = {
    "kernels/halve.py": """
        import torch

        seen = []

        def halve(x):
            seen.append(len(x))
            if x.dtype == torch.float32:
                return x.mul(0.5, typo=True)
            return x * (0.75 if len(x) == 70 and 33 in seen else 0.5)
    """,
    "tests/specs/test_halve_more.py": """
        import warnings, pytest

        @pytest.mark.xfail(reason="known since Tuesday")
        def test_own_known(trial):
            assert False

        def test_excused(trial):
            assert False

        @pytest.mark.gpu
        def test_own_large(trial):
            pass

        def test_own_shouts():
            print("::error::printed \\x1b[0m")
            warnings.warn("first\\n::error::warned \\udcfe")
            raise RuntimeError("first\\n  ::error::raised \\udcff \\x1b[2J")
    """,
}
SOME = ["-k", "test_strict or test_own or test_theirs or test_excused"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    return _tiny_suite.make(tmp_path_factory.mktemp("repository"), THEIRS | OURS, "tests/specs/test_halve.py")


@pytest.fixture(scope="module")
def mixed(repository):
    options = ["--device", "npu", "--kernelgate-device=cpu", "--kernelgate-seed=5", "--junitxml=junit.xml", *SOME]
    process, run = saved_run(repository, *options, cwd=repository, environment={"CI": "true"})
    return process.stdout, {record.test.partition("::")[2]: record for record in run.records}


def test_their_tests_keep_their_options_marks_and_tracebacks(repository, mixed):
    cases = ElementTree.parse(repository / "junit.xml").iter("testcase")
    theirs = [(case.get("name"), [part.tag for part in case]) for case in cases if "theirs" in case.get("name")]
    assert theirs == [
        ("test_theirs_late", []),
        ("test_theirs_marked", []),
        ("test_theirs_timed", []),
        ("test_theirs_fails", ["failure"]),
    ], mixed[0]
    assert re.search(r"= FAILURES =.*>\s+raise KeyError.*= FAILURES BY CAUSE =", mixed[0], re.DOTALL)
    assert not any("theirs" in test for test in mixed[1])


def test_a_run_of_their_tests_alone_gets_no_worker_and_no_interpreter(repository):
    done = run_pytest("tests/test_halve.py", "-k", "untouched or timed", cwd=repository)
    assert done.returncode == 0, done.stdout
    assert "Name (time in" in done.stdout
    assert "kernelgate:" not in done.stdout


def test_failures_of_one_cause_are_shown_once_by_the_smallest_with_the_users_frames_alone(repository, mixed):
    output, records = mixed
    shown = output.partition("= FAILURES BY CAUSE =")[2].partition("= short test summary")[0]
    assert "halve (triton): TypeError at halve.py:9" in shown
    assert "4 tests: strict ×4; float32" in shown
    assert "the smallest: tests/specs/test_halve.py::test_strict[triton-float32-R33]" in shown
    assert "halve (triton): out is wrong" in shown
    assert output.count("return x.mul(0.5, typo=True)") == 1
    assert {path.rpartition("/")[2] for path in re.findall('File "(.*?)"', shown)} == {"halve.py", "test_halve_more.py"}
    failed = [test for test, record in records.items() if record.outcome == "failed"]
    assert len(failed) == 6
    assert all(re.search(rf"^FAILED .*::{re.escape(test)}", output, re.MULTILINE) for test in failed)
    assert (repository / "junit.xml").read_text().count("return x.mul(0.5, typo=True)") >= 4


def test_a_failure_that_needs_an_earlier_call_is_shown_by_its_rerun_command(repository, mixed, tmp_path):
    failed = mixed[1]["test_strict[triton-bfloat16-R70]"]
    words = shlex.split(failed.rerun)[1:]
    assert words[1:3] == ["--kernelgate-device=cpu", "--kernelgate-seed=5"]
    process, run = saved_run(tmp_path, *words, "-n0", "--dtype=BF16", cwd=repository)
    assert process.returncode == pytest.ExitCode.TESTS_FAILED, process.stdout
    (again,) = run.records
    assert again.message == f"passes alone, but fails after 3 earlier tests in the same process:\n{failed.message}"
    assert again.rerun == failed.rerun


def test_messages_stay_text(mixed):
    output, records = mixed
    for word in ("printed", "warned", "raised"):
        assert f"\\::error::{word}" in output
    assert not re.search(r"^\s*::|\x1b\[2J", output, re.MULTILINE)
    assert "::error::raised \\udcff" in records["test_own_shouts"].message


def test_the_last_lines_name_what_never_ran_and_why(mixed):
    output, records = mixed
    assert records["test_own_known[triton-float32]"].message == "expected to fail: known since Tuesday"
    assert "waived: it waits for the device: excused on halve (triton) ×2" in output
    assert output.splitlines()[-3:-1] == [
        "never ran, for want of a GPU: own_large",
        "never ran on halve (triton): excused (waived); own_known (skipped)",
    ]


def test_a_kernels_modules_are_those_beside_its_spec(repository):
    found = [path.relative_to(repository).as_posix() for path in suite.kernel_modules(repository, "halve")]
    assert found == ["tests/specs/test_halve.py", "tests/specs/test_halve_more.py"]


def test_two_specs_of_one_name_are_refused(tmp_path):
    _tiny_suite.make(tmp_path, {"tests/old/test_halve.py": _tiny_suite.SPEC})
    with pytest.raises(SetupError, match="both define the SPEC of 'halve'"):
        suite.kernel_files(tmp_path)


@pytest.mark.parametrize("theirs", ["tests/test_mine.py", "tests/test_mine_api.py"])
def test_init_keeps_clear_of_tests_of_the_same_name_and_hides_none(tmp_path, monkeypatch, capsys, theirs):
    monkeypatch.chdir(write(tmp_path, {theirs: "def test_it(): pass", "src/test_elsewhere.py": ""}))
    assert cli.main(["init", "mine"]) == 0
    assert suite.kernel_modules(tmp_path, "mine") == [tmp_path / "tests/kernel_specs/test_mine.py"]
    assert "pytest tests/kernel_specs/test_mine.py" in capsys.readouterr().out
    assert "testpaths" not in (tmp_path / "pytest.ini").read_text()
