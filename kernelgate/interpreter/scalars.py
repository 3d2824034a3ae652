"""Gives scalars and loop variables their types on a GPU. As shipped, the interpreter keeps them as Python numbers."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgate.interpreter.patching import Original, cast_to, replace


def patch() -> None:
    @replace(stock.InterpretedFunction, "run")
    def run(original: Original, self: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # Hooks run on the host, and expect plain numbers.
        for hook in self.pre_run_hooks:
            hook(*args, **kwargs)
        signature = inspect.signature(self.fn)
        bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs.keys() & signature.parameters.keys()})
        bound.apply_defaults()
        typed = [_as_declared(signature.parameters[name], value) for name, value in bound.arguments.items()]
        with mock.patch.object(self, "pre_run_hooks", []):
            return original(self, *typed, grid=grid, warmup=warmup)

    @replace(stock, "_implicit_cvt")
    def argument(original: Original, value: Any) -> Any:
        if isinstance(value, bool | float):
            return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
        return _scalar(value, tl.int64) if isinstance(value, int) and 2**31 <= value < 2**32 else original(value)

    @replace(stock, "_patch_lang_tensor")
    def index(original: Original, tensor_class: Any, scope: Any) -> None:
        original(tensor_class, scope)
        scope.set_attr(tensor_class, "__index__", lambda self: int(self.handle.data.item()))

    def visit_loop(self: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        if isinstance(loop.iter, ast.Call) and ast.unparse(loop.iter.func).rpartition(".")[2] == "range":
            loop.iter.func = ast.Name("_kernelgate_loop", ast.Load())
        return self.generic_visit(loop)

    stock.ASTTransformer.visit_For = visit_loop
    # The interpreter lends its own globals to each kernel.
    stock._kernelgate_loop = _loop


def _scalar(value: float, dtype: Any) -> Any:
    return tl.tensor(stock.TensorHandle(np.array([value], stock._get_np_dtype(dtype)), dtype), dtype)


def _loop(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """`range` and `tl.range` with a loop variable that has a type, and overflows, as on a GPU."""
    bounds = (*bounds, hints["step"]) if "step" in hints else bounds
    steps = range(*bounds)
    wide = any(isinstance(bound, tl.tensor) and bound.dtype.primitive_bitwidth == 64 for bound in bounds)
    dtype = tl.int64 if wide or max(abs(steps.start), abs(steps.stop)) >= 2**31 else tl.int32
    return (_scalar(step, dtype) for step in steps)


def _as_declared(parameter: inspect.Parameter, value: Any) -> Any:
    """A number for `stride: tl.int64` has 64 bits on a GPU, however small it is."""
    name = triton.runtime.jit.KernelParam(0, parameter, False, False).annotation_type
    if not name or name.startswith("*") or not isinstance(value, int | float):
        return value
    dtype = tl.str_to_ty(name, None)
    if dtype.is_floating():
        return cast_to(_scalar(value, tl.float64), dtype)
    if isinstance(value, float):
        raise TypeError(f"{parameter.name} is declared as {dtype}, but is {value}")
    return _scalar(value, dtype)
