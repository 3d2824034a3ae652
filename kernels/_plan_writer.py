"""Writes a launch plan: a short Python function that starts one compiled kernel, if that is right for the arguments.

Triton compiles a kernel for a *specialisation*: its arguments' types, which addresses and integers are multiples of 16,
which integers are 1, and the compile-time constants. A plan tests just that, and passes on whatever the arguments hold:

    def plan(grid, device, args, kwargs):
        a0, a1 = args
        if not (a0.dtype is c1 and a0.is_cuda): return
        ...
        if not (a1 % 16 and a1 != 1): return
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
_INTEGER_RANGES = [(0, 2**30 - 1), (-(2**31), 2**31), (2**31, 2**63), (-(2**63), -(2**31)), (2**63, 2**64)]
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
    writer.require(f"device == {device} and len(kwargs) == {len(kwargs)}", first=True)
    for (name, _), (_, scope) in kernel.used_global_vals.items():
        # Triton raises if one of these has changed since it compiled. A class changes only with its whole module.
        if not isinstance(scope[name], type):
            writer.require(f"{writer.name_of(scope)}[{name!r}] is {writer.name_of(scope[name])}")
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
    sizes = [f"g{axis}" if axis < axes else "1" for axis in range(3)]
    unpacking = f"[{', '.join(sizes[:axes])}] = grid; [{', '.join(f'a{index}' for index in range(len(args)))}] = args"
    tests = "".join(f"        {line}\n" for line in [unpacking, *writer.lines()])
    text = (
        f"def plan(grid, device, args, kwargs):\n    try:\n{tests}"
        # These come from other numbers of sizes, arguments or items, from other keywords, and from what is no tensor.
        "    except (ValueError, KeyError, AttributeError):\n        return\n"
        f"    {writer.name_of(start)}({', '.join([*sizes, 'stream_of(device)', *settings, *passed])})\n"
        "    return True\n"
    )
    exec(compile(text, f"<launch plan of {compiled.name}>", "exec"), writer.scope)
    return writer.scope["plan"]


class _Writer:
    """Each method adds the tests of one argument, and returns the source of what the C function gets for it."""

    def __init__(self, compiled: Any) -> None:
        # A kernel's plans differ mostly in their constants, so the wrong ones are soon passed over.
        self._first_lines: list[str] = []
        self._lines: list[str] = []
        # Most addresses and strides are multiples of 16, and one test of their bits does for all.
        self._aligned: list[str] = []
        self._small_and_aligned: list[str] = []
        # The plan keeps the kernel loaded.
        self.scope = {"compiled": compiled, "stream_of": torch._C._cuda_getCurrentRawStream}
        self._formats = iter(compiled.metadata.tensordesc_meta or ())

    def lines(self) -> list[str]:
        groups = (self._aligned, 15), (self._small_and_aligned, ~(2**30 - 16))
        last = [f"if ({' | '.join(names)}) & {bits}: return" for names, bits in groups if names]
        return [*self._first_lines, *self._lines, *last]

    def require(self, condition: str, first: bool = False) -> None:
        (self._first_lines if first else self._lines).append(f"if not ({condition}): return")

    def name_of(self, value: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = value
        return name

    def literal(self, value: object) -> str:
        return repr(value) if type(value) in (int, bool, type(None)) else self.name_of(value)

    def constant(self, source: str, value: object) -> str:
        if not _is_immutable(value):
            raise _NoPlan
        same = "None" if value is None else self.name_of(value)
        equal = "" if value is None else f" or type({source}) is type({same}) and {source} == {same}"
        self.require(f"{source} is {same}{equal}", first=not source.startswith("x"))
        return "None"

    def argument(self, source: str, value: Any, specialised: bool) -> str:
        if value is None or type(value) is tl.constexpr:
            return self.constant(source, value)
        x = source if source.isidentifier() else self._variable(source)
        if isinstance(value, Tensor):
            return self._address(x, value)
        self.require(f"type({x}) is {self.name_of(type(value))}")
        if isinstance(value, tuple):
            items = {f"x{len(self._lines)}_{index}": item for index, item in enumerate(value)}
            self._lines.append(f"[{', '.join(items)}] = {x}")
            # Triton specialises on a tuple's items, whatever it is told.
            return f"({''.join(self.argument(name, item, True) + ', ' for name, item in items.items())})"
        if type(value) is Descriptor:
            return self._descriptor(x, value)
        if type(value) is int:
            self._integer(x, value, specialised)
        elif type(value) not in (float, bool):
            raise _NoPlan
        return x

    def _variable(self, source: str) -> str:
        name = f"x{len(self._lines)}"
        self._lines.append(f"{name} = {source}")
        return name

    def _integer(self, x: str, value: int, specialised: bool) -> None:
        low, high = next((low, high) for low, high in _INTEGER_RANGES if low <= value < high)
        if not specialised:
            self.require(f"{low} <= {x} < {high}")
        elif value == 1:
            self.require(f"{x} == 1")
        elif value % 16:
            self.require(f"{low} <= {x} < {high} and {x} % 16 and {x} != 1")
        elif low == 0:
            self._small_and_aligned.append(x)
        else:
            self.require(f"{low} <= {x} < {high} and {x} % 16 == 0")

    def _address(self, x: str, tensor: Tensor) -> str:
        if not tensor.is_cuda:
            raise _NoPlan
        self.require(f"{x}.dtype is {self.name_of(tensor.dtype)} and {x}.is_cuda")
        address = self._variable(f"{x}.data_ptr()")
        if tensor.data_ptr() % 16:
            self.require(f"{address} % 16")
        else:
            self._aligned.append(address)
        return address

    def _descriptor(self, x: str, descriptor: Descriptor) -> str:
        from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

        # Before Hopper, Triton emulates descriptors, and gives no format.
        if (format_ := next(self._formats, None)) is None or format_["fp4_padded"]:
            raise _NoPlan
        self.require(f"{x}.block == {tuple(descriptor.block)} and {x}.swizzle == {descriptor.swizzle}")
        address, dtype = self._address(f"{x}.base", descriptor.base), TMA_DTYPE_DEVICE_TO_HOST[format_["elem_type"]]
        shape, strides = self._variable(f"{x}.shape"), self._variable(f"{x}.strides")
        fixed = f"{format_['swizzle']}, {format_['elem_size']}, {dtype}, {tuple(format_['block_size'])}"
        sizes = [f"{field}[{axis}]" for field in (shape, strides) for axis in range(len(descriptor.block))]
        encode = self.name_of(triton.runtime.driver.active.utils.fill_tma_descriptor)
        return f"{encode}({address}, {fixed}, {shape}, {strides}, 0), {', '.join(sizes)}"


def _is_immutable(value: object) -> bool:
    """Whether it will stay equal to itself, which NaN never is."""
    if isinstance(value, tuple):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE) and bool(value == value)
