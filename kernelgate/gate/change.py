"""Copies of base and head, the files that differ in the judge and in the kernels, and the kernels that those reach."""

import filecmp
import importlib.machinery
import os
import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate.messages import PROTOCOL
from kernelgate.isolation import git, trees
from kernelgate.isolation.imports import Imports
from kernelgate.isolation.trees import Tree
from kernelgate.suite import kernel_modules, tolerances

PYTEST_SETTINGS = ("pyproject.toml", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml", "setup.cfg", "tox.ini")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf", ".html", ".css", ".txt")
_PAPERWORK = ("LICENSE", "LICENCE", "NOTICE", "AUTHORS", "CODEOWNERS", "README", "CHANGELOG", ".gitignore")


@dataclass(frozen=True)
class Change:
    """Files are relative to the top of the repository."""

    base: Tree
    head: Tree
    files: list[Path]
    of_judge: list[Path]
    of_kernels: list[Path]
    """All the others, except documents."""

    @classmethod
    def between(
        cls, root: Path, commit: str, scratch: Path, reports: Collection[Path] = (), recordings: Collection[Path] = ()
    ) -> "Change":
        """Copies `commit` and the working tree of the suite at `root` to `scratch`.

        Our `reports` are no change, and the `recordings` belong to the judge wherever they lie.
        """
        base, head = trees.copy_commit(root, commit, scratch / "base"), trees.copy_working_tree(root, scratch / "head")
        if base.origin != head.origin:
            raise SetupError(f"git ignores the suite in {root}, so no commit can hold it")
        for folder in git.stale_submodules(head.origin, commit):
            name = folder.relative_to(head.origin)
            raise SetupError(f"the submodule {name} changed, but isn't checked out: `git submodule update --init`")
        base = replace(base, root=_earlier_root(base, head))
        files = [path for path in changed_files(base, head) if head.origin / path not in reports]
        for tree in (base, head):
            _check_protocol(tree)
            trees.add_ignored_files(tree)
        places = {*judge_of(base), *judge_of(head)}
        of_judge = [path for path in files if any(map(path.is_relative_to, places)) or head.origin / path in recordings]
        return cls(base, head, files, of_judge, [p for p in files if p not in of_judge and not _is_document(p)])

    def picked(self, files: Sequence[Path]) -> dict[str, str]:
        """The kernels that these changed `files` can reach, and why. A file that none imports may reach any."""
        imported = [*_imported(self.base).items(), *_imported(self.head).items()]
        reasons: dict[str, str] = {}
        for path in files:
            in_harness = any(map(path.is_relative_to, _harness(self.head)))
            users = {kernel for kernel, reached in imported if path in reached and not in_harness}
            reason = f"{path} changed" if users else f"{path} changed, and might affect any kernel"
            reasons = dict.fromkeys(users or dict(imported), reason) | reasons
        return dict(sorted(reasons.items()))

    def crossed(self, destination: Path) -> Tree:
        """Makes a tree at `destination` with head's kernels and base's tests, references and table."""
        base, tree = self.base, self.head.copy(destination)
        for place in judge_of(tree):
            target = tree.top / place
            source = base.root / place.name if target.parent == tree.root else base.top / place
            if target.parent != tree.root and source.parent == base.root:
                # The suite has moved down from here, and its settings with it.
                continue
            if target.is_dir() and not target.is_symlink():
                shutil.rmtree(target)
            target.unlink(missing_ok=True)
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, target, symlinks=True)
            elif os.path.lexists(source):
                shutil.copy2(source, target, follow_symlinks=False)
        return tree


def judge_of(tree: Tree) -> list[Path]:
    """The files and folders of `tree` that judge its kernels. Some repositories hold kernelgate/ itself."""
    suite = tree.root.relative_to(tree.top)
    shared = ("conftest.py", *PYTEST_SETTINGS, "kernelgate")
    own = [suite / name for name in (tolerances.FILE_NAME, "tests", "references")]
    return own + [folder / name for folder in (suite, *suite.parents) for name in shared]


def _harness(tree: Tree) -> list[Path]:
    return [place for place in judge_of(tree) if place.name == "kernelgate"]


def _imported(tree: Tree) -> dict[str, set[Path]]:
    """For each kernel, the files that its test modules and every conftest.py above them can import."""
    imports, found = Imports(tree.top, _harness(tree)), {}
    for kernel in trees.kernels_of(tree):
        modules = [path.relative_to(tree.top) for path in kernel_modules(tree.root, kernel)]
        found[kernel] = imports.reached_from([*modules, *(folder / "conftest.py" for folder in modules[0].parents)])
    return found


def changed_files(base: Tree, head: Tree) -> list[Path]:
    """The files that are added, removed or different in `head`."""
    paths = {path.relative_to(tree.top) for tree in (base, head) for path in trees.files(tree.top)}
    return sorted(path for path in paths if not _same(base.top / path, head.top / path))


def _same(one: Path, other: Path) -> bool:
    if one.is_symlink() or other.is_symlink():
        return one.is_symlink() and other.is_symlink() and one.readlink() == other.readlink()
    alike = one.is_file() and other.is_file() and os.access(one, os.X_OK) == os.access(other, os.X_OK)
    return alike and filecmp.cmp(one, other, shallow=False)


def _is_document(path: Path) -> bool:
    """Outside docs/, a picture or a text file may be a kernel's data."""
    paperwork = path.parts[0] == ".github" or (path.stem in _PAPERWORK and path.suffix != ".py")
    in_docs = path.suffix in _PICTURES and not {"docs", "doc"}.isdisjoint(path.parts)
    return path.suffix in (".md", ".rst") or paperwork or in_docs


def _earlier_root(base: Tree, head: Tree) -> Path:
    """Where base has the suite. If it has moved, that is the vanished suite that shares the most kernels with head."""
    if trees.kernels_of(base):
        return base.root
    tables = [path for path in trees.files(base.top) if path.name == tolerances.FILE_NAME]
    gone = [table.parent for table in tables if not (head.top / table.relative_to(base.top)).exists()]
    kernels = {root: set(names) for root in gone if (names := trees.kernels_of(replace(base, root=root)))}
    return max(kernels, key=lambda root: len(kernels[root].intersection(trees.kernels_of(head))), default=base.root)


def _check_protocol(tree: Tree) -> None:
    """A tree that holds kernelgate runs its own copy, which must understand this one."""
    found = importlib.machinery.PathFinder.find_spec("kernelgate", list(map(str, tree.search_path())))
    if found and found.origin and (package := Path(found.origin).parent).is_relative_to(tree.top):
        messages = package / "gate" / "messages.py"
        theirs = re.findall(r"^PROTOCOL = (\d+)", messages.read_text("utf-8"), re.M) if messages.is_file() else []
        if theirs != [str(PROTOCOL)]:
            raise SetupError(
                f"{tree.top.name} holds a kernelgate with gate protocol {''.join(theirs) or 0}, and this gate has "
                f"{PROTOCOL}. Merge the upgrade of kernelgate by itself, once `pytest` passes, and gate against that"
            )
