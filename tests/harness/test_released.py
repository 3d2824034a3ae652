"""The public API, and a table from before some kernels existed."""

import re
import subprocess
import sys

import pytest

import kernelgate
from kernelgate import cli, suite
from kernelgate.errors import SetupError

from .running import ROOT, run_pytest


def test_importing_the_package_loads_no_library_until_a_name_needs_it():
    code = "import sys, kernelgate.file_options; assert 'torch' not in sys.modules; from kernelgate import *; Spec"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'triton' not in sys.modules"], check=True)


def test_the_manual_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in kernelgate.__all__ if f"`{name}" not in page or not hasattr(kernelgate, name)] == []


def test_the_version_comes_with_what_a_bug_report_needs(capsys):
    with pytest.raises(SystemExit) as exited:
        cli.main(["--version"])
    first, *rest = capsys.readouterr().out.splitlines()
    assert (exited.value.code, first) == (0, f"kernelgate {kernelgate.__version__}")
    assert {"python", "torch", "triton", "pytest", "CUDA"} <= {line.partition(":")[0] for line in rest}


def test_a_table_from_before_the_sparse_kernels_leaves_them_out_and_says_so(tmp_path, context):
    assert list(suite.load(ROOT).specs) == context.suite.kernels
    newer = ["select_blocks", "selected_attention", "sol_attention"]
    table = tmp_path / "old.toml"
    rows = re.split(r"^(?=\[)", (ROOT / "tolerances.toml").read_text(), flags=re.MULTILINE)
    table.write_text("".join(row for row in rows if not row[1:].startswith(tuple(newer))))
    process = run_pytest("-n0", "--collect-only", f"--tolerances={table}")
    assert process.returncode == 0, process.stdout
    assert sorted(set(re.findall(r"^(\w+) wasn't tested: the table has no row", process.stdout, re.MULTILINE))) == newer
    assert "test_sol_prepare.py" in process.stdout
    assert "test_sol_attention.py" not in process.stdout
    assert list(suite.load(ROOT, table, ["attention"]).specs) == ["attention"]
    with pytest.raises(SetupError, match="the kernel 'sol_attention' has no row"):
        suite.load(ROOT, table, ["sol_attention"])
