"""Cheap calls: what a launcher does for one kind of call is recorded once, and then repeated with new addresses.

A kind of call is the device, dtype, shape, strides and alignment of each tensor, and the value of every other argument.
A plan holds the PyTorch operators and the compiled kernels that the launcher ran, and never a tensor. A call that can't
be repeated so runs as it is written: one that reads a value, takes a tensor from elsewhere, uses a second stream, starts
a Triton kernel without `launch`, or leaves a buffer to code that is neither Triton's nor a PyTorch operator.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar, cast

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.compiler import CompiledKernel

from kernelgate.kernels._helpers import overrides

MOST_PLANS = 512
"""For each launcher. When it has that many, it starts afresh."""

Launcher = TypeVar("Launcher", bound=Callable[..., Any])
Step = Callable[[list[Tensor], int], None]
"""Takes the call's tensors so far, to which it adds those that it makes, and the stream."""

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_recording = threading.local()


def planned(launcher: Launcher) -> Launcher:
    """For a function of tensors and hashable values, a tensor first, that depends on nothing else.

    It returns new tensors, and starts its kernels through `launch`.
    """
    plans: dict[Hashable, Plan | None] = {}

    @functools.wraps(launcher)
    def call(*args: Any) -> Any:
        if not args[0].is_cuda or _watched():
            return launcher(*args)
        device, driver = args[0].get_device(), triton.runtime.driver.active
        if device != driver.get_current_device():
            with torch.cuda.device(device):
                return call(*args)
        kind = kind_of(args)
        if plan := plans.get(kind):
            return plan.run(args, driver.get_current_stream(device))
        if kind in plans:
            return launcher(*args)
        if len(plans) >= MOST_PLANS:
            plans.clear()
        result, plans[kind] = record(launcher, args, lambda: driver.get_current_stream(device))
        return result

    vars(call)["plans"] = plans
    return cast(Launcher, call)


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]`, in a way that a plan can repeat."""

    def start(*args: Any, **kwargs: Any) -> None:
        compiled = kernel[grid](*args, **kwargs)
        if recorder := getattr(_recording, "recorder", None):
            recorder.add_launch(kernel, compiled, grid, args, kwargs)

    return start


def kind_of(args: Sequence[Any]) -> Hashable:
    # 1, 1.0 and True are equal, and so are the two zeros.
    return tuple(
        [
            (arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.data_ptr() % 16)
            if isinstance(arg, Tensor)
            else (type(arg), arg or repr(arg))
            for arg in args
        ]
    )


def _watched() -> bool:
    """Whether a check, a profiler or a debugger wants to see or steer the launcher."""
    runtime = triton.knobs.runtime
    return bool(
        overrides.choice
        or not overrides.plans
        or torch._C._len_torch_dispatch_stack()
        or runtime.launch_enter_hook.calls
        or runtime.debug
    )


@dataclass(frozen=True)
class View:
    """A part of one of a call's tensors."""

    slot: int
    offset: int = 0
    """In bytes."""
    layout: tuple[torch.Size, tuple[int, ...]] | None = None

    def of(self, tensors: list[Tensor]) -> Tensor:
        whole = tensors[self.slot]
        if self.layout is None:
            return whole
        return whole.as_strided(*self.layout, int(whole.storage_offset()) + self.offset // whole.element_size())


class Plan(NamedTuple):
    inputs: list[int]
    """Which arguments are tensors."""
    steps: list[Step]
    result: View | Sequence[View]

    def run(self, args: Sequence[Any], stream: int) -> Any:
        tensors = [args[index] for index in self.inputs]
        for step in self.steps:
            step(tensors, stream)
        if isinstance(self.result, View):
            return self.result.of(tensors)
        return type(self.result)([view.of(tensors) for view in self.result])  # type: ignore[call-arg]


def record(launcher: Callable[..., Any], args: Sequence[Any], stream: Callable[[], int]) -> tuple[Any, Plan | None]:
    """The launcher's result, and its plan if it can have one. `stream` tells the current one."""
    inputs = [index for index, arg in enumerate(args) if isinstance(arg, Tensor)]
    # One tensor may be passed twice now, and two different ones later.
    args = [arg.detach() if isinstance(arg, Tensor) else arg for arg in args]
    recorder = _recording.recorder = _Recorder([args[index] for index in inputs], stream)
    triton.knobs.runtime.launch_enter_hook.add(recorder.count_launch)
    try:
        with recorder:
            result = launcher(*args)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(recorder.count_launch)
        _recording.recorder = None
    unfilled = bool(recorder.untouched)
    parts = result if type(result) in (tuple, list) else [result]
    views = [recorder.use(part) for part in parts]
    if unfilled or recorder.unrecorded_launches or not recorder.repeatable:
        return result, None
    return result, Plan(inputs, recorder.steps, type(result)(views) if parts is result else views[0])


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor], stream: Callable[[], int]) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.repeatable, self.unrecorded_launches = True, 0
        self.untouched: set[int] = set()
        """The slots of new buffers that no step has been given."""
        self._stream, self._first_stream = stream, stream()
        self._wholes: list[Tensor] = []
        self._views: dict[int, tuple[Tensor, View]] = {}
        """By identity. Holding a tensor keeps its identity from being reused."""
        for tensor in inputs:
            self._add_whole(tensor)

    def use(self, tensor: object) -> View:
        view = self._view_of(tensor)
        self.untouched.discard(view.slot)
        return view

    def _view_of(self, tensor: object) -> View:
        if id(tensor) not in self._views:
            self.repeatable = False
            return View(0)
        return self._views[id(tensor)][1]

    def count_launch(self, _: object) -> None:
        self.unrecorded_launches += getattr(_recording, "recorder", None) is self

    def add_launch(
        self, kernel: Any, compiled: Any, grid: tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self.unrecorded_launches -= 1
        if not isinstance(kernel, triton.JITFunction) or not isinstance(compiled, CompiledKernel) or callable(grid):
            self.repeatable = False
            return
        args = [*args, *(kwargs.get(param.name, param.default) for param in kernel.params[len(args) :])]
        self._add_step(_launching(compiled, grid, args, self.use))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        made = tree_leaves(result)
        if _READS_VALUES.intersection(operator.tags) or not all(isinstance(part, Tensor) for part in made):
            self.repeatable = False
        elif operator.is_view or operator is torch.ops.aten._unsafe_view.default:
            for part in made:
                self._add_view(part, self._view_of(args[0]).slot)
        else:
            if operator.overloadpacket.__name__ in _ALLOCATORS:
                self._add_step(_allocating(result))
                if result.numel():
                    self.untouched.add(len(self._wholes))
            else:
                self._add_step(_calling(operator, *tree_map_only(Tensor, self.use, (args, kwargs or {}))))
            self.repeatable &= torch.Tag.inplace_view not in operator.tags
            for part in made:
                self._add_whole(part)
        return result

    def _add_step(self, step: Step) -> None:
        self.steps.append(step)
        self.repeatable &= self._stream() == self._first_stream

    def _add_whole(self, tensor: Tensor) -> None:
        self._views[id(tensor)] = tensor, View(len(self._wholes))
        self._wholes.append(tensor)

    def _add_view(self, tensor: Tensor, slot: int) -> None:
        whole, layout = self._wholes[slot], (tensor.shape, tensor.stride())
        offset = int(tensor.storage_offset() - whole.storage_offset()) * whole.element_size()
        same = not offset and layout == (whole.shape, whole.stride())
        self._views[id(tensor)] = tensor, View(slot, offset, None if same else layout)
        self.repeatable &= tensor.dtype == whole.dtype


def _allocating(like: Tensor) -> Step:
    shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    return lambda tensors, _: tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device))


def _calling(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
    def step(tensors: list[Tensor], _: int) -> None:
        def filled(arg: Any) -> Any:
            if isinstance(arg, View):
                return arg.of(tensors)
            return [filled(part) for part in arg] if isinstance(arg, list) else arg

        result = operator(*map(filled, args), **{name: filled(arg) for name, arg in kwargs.items()})
        tensors.extend([result] if isinstance(result, Tensor) else result)

    return step


class _Address(int):
    """As much of a tensor as a launch needs."""

    __slots__ = ()
    data_ptr = int.__int__


def _launching(compiled: Any, grid: tuple[int, ...], args: list[Any], view_of: Callable[[object], View]) -> Step:
    """An argument may be a tensor, a tensor descriptor, or a tuple that starts with a tensor."""
    holes: list[tuple[int, int, int, Callable[[int], object]]] = []
    for index, arg in enumerate(args):
        wrap: Callable[[int], object]
        if isinstance(arg, Tensor):
            view, wrap = view_of(arg), int
        elif hasattr(arg, "block_shape"):
            fields = {name: value for name, value in vars(arg).items() if name != "base"}
            view, wrap = view_of(arg.base), functools.partial(_descriptor, fields)
        elif isinstance(arg, tuple) and any(isinstance(part, Tensor) for part in tree_leaves(arg)):
            alone = not any(isinstance(part, Tensor) for part in tree_leaves(arg[1:]))
            view, wrap = view_of(arg[0] if alone else None), functools.partial(_prepended, arg[1:])
        else:
            continue
        args[index] = None
        holes.append((index, view.slot, view.offset, wrap))
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    x, y, z = (*grid, 1, 1)[:3]

    def step(tensors: list[Tensor], stream: int, _loaded: object = compiled) -> None:
        filled = args.copy()
        for index, slot, offset, wrap in holes:
            filled[index] = wrap(tensors[slot].data_ptr() + offset)
        run(x, y, z, stream, function, metadata, None, None, None, *filled)

    return step


def _descriptor(fields: dict[str, Any], address: int) -> object:
    return SimpleNamespace(base=_Address(address), **fields)


def _prepended(rest: tuple[Any, ...], address: int) -> object:
    return address, *rest
