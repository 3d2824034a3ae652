"""Launches Triton kernels with little work on the host.

The first launch of each compiled kernel goes through Triton, and leaves a *launch plan* (see `_plan_writer`), through
which later launches go. A plan holds no length, stride or address, so a new shape costs no more than a repeated one.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton

from kernelgate.kernels._plan_writer import Descriptor, LaunchPlan, write_plan

__all__ = ["Descriptor", "launch"]

_RUNTIME, _COMPILATION = triton.knobs.runtime, triton.knobs.compilation
# Plans rely on the insides of Triton's launcher, which differ between releases.
_KNOWN_TRITON = triton.__version__.startswith("3.6.") and not torch.version.hip
_TRITONS_MODULE = triton.JITFunction.__module__


def launch(kernel: Any, grid: Any) -> Callable[..., None]:
    """Returns a function that does what `kernel[grid]` does, in less time on the host.

    Args:
        kernel: A Triton or Gluon kernel, which may be autotuned.
        grid: A tuple of up to three sizes, or a function that returns one.
    """
    return functools.partial(_launch, kernel, grid)


def _launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    if _needs_triton(kernel, grid):
        if torch.cuda.is_initialized() and not torch.version.hip:
            _ensure_context()
        _launch_through_triton(kernel, grid, args, kwargs)
        return
    _ensure_context()
    device, sizes = torch._C._cuda_getDevice(), (*grid, 1, 1)
    plans: list[LaunchPlan] = vars(kernel).setdefault("launch_plans", [])
    for plan in reversed(plans):
        if plan(sizes, device, args, kwargs):
            return
    compiled = _launch_through_triton(kernel, grid, args, kwargs)
    if compiled and (new := write_plan(kernel, compiled, device, args, kwargs)):
        plans.append(new)


def _needs_triton(kernel: Any, grid: Any) -> bool:
    """Whether more than a plain launch is asked for: by an autotuner, the interpreter, a check or a profiler."""
    # A launch hook is a chain of functions, one function, or None.
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    return bool(
        not _KNOWN_TRITON
        or kernel.run.__module__ != _TRITONS_MODULE
        or type(grid) is not tuple
        or kernel.pre_run_hooks
        or getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
        or _RUNTIME.debug
        or _COMPILATION.instrumentation_mode
    )


def _launch_through_triton(kernel: Any, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def converted(value: Any) -> Any:
        return value.for_triton() if type(value) is Descriptor else value

    return kernel[grid](*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.PyDLL("libcuda.so.1")


def _ensure_context() -> None:
    """Gives a thread that has no CUDA context, such as autograd's, its device's. Encoding a descriptor needs one.

    A context that is current already stays so: it may be a green context.
    """
    context = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        torch.cuda.set_device(torch.cuda.current_device())
