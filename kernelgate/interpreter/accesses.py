"""Shows `memcheck` every load, store and atomic."""

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgate.interpreter import bfloat16, memcheck
from kernelgate.interpreter.patching import Handle, Original, is_bfloat16, replace


def watch() -> None:
    builder = stock.InterpreterBuilder

    def report(kind: memcheck.Kind, pointers: Handle, mask: Any, values: Handle | None) -> None:
        mask = mask.data if isinstance(mask, stock.TensorHandle) else mask
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        program = stock.interpreter_builder.grid_idx
        memcheck.access(kind, pointers.data, mask, width, program, None if values is None else values.data)

    @replace(stock, "_implicit_cvt")
    def convert_argument(original: Original, argument: Any) -> Any:
        converted = original(argument)
        if hasattr(argument, "data_ptr"):
            converted.handle.data[0] = memcheck.pointer_to(argument.data_ptr())
        return converted

    @replace(stock._interpreter, "load", "store", "atomic_cas")
    def touch(original: Original, pointers: Any, *rest: Any) -> Any:
        return original(memcheck.addresses_of(pointers), *rest)

    @replace(stock._interpreter, "atomic_rmw")
    def update(original: Original, operation: Any, pointers: Any, *rest: Any) -> Any:
        return original(operation, memcheck.addresses_of(pointers), *rest)

    @replace(builder, "create_masked_load")
    def load(original: Original, self: Any, pointers: Handle, mask: Any, *rest: Any, **options: Any) -> Handle:
        report("load", pointers, mask, None)
        return original(self, pointers, mask, *rest, **options)

    @replace(builder, "create_masked_store")
    def store(original: Original, self: Any, pointers: Handle, values: Handle, mask: Any, *rest: Any) -> None:
        report("store", pointers, mask, values)
        original(self, pointers, values, mask, *rest)

    @replace(builder, "create_atomic_cas")
    def exchange(original: Original, self: Any, pointers: Handle, *rest: Any) -> Handle:
        report("atomic", pointers, True, None)
        return original(self, pointers, *rest)

    @replace(builder, "create_atomic_rmw")
    def atomic(original: Original, self: Any, operation: Any, pointers: Handle, values: Handle, *rest: Any) -> Handle:
        report("atomic", pointers, rest[0], None)
        if is_bfloat16(values):
            return _add_atomically(pointers.data, values.data, rest[0].data)
        return original(self, operation, pointers, values, *rest)

    @replace(builder, "create_int_to_ptr")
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
