"""Copies of base and head, and what differs between them."""

from dataclasses import dataclass
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import judges, selection
from kernelgate.isolation import trees
from kernelgate.isolation.trees import Tree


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
        changed = judges.changed_files(base, head)
        files = [path for path in changed if not selection.is_inert(path) and head.origin / path not in ignored]
        return cls(base, head, files)

    @property
    def of_judge(self) -> list[Path]:
        return [path for path in self.files if judges.is_judge(self.head, path)]

    @property
    def of_kernels(self) -> list[Path]:
        return [path for path in self.files if not judges.is_judge(self.head, path)]
