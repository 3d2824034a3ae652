"""A tiny suite in a git repository of its own, for the gate to judge."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

KERNEL = """
import torch

def {name}(x):
    return x * 2
"""

SPEC = """
from kernelgate.kernels.{name} import {name}
from kernelgate.references import {name} as references
from kernelgate.spec import Case, Input, Output, Spec

SPEC = Spec(
    kernel={name},
    inputs=[Input("x", ("row",), grad="dx")],
    outputs=[Output("out", ("row",), differentiable=True)],
    make_inputs=lambda draw, n: dict(x=draw.normal(n)),
    cases=[
        Case("small", dict(n=65), probe=True),
        Case("large", dict(n=4001)),
    ],
    reference=references.{name},
    benchmarks=[Case("headline", dict(n=1000))],
)
"""

ROWS = """
[{name}.bfloat16]
strict = {{ rms = 0.6, max = 4.0, bias = 0.1 }}
loose = {{ atol = 0.08, rtol = 0.08 }}
"""


@dataclass(frozen=True)
class Repository:
    top: Path
    root: Path
    """The suite's folder."""

    @classmethod
    def create(cls, top, *kernels, folder="."):
        repository = cls(top, top / folder)
        repository.write("conftest.py", 'pytest_plugins = ["kernelgate.plugin"]\n')
        # The other generic checks would only take time.
        repository.write("pytest.ini", '[pytest]\naddopts = -k "test_strict or test_own"\n')
        repository.write("tests/__init__.py", "")
        repository.write("tolerances.toml", "version = 1\n")
        for name in kernels:
            repository.add_kernel(name)
        repository.git("init", "--initial-branch=main")
        repository.commit()
        return repository

    def git(self, *arguments):
        settings = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *settings, *arguments], cwd=self.top, text=True)

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Step")

    def write(self, name, text, mode="w"):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with (self.root / name).open(mode) as file:
            file.write(text)

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new, 1))

    def add_kernel(self, name):
        self.write(f"kernels/{name}.py", KERNEL.format(name=name))
        self.write(f"references/{name}.py", KERNEL.format(name=name))
        self.write(f"tests/test_{name}.py", SPEC.format(name=name))
        self.write("tolerances.toml", ROWS.format(name=name), "a")

    def snapshot(self):
        """Every byte, git's own included."""
        return {path: path.read_bytes() for path in self.top.rglob("*") if path.is_file()}


def gate(folder, output, *options):
    command = [sys.executable, "-m", "kernelgate", "gate", f"--output={output}", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    report = json.loads((output / "gate.json").read_text())
    assert done.returncode == report["exit_status"], done.stderr
    return done, report


def found(report, kernel, status):
    return [
        (finding["topic"], finding["subject"], finding["summary"])
        for finding in report["findings"]
        if (finding["kernel"], finding["status"]) == (kernel, status)
    ]
