"""Which loaded files put a change in doubt, and which figures show a looser judge."""

import time
from pathlib import Path

import pytest

from kernelgate.gate import provenance, weakening
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.isolation import trees
from kernelgate.isolation.trees import Tree
from kernelgate.records import Measure, Record

from ._gated import Repository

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
    seen = PytestRun(modules=frozenset([(module, SITE / file)]))
    assert any(provenance.doubts(tree, seen, [Path(changed)], time.time(), True)) == doubted


@pytest.mark.parametrize(("folder", "doubted"), [("shared", True), ("user", True), ("head.private", False)])
def test_a_library_that_both_trees_would_find_is_doubted(tree, tmp_path, folder, doubted):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "op.so").touch()
    seen = PytestRun(libraries=frozenset([tmp_path / folder / "op.so"]))
    assert any(provenance.doubts(tree, seen, [Path("csrc/op.cu")], time.time(), True)) == doubted


@pytest.mark.parametrize(
    ("ignored", "text", "changed", "doubted"),
    [
        ("_version.py", "version = 1", "generate.py", False),
        ("_made.py", "def tile(): pass", "generate.py", True),
        ("_made.py", "def tile(): pass", "kernels/double.py", False),
        ("_C.so", "", "op.cu", True),
        ("_C.so", "", "kernels/double.py", False),
    ],
)
def test_ignored_code_is_doubted_if_the_change_may_go_into_it(tmp_path, ignored, text, changed, doubted):
    repository = Repository.create(tmp_path / "user", "double")
    repository.write(".gitignore", ignored)
    repository.write(ignored, text)
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    trees.add_ignored_files(tree)
    modules = frozenset([("ignored", tree.top / ignored), ("double", tree.top / "kernels/double.py")])
    seen = PytestRun(modules=modules, libraries=frozenset(tree.top.glob("*.so")))
    assert any(provenance.doubts(tree, seen, [Path(changed)], time.time(), True)) == doubted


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
    assert any(weakening.in_errors("k", run_of(0.3, 0.3, 0.3), run_of(*after))) == looser


@pytest.mark.parametrize(("error", "looser"), [(0.24, False), (0.2, True)])
def test_other_random_inputs_explain_a_small_change_in_the_errors(error, looser):
    before, after = run_of(0.3), run_of(error)
    before[0].references, after[0].references = {"out": {"pattern": 0.1}}, {"out": {"pattern": 0.7}}
    assert any(weakening.in_errors("k", before, after)) == looser


def test_a_limit_counts_as_it_was_applied():
    assert any(weakening.in_limits("k", run_of(0), run_of(0, limit=0.7)))
    assert not any(weakening.in_limits("k", run_of(0), run_of(0, limit=0.5)))
