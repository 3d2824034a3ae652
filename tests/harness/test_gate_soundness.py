"""Everyday repositories in which the gate could pass a wrong kernel, or fail a right one."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from kernelgate.isolation import janitor

from ._gated import ROWS, Repository, found, gate
from .running import eventually

ON_A_CPU = ("--base=HEAD", "--device=cpu")
MAGNITUDE = """
from kernelgate import Expected

def expected(query):
    out, dx = query.args["x"] * 2, query.grads["out"] * 2
    return {"out": Expected(out, out.abs()), "dx": Expected(dx, dx.abs())}
"""
DOMAIN = 'domain=Domain({"n": Size(1, 5000)}, where=lambda n: n != 13), benchmarks='


def topics(report, kernel, status="failed"):
    return {(topic, summary) for topic, _, summary in found(report, kernel, status)}


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    """One change that weakens the judge of each kernel in another way, in a suite that moves."""
    folder = tmp_path_factory.mktemp("unseen")
    names = ("magnified", "retabled", "bent", "narrowed", "filtered", "waived", "regressed", "pathed")
    repository = Repository.create(folder / "us\u00e9r dir", *names, folder="gpu")
    repository.write("references/magnified.py", MAGNITUDE, "a")
    repository.edit("tests/test_magnified.py", "benchmarks=", "expected=references.expected, benchmarks=")
    repository.write("bent_formula.py", "def twice(x):\n    return x * 2\n")
    repository.write("references/bent.py", "from bent_formula import twice as bent\n")
    for name in ("narrowed", "filtered"):
        repository.edit(f"tests/test_{name}.py", "benchmarks=", DOMAIN)
        repository.edit(f"tests/test_{name}.py", "SPEC =", "from kernelgate import Domain, Size\nSPEC =")
    repository.edit("tests/test_pathed.py", "dict(n=4001)", "dict(n=4001, file=__file__)")
    repository.edit("tests/test_pathed.py", "draw, n:", "draw, n, **_:")
    shutil.copy(repository.root / "tolerances.toml", repository.root / "h100.toml")
    repository.edit("pytest.ini", "addopts =", "addopts = --ff -x --tolerances=h100.toml")
    uses = "import torch\nfrom kernelgate.kernels.regressed import regressed\n"
    repository.write(
        "tests/test_issues.py", f"{uses}def test_own_12():\n    assert regressed(torch.ones(7)).sum() == 14"
    )
    repository.write("tests/test_needs_more.py", f"{uses}def test_own_network():\n    assert not 'connected'")
    repository.write("../lib/sizes.py", "TILE = 64\n")
    repository.write("../lib/sizes_test.py", "from sizes import TILE\ndef test_tile():\n    assert TILE == 64\n")
    repository.commit()

    (repository.top / "libs").mkdir()
    repository.git("mv", "gpu", "libs/gpu")
    repository = Repository(repository.top, repository.top / "libs/gpu")
    repository.edit("references/magnified.py", "out.abs()", "out.abs() * 1000")
    repository.edit("h100.toml", ROWS.format(name="retabled"), ROWS.format(name="retabled").replace("4.0", "400"))
    repository.edit("kernels/bent.py", "x * 2", "x * 3")
    repository.edit("bent_formula.py", "x * 2", "x * 3")
    repository.edit("tests/test_narrowed.py", "5000", "4999")
    repository.edit("tests/test_filtered.py", "n != 13", "n % 2 == 0")
    repository.edit("tests/test_waived.py", "benchmarks=", "waives={'cuda_graph': '::error::it waits'}, benchmarks=")
    repository.edit("kernels/regressed.py", "x * 2", "x * 2 if len(x) > 8 else x")
    repository.write("../../lib/sizes.py", "TILE = 32\n")
    return gate(repository.root, folder / "out", *ON_A_CPU)[1]


@pytest.mark.parametrize(
    ("kernel", "topic", "words"),
    [
        ("magnified", "tolerances", "allows up to 1e+03 times as much error"),
        ("retabled", "tolerances", "strict.max was loosened from 4 to 400"),
        ("bent", "base's checks", "the reference or the inputs changed"),
        ("narrowed", "coverage", "n can no longer be 5000"),
        ("filtered", "coverage", "it no longer holds n="),
        ("waived", "coverage", "newly waived: ::error::it waits"),
    ],
)
def test_a_judge_that_changed_unseen_fails(unseen, kernel, topic, words):
    failures = topics(unseen, kernel)
    assert failures
    assert all(found_topic == topic and words in summary for found_topic, summary in failures), failures


def test_a_move_a_path_among_the_params_and_options_in_addopts_are_no_fault(unseen):
    assert not topics(unseen, "pathed") | topics(unseen, "pathed", "not judged")
    assert ("base's checks", "2 of 2 tests passed") in topics(unseen, "pathed", "passed")


def test_other_tests_fail_the_change_unless_base_fails_them_too(unseen):
    failed = {test for topic, test, _ in found(unseen, "", "failed") if topic == "checks"}
    assert failed == {"tests/test_issues.py::test_own_12", "lib/sizes_test.py::test_tile"}
    assert "tests/test_needs_more.py::test_own_network" in [test for _, test, _ in found(unseen, "", "not judged")]


def test_a_package_that_came_from_an_install_gives_no_verdict(tmp_path, monkeypatch):
    repository = Repository.create(tmp_path / "user", "double")
    repository.write("python/myops/__init__.py", "def scale(x):\n    return x * 2\n")
    repository.write("kernels/double.py", "import myops\n\ndef double(x):\n    return myops.scale(x)\n")
    repository.commit()
    shutil.copytree(repository.root / "python", tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    repository.edit("python/myops/__init__.py", "x * 2", "x * 3")
    done, _ = gate(repository.root, tmp_path / "out", *ON_A_CPU)
    assert done.returncode == 2
    assert f"myops was imported from {tmp_path}/site/myops/__init__.py" in done.stdout


def test_each_tree_has_its_own_builds_wherever_they_go_by_name(tmp_path, monkeypatch):
    repository = Repository.create(tmp_path / "user", "double")
    built_once = """
import os, pathlib, tempfile
source = pathlib.Path(__file__).with_name("factor.txt").read_text()
folders = [os.environ["TORCH_EXTENSIONS_DIR"], tempfile.gettempdir(), pathlib.Path.home() / ".cache"]
builds = [pathlib.Path(folder, "kernelgate-test-build") for folder in folders]
for build in builds:
    if not build.exists():
        build.write_text(source)

def double(x):
    return x * min(float(build.read_text() or source) for build in builds)
"""
    repository.write("kernels/double.py", built_once)
    repository.write("kernels/factor.txt", "2")
    repository.commit()
    for name in ("TORCH_EXTENSIONS_DIR", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "kernelgate-test-build").write_text("2")
    repository.write("kernels/factor.txt", "3")
    done, _ = gate(repository.root, tmp_path / "out", *ON_A_CPU)
    assert done.returncode == 1
    assert "base fails it too" not in done.stdout


def test_a_bumped_submodule_that_is_not_checked_out_gives_no_verdict(tmp_path):
    repository = Repository.create(tmp_path / "user", "double")
    for digit in "12":
        (repository.root / "ops").mkdir(exist_ok=True)
        repository.git("update-index", "--add", "--cacheinfo", f"160000,{digit * 40},ops")
        repository.git("commit", "--message=Bump")
    done, _ = gate(repository.root, tmp_path / "out", "--base=HEAD^", "--device=cpu")
    assert done.returncode == 2
    assert "the submodule ops changed, but isn't checked out" in done.stdout


@pytest.mark.parametrize("name", ["base.json", "head.log", "gate.md", "gate.json", "gate.xml"])
def test_output_replaces_no_file_of_the_users(tmp_path, name):
    repository = Repository.create(tmp_path / "user", "double")
    (tmp_path / name).write_text(json.dumps({"format": "kernelgate-run", "mine": 1}))
    before = (tmp_path / name).read_bytes()
    command = [sys.executable, "-m", "kernelgate", "gate", "--base=mian", f"--output={tmp_path}"]
    done = subprocess.run(command, cwd=repository.root, capture_output=True, text=True, check=False)
    assert (done.returncode, (tmp_path / name).read_bytes()) == (2, before)
    assert f"holds {name}, which no gate wrote" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_a_closed_terminal_leaves_no_process_and_no_copy(tmp_path, number):
    repository = Repository.create(tmp_path / "user", "double")
    waits = f"import os, time\nopen({str(tmp_path / 'pids')!r}, 'a').write(f'{{os.getpid()}} ')\ntime.sleep(100)\n"
    repository.write("kernels/double.py", waits, "a")
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "kernelgate", "gate", *ON_A_CPU]
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}

    # Under nohup the gate would rightly ignore the signal.
    hear_hangups = ["env", "--default-signal=HUP"]
    with subprocess.Popen([*hear_hangups, *command], cwd=repository.root, env=environment) as process:
        assert eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text(), 90)
        process.send_signal(number)
        assert eventually(lambda: process.poll() is not None, 90)
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert eventually(
        lambda: not pids & dict(janitor._running()).keys() and not list((tmp_path / "tmp").glob("kernelgate-*")), 90
    )
