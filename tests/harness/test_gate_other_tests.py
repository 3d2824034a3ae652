"""The gate never passes where `pytest` fails, by whatever route the change gets there."""

import pytest

from kernelgate.gate import pytest_runs
from kernelgate.isolation import trees

from ._gated import Repository, found, gate

ON_A_CPU = ("--base=HEAD", "--device=cpu", "--workers=1")
TESTS = {
    "script": "subprocess.run([sys.executable, 'tools/worker.py'], check=True)",
    "executable": "subprocess.run('tools/run.sh', check=True)",
    "data": "assert pathlib.Path('sizes.json').read_text() == '64'",
    "dynamic_import": "assert importlib.import_module('lay' + 'er').WIDTH == 65",
    "deleted_file": "assert pathlib.Path('docs/logo.svg').exists()",
    "generated_file": "assert pytest.importorskip('mylib').TILE == 64",
    "plugin": "assert request.getfixturevalue('answer') == 42",
    "setting": "import unpackaged",
}


def failed(report, status="failed"):
    findings = (each for each in report["findings"] if (each["status"], each["topic"]) == (status, "checks"))
    return {each["subject"].rpartition("::")[2] for each in findings}


@pytest.fixture
def repository(tmp_path):
    return Repository.create(tmp_path / "user", "double")


@pytest.fixture(scope="module")
def many_routes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    repository = Repository.create(folder / "user", "double", "hidden")
    tests = "".join(f"def test_own_{name}(request):\n    {body}\n" for name, body in TESTS.items())
    files = {
        "tests/test_routes.py": f"import importlib, pathlib, subprocess, sys, pytest\n{tests}",
        "tests/test_repository.py": "import os\ndef test_own_git():\n    assert os.path.exists('.git')\n",
        "tests/test_mended.py": "def test_own_mended():\n    assert False\n",
        "tests/test_optional.py": "import pytest\ndef test_own_optional():\n    pytest.skip('no network')\n",
        "tools/worker.py": "assert 1\n",
        "tools/run.sh": "#!/bin/sh\n",
        "sizes.json": "64",
        "layer.py": "WIDTH = 65\n",
        "docs/logo.svg": "",
        ".gitignore": "_version.py\n",
        "mylib/_version.py": "version = '1.0'\n",
        "mylib/__init__.py": "from ._version import version\nTILE = 64\n",
        "answers.py": "import pytest\n@pytest.fixture\ndef answer():\n    return 42\n",
        "conftest.py": 'pytest_plugins = ["kernelgate.plugin", "answers"]\n',
        "src/unpackaged.py": "",
    }
    for name, text in files.items():
        repository.write(name, text)
    repository.write("pytest.ini", "pythonpath = src\n", "a")
    (repository.root / "tools/run.sh").chmod(0o755)
    repository.commit()
    edits = {
        "tools/worker.py": "1",
        "sizes.json": "64",
        "layer.py": "65",
        "mylib/__init__.py": "64",
        "answers.py": "42",
    }
    for name, number in edits.items():
        repository.edit(name, number, "0")
    repository.edit("pytest.ini", "pythonpath = src", "")
    repository.edit("pytest.ini", "addopts =", "addopts = --ignore=tests/test_hidden.py")
    repository.edit("tests/test_mended.py", "False", "True")
    (repository.root / "tools/run.sh").chmod(0o644)
    (repository.root / "docs/logo.svg").unlink()
    return gate(repository.root, folder / "out", *ON_A_CPU)[1]


def test_every_test_that_the_change_breaks_fails(many_routes):
    assert failed(many_routes) == {f"test_own_{name}" for name in TESTS}


def test_a_test_that_cannot_run_in_a_copy_blocks_and_one_that_head_mends_does_not(many_routes):
    assert [subject for _, subject, _ in found(many_routes, "", "not judged")] == [
        "tests/test_repository.py::test_own_git"
    ]


def test_a_skipped_test_is_named(many_routes):
    assert ("checks", "1 skipped", "Skipped: no network") in found(many_routes, "", "not measured")


def test_a_kernel_that_pytest_now_passes_over_is_lost_coverage(many_routes):
    assert [each["detail"] for each in many_routes["findings"] if each["topic"] == "coverage"] == [
        "tests/test_hidden.py"
    ]


def test_a_document_that_a_kernels_test_reads_fails_it_even_without_a_gpu(repository, tmp_path, monkeypatch):
    monkeypatch.delenv("KERNELGATE_DEVICE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    repository.write("README.md", "Doubles.")
    repository.write("tests/test_double.py", "def test_own():\n    assert 'Doubles' in open('README.md').read()\n", "a")
    repository.commit()
    repository.write("README.md", "Triples.")
    done, report = gate(repository.root, tmp_path / "out", "--base=HEAD")
    assert (done.returncode, report["kernels"], failed(report)) == (1, {}, {"test_own"})


def test_state_that_another_test_leaves_fails_the_kernels_test_that_it_breaks(repository, tmp_path):
    repository.write(
        "tests/test_double.py", "import os\ndef test_own_clean():\n    assert 'X' not in os.environ\n", "a"
    )
    repository.commit()
    repository.write("tests/test_careless.py", "import os\ndef test_own():\n    os.environ['X'] = '1'\n")
    done, report = gate(repository.root, tmp_path / "out", *ON_A_CPU)
    assert (done.returncode, failed(report)) == (1, {"test_own_clean"})


def test_a_crash_and_a_hang_in_a_forked_child_each_fail_their_test(repository, tmp_path):
    tests = """
import multiprocessing, os, time
def test_own_crash():
    open("crash.txt").read() and os._exit(0)
def test_own_hang():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[int(open("pause.txt").read())])
    child.start()
    child.join()
"""
    repository = Repository.create(tmp_path / "deep", "double", folder="gpu")
    for project in ("crashing", "hanging"):
        repository.write(f"../{project}/test_it.py", tests)
        repository.write(
            f"../{project}/conftest.py", "def pytest_addoption(parser): parser.addoption('--hang-timeout')"
        )
        repository.write(f"../{project}/pytest.ini", "[pytest]\naddopts = --hang-timeout=3\n")
        repository.write(f"../{project}/crash.txt", "")
        repository.write(f"../{project}/pause.txt", "0")
    repository.write("../unrunnable/test_it.py", "import absent")
    repository.commit()
    repository.write("../crashing/crash.txt", "yes")
    repository.write("../hanging/pause.txt", "1000")
    done, report = gate(repository.root, tmp_path / "out", *ON_A_CPU, "--skip-tests=../unrunnable")
    subjects = {subject for _, subject, _ in found(report, "", "failed")}
    assert subjects - {"crashing/", "hanging/"} == {f"{n}ing/test_it.py::test_own_{n}" for n in ("crash", "hang")}
    assert "hang: test_it.py::test_own_hang had no result after 3 s" in done.stdout
    assert not found(report, "", "not judged")
    assert ("checks", "unrunnable", "left out by --skip-tests") in found(report, "", "not measured")


@pytest.mark.parametrize(
    ("suite", "settings", "projects"),
    [
        (".", ["vendor/pytest.ini", "tests/fixture/tolerances.toml"], ["."]),
        ("gpu", ["app/tox.ini", "app/inner/pytest.ini", "other/tolerances.toml"], ["gpu", ".", "app", "other"]),
        ("gpu", ["pyproject.toml", "app/tox.ini"], ["gpu", "."]),
    ],
)
def test_pytest_starts_in_the_suite_the_top_and_each_outermost_project(tmp_path, suite, settings, projects):
    repository = Repository.create(tmp_path / "user", "double", folder=suite)
    for name in settings:
        Repository(repository.top, repository.top).write(name, "[pytest]")
    for name, text in {".gitignore": "dist/", "dist/pytest.ini": ""}.items():
        Repository(repository.top, repository.top).write(name, text)
    trees.add_ignored_files(tree := trees.copy_working_tree(repository.root, tmp_path / "copy"))
    assert [str(path.relative_to(tree.top)) for path in pytest_runs.projects(tree)] == projects
