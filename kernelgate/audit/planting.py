"""Puts other source in place of a device function, in a process that has already imported it."""

import ast
import importlib
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from kernelgate.audit.mutants import device_functions
from kernelgate.errors import SetupError

_MARKER = "_kernelgate_reached"


def module_at(path: Path) -> ModuleType:
    """Returns the imported module whose file is `path`, and so the one that the tests call."""
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] == path.stem and _is_at(module, path):
            return module
    module = importlib.import_module(f"kernelgate.kernels.{path.stem}")
    if not _is_at(module, path):
        raise SetupError(f"{module.__name__} was imported from {module.__file__}, and not from the copy under test")
    return module


def plant(
    path: Path,
    source: str,
    only: str | None = None,
    reached: Callable[[int], None] | None = None,
    line: int | None = None,
) -> None:
    """Replaces the device functions of the module at `path`, or `only` one, by those in `source`.

    Each statement, or just that on `line`, first calls `reached` with its line.
    """
    namespace, tree = vars(module_at(path)), ast.parse(source)
    functions = [function for function in device_functions(tree) if only in (None, function.name)]
    if reached:
        namespace[_MARKER] = reached
        functions = [_Marking(line).generic_visit(function) for function in functions]  # type: ignore[misc]
    futures = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    text = ast.unparse(ast.Module([*futures, *functions], []))
    # Triton reads a function's source from its file.
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=f"_{path.name}", delete=False) as file:
        file.write(text + "\n")
    made: dict[str, object] = {}
    exec(compile(text, file.name, "exec"), namespace, made)
    for function in functions:
        # Other modules, closures and tables hold the old object, so that object has to become the new one.
        namespace[function.name].__dict__ = vars(made[function.name])


def _is_at(module: ModuleType, path: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == path.resolve()


class _Marking(ast.NodeTransformer):
    def __init__(self, line: int | None) -> None:
        self._line = line

    def visit(self, node: ast.AST) -> ast.AST | list[ast.AST]:
        self.generic_visit(node)
        if isinstance(node, ast.stmt) and self._line in (None, node.lineno):
            return [*ast.parse(f"{_MARKER}({node.lineno})").body, node]
        return node
