"""Copies of a suite's source tree, and processes that import from one copy and from no other."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate import records, suite
from kernelgate.errors import SetupError
from kernelgate.isolation import caches, git
from kernelgate.suite import tolerances

_COPY, _ORIGIN = "KERNELGATE_TREE", "KERNELGATE_TREE_ORIGIN"
_RUN_VERSION = "KERNELGATE_RUN_VERSION"
PLUGIN = "kernelgate.isolation.trees"
"""Loading this asks a run to prove its imports. The tree may hold any release, and all know this path."""


@dataclass(frozen=True)
class Tree:
    """A copy of the whole repository, since a suite in a subfolder may import its neighbours."""

    top: Path
    root: Path
    """The suite's folder in the copy."""
    origin: Path
    """The user's folder for which `top` stands."""

    @property
    def private(self) -> Path:
        """Beside the copy, for its caches and logs."""
        return self.top.with_name(f"{self.top.name}.private")

    def environment(self) -> dict[str, str]:
        """For a process that is started in `root`. The copy comes first, even under an editable install."""
        inherited = [Path(entry).resolve() for entry in sys.path]
        moved = [self.top / path.relative_to(self.origin) for path in inherited if is_source(path, self.origin)]
        kept = [path for path in inherited if not is_source(path, self.origin)]
        # Some editable installs use an import hook, and so leave no entry in sys.path to be moved.
        packages = [folder for folder in (self.root, self.top, self.top / "src") if folder.is_dir()]
        search = os.pathsep.join(map(str, dict.fromkeys([*moved, *packages, *kept])))
        unwanted = ("PYTEST_", "TRITON_KERNEL_OVERRIDE", *git.HOOK_VARIABLES)
        environment = {name: self._moved(value) for name, value in os.environ.items() if not name.startswith(unwanted)}
        ours = {_COPY: str(self.top), _ORIGIN: str(self.origin), _RUN_VERSION: str(records.VERSION)}
        # A set among a case's parameters must read the same in every tree.
        ours |= {"PYTHONPATH": search, "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")}
        return environment | caches.variables(self.private) | ours

    def _moved(self, value: str) -> str:
        """A variable's paths into the original lead into the copy, if that has them."""
        entries = value.split(os.pathsep)
        for number, entry in enumerate(entries):
            if os.path.isabs(entry) and is_source(path := Path(os.path.realpath(entry)), self.origin):
                moved = self.top / path.relative_to(self.origin)
                entries[number] = str(moved) if os.path.exists(moved) else entry
        return os.pathsep.join(entries)

    def neutral(self, text: str) -> str:
        """Without the copy's place, so that a path in a parameter or in a test's id reads the same in every tree."""
        for folder, name in ((self.private, "<private>"), (self.root, "<suite>"), (self.top, "<repository>")):
            for spelling in (str(folder), repr(str(folder))[1:-1], ascii(str(folder))[1:-1]):
                text = text.replace(spelling, name)
        return text

    def pytest(self, *arguments: str) -> list[str]:
        """A command to run in `root` with `environment()`. It ends in a usage error if `prove_imports` fails."""
        return [sys.executable, "-P", "-m", "pytest", "-p", PLUGIN, *arguments]

    def copy(self, destination: Path) -> "Tree":
        destination = destination.resolve()
        shutil.copytree(self.top, destination, symlinks=True)
        return Tree(destination, destination / self.root.relative_to(self.top), self.origin)


def copy_working_tree(root: Path, destination: Path) -> Tree:
    """Untracked files come along, and ignored ones don't. The suite at `root` need not be in a git repository."""
    origin = root = root.resolve()
    with contextlib.suppress(SetupError):
        if tolerances.FILE_NAME in git.working_files(root):
            origin = git.top(root)
    destination = destination.resolve()
    for source in list(_working_files(origin)):
        target = destination / source.relative_to(origin)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target, follow_symlinks=False)
    return _relinked(Tree(destination, destination / root.relative_to(origin), origin))


def copy_commit(root: Path, commit: str, destination: Path) -> Tree:
    """The commit may be older than the suite, and the copy's `root` is then missing."""
    origin, destination = git.top(root), destination.resolve()
    git.export(origin, commit, destination)
    return _relinked(Tree(destination, destination / root.resolve().relative_to(origin), origin))


def kernels_of(tree: Tree) -> list[str]:
    return list(suite.kernel_files(tree.root)) if (tree.root / tolerances.FILE_NAME).is_file() else []


def modules_of(tree: Tree, kernel: str) -> list[Path]:
    """A kernel's test modules."""
    return suite.kernel_modules(tree.root, kernel) if (tree.root / tolerances.FILE_NAME).is_file() else []


def files(folder: Path) -> Iterator[Path]:
    """Files and links, without following the latter. Caches, virtual environments and git's own are left out."""
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or (path.is_file() and path.name != ".git"):
            yield path
        elif path.is_dir() and path.name not in (".git", "__pycache__") and not (path / "pyvenv.cfg").exists():
            yield from files(path)


def readable_run_version() -> int:
    """In a process that has a tree's `environment`: the newest saved run that its parent reads."""
    return min(int(os.environ.get(_RUN_VERSION, 1)), records.VERSION)


def prove_imports(kernels: Iterable[Callable[..., Any]]) -> list[Path]:
    """In a process that has a tree's `environment`: these kernels lie in it, and no module came from the original.

    Returns the kernels' files, relative to the top.
    """
    top, origin = Path(os.environ[_COPY]), Path(os.environ[_ORIGIN])
    sources = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    # Modules that are made up at run time, as some of PyTorch's are, give a bare name as their file.
    paths = {name: Path(file).resolve() for name, file in sources.items() if file and os.path.isabs(file)}
    found = []
    for kernel in kernels:
        if not (path := paths.get(kernel.__module__)) or not path.is_relative_to(top):
            raise SetupError(f"{kernel.__name__} was imported from {path}, which is not in the tree under test")
        found.append(path.relative_to(top))
    for name, path in paths.items():
        if name not in ("__main__", "__mp_main__") and is_source(path, origin) and not path.is_relative_to(top):
            raise SetupError(f"{name} was imported from {path}, and not from the copy of the tree under test")
    return found


def is_source(path: Path, origin: Path) -> bool:
    """Does it lie in the user's folder, and not in a virtual environment there?"""
    prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
    installed = any(path.is_relative_to(prefix) and not origin.is_relative_to(prefix) for prefix in prefixes)
    return path.is_relative_to(origin) and not installed


def _working_files(folder: Path) -> Iterator[Path]:
    if not (folder / ".git").exists():
        yield from (path for path in files(folder) if not path.relative_to(folder).parts[0].startswith("."))
        return
    for path in (folder / name for name in git.working_files(folder)):
        if path.is_symlink() or path.is_file():
            yield path
        elif (path / ".git").exists():
            yield from _working_files(path)


def _relinked(tree: Tree) -> Tree:
    """Links into the original lead into the copy, and links out of it lead where they did."""
    for link in filter(Path.is_symlink, list(files(tree.top))):
        target = Path(os.path.normpath(tree.origin / link.parent.relative_to(tree.top) / link.readlink()))
        if is_source(target, tree.origin):
            target = Path(os.path.relpath(tree.top / target.relative_to(tree.origin), link.parent))
        link.unlink()
        link.symlink_to(target)
    return tree
