"""The files that judge a kernel, as against those that make it up, and the tree that crosses the two."""

import filecmp
import shutil
from pathlib import Path

from kernelgate.isolation import trees
from kernelgate.isolation.trees import Tree
from kernelgate.suite import tolerances

_IN_THE_SUITE = (tolerances.FILE_NAME, "tests", "references")
PYTEST_READS = ("conftest.py", "pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml",
                "setup.cfg", "tox.ini")  # fmt: skip


def places(tree: Tree) -> list[Path]:
    """Relative to the top. kernelgate/ is there in a repository that holds the checks themselves."""
    suite = tree.root.relative_to(tree.top)
    shared = [folder / name for folder in (suite, *suite.parents) for name in (*PYTEST_READS, "kernelgate")]
    return [*(suite / name for name in _IN_THE_SUITE), *shared]


def is_judge(tree: Tree, path: Path) -> bool:
    return any(path.is_relative_to(place) for place in places(tree))


def changed_files(base: Tree, head: Tree) -> list[Path]:
    """Added, removed or different, relative to the top."""
    paths = {path.relative_to(tree.top) for tree in (base, head) for path in trees.files(tree.top)}
    return sorted(path for path in paths if not _same(base.top / path, head.top / path))


def crossed(base: Tree, head: Tree, destination: Path) -> Tree:
    """Head's kernels before base's judge."""
    tree = head.copy(destination)
    for place in places(tree):
        target = tree.top / place
        if target.parent == tree.root:
            source = base.root / place.name
        elif base.top / place.parent != base.root:
            source = base.top / place
        else:
            # The suite has moved down from here, and its settings with it.
            continue
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True)
        elif source.is_symlink() or source.exists():
            shutil.copy2(source, target, follow_symlinks=False)
    return tree


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)
