"""Finds the device functions in a file, and makes their mutants."""

import ast
import contextlib
import difflib
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelgate.audit.mutations import mutations

_JITS = ("triton.jit", "triton.runtime.jit", "triton.runtime.jit.jit")


class Name(NamedTuple):
    """Says which mutant is meant, and stays the same when other lines, comments or the layout change."""

    function: str
    """MODULE.FUNCTION"""
    was: str
    now: str
    occurrence: int = 1
    """Counts the statements of this function that read alike."""

    @property
    def id(self) -> str:
        return hashlib.sha256(repr(tuple(self)).encode()).hexdigest()[:8]


@dataclass(frozen=True)
class Mutant:
    name: Name
    kind: str
    file: str
    """Relative to the suite."""
    line: int
    """Where the statement starts."""
    original: str = field(repr=False)
    """The whole file."""
    span: tuple[int, int]
    replacement: str

    @property
    def source(self) -> str:
        return self.original[: self.span[0]] + self.replacement + self.original[self.span[1] :]

    def diff(self) -> str:
        before, after = self.original.split("\n"), self.source.split("\n")
        return "\n".join(difflib.unified_diff(before, after, f"a/{self.file}", f"b/{self.file}", n=1, lineterm=""))


def device_functions(module: ast.Module) -> list[ast.FunctionDef]:
    """The functions at the top level of `module` that are decorated with `triton.jit`."""
    return [function for function, decorator in _decorated(module) if decorator in _JITS and function in module.body]


def other_device_functions(text: str) -> list[str]:
    """Names the Gluon, TileLang and nested device functions in `text`, whose mutants the audit can't run."""
    module = ast.parse(text)
    ours = device_functions(module)
    found = (function for function, decorator in _decorated(module) if decorator.endswith(("jit", "prim_func")))
    return [function.name for function in found if function not in ours]


def _decorated(module: ast.Module) -> Iterator[tuple[ast.FunctionDef, str]]:
    """Each decorator by its full name, however it was imported."""
    nodes = list(ast.walk(module))
    imported: dict[str, str] = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        for decorator in function.decorator_list:
            first, dot, rest = ast.unparse(getattr(decorator, "func", decorator)).partition(".")
            yield function, imported.get(first, first) + dot + rest


def mutants_of(file: str, text: str) -> Iterator[Mutant]:
    """Every mutant of the device functions in `file`, whose source is `text`."""
    lines = text.split("\n")

    def offset(line: int | None, byte: int | None) -> int:
        assert line is not None
        return sum(map(len, lines[: line - 1])) + line - 1 + len(lines[line - 1].encode()[:byte].decode())

    def span(node: ast.expr | ast.stmt) -> tuple[int, int]:
        return offset(node.lineno, node.col_offset), offset(node.end_lineno, node.end_col_offset)

    for function in device_functions(ast.parse(text)):
        qualified = f"{file.rpartition('/')[2].removesuffix('.py')}.{function.name}"
        strides = [parameter.arg for parameter in function.args.args if "stride" in parameter.arg]
        occurrences: Counter[str] = Counter()
        for statement, part in _parts(function):
            was, (start, end) = ast.unparse(part), span(part)
            occurrences[was] += 1
            seen = {was}
            for kind, old, new in mutations(part, strides):
                first, last = span(old)
                now, replacement = _spliced(text[start:first], new, text[last:end], isinstance(part, ast.expr))
                if now not in seen:
                    seen.add(now)
                    name = Name(qualified, was, now, occurrences[was])
                    yield Mutant(name, kind, file, statement.lineno, text, (first, last), replacement)


def sample(mutants: Iterable[Mutant], size: int | None, seed: int) -> list[Mutant]:
    """Picks `size` mutants by a hash of each with `seed`. So an edit changes few, and samples are nested."""
    return sorted(mutants, key=lambda mutant: hashlib.sha256(f"{seed} {mutant.name.id}".encode()).digest())[:size]


def _parts(function: ast.FunctionDef) -> Iterator[tuple[ast.stmt, ast.expr | ast.stmt]]:
    """Each statement, with the part of it to mutate: for a loop or a branch, only its head."""
    statements = (node for top in function.body for node in ast.walk(top) if isinstance(node, ast.stmt))
    for statement in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        if isinstance(statement, ast.For):
            yield statement, statement.iter
        elif isinstance(statement, ast.If | ast.While):
            yield statement, statement.test
        elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return):
            yield statement, statement


def _spliced(before: str, new: ast.expr | ast.stmt, after: str, is_expression: bool) -> tuple[str, str]:
    """The changed part in normal form, and the new text, which has brackets only if it needs them."""

    def reading(text: str) -> str:
        return ast.unparse(ast.parse(f"({before}{text}{after})" if is_expression else f"{before}{text}{after}"))

    bare = ast.unparse(new)
    if isinstance(new, ast.stmt):
        return reading(bare), bare
    now = reading(f"({bare})")
    with contextlib.suppress(SyntaxError):
        if reading(bare) == now:
            return now, bare
    return now, f"({bare})"
