"""Where no bytecode may be written, a run shares its own, and leaves nothing behind."""

import os
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

from .running import ROOT

PROGRAM = """
import importlib.util, os, subprocess, sys, time
from kernelgate.plugin import bytecode
with bytecode.shared(ahead="early"):
    import torch
    child = "import os, torch; print(torch.__cached__, os.path.exists(torch.__cached__))"
    subprocess.run([sys.executable, "-c", child], check=True)
    deadline = time.monotonic() + 60
    while sys.pycache_prefix and not os.path.exists(importlib.util.find_spec("early").cached):
        assert time.monotonic() < deadline
        time.sleep(0.05)
import later
"""


@pytest.mark.parametrize("installed_with_bytecode", [False, True])
def test_a_child_finds_the_bytecode_and_the_packages_stay_as_they_were(tmp_path, installed_with_bytecode):
    for name in ("torch.py", "early.py", "later.py"):
        (tmp_path / name).touch()
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPYCACHEPREFIX"}
    if installed_with_bytecode:
        py_compile.compile(tmp_path / "torch.py", tmp_path / f"__pycache__/torch.{sys.implementation.cache_tag}.pyc")
    before = set(tmp_path.rglob("*"))
    environment = inherited | {"PYTHONDONTWRITEBYTECODE": "1", "PYTHONPATH": f"{tmp_path}:{ROOT}"}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    cached, existed = printed.rsplit(maxsplit=1)
    assert existed == "True"
    assert Path(cached).is_relative_to(tmp_path) == Path(cached).exists() == installed_with_bytecode
    assert set(tmp_path.rglob("*")) == before
