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
_MOST_PLANS = 64
"""For each kernel. They are tried in turn, the newest first."""


def launch(kernel: Any, grid: Any) -> Callable[..., None]:
    """Returns a function that does what `kernel[grid]` does, in less time on the host.

    Args:
        kernel: A Triton or Gluon kernel, which may be autotuned.
        grid: A tuple of up to three sizes, or a function that returns one.
    """
    # Triton itself launches for an autotuner, the interpreter, a check or a profiler. A launch hook is a chain of
    # functions, one function, or None.
    enter, leave = _RUNTIME.launch_enter_hook, _RUNTIME.launch_exit_hook
    plain = _KNOWN_TRITON and type(grid) is tuple and kernel.run.__module__ == _TRITONS_MODULE
    hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    if not plain or hooked or kernel.pre_run_hooks or _RUNTIME.debug or _COMPILATION.instrumentation_mode:
        return functools.partial(_launch_through_triton, kernel, grid)
    return functools.partial(_launch_by_plan, kernel, grid)


def _launch_by_plan(kernel: Any, grid: tuple[int, ...], /, *args: Any, **kwargs: Any) -> None:
    device = torch._C._cuda_getDevice()
    plans: list[LaunchPlan] = getattr(kernel, "launch_plans", [])
    try:
        for plan in plans:
            if plan(grid, device, args, kwargs):
                return
    except RuntimeError:
        # Looking for a context beforehand would slow every launch down.
        if _has_context():
            raise
    compiled = _launch_through_triton(kernel, grid, *args, **kwargs)
    if compiled and (new := write_plan(kernel, compiled, len(grid), device, args, kwargs)):
        kernel.launch_plans = [new, *plans[: _MOST_PLANS - 1]]


def _launch_through_triton(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    def converted(value: Any) -> Any:
        return value.for_triton() if type(value) is Descriptor else value

    # As shipped, the interpreter computes on bfloat16's bit patterns, and with NumPy 2.4 it can't run a loop.
    if _RUNTIME.interpret:
        from kernelgate import interpreter

        interpreter.install()
    # Encoding a descriptor needs a CUDA context, and a new thread, such as autograd's, has none. One that is current
    # stays so: it may be a green context.
    if torch.cuda.is_initialized() and not torch.version.hip and not _has_context():
        torch.cuda.set_device(torch.cuda.current_device())
    return kernel[grid](*map(converted, args), **{name: converted(value) for name, value in kwargs.items()})


def _has_context() -> bool:
    context = ctypes.c_void_p()
    _driver().cuCtxGetCurrent(ctypes.byref(context))
    return bool(context)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
