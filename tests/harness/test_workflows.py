"""GitHub's workflows: whose labels count, and what runs on the GPU."""

import os
import subprocess

import pytest
import yaml

from .running import ROOT

GH = """#!/bin/sh
[ "$*" = "api repos/our/kernels/collaborators/someone/permission --jq .permission" ] || exit 9
echo "$ACCESS"
exit "$STATUS"
"""


def jobs(name):
    return yaml.safe_load((ROOT / ".github/workflows" / name).read_text())["jobs"]


@pytest.mark.parametrize(
    ("label", "access", "status", "counts"),
    [
        ("run-on-gpu", "write", 0, True),
        ("accept-judge-changes", "admin", 0, True),
        ("run-on-gpu", "read", 0, False),
        ("accept-judge-changes", "read", 0, False),
        ("accept-judge-changes", "none", 0, False),
        ("run-on-gpu", "write", 1, False),
        ("bug\nlabel=run-on-gpu", "admin", 0, False),
    ],
)
def test_a_label_counts_only_from_someone_with_write_access(tmp_path, label, access, status, counts):
    (tmp_path / "gh").write_text(GH)
    (tmp_path / "gh").chmod(0o755)
    (output := tmp_path / "output").touch()
    given = {"LABEL": label, "SENDER": "someone", "GITHUB_REPOSITORY": "our/kernels", "GITHUB_OUTPUT": output}
    given |= {"ACCESS": access, "STATUS": str(status), "PATH": f"{tmp_path}:{os.defpath}"}
    (step,) = jobs("label.yml")["check"]["steps"]
    subprocess.run(["bash", "-ec", step["run"]], env=given, check=True)
    assert output.read_text() == f"label={label}\n" * counts


@pytest.mark.parametrize(("name", "job"), [("cpu.yml", "gate"), ("gpu.yml", "measure")])
def test_the_gates_read_no_label_but_the_checked_one(name, job):
    assert "event.label" not in str(jobs(name))
    assert jobs(name)[jobs(name)[job]["needs"]] == {"uses": "./.github/workflows/label.yml"}


def test_the_required_gpu_check_includes_the_machinerys_gpu_tests():
    steps = jobs("gpu.yml")[jobs("gpu.yml")["verdict"]["needs"]]["steps"]
    assert any("tests/harness -m gpu --device cuda" in step.get("run", "") for step in steps)
