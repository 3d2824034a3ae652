"""Picks the kernels to compare with base, and to time. Head's own tests all run, whatever is picked."""

from collections.abc import Sequence
from pathlib import Path

from kernelgate.gate.change import Change, judge_of
from kernelgate.isolation.imports import Imports
from kernelgate.isolation.trees import Tree, kernels_of, modules_of


def picked(change: Change, files: Sequence[Path]) -> dict[str, str]:
    """The kernels that these `files` of `change` can reach, and why. A file that none imports may reach any."""
    everyone = {*kernels_of(change.base), *kernels_of(change.head)}
    imported = [*_imported(change.base).items(), *_imported(change.head).items()]
    reasons: dict[str, str] = {}
    for path in files:
        in_harness = any(map(path.is_relative_to, _harness(change.head)))
        users = {kernel for kernel, reached in imported if path in reached and not in_harness}
        reason = f"{path} changed" if users else f"{path} changed, and might affect any kernel"
        reasons = dict.fromkeys(users or everyone, reason) | reasons
    return dict(sorted(reasons.items()))


def _harness(tree: Tree) -> list[Path]:
    return [place for place in judge_of(tree) if place.name == "kernelgate"]


def _imported(tree: Tree) -> dict[str, set[Path]]:
    """For each kernel, the files that its test modules and every conftest.py above them can import."""
    imports, found = Imports(tree.top, _harness(tree)), {}
    for kernel in kernels_of(tree):
        modules = [path.relative_to(tree.top) for path in modules_of(tree, kernel)]
        found[kernel] = imports.reached_from([*modules, *(folder / "conftest.py" for folder in modules[0].parents)])
    return found
