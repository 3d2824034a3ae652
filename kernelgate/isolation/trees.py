"""Copies of a suite's source tree, and processes that import from one copy and from no other."""

import contextlib
import importlib.util
import itertools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate import suite
from kernelgate.errors import SetupError
from kernelgate.isolation import caches, git
from kernelgate.suite import tolerances

_COPY, _ORIGIN = "KERNELGATE_TREE", "KERNELGATE_TREE_ORIGIN"
PLUGIN = "kernelgate.isolation.trees"
"""A run of pytest that loads this must prove its imports."""
_MOST_FILES, _MOST_BYTES = 2000, 2**26
_LONG_AGO = 10**9
"""The time of each ignored file's copy, so that build tools take it to be out of date."""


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

    def search_path(self, only_installed: bool = False) -> list[Path]:
        """Our `sys.path` with the copy in place of the original, after the folders in which packages usually lie.

        With `only_installed`, such a folder is left out unless a plain `pytest` could import from it too.
        """
        inherited = [Path(entry).resolve() for entry in sys.path]
        moved = [self.top / path.relative_to(self.origin) for path in inherited if is_source(path, self.origin)]
        # Some editable installs use an import hook, and so leave no entry in sys.path to be moved.
        usual = [folder for folder in (self.root, self.top, self.top / "src") if folder.is_dir()]
        usual = [folder for folder in usual if not only_installed or any(map(_is_installed, folder.iterdir()))]
        return list(dict.fromkeys([*moved, *usual, *(path for path in inherited if not is_source(path, self.origin))]))

    def environment(self, only_installed: bool = False) -> dict[str, str]:
        """The variables for a process that is to import from this copy: see `search_path`."""
        search = os.pathsep.join(map(str, self.search_path(only_installed)))
        unwanted = ("PYTEST_", "TRITON_KERNEL_OVERRIDE", *git.HOOK_VARIABLES)
        environment = {name: self._moved(value) for name, value in os.environ.items() if not name.startswith(unwanted)}
        ours = {_COPY: str(self.top), _ORIGIN: str(self.origin), "PYTHONPATH": search}
        # A set among a case's parameters must read the same in every tree.
        ours["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
        return environment | caches.variables(self.private) | ours

    def _moved(self, value: str) -> str:
        """Turns a variable's paths into the original into paths into the copy, if that has them."""
        entries = value.split(os.pathsep)
        for number, entry in enumerate(entries):
            if os.path.isabs(entry) and is_source(path := Path(os.path.realpath(entry)), self.origin):
                moved = self.top / path.relative_to(self.origin)
                entries[number] = str(moved) if os.path.exists(moved) else entry
        return os.pathsep.join(entries)

    def neutral(self, text: str) -> str:
        """Replaces the copy's own paths in `text`, so that a parameter or a test's id reads the same in every tree."""
        for folder, name in ((self.private, "<private>"), (self.root, "<suite>"), (self.top, "<repository>")):
            for spelling in (str(folder), repr(str(folder))[1:-1], ascii(str(folder))[1:-1]):
                text = text.replace(spelling, name)
        return text

    def pytest(self, *arguments: str) -> list[str]:
        """The command that runs pytest with these `arguments` and checks its imports. Start it in `root`."""
        return [sys.executable, "-P", "-m", "pytest", "-p", PLUGIN, *arguments]

    def copy(self, destination: Path) -> "Tree":
        destination = destination.resolve()
        shutil.copytree(self.top, destination, symlinks=True)
        return Tree(destination, destination / self.root.relative_to(self.top), self.origin)


def copy_working_tree(root: Path, destination: Path) -> Tree:
    """Copies the repository of the suite at `root`, or else just the suite, with all files but the ignored ones."""
    origin = root = root.resolve()
    with contextlib.suppress(SetupError):
        if tolerances.FILE_NAME in git.working_files(root):
            origin = git.top(root)
    destination = destination.resolve()
    for source in list(_working_files(origin)):
        _copy(source, origin, destination)
    return _relinked(Tree(destination, destination / root.relative_to(origin), origin))


def copy_commit(root: Path, commit: str, destination: Path) -> Tree:
    """Copies a `commit` of the repository of the suite at `root`. It may be too old to hold the suite."""
    origin, destination = git.top(root), destination.resolve()
    git.export(origin, commit, destination)
    return _relinked(Tree(destination, destination / root.resolve().relative_to(origin), origin))


def add_ignored_files(tree: Tree, builds: bool = False) -> None:
    """Gives `tree` the files that git ignores, such as a generated version. What is too large to copy is linked.

    Caches are left out. So are folders of `builds` unless asked for, since a kernel must build its own.
    """
    for source in git.ignored(tree.origin):
        target = tree.top / source.relative_to(tree.origin)
        folder = source.name.lower() if source.is_dir() and not source.is_symlink() else ""
        unwanted = "cache" in folder or ("build" in folder and not builds) or tree.top.is_relative_to(source)
        if unwanted or os.path.lexists(target) or target.parent.resolve() != target.parent:
            continue
        found = list(itertools.islice(files(source), _MOST_FILES)) if folder else [source]
        small = len(found) < _MOST_FILES and sum(path.lstat().st_size for path in found) <= _MOST_BYTES
        if small and not source.is_symlink():
            for path in found:
                os.utime(_copy(path, tree.origin, tree.top), (_LONG_AGO, _LONG_AGO), follow_symlinks=False)
        elif "build" not in folder:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.symlink_to(source)


def is_ignored_copy(path: Path) -> bool:
    """Whether `add_ignored_files` made this file, and nothing has rebuilt it since."""
    return path.is_file() and path.stat().st_mtime == _LONG_AGO


def current() -> Tree:
    """The tree with whose `environment` this process was started in its `root`."""
    return Tree(Path(os.environ[_COPY]), Path.cwd(), Path(os.environ[_ORIGIN]))


def kernels_of(tree: Tree) -> list[str]:
    return list(suite.kernel_files(tree.root)) if (tree.root / tolerances.FILE_NAME).is_file() else []


def files(folder: Path) -> Iterator[Path]:
    """The files and links below `folder`, but not bytecode, virtual environments or git's own."""
    for path in sorted(folder.iterdir()):
        if path.is_symlink() or (path.is_file() and path.name != ".git"):
            yield path
        elif path.is_dir() and path.name not in (".git", "__pycache__") and not (path / "pyvenv.cfg").exists():
            yield from files(path)


def prove_imports(kernels: Iterable[Callable[..., Any]]) -> list[Path]:
    """Raises SetupError unless the `kernels` came from the `current` tree, and no module from the original.

    Returns the kernels' files, relative to the top.
    """
    top, origin = current().top, current().origin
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
    """Whether `path` lies in the user's folder `origin`, and not in a virtual environment there."""
    prefixes = {Path(prefix).resolve() for prefix in (sys.prefix, sys.base_prefix)}
    installed = any(path.is_relative_to(prefix) and not origin.is_relative_to(prefix) for prefix in prefixes)
    return path.is_relative_to(origin) and not installed


def _is_installed(path: Path) -> bool:
    name = path.name.removesuffix(".py")
    return name.isidentifier() and not name.startswith("__") and importlib.util.find_spec(name) is not None


def _copy(source: Path, origin: Path, top: Path) -> Path:
    target = top / source.relative_to(origin)
    target.parent.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy2(source, target, follow_symlinks=False))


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
    """Redirects the links in `tree`: those into the original lead into the copy, and the others where they did."""
    for link in filter(Path.is_symlink, list(files(tree.top))):
        target = Path(os.path.normpath(tree.origin / link.parent.relative_to(tree.top) / link.readlink()))
        if is_source(target, tree.origin):
            target = Path(os.path.relpath(tree.top / target.relative_to(tree.origin), link.parent))
        link.unlink()
        link.symlink_to(target)
    return tree
