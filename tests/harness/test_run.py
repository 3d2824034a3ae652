"""`kernelgate run`, and options that name files. .ci/check-install tries both on a real installation."""

import os
import shlex
import subprocess
import sys

import pytest

from kernelgate import cli
from kernelgate.plugin.bundled import locate
from kernelgate.records import Run
from kernelgate.suite import bundled

from .running import run_pytest

CRASHES = "import os\n\n\ndef attend(*args, **options):\n    os._exit(1)\n"
STAND_IN_PLUGIN = """
def pytest_addoption(parser):
    parser.addoption("--tolerances")
    parser.addoption("--save-run")
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_bundled_suite_runs_in_a_worker_whatever_the_folder_holds(tmp_path, monkeypatch):
    theirs = dict.fromkeys(["conftest.py", "tests/__init__.py", "tests/conftest.py", "numpy.py"], "raise SystemExit(9)")
    theirs |= {"pytest.ini": "[pytest]\naddopts = --no-such-option", "tolerances.toml": "[oops", "mine.py": CRASHES}
    write(tmp_path / "project", theirs)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    options = ["--kernel", "sliding_window", "--impl", "mine.py:attend", "-k", "test_first_call and bfloat16"]
    command = [sys.executable, "-P", "-m", "kernelgate", "run", *options, "--save-run", "../run.json"]
    done = subprocess.run(command, cwd=tmp_path / "project", capture_output=True, text=True, timeout=600)
    assert done.returncode == 1, done.stdout + done.stderr
    record = Run.load(tmp_path / "run.json").records[0]
    assert record.message.startswith("the process died")
    assert shlex.split(record.rerun)[:5] == [sys.executable, "-m", "kernelgate", "run", record.test]
    files = {str(path.relative_to(tmp_path / "project")) for path in tmp_path.glob("project/**/*") if path.is_file()}
    assert files == set(theirs)


@pytest.mark.parametrize("words", [[], ["--help"], ["-k", "a or b", "--", "-x"], ["--he", "", "run"]])
def test_options_reach_pytest_untouched(monkeypatch, words):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(os, "execve", lambda _, command, environment: sys.exit(command))
    with pytest.raises(SystemExit) as replaced:
        cli.main(["run", *words])
    command = replaced.value.code
    assert command[command.index("pytest") + 4 :] == words


def test_a_path_is_taken_from_the_suite_or_from_the_current_folder(tmp_path):
    module = bundled.ROOT / "tests" / "test_attention.py"
    write(tmp_path, {"tests/test_attention.py": ""})
    for path in ("tests/test_attention.py", os.path.relpath(module, tmp_path), module):
        assert locate(f"{path}::test_strict[a/b::c]", tmp_path) == f"{module}::test_strict[a/b::c]"


@pytest.mark.parametrize("path", ["tests/test_mine.py", "tests/test_missing.py"])
def test_a_path_outside_the_suite_is_refused(tmp_path, path):
    write(tmp_path, {"tests/test_mine.py": ""})
    with pytest.raises(pytest.UsageError, match="is not in the bundled suite"):
        locate(path, tmp_path)


@pytest.fixture
def project(tmp_path):
    """Its one test passes only if pytest found its settings. It isn't a suite until it has a table."""
    test = "def check_it(pytestconfig):\n    assert pytestconfig.option.tolerances or pytestconfig.option.save_run"
    files = {"conftest.py": STAND_IN_PLUGIN, "pytest.ini": "[pytest]\npython_functions = check_", "test_it.py": test}
    write(tmp_path / "project", files)
    write(tmp_path, {"elsewhere/file": ""})
    return tmp_path / "project"


@pytest.mark.parametrize("option", ["--tolerances", "--save-run"])
def test_an_existing_file_elsewhere_is_not_taken_for_a_test_path(project, option):
    write(project, {"tolerances.toml": ""})
    done = run_pytest("-p", "kernelgate.file_options", option, "../elsewhere/file", cwd=project)
    assert (done.returncode, done.stdout.count("test session starts")) == (0, 1), done.stdout


def test_another_project_is_left_to_pytest(project):
    done = run_pytest("-p", "kernelgate.file_options", "--tolerances", "../elsewhere/file", cwd=project)
    assert "unrecognized arguments: --tolerances" in done.stdout
