"""Makes the interpreter round as a GPU does.

As shipped, it computes on bfloat16 bit patterns, truncates casts, ignores TF32 and misrounds FP8.
"""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgate.interpreter import bfloat16, float8, memcheck
from kernelgate.interpreter.patching import Handle, Original, cast_to, is_bfloat16, narrow, replace, widen


def patch() -> None:
    builder = stock.InterpreterBuilder
    builder.get_bf16 = lambda self, value: narrow([value])
    builder.create_minnumf = lambda self, left, right: self.binary_op(left, right, np.fmin)
    builder.create_maxnumf = lambda self, left, right: self.binary_op(left, right, np.fmax)

    @replace(builder, "unary_op", "binary_op", "ternary_op", "create_fma")
    def elementwise(original: Original, self: Any, *operands: Any) -> Handle:
        was_narrow = any(is_bfloat16(operand) for operand in operands)
        result = original(self, *(map(widen, operands) if was_narrow else operands))
        if result.data.dtype == np.bool_:
            # It would keep its operands' dtype, and turn into numbers when it is broadcast.
            return stock.TensorHandle(result.data, tl.int1)
        return narrow(result.data) if was_narrow else result

    @replace(builder, "cast_impl")
    def cast(original: Original, self: Any, source: Handle, target: Any) -> Handle:
        source = _decoded(source)
        if target.scalar.name in float8.DTYPES:
            return stock.TensorHandle(float8.from_float(source.data, target.scalar.name), target.scalar)
        return narrow(source.data) if target.scalar.is_bf16() else original(self, source, target)

    @replace(builder, "create_fp_to_fp")
    def cast_with_rounding_mode(original: Original, self: Any, source: Handle, target: Any, mode: Any) -> Handle:
        if source.dtype.scalar.name in float8.DTYPES:
            return self.cast_impl(source, target)
        if target.scalar.name in float8.DTYPES:
            bits = float8.from_float(widen(source).data, target.scalar.name, mode == stock._ir.ROUNDING_MODE.RTZ)
            return stock.TensorHandle(bits, target.scalar)
        if source.dtype.scalar.is_fp8() or target.scalar.is_fp8():
            return original(self, source, target, mode)
        if target.scalar.is_bf16():
            return narrow(source.data, truncate=mode == stock._ir.ROUNDING_MODE.RTZ)
        return self.cast_impl(source, target) if is_bfloat16(source) else original(self, source, target, mode)

    @replace(builder, "create_dot")
    def dot(
        original: Original, self: Any, left: Handle, right: Handle, total: Handle, precision: Any, *rest: Any
    ) -> Any:
        if left.dtype.scalar.is_fp32() and precision == stock._ir.INPUT_PRECISION.TF32:
            left, right = (stock.TensorHandle(bfloat16.to_tf32(side.data), tl.float32) for side in (left, right))
        left, right = _decoded(left), _decoded(right)
        if memcheck.is_exact() and total.dtype.scalar.is_fp32():
            # BLAS rounds a row by its place in the tile, so programs that both store one row would seem to race.
            product = np.matmul(left.data, right.data, dtype=np.float64).astype(np.float32)
            return stock.TensorHandle(product + total.data, tl.float32)
        return original(self, left, right, total, precision, *rest)

    @replace(stock.ReduceOps, "apply_impl")
    def reduce(original: Original, self: Any, operands: tuple[Any, ...]) -> Any:
        if self.combine_fn is tl.standard._sum_combine and operands[0].dtype in (tl.bfloat16, tl.float16):
            return _sum_in_own_precision(self, operands[0])
        return _in_float32(original, self, operands)

    replace(stock.ScanOps, "apply_impl")(_in_float32)


def _decoded(value: Handle) -> Handle:
    """In float32, if NumPy holds only its bits."""
    if (name := value.dtype.scalar.name) in float8.DTYPES:
        return stock.TensorHandle(float8.to_float32(value.data, name), tl.float32)
    return widen(value)


def _in_float32(original: Original, operation: Any, operands: tuple[Any, ...]) -> Any:
    were_narrow = [operand.dtype.is_bf16() for operand in operands]
    if not any(were_narrow):
        return original(operation, operands)
    results = original(operation, tuple(cast_to(x, tl.float32) if x.dtype.is_bf16() else x for x in operands))
    results = results if isinstance(results, tuple | list) else [results]
    return [cast_to(result, tl.bfloat16) if was else result for result, was in zip(results, were_narrow, strict=False)]


def _sum_in_own_precision(reduction: Any, operand: Any) -> Any:
    """A GPU rounds every partial sum of a 16-bit tensor. Block sizes are powers of two, so halving ends at one."""
    data = operand.handle.data
    for axis in range(data.ndim) if reduction.axis is None else [reduction.axis]:
        while data.shape[axis] > 1:
            halves = (stock.TensorHandle(half, operand.dtype) for half in np.split(data, 2, axis))
            data = stock.interpreter_builder.create_fadd(*halves).data
    return reduction.to_tensor(data if reduction.keep_dims else data.squeeze(reduction.axis), operand.dtype)
