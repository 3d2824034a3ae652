"""What a user gets for a wrong option or an unfit machine."""

import os
import re

import pytest
import torch

from kernelgate.errors import SetupError
from kernelgate.runtime import devices
from kernelgate.suite import implementations

from .running import ROOT, run_pytest


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ("fa22", "unknown implementation; the nearest is 'fa2'"),
        ("mine.py", "write mine.py:FUNCTION"),
        ("absent.py:attend", "there is no file absent.py"),
        ("mine.py:atend", "mine.py has no function 'atend'; the nearest is 'attend'"),
        ("broken.py:attend", "broken.py:2: ModuleNotFoundError: No module named 'not_installed'"),
        ("exits.py:attend", "exits.py:1: SystemExit: 3"),
        ("no_such_module:attend", "No module named 'no_such_module'"),
        ("fa2", "needs a GPU"),
    ],
)
def test_an_impl_that_cannot_be_used_is_a_short_error(context, tmp_path, monkeypatch, request_, message):
    (tmp_path / "mine.py").write_text("def attend(): pass")
    (tmp_path / "broken.py").write_text("\nimport not_installed")
    (tmp_path / "exits.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=re.escape(message)):
        implementations.requested([context.suite.specs["sliding_window"]], [request_], on_gpu=False)


def test_an_outside_impl_needs_one_kernel(context):
    with pytest.raises(SetupError, match="needs exactly one --kernel"):
        implementations.requested(list(context.suite.specs.values()), ["mine.py:attend"], on_gpu=False)


@pytest.mark.parametrize(
    ("option", "variable", "present", "outcome"),
    [
        (None, "", False, "cpu"),
        (None, "", True, "present but unusable"),
        ("cpu", "cuda", True, "cpu"),
        ("cuda", "", False, "no usable GPU"),
        (None, "cuda", False, "no usable GPU"),
        (None, "cdua", False, "the nearest is 'cuda'"),
    ],
)
def test_a_broken_gpu_never_falls_back_on_the_cpu(monkeypatch, option, variable, present, outcome):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "nvidia_present", lambda: present)
    monkeypatch.setenv(devices.VARIABLE, variable)
    if outcome == "cpu":
        assert devices.choose(option) == "cpu"
    else:
        with pytest.raises(SetupError, match=outcome):
            devices.choose(option)


def test_workers_spread_over_the_visible_gpus_and_keep_to_one_cache(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TRITON_INTERPRET": "1"})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    assert [devices.activate("cuda", worker).index for worker in range(5)] == [0, 1, 2, 0, 1]
    assert list(os.environ) == ["TRITON_CACHE_DIR"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kernel", "sliding_windw"], "the nearest is 'sliding_window'"),
        (["--benchmark-only", "--device=cpu"], "--benchmark-only needs a GPU"),
        (["-n2", f"--tolerances={ROOT / 'pyproject.toml'}"], "unknown dtype"),
    ],
)
def test_pytest_stops_before_any_test_with_one_line(arguments, message):
    process = run_pytest(*arguments)
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    (line,) = process.stdout.strip().splitlines()
    assert message in line
