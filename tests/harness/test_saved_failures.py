"""`--save-failures` writes a script that shows the fault with torch alone, and that passes once the fault is mended."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from .running import run_pytest, saved_run

KERNEL = """
import os
import torch

BROKEN = os.environ.get("MENDED") is None
seen = {}

def window(queries, keys, values, window=17, scale=None):
    before, after = (window, window) if isinstance(window, int) else window
    if BROKEN and FAULT == "cache":
        scale = seen.setdefault(queries.shape, scale)
    if BROKEN and FAULT == "strides" and values.stride(2) == 0:
        values = values * 1.25
    if BROKEN and FAULT == "raises" and not torch.is_grad_enabled():
        raise ZeroDivisionError("only in inference")
    dtype = queries.dtype
    with torch.autocast(queries.device.type, enabled=False):
        q, k, v = (x.double().transpose(1, 2) for x in (queries, keys, values))
        if BROKEN and FAULT == "gradient":
            k = k + 0.1 * (k - k.detach())
        if BROKEN and FAULT == "rms":
            v = v * 1.003
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        at = torch.arange(q.shape[2], device=q.device)
        mask = (at - at[:, None] >= -before) & (at - at[:, None] <= after)
        scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
        out = (scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v).transpose(1, 2)
    if BROKEN and FAULT == "nan":
        out = out + 0 * out.sum(0)
    return out.to(torch.get_default_dtype() if BROKEN and FAULT == "dtype" else dtype)
"""

TESTS = {
    "cache": ("test_changed_option and bfloat16", "out: .* wrong"),
    "strides": ("test_layout and v-broadcast_2 and bfloat16", "out: .* wrong"),
    "raises": ("test_inference and no_grad and bfloat16", "ZeroDivisionError: only in inference"),
    "gradient": ("test_search and draws0 and bfloat16", "dk: .* wrong"),
    "rms": ("test_two_calls and bfloat16", "out: the error's (rms|bias) is"),
    "nan": ("test_nan_stays and batch and bfloat16", "out: .* it is nan"),
    "dtype": ("test_default_dtype and float16 and not bfloat16", "AssertionError.*'out'"),
}
# Runs a script twice in one process, in which neither kernelgate nor pytest can be imported.
RUNNER = """
import os, runpy, sys
sys.modules.update(kernelgate=None, pytest=None)
for script in sys.argv[1:]:
    for mended in (False, True):
        os.environ.update({"MENDED": "1"}) if mended else os.environ.pop("MENDED", None)
        for name in [name for name in sys.modules if name.startswith("with ")]:
            del sys.modules[name]
        try:
            runpy.run_path(script)
        except BaseException as error:
            print(f"{type(error).__name__}: {error}")
"""


def test_each_script_shows_its_fault_until_it_is_mended(tmp_path):
    for fault in TESTS:
        (tmp_path / f"with {fault}.py").write_text(f"FAULT = {fault!r}\n{KERNEL}")
    impls = [f"--impl={tmp_path}/with {fault}.py:window" for fault in TESTS]
    chosen = " or ".join(f"({fault}.py and {test})" for fault, (test, _) in TESTS.items())
    process, run = saved_run(tmp_path, "--kernel=sliding_window", *impls, "-k", chosen, f"--save-failures={tmp_path}/a")
    scripts = {}
    for record in run.records:
        if record.outcome == "failed":
            scripts[record.impl.split()[1].partition(".")[0]] = re.search("saved: (.*)", record.message)[1]
    assert set(scripts) == set(TESTS), process.stdout
    shown = subprocess.run([sys.executable, "-c", RUNNER, *scripts.values()], capture_output=True, text=True, cwd="/")
    lines = shown.stdout.splitlines()
    for fault, broken, mended in zip(scripts, lines[::2], lines[1::2], strict=True):
        assert re.search(TESTS[fault][1], broken), (fault, broken)
        assert mended == "The fault does not show.", fault


def test_a_back_end_of_ours_is_called_as_the_suite_calls_it(context, tmp_path):
    table = context.suite.location.table_path.read_text()
    (tmp_path / "tight.toml").write_text(re.sub(r"max = [\d.]+", "max = 0.01", table))
    options = ["--kernel=attention", "--impl=triton", "--dtype=bfloat16", "--case=Sq=3,H=1,D=16", "-ktest_strict"]
    process = run_pytest(*options, f"--tolerances={tmp_path}/tight.toml", f"--save-failures={tmp_path}")
    script = Path(re.search("saved: (.*)", process.stdout)[1])
    shown = subprocess.run([sys.executable, script], capture_output=True, text=True, cwd="/")
    assert re.match(r"out: \d+ wrong", shown.stderr.splitlines()[-1]), shown.stderr
    assert "'backend': 'triton'" in script.read_text()


def test_a_file_in_the_folders_place_is_refused_before_the_run(tmp_path):
    (tmp_path / "notes").write_text("mine")
    process = run_pytest("--kernel=sol_prepare", f"--save-failures={tmp_path}/notes")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Not a directory" in process.stdout
    assert (tmp_path / "notes").read_text() == "mine"
