"""Makes Triton's interpreter compute as a GPU does, and shows `memcheck` every launch and access.

As shipped, the interpreter does arithmetic on bfloat16 bit patterns, truncates casts, ignores TF32 and the declared
types of arguments, and keeps float arguments and loop variables as Python numbers. This is the only module that touches
its private names, and `interpreter_selftest` refuses a Triton on which the result is wrong.
"""

import ast
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter as stock
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate import bfloat16, interpreter_types, memcheck
from kernelgate.errors import Fault, SetupError

Original = Callable[..., Any]
Handle = Any


@functools.cache
def install() -> None:
    from kernelgate import interpreter_selftest

    try:
        _mend_arithmetic()
        _mend_scalars()
        _watch_memory()
        _take_over_launches()
        _save_time()
        problems = interpreter_selftest.problems()
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
    if problems:
        raise SetupError(
            f"the interpreter of Triton {triton.__version__} fails kernelgate's self-test, so CPU results would "
            f"mean nothing: {'; '.join(problems)}. Use a GPU, or a Triton that the README lists"
        )


@contextlib.contextmanager
def last_programs(count: int) -> Iterator[None]:
    """Each launch runs only so many programs along its first axis, from the end. They see the whole grid."""
    builder, run = stock.interpreter_builder, stock.InterpretedFunction.run
    set_size, set_place = builder.set_grid_dim, builder.set_grid_idx

    def run_last(function: Any, *args: Any, grid: tuple[int, ...], **kwargs: Any) -> Any:
        skipped = max(0, grid[0] - count)
        with (
            mock.patch.object(builder, "set_grid_dim", lambda x, y, z: set_size(skipped + x, y, z)),
            mock.patch.object(builder, "set_grid_idx", lambda x, y, z: set_place(skipped + x, y, z)),
        ):
            return run(function, *args, grid=(grid[0] - skipped, *grid[1:]), **kwargs)

    with mock.patch.object(stock.InterpretedFunction, "run", run_last):
        yield


def _replace(owner: Any, *names: str) -> Callable[[Original], None]:
    """Puts the decorated function in place of each attribute, and hands it the original as its first argument."""

    def decorate(function: Original) -> None:
        def replacing(original: Original) -> Original:
            return lambda *args, **kwargs: function(original, *args, **kwargs)

        for name in names:
            setattr(owner, name, replacing(getattr(owner, name)))

    return decorate


def _is_bfloat16(value: Any) -> bool:
    return isinstance(value, stock.TensorHandle) and value.dtype.scalar.name == "bf16"


def _widen(value: Any) -> Any:
    return stock.TensorHandle(bfloat16.to_float32(value.data), tl.float32) if _is_bfloat16(value) else value


def _narrow(values: Any, truncate: bool = False) -> Handle:
    return stock.TensorHandle(bfloat16.from_float(values, truncate), tl.bfloat16)


def _cast(tensor: Any, dtype: Any) -> Any:
    kind = tl.block_type(dtype, tensor.type.shape) if tensor.type.is_block() else dtype
    return tl.tensor(stock.interpreter_builder.cast_impl(tensor.handle, dtype), kind)


def _mend_arithmetic() -> None:
    builder = stock.InterpreterBuilder
    builder.get_bf16 = lambda self, value: _narrow([value])
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)

    @_replace(builder, "unary_op", "binary_op", "ternary_op", "create_fma")
    def elementwise(original: Original, self: Any, *operands: Any) -> Handle:
        if not any(_is_bfloat16(operand) for operand in operands):
            return original(self, *operands)
        result = original(self, *(_widen(operand) for operand in operands)).data
        return stock.TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _narrow(result)

    @_replace(builder, "cast_impl")
    def cast(original: Original, self: Any, source: Handle, target: Any) -> Handle:
        source = _widen(source)
        return _narrow(source.data) if target.scalar.is_bf16() else original(self, source, target)

    @_replace(builder, "create_fp_to_fp")
    def cast_with_rounding_mode(original: Original, self: Any, source: Handle, target: Any, mode: Any) -> Handle:
        if source.dtype.scalar.is_fp8() or target.scalar.is_fp8():
            return original(self, source, target, mode)
        if target.scalar.is_bf16():
            return _narrow(source.data, truncate=mode == stock._ir.ROUNDING_MODE.RTZ)
        return self.cast_impl(source, target) if _is_bfloat16(source) else original(self, source, target, mode)

    @_replace(builder, "create_dot")
    def dot(
        original: Original, self: Any, left: Handle, right: Handle, total: Handle, precision: Any, *rest: Any
    ) -> Any:
        if left.dtype.scalar.is_fp32() and precision == stock._ir.INPUT_PRECISION.TF32:
            left, right = (stock.TensorHandle(bfloat16.to_tf32(side.data), tl.float32) for side in (left, right))
        return original(self, _widen(left), _widen(right), total, precision, *rest)

    @_replace(stock.ReduceOps, "apply_impl")
    def reduce(original: Original, self: Any, operands: tuple[Any, ...]) -> Any:
        if self.combine_fn is tl.standard._sum_combine and operands[0].dtype in (tl.bfloat16, tl.float16):
            return _sum_in_own_precision(self, operands[0])
        return _in_float32(original, self, operands)

    _replace(stock.ScanOps, "apply_impl")(_in_float32)


def _in_float32(original: Original, operation: Any, operands: tuple[Any, ...]) -> Any:
    narrow = [operand.dtype.is_bf16() for operand in operands]
    if not any(narrow):
        return original(operation, operands)
    results = original(operation, tuple(_cast(x, tl.float32) if x.dtype.is_bf16() else x for x in operands))
    results = results if isinstance(results, tuple | list) else [results]
    return [_cast(result, tl.bfloat16) if was else result for result, was in zip(results, narrow, strict=False)]


def _sum_in_own_precision(reduction: Any, operand: Any) -> Any:
    """A GPU rounds every partial sum of a 16-bit tensor. Block sizes are powers of two, so halving ends at one."""
    data = operand.handle.data
    for axis in range(data.ndim) if reduction.axis is None else [reduction.axis]:
        while data.shape[axis] > 1:
            halves = (stock.TensorHandle(half, operand.dtype) for half in np.split(data, 2, axis))
            data = stock.interpreter_builder.create_fadd(*halves).data
    return reduction.to_tensor(data if reduction.keep_dims else data.squeeze(reduction.axis), operand.dtype)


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
        return _cast(_scalar(value, tl.float64), dtype)
    if isinstance(value, float):
        raise TypeError(f"{parameter.name} is declared as {dtype}, but is {value}")
    return _scalar(value, dtype)


def _mend_scalars() -> None:
    @_replace(stock.InterpretedFunction, "run")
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

    @_replace(stock, "_implicit_cvt")
    def argument(original: Original, value: Any) -> Any:
        if isinstance(value, bool | float):
            return _scalar(value, tl.int1 if isinstance(value, bool) else tl.float32)
        return _scalar(value, tl.int64) if isinstance(value, int) and 2**31 <= value < 2**32 else original(value)

    @_replace(stock, "_patch_lang_tensor")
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


def _watch_memory() -> None:
    builder = stock.InterpreterBuilder

    def report(kind: memcheck.Kind, pointers: Handle, mask: Any, values: Handle | None) -> None:
        mask = mask.data if isinstance(mask, stock.TensorHandle) else mask
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        program = stock.interpreter_builder.grid_idx
        memcheck.access(kind, pointers.data, mask, width, program, None if values is None else values.data)

    @_replace(builder, "create_masked_load")
    def load(original: Original, self: Any, pointers: Handle, mask: Any, *rest: Any, **options: Any) -> Handle:
        report("load", pointers, mask, None)
        return original(self, pointers, mask, *rest, **options)

    @_replace(builder, "create_masked_store")
    def store(original: Original, self: Any, pointers: Handle, values: Handle, mask: Any, *rest: Any) -> None:
        report("store", pointers, mask, values)
        original(self, pointers, values, mask, *rest)

    @_replace(builder, "create_atomic_cas")
    def exchange(original: Original, self: Any, pointers: Handle, *rest: Any) -> Handle:
        report("atomic", pointers, True, None)
        return original(self, pointers, *rest)

    @_replace(builder, "create_atomic_rmw")
    def atomic(original: Original, self: Any, operation: Any, pointers: Handle, values: Handle, *rest: Any) -> Handle:
        report("atomic", pointers, rest[0], None)
        if _is_bfloat16(values):
            return _add_atomically(pointers.data, values.data, rest[0].data)
        return original(self, operation, pointers, values, *rest)

    @_replace(builder, "create_int_to_ptr")
    def forge_pointer(original: Original, *args: Any) -> Handle:
        memcheck.lose_track()
        return original(*args)


def _add_atomically(addresses: Any, addends: Any, mask: Any) -> Handle:
    """Addition is the only atomic that bfloat16 has. Lanes go one by one, since two may share an address."""
    before = np.zeros(addresses.shape, np.uint16)
    on = np.ones(1, np.bool_)
    for lane in zip(*np.nonzero(np.broadcast_to(mask, addresses.shape)), strict=True):
        address = np.array([addresses[lane]])
        old = stock._interpreter.load(address, on, np.zeros(1, np.uint16), np.dtype(np.uint16))
        total = bfloat16.to_float32(old) + bfloat16.to_float32(np.array([addends[lane]]))
        stock._interpreter.store(address, bfloat16.from_float(total), on)
        before[lane] = old[0]
    return stock.TensorHandle(before, tl.bfloat16)


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, TensorDescriptor | triton.runtime.jit.TensorWrapper):
        yield from _named_tensors(name, value.base)
    elif isinstance(value, tuple):
        for item in value:
            yield from _named_tensors(name, item)


class _NothingToRestore:
    def restore(self) -> None:
        pass


def _take_over_launches() -> None:
    executor = stock.GridExecutor
    # The tensors are on the host already, and a copy would touch every page of one with huge strides.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    scopes: dict[int, Any] = {}

    @_replace(stock, "_patch_lang")
    def patch_language(original: Original, function: Any) -> _NothingToRestore:
        """Once for each module in a launch, where the interpreter would do it for each call of a device function."""
        if id(function.__globals__) not in scopes:
            scopes[id(function.__globals__)] = original(function)
        return _NothingToRestore()

    @_replace(stock.InterpreterBuilder, "set_grid_dim")
    def set_grid(original: Original, self: Any, *grid: int) -> None:
        original(self, *grid)
        memcheck.begin(grid)

    @_replace(executor, "__call__")
    def launch(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = [*zip(self.arg_names, args, strict=False), *kwargs.items()]
        tensors = [pair for name, value in arguments for pair in _named_tensors(name, value)]
        try:
            with np.errstate(all="ignore"), memcheck.launch(self.fn.__name__, tensors):
                original(self, *args, **kwargs)
        except stock.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, stock.InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, Fault):
                raise cause from None
            # The interpreter's own NotImplementedError must not pass for an implementation that declines a call.
            raise stock.InterpreterError(f"{self.fn.__name__}: {cause!r}") from cause
        finally:
            while scopes:
                scopes.popitem()[1].restore()


def _save_time() -> None:
    interpreter_types.share()
    # Overflow checks are computed and then dropped, unless Triton is debugging.
    options = stock.interpreter_builder.options
    stock.interpreter_builder.options = dataclasses.replace(options, sanitize_overflow=False)
    numpy_types: dict[str, Any] = {}

    @_replace(stock, "_get_np_dtype")
    def numpy_type(original: Original, dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = original(dtype)
        return numpy_types[dtype.name]
