"""Copies of base and head, and what differs between them."""

from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import judges, selection
from kernelgate.isolation import git, trees
from kernelgate.isolation.trees import Tree
from kernelgate.suite import tolerances


@dataclass(frozen=True)
class Change:
    base: Tree
    head: Tree
    files: list[Path]
    """Relative to the top, and without documents."""

    @classmethod
    def between(cls, root: Path, commit: str, scratch: Path, ignored: frozenset[Path] = frozenset()) -> "Change":
        """`ignored` holds paths in the user's own tree."""
        base, head = trees.copy_commit(root, commit, scratch / "base"), trees.copy_working_tree(root, scratch / "head")
        if base.origin != head.origin:
            raise SetupError(f"git ignores the suite in {root}, so no commit can hold it")
        for folder in git.stale_submodules(head.origin, commit):
            name = folder.relative_to(head.origin)
            raise SetupError(f"the submodule {name} changed, but isn't checked out: `git submodule update --init`")
        base = replace(base, root=_earlier_root(base, head))
        changed = judges.changed_files(base, head)
        files = [path for path in changed if not selection.is_inert(path) and head.origin / path not in ignored]
        return cls(base, head, files)

    @property
    def of_judge(self) -> list[Path]:
        return [path for path in self.files if judges.is_judge(self.head, path) or judges.is_judge(self.base, path)]

    @property
    def of_kernels(self) -> list[Path]:
        of_judge = set(self.of_judge)
        return [path for path in self.files if path not in of_judge]


def _earlier_root(base: Tree, head: Tree) -> Path:
    """Where base has the suite: in the same place, or else in the likeliest of those from which a table has gone."""
    if trees.kernels_of(base):
        return base.root
    tables = [path for path in trees.files(base.top) if path.name == tolerances.FILE_NAME]
    others = [replace(base, root=table.parent) for table in tables]
    gone = [
        tree for tree in others if not trees.kernels_of(replace(head, root=head.top / tree.root.relative_to(base.top)))
    ]
    kernels = set(trees.kernels_of(head))
    gone = [tree for tree in gone if trees.kernels_of(tree)]
    return max(gone, key=lambda tree: len(kernels.intersection(trees.kernels_of(tree))), default=base).root
