"""Which loaded files put a change in doubt, and which figures show a looser judge."""

import time
from pathlib import Path

import pytest

from kernelgate.gate import loosening, provenance
from kernelgate.gate.checking import Seen
from kernelgate.isolation.trees import Tree
from kernelgate.records import Measure, Record

FILES = ["python/ops/__init__.py", "python/ops/triton/__init__.py", "space/flat/core.py", "tools/json.py", "lone.py"]
SITE = Path("/usr/lib/site-packages")


@pytest.fixture
def tree(tmp_path):
    for name in [*FILES, "setup.py"]:
        (tmp_path / "head" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "head" / name).write_text("CUDAExtension('ops_cuda')")
    return Tree(tmp_path / "head", tmp_path / "head", tmp_path / "user")


@pytest.mark.parametrize(
    ("module", "file", "changed", "doubted"),
    [
        ("ops", "ops/__init__.py", "python/ops/lazy.py", True),
        ("ops", "ops/__init__.py", "csrc/op.cu", True),
        ("ops", "ops/__init__.py", "lone.py", False),
        ("flat.core", "flat/core.py", "space/flat/core.py", True),
        ("lone", "lone.py", "lone.py", True),
        ("ops_cuda", "ops_cuda.cpython-312.so", "csrc/op.cu", True),
        ("ops_cuda", "ops_cuda.cpython-312.so", "lone.py", False),
        ("_cffi_backend", "_cffi_backend.cpython-312.so", "csrc/op.cu", False),
        ("triton", "triton/__init__.py", "python/ops/triton/__init__.py", False),
        ("json", "json.py", "tools/json.py", False),
    ],
)
def test_a_module_from_elsewhere_matters_if_the_change_goes_into_it(tree, module, file, changed, doubted):
    seen = Seen(frozenset([(module, SITE / file)]))
    assert any(provenance.doubts(tree, seen, [Path(changed)], time.time())) == doubted


@pytest.mark.parametrize(("folder", "doubted"), [("shared", True), ("user", True), ("head.private", False)])
def test_a_library_that_both_trees_would_find_is_doubted(tree, tmp_path, folder, doubted):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "op.so").touch()
    seen = Seen(libraries=frozenset([tmp_path / folder / "op.so"]))
    assert any(provenance.doubts(tree, seen, [Path("csrc/op.cu")], time.time())) == doubted


def run_of(*errors, limit=0.6):
    return [
        Record(f"t{number}", "k", "strict", "triton", "bfloat16", measures=[Measure("out", "rms", error, limit)])
        for number, error in enumerate(errors)
    ]


@pytest.mark.parametrize(
    ("after", "looser"),
    [((0.3, 0.3, 0.3), False), ((0.33, 0.3, 0.26), False), ((0.27, 0.27, 0.27), True), ((0.3, 0.3, 0.001), True)],
)
def test_errors_that_shrink_under_the_same_kernel_are_a_looser_judge(after, looser):
    assert any(loosening.shrunken_errors("k", run_of(0.3, 0.3, 0.3), run_of(*after))) == looser


def test_a_limit_counts_as_it_was_applied():
    assert any(loosening.limits("k", run_of(0), run_of(0, limit=0.7)))
    assert not any(loosening.limits("k", run_of(0), run_of(0, limit=0.5)))
