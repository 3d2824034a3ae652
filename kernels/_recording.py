"""Records the PyTorch operators and the compiled kernels that a function runs, as a plan that holds no tensor.

A call has no plan if it reads a value, takes a tensor from elsewhere, uses a second stream, starts a Triton kernel
without `launch`, or leaves a new buffer to code that is neither Triton's nor a PyTorch operator.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.compiler import CompiledKernel

from kernelgate.kernels._relaunch import Step, relaunching

_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Current(threading.local):
    recorder: "Recorder | None" = None


current = _Current()


@dataclass(frozen=True)
class View:
    """A part of one of a call's tensors, or without a layout all of it."""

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
    steps: list[Step]
    result: Any
    """A view, or a tuple or list of them."""

    def run(self, tensors: list[Tensor], stream: int) -> Any:
        """`tensors` are those among the arguments, in their order."""
        for step in self.steps:
            step(tensors, stream)
        if type(self.result) is View:
            return self.result.of(tensors)
        return type(self.result)([view.of(tensors) for view in self.result])


def record(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], stream: Callable[[], int]
) -> tuple[Any, Plan | None]:
    """The function's result, and its plan if it can have one. `stream` tells the current one."""
    # One tensor may be passed twice now, and two different ones later.
    values = [value.detach() if isinstance(value, Tensor) else value for value in (*args, *kwargs.values())]
    recorder = current.recorder = Recorder([value for value in values if isinstance(value, Tensor)], stream)
    triton.knobs.runtime.launch_enter_hook.add(recorder.count_launch)
    try:
        with recorder:
            result = function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(recorder.count_launch)
        current.recorder = None
    return result, recorder.plan_for(result)


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor], stream: Callable[[], int]) -> None:
        super().__init__()
        self._steps: list[Step] = []
        self._repeatable, self._unrecorded_launches = True, 0
        self._untouched: set[int] = set()
        """The slots of new buffers that no step has been given."""
        self._stream, self._first_stream = stream, stream()
        self._wholes: list[Tensor] = []
        self._views: dict[int, tuple[Tensor, View]] = {}
        """By identity. Holding a tensor keeps its identity from being reused."""
        for tensor in inputs:
            self._add_whole(tensor)

    def count_launch(self, _: object) -> None:
        self._unrecorded_launches += current.recorder is self

    def add_launch(
        self, kernel: Any, compiled: Any, grid: tuple[int, ...], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._unrecorded_launches -= 1
        if not isinstance(kernel, triton.JITFunction) or not isinstance(compiled, CompiledKernel) or callable(grid):
            self._repeatable = False
            return
        args = [*args, *(kwargs.get(param.name, param.default) for param in kernel.params[len(args) :])]
        self._add_step(relaunching(compiled, grid, args, self._locate))

    def plan_for(self, result: Any) -> Plan | None:
        views = type(result)(map(self._view_of, result)) if type(result) in (tuple, list) else self._view_of(result)
        whole = self._repeatable and not self._unrecorded_launches and not self._untouched
        return Plan(self._steps, views) if whole else None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        made = tree_leaves(result)
        if _UNREPEATABLE.intersection(operator.tags) or not all(isinstance(part, Tensor) for part in made):
            self._repeatable = False
        elif _are_views(made, operator, args):
            for part in made:
                self._add_view(part, self._view_of(args[0]).slot)
        else:
            if operator.overloadpacket.__name__ in _ALLOCATORS:
                self._add_step(_allocating(result))
                self._untouched |= {len(self._wholes)} if result.numel() else set()
            else:
                self._add_step(_calling(operator, *tree_map_only(Tensor, self._use, (args, kwargs or {}))))
            for part in made:
                self._add_whole(part)
        return result

    def _view_of(self, tensor: object) -> View:
        if id(tensor) not in self._views:
            self._repeatable = False
            return View(0)
        return self._views[id(tensor)][1]

    def _use(self, tensor: object) -> View:
        view = self._view_of(tensor)
        self._untouched.discard(view.slot)
        return view

    def _locate(self, tensor: object) -> tuple[int, int]:
        view = self._use(tensor)
        return view.slot, view.offset

    def _add_step(self, step: Step) -> None:
        self._steps.append(step)
        self._repeatable &= self._stream() == self._first_stream

    def _add_whole(self, tensor: Tensor) -> None:
        self._views[id(tensor)] = tensor, View(len(self._wholes))
        self._wholes.append(tensor)

    def _add_view(self, tensor: Tensor, slot: int) -> None:
        whole, layout = self._wholes[slot], (tensor.shape, tensor.stride())
        offset = int(tensor.storage_offset() - whole.storage_offset()) * whole.element_size()
        same = not offset and layout == (whole.shape, whole.stride())
        self._views[id(tensor)] = tensor, View(slot, offset, None if same else layout)
        self._repeatable &= tensor.dtype == whole.dtype


def _are_views(made: list[Tensor], operator: Any, args: Sequence[Any]) -> bool:
    """The schemas of `contiguous`, `reshape` and `to` say "view" even when the call made a copy."""
    may_be = operator.is_view or operator is torch.ops.aten._unsafe_view.default
    return may_be and all(part.untyped_storage() is args[0].untyped_storage() for part in made)


def _allocating(like: Tensor) -> Step:
    shape, strides, dtype = tuple(like.shape), like.stride(), like.dtype
    if like.is_cuda and like.get_device() == torch.cuda.current_device():
        # As in the code that `torch.compile` writes.
        return lambda tensors, _: tensors.append(_empty_strided_cuda(shape, strides, dtype))
    allocate = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=like.device)
    return lambda tensors, _: tensors.append(allocate())


def _calling(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Step:
    def step(tensors: list[Tensor], _: int) -> None:
        result = operator(*_filled([*args], tensors), **{name: _filled(arg, tensors) for name, arg in kwargs.items()})
        tensors.extend([result] if isinstance(result, Tensor) else result)

    return step


def _filled(arg: Any, tensors: list[Tensor]) -> Any:
    """No closure, since one that calls itself is a reference cycle, which would keep the tensors."""
    if isinstance(arg, View):
        return arg.of(tensors)
    return [_filled(part, tensors) for part in arg] if isinstance(arg, list) else arg
