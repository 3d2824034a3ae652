"""Tells an implementation that has kernels of its own from one in plain PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock


@contextlib.contextmanager
def counting_launches() -> Iterator[list[str]]:
    """Collects the name of each Triton kernel that is launched, compiled or interpreted."""
    import triton

    if triton.knobs.runtime.interpret:
        from triton.runtime.interpreter import InterpretedFunction as Kernel
    else:
        from triton.runtime.jit import JITFunction as Kernel
    names, run = [], Kernel.run

    def counted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        names.append(kernel.fn.__name__)
        return run(kernel, *args, **kwargs)

    with mock.patch.object(Kernel, "run", counted):
        yield names
