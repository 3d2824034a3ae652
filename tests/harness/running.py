"""Runs the suite on an implementation: one check in this process, or pytest in a process of its own."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from kernelgate.checks import Subject, all_checks
from kernelgate.records import Record, Run
from kernelgate.spec import Impl
from kernelgate.suite import implementations
from kernelgate.suite.tolerances import Row
from kernelgate.trial import Trial

ROOT = Path(__file__).resolve().parents[2]


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def plant(folder, edits):
    """FILE:FUNCTION of `small_attention` with each text replaced, which must occur exactly once."""
    source = Path(__file__).with_name("small_attention.py").read_text()
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "planted.py").write_text(source)
    return f"{folder / 'planted.py'}:attention"


def trial_of(context, kernel, request, dtype="bfloat16"):
    spec = context.suite.specs[kernel]
    record = Record("", kernel, "", dtype=dtype)
    impl = implementations.load(spec, request)
    return Trial(spec, impl, getattr(torch, dtype), context.device, context.suite.rows(kernel)[dtype], 0, record)


def trial_for(context, spec, function, **declared):
    """A trial of an outside function in bfloat16, for a spec that belongs to no suite."""
    impl = implementations.Implementation(Impl("mine", lambda: function, **declared), function, own=False)
    row = Row({"rms": 0.6, "max": 4.0, "bias": 0.1, "atol": 0.08, "rtol": 0.08}, {})
    return Trial(spec, impl, torch.bfloat16, context.device, row, 0, Record("", spec.name, ""))


def run_check(trial, pattern, context=None):
    """Runs the first of the suite's tests for this implementation whose `check[variant]` matches."""
    subject = Subject(trial.spec, trial.impl, trial.dtype, first_dtype=trial.dtype == torch.bfloat16)
    for check in all_checks():
        for variant in check.variants(subject):
            if re.match(pattern, f"{check.name}[{variant.id}]") and not variant.case.gpu_only:
                return check.run(trial, variant, context)
    raise LookupError(f"the suite has no test like {pattern}")


def run_pytest(*arguments, environment=None, cwd=ROOT):
    """The finished process, with all that it printed in `stdout`."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST_", "TRITON_INT"))}
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", *map(str, arguments)],
        cwd=cwd,
        env=inherited | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=600,
    )


def saved_run(folder, *arguments, **settings):
    """The finished process, and the run that it saved."""
    process = run_pytest(*arguments, f"--save-run={folder / 'run.json'}", **settings)
    assert (folder / "run.json").exists(), process.stdout
    return process, Run.load(folder / "run.json")
