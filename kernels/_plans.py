"""Cheap calls: what a function does for one kind of call is recorded once, and then repeated on new addresses.

A kind of call is the device, dtype, shape, strides and alignment of each tensor, the value of every other argument,
and the dtypes that PyTorch would choose. Repeating a plan skips the argument checks, the dispatcher, the launcher's
arithmetic and Triton's binding of arguments.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor

from kernelgate.kernels._helpers import overrides
from kernelgate.kernels._recording import Plan, current, record

MOST_PLANS = 256
"""For each function. When it has that many, it starts afresh."""

Function = TypeVar("Function", bound=Callable[..., Any])

_TENSORS = frozenset([Tensor, torch.nn.Parameter])
_VALUES = frozenset([int, float, bool, str, type(None), torch.dtype])
_RUNTIME = triton.knobs.runtime


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def planned(function: Function) -> Function:
    """For a function that depends on its arguments alone, returns new tensors, and starts its kernels through `launch`.

    A call that autograd, a tracer or a check has to see runs as it is written.
    """
    plans: dict[Hashable, Plan | None] = {}

    def call(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or intercepted() or _watched():
            return function(*args, **kwargs)
        kind, tensors = kind_of((*args, *kwargs.values()))
        if not tensors or not tensors[0].is_cuda or (device := tensors[0].get_device()) != torch._C._cuda_getDevice():
            return function(*args, **kwargs)
        kind = (*kind, *kwargs)
        if plan := plans.get(kind):
            _enter_context()
            return plan.run(tensors, torch._C._cuda_getCurrentRawStream(device))
        if kind in plans:
            return function(*args, **kwargs)
        if len(plans) >= MOST_PLANS:
            plans.clear()
        result, plans[kind] = record(function, args, kwargs, lambda: torch._C._cuda_getCurrentRawStream(device))
        return result

    # `torch.compile` allows each code object only a few compilations.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    vars(call)["plans"] = plans
    return cast(Function, functools.wraps(function)(call))


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]`, in a way that a plan can repeat."""

    def start(*args: Any, **kwargs: Any) -> None:
        _enter_context()
        compiled = kernel[grid](*args, **kwargs)
        if current.recorder:
            current.recorder.add_launch(kernel, compiled, grid, args, kwargs)

    return start


def _enter_context() -> None:
    """Triton needs a current CUDA context to encode a TMA descriptor, and a new thread, such as autograd's, has none.

    Neither `torch.cuda.device` nor an allocation from PyTorch's cache gives it one.
    """
    if not _thread.has_context and torch.cuda.is_initialized():
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_context = True


def kind_of(values: Iterable[Any]) -> tuple[tuple[Hashable, ...], list[Tensor]]:
    """The kind of a call, and its tensors. Both are empty if it can't have a plan."""
    kind: list[Any] = [torch.get_default_dtype(), torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda")]
    tensors, differentiating = [], torch.is_grad_enabled()
    for value in values:
        type_ = type(value)
        if type_ in _VALUES:
            # 1, 1.0 and True are equal, and so are the two zeros.
            kind += type_, value or repr(value)
        elif type_ in _TENSORS and not (differentiating and value.requires_grad) and not value.is_neg():
            kind += value.shape, value.stride(), value.dtype, value.get_device(), value.data_ptr() % 16
            tensors.append(value)
        elif type_ is tuple and all(type(part) is int for part in value):
            kind += type_, value
        else:
            return (), []
    return tuple(kind), tensors


def intercepted() -> bool:
    """Whether a mode, a transform or a tracer has to see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether its memory holds its values."""
    return type(tensor) in _TENSORS and not tensor.is_meta and not tensor.is_neg()


def _watched() -> bool:
    """Whether a check, a profiler or a debugger wants to see or steer the launchers."""
    return bool(overrides.choice or not overrides.plans or _RUNTIME.launch_enter_hook.calls or _RUNTIME.debug)
