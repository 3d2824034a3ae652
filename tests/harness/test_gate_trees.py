"""Copies of a tree, and the proof that a process imports from one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelgate.isolation import trees

from ._gated import Repository

PROVE = "import mylib; from kernelgate.isolation import trees; print(*trees.prove_imports([mylib.kernel]))"


@pytest.fixture
def repository(tmp_path):
    repository = Repository.create(tmp_path / "user", "double")
    repository.write("python/mylib.py", "def kernel(): pass\n")
    repository.commit()
    return repository


def python(tree, code):
    command = [sys.executable, "-P", "-c", code]
    return subprocess.run(command, cwd=tree.root, env=tree.environment(), capture_output=True, text=True, check=False)


def test_a_copy_has_untracked_files_but_no_ignored_or_deleted_ones(repository, tmp_path):
    for name, text in {".gitignore": "*.log\n", "run.log": "", "kernels/new \u00e9.py": ""}.items():
        repository.write(name, text)
    (repository.root / "kernels/double.py").unlink()
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    assert [path.name for path in tree.root.glob("kernels/*")] == ["new \u00e9.py"]
    assert not (tree.root / "run.log").exists()


def test_ignored_files_are_added_without_builds_and_are_linked_if_large(repository, tmp_path):
    repository.write(".gitignore", "made*\nbuild/\n.cache/\nlarge/\n")
    for name in ("made.py", "kernels/made/table.json", "build/op.so", ".cache/x", "large/weights"):
        repository.write(name, "")
    os.truncate(repository.root / "large/weights", 2**27)
    tree = trees.copy_commit(repository.root, "HEAD", tmp_path / "copy")
    before = set(trees.files(tree.top))
    trees.add_ignored_files(tree)
    added = {str(path.relative_to(tree.top)): path.is_symlink() for path in set(trees.files(tree.top)) - before}
    assert added == {"made.py": False, "kernels/made/table.json": False, "large": True}
    trees.add_ignored_files(tree, builds=True)
    assert (tree.top / "build/op.so").is_file()


def test_a_suite_outside_git_is_copied_without_its_virtual_environment(tmp_path):
    repository = Repository(tmp_path / "user", tmp_path / "user")
    for name in ("tolerances.toml", "env/pyvenv.cfg", ".cache/x", "kernels/__pycache__/x.pyc", "kernels/x.py"):
        repository.write(name, "")
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    assert sorted(path.name for path in tree.top.rglob("*")) == ["kernels", "tolerances.toml", "x.py"]


def test_a_commit_is_copied_whole_whatever_the_index_or_export_rules_say(repository, tmp_path):
    repository.write(".gitattributes", "tests export-ignore\n")
    repository.commit()
    repository.git("rm", "kernels/double.py")
    before = repository.snapshot()
    tree = trees.copy_commit(repository.root, "HEAD", tmp_path / "copy")
    assert (tree.root / "tests/test_double.py").is_file()
    assert (tree.root / "kernels/double.py").is_file()
    assert repository.snapshot() == before


def test_a_nested_repository_is_copied_as_each_side_has_it(repository, tmp_path):
    nested = Repository.create(repository.root / "vendor", "theirs")
    repository.commit()
    nested.write("kernels/theirs.py", "edited")
    base = trees.copy_commit(repository.root, "HEAD", tmp_path / "base")
    head = trees.copy_working_tree(repository.root, tmp_path / "head")
    assert [(tree.root / "vendor/kernels/theirs.py").read_text() == "edited" for tree in (base, head)] == [False, True]


def test_links_into_the_tree_stay_in_the_copy_and_others_lead_where_they_did(repository, tmp_path):
    for name, target in {"relative": "kernels", "absolute": repository.root / "kernels", "outside": "../data"}.items():
        (repository.root / name).symlink_to(target)
    tree = trees.copy_working_tree(repository.root, tmp_path / "deep/copy").copy(tmp_path / "again")
    assert {(tree.root / name).resolve() for name in ("relative", "absolute")} == {tree.root / "kernels"}
    assert (tree.root / "outside").resolve() == tmp_path / "data"


def test_the_copy_is_imported_even_under_an_editable_install(repository, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(repository.root / "python")
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    assert python(tree, PROVE).stdout == "python/mylib.py\n"


def test_a_kernel_from_outside_the_copy_is_refused(repository, tmp_path):
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    done = python(tree, f"import sys; sys.path.insert(0, {str(repository.root / 'python')!r}); {PROVE}")
    assert f"kernel was imported from {repository.root}/python/mylib.py" in done.stderr


def test_a_helper_from_the_original_is_refused_too(repository, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(repository.root / "python")
    repository.write("tools/helper.py", "")
    tree = trees.copy_working_tree(repository.root, tmp_path / "copy")
    done = python(tree, f"import sys; sys.path.append({str(repository.root / 'tools')!r}); import helper; {PROVE}")
    assert "helper was imported from" in done.stderr


def test_a_copy_of_this_repository_supplies_kernelgate_and_its_linked_kernels(tmp_path):
    tree = trees.copy_working_tree(Path(__file__).parents[2], tmp_path / "copy")
    found = python(tree, "import importlib.util as u; print(u.find_spec('kernelgate.kernels.attention').origin)")
    assert Path(found.stdout.strip()).resolve() == tree.top / "kernels/attention.py"
