"""Which files hold each kernel's device code, and on which files the verdicts on its mutants depend."""

import ast
import hashlib
import importlib.metadata
import tokenize
from collections.abc import Iterator, Sequence
from pathlib import Path

import kernelgate
from kernelgate.audit import mutants
from kernelgate.errors import SetupError
from kernelgate.isolation import trees
from kernelgate.isolation.imports import Imports
from kernelgate.isolation.trees import Tree
from kernelgate.suite import kernel_modules, tolerances

_LIBRARIES = ("numpy", "torch", "triton")


class Sources:
    """Files are named relative to the suite, as in kernels/NAME.py."""

    def __init__(self, tree: Tree) -> None:
        self._tree, self._imports = tree, Imports(tree.top, [tree.root.relative_to(tree.top) / "kernelgate"])
        self.users: dict[str, list[str]] = {}
        """For each kernel's module and each sibling that one imports, the kernels that use it."""
        for kernel in trees.kernels_of(tree):
            for path in self._reached([tree.root / "kernels" / f"{kernel}.py"]):
                if path.parent == tree.root / "kernels":
                    self.users.setdefault(f"kernels/{path.name}", []).append(kernel)

    def device_code(self, kernels: Sequence[str]) -> dict[str, str]:
        """The text of each file of these `kernels` that has a device function."""
        texts = {file: read(self._tree.root / file) for file, users in self.users.items() if set(users) & set(kernels)}
        return {file: text for file, text in texts.items() if mutants.device_functions(ast.parse(text))}

    def not_audited(self, kernels: Sequence[str]) -> Iterator[str]:
        for kernel in kernels:
            if not self.device_code([kernel]):
                yield f"{kernel}, in whose files there is no `triton.jit` function"
        for file, users in sorted(self.users.items()):
            if set(users) & set(kernels) and (names := mutants.other_device_functions(read(self._tree.root / file))):
                yield f"{file} (Gluon, TileLang or nested): {', '.join(names)}"

    def fingerprint(self, kernel: str) -> str:
        """A hash of the `kernel`'s code, tests, references and limits, of kernelgate, and of the libraries under it."""
        root = self._tree.root
        tests = [*kernel_modules(root, kernel), root / "conftest.py", root / "tests" / "conftest.py"]
        files = [*self._reached(tests), *_installed_files(root)]
        rows = tolerances.load(root / tolerances.FILE_NAME).get(kernel.lower())
        facts = [kernel, rows, *map(importlib.metadata.version, _LIBRARIES)]
        return hashlib.sha256(repr([*facts, *(path.read_bytes() for path in files)]).encode()).hexdigest()

    def _reached(self, starts: Sequence[Path]) -> list[Path]:
        top = self._tree.top
        return sorted(top / path for path in self._imports.reached_from(start.relative_to(top) for start in starts))


def _installed_files(root: Path) -> list[Path]:
    """kernelgate's modules, and those of its kernels and references that the suite at `root` doesn't hold itself."""
    package, shared = Path(kernelgate.__file__).parent, ("kernels", "references")
    bundled = [package / name for name in (*shared, "bundled/tests")]
    modules = [path for path in package.rglob("*.py") if not any(map(path.is_relative_to, bundled))]
    lent = [path for name in shared for path in (package / name).glob("*.py") if not (root / name / path.name).exists()]
    return sorted([*modules, *lent])


def read(path: Path) -> str:
    try:
        with tokenize.open(path) as file:
            text = file.read()
        ast.parse(text)
    except (OSError, SyntaxError, ValueError) as error:
        raise SetupError(f"can't read {path.parent.name}/{path.name}: {error}") from None
    return text
