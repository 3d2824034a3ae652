"""Which files of a tree a Python file can import, found without running any. It errs on the side of more."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kernelgate.isolation import trees

_IMPORTERS = ("import_module", "__import__", "importorskip")
_LOADERS = ("spec_from_file_location", "run_path", "run_module")


class Imports:
    """All paths are relative to the top of the tree."""

    def __init__(self, top: Path, machinery: Sequence[Path] = ()) -> None:
        """Reads the tree at `top`. Dynamic imports in the `machinery` folders load the suite, and aren't followed."""
        self._top, self._machinery = top, machinery
        self.sources = {path.relative_to(top) for path in trees.files(top) if path.suffix == ".py" and path.is_file()}
        self._direct: dict[Path, set[Path]] = {}
        # Any folder might be on sys.path, so a file answers to every tail of its path.
        self._named: dict[str, set[Path]] = defaultdict(set)
        for path in self.sources:
            parts = path.with_suffix("").parts[: -1 if path.stem == "__init__" else None]
            for start in range(len(parts)):
                self._named[".".join(parts[start:])].add(path)

    def reached_from(self, starts: Iterable[Path]) -> set[Path]:
        reached: set[Path] = set()
        pending = list(self.sources.intersection(starts))
        while pending:
            if (path := pending.pop()) not in reached:
                reached.add(path)
                if path not in self._direct:
                    self._direct[path] = set(self._imported_by(path))
                pending += self._direct[path]
        return reached

    def _imported_by(self, path: Path) -> Iterator[Path]:
        yield from self.sources.intersection(folder / "__init__.py" for folder in path.parents)
        if (target := (self._top / path).resolve()).is_relative_to(self._top):
            yield target.relative_to(self._top)
        try:
            nodes = list(ast.walk(ast.parse((self._top / path).read_bytes())))
        except (SyntaxError, ValueError):
            # It can't be imported either, and so reaches nothing.
            return
        for node in nodes:
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self._find(alias.name)
            elif isinstance(node, ast.ImportFrom):
                package = path.parts[: -node.level] if node.level else ()
                module = ".".join(filter(None, [*package, node.module]))
                for name in (module, *(f"{module}.{alias.name}" for alias in node.names)):
                    yield from self._find(name.removeprefix("."))
            elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", "") == "pytest_plugins":
                for part in ast.walk(node.value):
                    if isinstance(part, ast.Constant) and isinstance(part.value, str):
                        yield from self._find(part.value)
            elif isinstance(node, ast.Call) and not any(map(path.is_relative_to, self._machinery)):
                yield from self._loaded_by(node, nodes)

    def _loaded_by(self, call: ast.Call, nodes: list[ast.AST]) -> set[Path]:
        function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
        if function not in (*_IMPORTERS, *_LOADERS):
            return set()
        match call.args if function in _IMPORTERS else []:
            case [ast.Constant(str(name)), *_] if not name.startswith("."):
                return self._find(name)
            case [ast.JoinedStr([ast.Constant(str(prefix)), ast.FormattedValue()])]:
                # As in f"package.{name}", with the names written out elsewhere in the file.
                words = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
                return {path for word in words for path in self._find(prefix + word)} or self.sources
        return self.sources

    def _find(self, name: str) -> set[Path]:
        """A suite's kernels/ and references/ are imported as parts of kernelgate."""
        return self._named.get(re.sub(r"^kernelgate\.(?=(kernels|references)\b)", "", name), set())
