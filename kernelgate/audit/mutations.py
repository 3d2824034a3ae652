"""The small changes that are made to a line of device code, each one a kind of slip that kernels have shipped with."""

import ast
import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

Node = TypeVar("Node", bound=ast.AST)
Code = ast.expr | ast.stmt

_COMPARISONS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv, ast.LShift: ast.RShift}
_PAIRS = [("exp", "exp2"), ("log", "log2"), ("sqrt", "rsqrt"), ("max", "min"), ("maximum", "minimum")]
_COUNTERPARTS = dict(_PAIRS) | {second: first for first, second in _PAIRS}
_UPCASTS = ("float32", "float64", "int64")
_MASK_POSITIONS = {"load": 1, "store": 2, "atomic_add": 2, "atomic_max": 2, "atomic_min": 2}
# Changes to a block's shape don't compile, and those to a hint can't show in the interpreter.
_SHAPES = {"arange": 0, "zeros": 0, "full": 0, "reshape": -1, "permute": -1, "broadcast_to": -1}
_HINTS = ("static_assert", "device_assert", "assume", "static_print", "device_print")
_HINT_KEYWORDS = ("num_stages", "loop_unroll_factor", "warp_specialize", "flatten", "volatile")


def mutations(node: ast.AST, strides: Sequence[str]) -> Iterator[tuple[str, Code, Code]]:
    """Yields the kind, old part and new part of each mutation of `node`. `strides` names the function's strides."""
    if isinstance(node, ast.expr | ast.stmt):
        yield from ((kind, node, new) for kind, new in _replacements(node, strides))
    for child in _mutable_parts(node):
        yield from mutations(child, strides)


def called(node: ast.AST) -> str:
    """'load' for `tl.load(...)`, and empty for what is no call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _mutable_parts(node: ast.AST) -> list[ast.AST]:
    match node:
        case ast.Call() if called(node) in (*_HINTS, "arange"):
            return []
        case ast.Call(func=function, args=args, keywords=keywords):
            if called(node) in _SHAPES and args:
                args = [arg for arg in args if arg is not args[_SHAPES[called(node)]]]
            return [function, *args, *(keyword.value for keyword in keywords if keyword.arg not in _HINT_KEYWORDS)]
        case ast.Subscript(value=value) | ast.AnnAssign(value=ast.expr() as value):
            return [value]
        case ast.UnaryOp(operand=operand) if _is_infinity(operand):
            return []
    return list(ast.iter_child_nodes(node))


def _replacements(node: ast.AST, strides: Sequence[str]) -> Iterator[tuple[str, Code]]:
    match node:
        case ast.Compare(ops=[operator]) if type(operator) in _COMPARISONS:
            yield "comparison", _with(node, ops=[_COMPARISONS[type(operator)]()])
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right) | ast.BoolOp(values=[left, right]):
            yield from (("mask", left), ("mask", right))
        case ast.BinOp(left, operator, right):
            if type(operator) in _OPERATORS:
                yield "operator", _with(node, op=_OPERATORS[type(operator)]())
            if isinstance(operator, ast.Mult | ast.Div):
                yield "dropped factor", left
            elif isinstance(operator, ast.Add | ast.Sub):
                yield "dropped term", left
        case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as operator, value):
            scales = isinstance(operator, ast.Mult | ast.Div)
            plain = ast.Assign([target], value, lineno=node.lineno)
            yield ("dropped factor", ast.Pass()) if scales else ("dropped term", plain)
        case ast.Name(name, ast.Load()) if name in strides and len(strides) > 1:
            yield "stride", ast.Name(strides[strides.index(name) - 1], ast.Load())
        case ast.Constant(bool() as value):
            yield "constant", ast.Constant(not value)
        case ast.Constant(int() | float() as value):
            yield "constant", ast.Constant(value + 1 if isinstance(value, int) else 2 * value or 1.0)
        case ast.Constant("ieee" | "tf32x3"):
            yield "precision", ast.Constant("tf32")
        case _ if _is_infinity(node):
            yield "constant", ast.Constant(0.0)
        case ast.UnaryOp(ast.USub() | ast.Invert() | ast.Not(), operand):
            yield "operator", operand
        case ast.Call():
            yield from _of_call(node)


def _of_call(call: ast.Call) -> Iterator[tuple[str, ast.expr]]:
    name, args, function = called(call), call.args, call.func
    if name in _COUNTERPARTS and isinstance(function, ast.Attribute):
        yield "function", _with(call, func=_with(function, attr=_COUNTERPARTS[name]))
    match name, args:
        case (("minimum" | "maximum" | "min" | "max"), [_, _]) if len(name) > 3 or isinstance(function, ast.Name):
            yield from (("bound", arg) for arg in args)
        case "cdiv", [left, right]:
            yield "bound", ast.BinOp(left, ast.FloorDiv(), right)
        case (("range" | "static_range"), [_, *_]):
            stop = min(1, len(args) - 1)
            shorter = ast.BinOp(args[stop], ast.Sub(), ast.Constant(1))
            yield "bound", _with(call, args=[*args[:stop], shorter, *args[stop + 1 :]])
        case "where", [_, first, second]:
            yield "mask", second if _is_fill(first) else first
        case "abs", [value]:
            yield "function", value
        case "dot", [left, right, _]:
            yield "dropped term", _with(call, args=[left, right])
        case "to", [ast.Attribute(attr=dtype)] if dtype in _UPCASTS and isinstance(function, ast.Attribute):
            yield "upcast", function.value
    if (position := _MASK_POSITIONS.get(name)) is not None:
        keywords = [keyword for keyword in call.keywords if keyword.arg not in ("mask", "other")]
        if len(args) > position or len(keywords) < len(call.keywords):
            yield "mask", _with(call, args=args[:position], keywords=keywords)


def _is_infinity(node: ast.AST) -> bool:
    if isinstance(node, ast.UnaryOp):
        return _is_infinity(node.operand)
    return called(node) == "float" and "inf" in ast.unparse(node)


def _is_fill(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) or _is_infinity(node)


def _with(node: Node, **fields: Any) -> Node:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
