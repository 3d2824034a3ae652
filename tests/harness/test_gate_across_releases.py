"""The workflows run base's gate on head's tree, so each release's gate must judge the other's code."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from kernelgate.errors import SetupError
from kernelgate.isolation import git, trees

from ._gated import Repository, found
from .running import ROOT

FIRST_RELEASE = "5dbbe74"


@pytest.fixture(scope="module")
def change(tmp_path_factory):
    """A repository that holds kernelgate itself, and moves from the first release to this one."""
    folder = tmp_path_factory.mktemp("releases")
    try:
        git.export(ROOT, git.resolve(ROOT, FIRST_RELEASE), folder / "first")
    except SetupError as error:
        pytest.skip(f"the first release isn't at hand: {error}")
    repository = Repository.create(folder / "user", "double")
    for source in (folder / "first", trees.copy_working_tree(ROOT, folder / "now").top):
        repository.commit()
        shutil.rmtree(repository.top / "kernelgate", ignore_errors=True)
        shutil.copytree(source / "kernelgate", repository.top / "kernelgate", symlinks=True)
        for name in ("kernels", "references"):
            shutil.copy(source / name / "_helpers.py", repository.top / name)
    repository.edit("kernels/double.py", "x * 2", "x + x")
    return repository, folder


@pytest.mark.parametrize("release", ["first", "now"])
def test_either_gate_judges_the_move_from_the_first_release(change, release):
    repository, folder = change
    command = [
        sys.executable,
        "-P",
        "-m",
        "kernelgate",
        "gate",
        "--base=HEAD",
        "--device=cpu",
        f"--output={folder}/out",
    ]
    environment = os.environ | {"PYTHONPATH": str(folder / release)}
    done = subprocess.run(command, cwd=repository.root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((folder / "out/gate.json").read_text())
    assert [topic for topic, *_ in found(report, "double", "passed")] == ["checks", "base's checks", "memory"]
