"""Picks the kernels that a change can affect. When in doubt, all."""

from collections.abc import Sequence
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import judges
from kernelgate.isolation.imports import Imports
from kernelgate.isolation.trees import Tree, kernels_of, modules_of
from kernelgate.suite import tolerances

_PROSE = (".md", ".rst")
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".pdf", ".html", ".css", ".txt")
_PAPERWORK = ("LICENSE", "LICENCE", "NOTICE", "AUTHORS", "CODEOWNERS", "README", "CHANGELOG", ".gitignore")


def is_inert(path: Path) -> bool:
    """Documents, which no run reads. Elsewhere than in docs/, a picture or a text file may be a test's data."""
    if path.suffix in _PROSE or path.parts[0] == ".github" or (path.stem in _PAPERWORK and path.suffix != ".py"):
        return True
    return path.suffix in _PICTURES and bool({"docs", "doc"}.intersection(path.parts))


def affected(base: Tree, head: Tree, changed: Sequence[Path]) -> dict[str, str]:
    """Each kernel with the first reason to judge it."""
    everyone = sorted({*kernels_of(base), *kernels_of(head)})
    sides = [_Reach(base), _Reach(head)] if changed else []
    reasons: dict[str, str] = {}
    for path in changed:
        users = {kernel for side in sides for kernel, files in side.of_kernel.items() if path in files}
        if head.top / path == head.root / tolerances.FILE_NAME:
            kernels, reason = _with_other_rows(base, head, everyone), f"its rows in {tolerances.FILE_NAME} changed"
        elif any(side.is_machinery(path) for side in sides):
            kernels, reason = everyone, f"{path} changed, and every check depends on it"
        elif users or any(path in side.of_other_tests for side in sides):
            kernels, reason = sorted(users), f"{path} changed"
        else:
            kernels, reason = everyone, f"{path} changed, and might affect any kernel"
        reasons = dict.fromkeys(kernels, reason) | reasons
    return dict(sorted(reasons.items()))


class _Reach:
    """Who imports what in one tree."""

    def __init__(self, tree: Tree) -> None:
        self._packages = [place for place in judges.places(tree) if place.name == "kernelgate"]
        imports, tests = Imports(tree.top, self._packages), tree.root.relative_to(tree.top) / "tests"
        self.of_kernel = {
            kernel: imports.reached_from(path.relative_to(tree.top) for path in modules_of(tree, kernel))
            for kernel in kernels_of(tree)
        }
        in_tests = {path for path in imports.sources if path.is_relative_to(tests)}
        self.of_other_tests = in_tests & imports.reached_from(path for path in in_tests if path.match("test_*.py"))
        conftests = [folder / "conftest.py" for folder in (tests, *tests.parents)]
        checks = [path for path in imports.sources if any(path.parent == place / "checks" for place in self._packages)]
        self._of_everyone = imports.reached_from([*conftests, *checks])

    def is_machinery(self, path: Path) -> bool:
        return path in self._of_everyone or any(path.is_relative_to(package) for package in self._packages)


def _with_other_rows(base: Tree, head: Tree, everyone: list[str]) -> list[str]:
    try:
        before, after = (tolerances.load(tree.root / tolerances.FILE_NAME) for tree in (base, head))
    except SetupError:
        return everyone
    # A row without a kernel stops every run.
    if after.keys() - {kernel.lower() for kernel in everyone}:
        return everyone
    # The order counts, since some checks run in the first dtype alone.
    return [
        kernel
        for kernel in everyone
        if list(before.get(kernel.lower(), {}).items()) != list(after.get(kernel.lower(), {}).items())
    ]
