"""Checks the interpreter's launches, loads and stores before they happen.

Grids are always held to CUDA's limits, and accesses to the storages that the launch was given, so that a wrong
kernel can't corrupt the process. Inside `exact`, each element is followed as well: see `shadow`.

A pointer carries the number of the argument that it comes from in its upper bits, which no address uses. So an access
is held to that argument's storage, even if it happens to hit another.
"""

import contextlib
import ctypes
import linecache
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.interpreter.shadow import Kind, Shadow

GRID_LIMITS = (2**31 - 1, 65_535, 65_535)
_ADDRESS_BITS = 52


class _NotRun(Exception):
    pass


@dataclass
class _Buffer:
    """A kernel's argument, and the storage behind it."""

    name: str
    tensor: Tensor
    start: int
    end: int
    shadow: Shadow | None = None


@dataclass
class _State:
    inputs: Mapping[str, Tensor] | None = None
    """The call's own inputs, while the checks are exact."""
    writable: Collection[str] = ()
    blank: int | None = None
    grids: list[tuple[int, ...]] | None = None
    """Collects the grids, while launches aren't run."""
    kernel: str = ""
    buffers: list[_Buffer] = field(default_factory=list)
    grid: tuple[int, ...] = ()
    lost: bool = False
    synchronised: tuple[int, ...] = ()
    """The last program to use a lock or a counter, after which it may touch what others wrote."""


_state = _State()


@contextlib.contextmanager
def exact(inputs: Mapping[str, Tensor], writable: Collection[str] = (), blank: int | None = None) -> Iterator[None]:
    """Follows every element. Kernels may read only the elements of `inputs`, and write those that are `writable`.

    With a `blank`, they may also load memory that was never written, and find those 16 bits there.
    """
    _state.inputs, _state.writable, _state.blank = inputs, set(writable), blank
    try:
        yield
    finally:
        _state.inputs = None


def is_exact() -> bool:
    """Whether this is inside `exact`."""
    return _state.inputs is not None


@contextlib.contextmanager
def grids_only() -> Iterator[list[tuple[int, ...]]]:
    """Checks and collects each launch's grid, and runs none of its programs."""
    _state.grids = []
    try:
        yield _state.grids
    finally:
        _state.grids = None


@contextlib.contextmanager
def launch(kernel: str, tensors: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
    buffers, shadows = [], {}
    for name, tensor in tensors:
        start, size = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        if _state.inputs is not None and start not in shadows:
            views = {name: x for name, x in _state.inputs.items() if x.untyped_storage().data_ptr() == start}
            writable = [view for name, view in views.items() if name in _state.writable]
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
            shadows[start] = Shadow(memory, tensor.element_size(), [*views.values()], writable, _state.blank)
        buffers.append(_Buffer(name, tensor, start, start + size, shadows.get(start)))
    _state.kernel, _state.buffers, _state.lost, _state.synchronised = kernel, buffers, False, ()
    try:
        with contextlib.suppress(_NotRun):
            yield
    finally:
        _state.buffers = []


def begin(grid: Sequence[int]) -> None:
    _state.grid = tuple(int(size) for size in grid)
    for axis, (size, limit) in enumerate(zip(_state.grid, GRID_LIMITS, strict=True)):
        if size > limit:
            raise Fault(
                f"{_state.kernel} is launched on the grid {_state.grid}, but CUDA allows {limit:,} on axis {axis}"
            )
    if _state.grids is not None:
        _state.grids.append(_state.grid)
        raise _NotRun


def lose_track() -> None:
    """Allows accesses outside the launch's tensors, since the kernel has made a pointer out of an integer."""
    _state.lost = True


def pointer_to(address: int) -> int:
    """Returns the pointer that a kernel gets for the argument at `address`."""
    numbers = (number for number, buffer in enumerate(_state.buffers, 1) if buffer.tensor.data_ptr() == address)
    return address + (next(numbers, 0) << _ADDRESS_BITS)


def addresses_of(pointers: Any) -> Any:
    """Returns the addresses behind an array of `pointers`."""
    return pointers & np.uint64(2**_ADDRESS_BITS - 1)


def access(kind: Kind, pointers: Any, mask: Any, width: int, program: tuple[int, ...], values: Any) -> None:
    if np.shape(mask) != pointers.shape:
        mask = np.broadcast_to(mask, pointers.shape)
    addresses = pointers[mask].view(np.int64)
    if kind == "atomic" and pointers.size == 1:
        _state.synchronised = program
    if _state.inputs is not None and values is not None:
        values = np.broadcast_to(values, pointers.shape)[mask]
    while addresses.size:
        origin = round(int(addresses[0]) / 2**_ADDRESS_BITS)
        label = origin << _ADDRESS_BITS
        first = int(addresses[0]) - label
        known = 0 < origin <= len(_state.buffers) and not _state.lost
        own = [_state.buffers[origin - 1]] if known else _state.buffers
        buffer = next((buffer for buffer in own if buffer.start <= first <= buffer.end - width), None)
        if buffer is None:
            if _state.lost:
                return
            nearest = min(own, key=lambda buffer: max(buffer.start - first, first - buffer.end + 1))
            raise _fault("out of bounds", kind, nearest, first, program)
        inside = (addresses >= label + buffer.start) & (addresses <= label + buffer.end - width)
        if buffer.shadow is not None:
            number = int(np.ravel_multi_index(program, _state.grid))
            stored = None if values is None else values[inside]
            offsets = addresses[inside] - (label + buffer.start)
            if found := buffer.shadow.access(kind, offsets, number, stored, _state.synchronised == program):
                raise _fault(found.what, kind, buffer, buffer.start + found.offset, program, found.other)
            values = None if values is None else values[~inside]
        addresses = addresses[~inside]


def _fault(
    what: str, kind: Kind, buffer: _Buffer, address: int, program: tuple[int, ...], other: int | None = None
) -> Fault:
    offset = (address - buffer.tensor.data_ptr()) // buffer.tensor.element_size()
    layout = f"shape {tuple(buffer.tensor.shape)}, strides {buffer.tensor.stride()}"
    if other is not None:
        what += f" program {tuple(int(at) for at in np.unravel_index(other, _state.grid))}"
    hint = "\n  An offset this far out may have overflowed 32 bits." if abs(offset) >= 2**29 else ""
    return Fault(
        f"{what}: {kind} at offset {offset:,} from {buffer.name} ({layout}), "
        f"in program {program} of {_state.kernel}{_source_lines()}{hint}"
    )


def _source_lines() -> str:
    """The kernel's own frames, which lie between the interpreter's launch and its builder."""
    lines = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and not (frame.f_code.co_name == "launch" and _is_machinery(frame)):
        if not _is_machinery(frame):
            path, number = frame.f_code.co_filename, frame.f_lineno
            lines.append(f"\n  {path}:{number}: {linecache.getline(path, number).strip()}")
        frame = frame.f_back
    return "".join(lines)


def _is_machinery(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("triton.", "kernelgate.interpreter", __name__))
