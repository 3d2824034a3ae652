"""Could a run have used another copy of the changed code? Then it says nothing about the change."""

import os
import re
import site
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.isolation import caches, trees
from kernelgate.isolation.trees import Tree
from kernelgate.records import grouped

_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", "CMakeLists.txt", "meson.build", "Makefile", "Cargo.toml")
_SYSTEM = ("/usr", "/lib", "/lib64", "/bin", "/opt", "/nix", "/run", "/dev", "/proc", "/sys")
_ADVICE = "import it from the repository, as `pip install --editable` does, and build on import or not at all"


def doubts(tree: Tree, seen: PytestRun, changed: Sequence[Path], began: float, compared: bool) -> Iterator[str]:
    """Says why the run `seen` in `tree` may not have used the `changed` files. The gate `began` at that time.

    If its kernels are to be `compared` with base's, each tree needs a version of its own of all their code.
    """
    # Anything but plain Python may go into a build.
    built = next((path for path in changed if path.suffix != ".py" or path.name in _BUILD_FILES), None)
    for package, (name, copy) in _shadowed(tree, seen).items():
        if path := next((path for path in changed if path.is_relative_to(package)), built):
            yield f"{path} changed, but {name} was imported from {copy}: {_ADVICE}"
    for library in sorted(set(_foreign_builds(tree, seen, began))) if built else ():
        yield f"{built} changed, but {library} was not built for this tree alone: {_ADVICE}"
    loaded = {file for _, file in seen.modules}
    # A changed file that no test imported may be what generates the ignored one.
    if compared and (source := next((path for path in changed if tree.top / path not in loaded), None)):
        for file in sorted(loaded):
            if trees.is_ignored_copy(file) and file.is_relative_to(tree.top) and b"def " in file.read_bytes():
                yield f"{source} changed, but git ignores {file}, so base's version of that is unknown: commit it"


def _is_private(tree: Tree, path: Path) -> bool:
    stale = path.suffix != ".py" and trees.is_ignored_copy(path)
    return (path.is_relative_to(tree.top) and not stale) or path.is_relative_to(tree.private)


def _shadowed(tree: Tree, seen: PytestRun) -> dict[Path, tuple[str, Path]]:
    """The tree's packages and modules that were imported from elsewhere, each with a module's name and file."""
    ours = (tree.root / "kernels", tree.root / "references")
    sources = (path for path in trees.files(tree.top) if path.suffix == ".py" and path.parent not in ours)
    by_file_name = grouped((path for path in sources if not trees.is_ignored_copy(path)), lambda path: path.name)
    loaded = {file for _, file in seen.modules}
    found: dict[Path, tuple[str, Path]] = {}
    for name, file in sorted(seen.modules):
        if _is_private(tree, file) or name.partition(".")[0] in sys.stdlib_module_names:
            continue
        tail = file.parts[-(name.count(".") + 1 + (file.name == "__init__.py")) :]
        for twin in by_file_name.get(file.name, ()):
            if twin.parts[-len(tail) :] == tail and twin not in loaded and Path(tail[0]).stem == name.partition(".")[0]:
                home = twin.parents[len(tail) - 1]
                # A subpackage such as mylib/triton is no twin of Triton.
                if not (home / "__init__.py").exists() and home.is_relative_to(tree.top):
                    found.setdefault((home / tail[0]).relative_to(tree.top), (name, file))
    return found


def _foreign_builds(tree: Tree, seen: PytestRun, began: float) -> Iterator[Path]:
    """Compiled code of the repository's that was installed, or was built where every tree would find it."""
    recipes = [path.read_bytes() for path in trees.files(tree.top) if path.name in _BUILD_FILES and path.exists()]
    names = {name.decode() for text in recipes for name in re.findall(rb"\w+", text)} - sys.stdlib_module_names
    extensions = (file for name, file in seen.modules if name in names and file.suffix == ".so")
    yield from (file for file in extensions if not _is_private(tree, file))
    searched = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    prefixes = [*_SYSTEM, sys.prefix, sys.base_prefix, site.getuserbase(), *filter(None, searched)]
    installed, by_content = [Path(prefix).resolve() for prefix in prefixes], caches.shared_folders()
    for library in seen.libraries:
        if library.is_file() and not _is_private(tree, library) and not any(map(library.is_relative_to, by_content)):
            packaged = any(map(library.is_relative_to, installed)) or "site-packages" in library.parts
            if not packaged or trees.is_source(library, tree.origin) or library.stat().st_mtime >= began:
                yield library
