"""Writes a launch plan: a short Python function that starts one compiled kernel, if that is right for the arguments.

Triton compiles a kernel for a *specialisation*: its arguments' types, which addresses and integers are multiples of 16,
which integers are 1, and the compile-time constants. A plan tests just that, and passes on whatever the arguments hold:

    def plan(grid, device, args, kwargs):
        if len(args) == 2 and ...:
            a0, a1 = args
            if isinstance(a0, Tensor) and a0.dtype is c1 and ... and a1 % 16 != 0:
                start(*grid, stream, ..., a0.data_ptr(), a1)
                return True

A loop over the arguments, such as Triton's own, takes several times as long as the driver's launch.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

LaunchPlan = Callable[[tuple[int, ...], int, tuple[Any, ...], dict[str, Any]], bool | None]
"""Takes a grid, the current device and the kernel's arguments. Returns whether it launched."""

# The first is a part of the second, and Python compares small integers faster.
_INTEGER_RANGES = [(1 - 2**30, 2**30 - 1), (-(2**31), 2**31), (2**31, 2**63), (-(2**63), -(2**31)), (2**63, 2**64)]
_IMMUTABLE = (int, float, str, type(None), tl.constexpr, tl.dtype)


@dataclass(slots=True)
class Descriptor:
    """A tensor descriptor, as an argument of `launch`. It is much quicker to make than Triton's."""

    base: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    swizzle: int | None = None
    """For a Gluon kernel: the width in bytes of the swizzle in shared memory."""

    def for_triton(self) -> Any:
        fields = self.base, list(self.shape), list(self.strides), list(self.block)
        if self.swizzle is None:
            return TensorDescriptor(*fields)
        from triton.experimental.gluon.language import NVMMASharedLayout
        from triton.experimental.gluon.nvidia import hopper

        layout = NVMMASharedLayout(self.swizzle, 8 * self.base.element_size(), rank=len(self.block))
        return hopper.TensorDescriptor(*fields, layout)


class _NoPlan(Exception):
    """An argument is of a kind that only Triton's own launcher takes."""


def write_plan(
    kernel: Any, compiled: Any, axes: int, device: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> LaunchPlan | None:
    """Returns the plan for the `compiled` kernel that Triton 3.6 chose for these arguments, if it can have one.

    Its grids have so many `axes`.
    """
    run = compiled.run
    if run.global_scratch_size or run.profile_scratch_size:
        return None
    writer = _Writer(compiled)
    outline = [f"device == {device} and len(grid) == {axes} and len(args) == {len(args)}"]
    outline += [f"len(kwargs) == {len(kwargs)}", *(f"{name!r} in kwargs" for name in kwargs)]
    for (name, _), (_, scope) in kernel.used_global_vals.items():
        # Triton raises if one of these has changed since it compiled.
        writer.conditions.append(f"{writer.name_of(scope)}.get({name!r}) is {writer.name_of(scope[name])}")
    given = {name: (f"kwargs[{name!r}]", value) for name, value in kwargs.items()}
    given |= {kernel.arg_names[index]: (f"a{index}", value) for index, value in enumerate(args)}
    passed = []
    try:
        for param in kernel.params:
            source, value = given.pop(param.name, (writer.name_of(param.default), param.default))
            if param.is_constexpr:
                passed.append(writer.constant(source, value))
            elif param.do_not_specialize and param.annotation_type in ("i32", "i64") and type(value) is int:
                passed.append(source)
            else:
                passed.append(writer.argument(source, value, specialised=not param.do_not_specialize))
        for source, option in given.values():
            writer.constant(source, option)
    except _NoPlan:
        return None

    # Where there are descriptors, Triton wraps its C function in one that encodes them.
    start = inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch
    no_scratch, no_hooks = (None, None), (None, None, None)
    modes = run.launch_cooperative_grid, run.launch_pdl
    settings = map(writer.literal, (compiled.function, *modes, *no_scratch, compiled.packed_metadata, *no_hooks))
    passed = [*[f"grid[{axis}]" if axis < axes else "1" for axis in range(3)], "stream_of(device)", *settings, *passed]
    text = (
        "def plan(grid, device, args, kwargs):\n"
        f"    if {' and '.join(outline)}:\n"
        f"        [{', '.join(f'a{index}' for index in range(len(args)))}] = args\n"
        f"        if {' and '.join([*writer.first_conditions, *writer.conditions]) or True}:\n"
        f"            {writer.name_of(start)}({', '.join(passed)})\n"
        "            return True\n"
    )
    exec(compile(text, f"<launch plan of {compiled.name}>", "exec"), writer.scope)
    return writer.scope["plan"]


class _Writer:
    """Each method adds the conditions on one argument, and returns the source of what the C function gets for it."""

    def __init__(self, compiled: Any) -> None:
        # A kernel's plans differ mostly in their constants, so the wrong ones are soon passed over.
        self.first_conditions: list[str] = []
        self.conditions: list[str] = []
        # The plan keeps the kernel loaded.
        self.scope = {"compiled": compiled, "Tensor": Tensor, "stream_of": torch._C._cuda_getCurrentRawStream}
        self._formats = iter(compiled.metadata.tensordesc_meta or ())

    def name_of(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def literal(self, value: object) -> str:
        return repr(value) if type(value) in (int, bool, type(None)) else self.name_of(value)

    def constant(self, source: str, value: object) -> str:
        if not _is_immutable(value):
            raise _NoPlan
        same, is_item = self.name_of(value), "[" in source and not source.startswith("kwargs")
        condition = f"({source} is {same} or type({source}) is type({same}) and {source} == {same})"
        (self.conditions if is_item else self.first_conditions).append(condition)
        return "None"

    def argument(self, source: str, value: Any, specialised: bool) -> str:
        if value is None or type(value) is tl.constexpr:
            return self.constant(source, value)
        x = source if source.isidentifier() else f"x{len(self.conditions)}"
        first_use = x if x == source else f"{x} := {source}"
        if isinstance(value, Tensor):
            self.conditions.append(f"isinstance({first_use}, Tensor)")
            return self._address(x, value)
        self.conditions.append(f"type({first_use}) is {self.name_of(type(value))}")
        if isinstance(value, tuple):
            if type(value) is tuple:
                self.conditions.append(f"len({x}) == {len(value)}")
            # Triton specialises on a tuple's items, whatever it is told.
            return f"({''.join(self.argument(f'{x}[{index}]', item, True) + ', ' for index, item in enumerate(value))})"
        if type(value) is Descriptor:
            return self._descriptor(x, value)
        if type(value) is int:
            low, high = next((low, high) for low, high in _INTEGER_RANGES if low <= value < high)
            self.conditions.append(f"{x} == 1" if specialised and value == 1 else f"{low} <= {x} < {high}")
            if specialised and value != 1:
                self.conditions.append(f"{x} % 16 == 0" if value % 16 == 0 else f"{x} % 16 and {x} != 1")
        elif type(value) not in (float, bool):
            raise _NoPlan
        return x

    def _address(self, x: str, tensor: Tensor) -> str:
        if not tensor.is_cuda:
            raise _NoPlan
        address = f"x{len(self.conditions)}"
        aligned = _as_now(f"({address} := {x}.data_ptr()) % 16 == 0", tensor.data_ptr() % 16 == 0)
        self.conditions += [f"{x}.dtype is {self.name_of(tensor.dtype)}", f"{x}.is_cuda", aligned]
        return address

    def _descriptor(self, x: str, descriptor: Descriptor) -> str:
        from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

        # Before Hopper, Triton emulates descriptors, and gives no format.
        if (format_ := next(self._formats, None)) is None or format_["fp4_padded"]:
            raise _NoPlan
        self.conditions.append(f"{x}.block == {tuple(descriptor.block)} and {x}.swizzle == {descriptor.swizzle}")
        address, dtype = self._address(f"{x}.base", descriptor.base), TMA_DTYPE_DEVICE_TO_HOST[format_["elem_type"]]
        fixed = f"{format_['swizzle']}, {format_['elem_size']}, {dtype}, {tuple(format_['block_size'])}"
        sizes = [f"{x}.{field}[{axis}]" for field in ("shape", "strides") for axis in range(len(descriptor.block))]
        encode = self.name_of(triton.runtime.driver.active.utils.fill_tma_descriptor)
        return f"{encode}({address}, {fixed}, {x}.shape, {x}.strides, 0), {', '.join(sizes)}"


def _as_now(condition: str, holds: bool) -> str:
    return condition if holds else f"not {condition}"


def _is_immutable(value: object) -> bool:
    """Whether it will stay equal to itself, which NaN never is."""
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE) and bool(value == value)
