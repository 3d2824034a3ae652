"""Runs launches on the caller's own memory, tells `memcheck` of them, and unwraps their errors."""

import contextlib
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import triton
from torch import Tensor
from triton.runtime import interpreter as stock
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate.errors import Fault
from kernelgate.interpreter import memcheck
from kernelgate.interpreter.patching import Original, replace


def take_over() -> None:
    executor = stock.GridExecutor
    # The tensors are on the host already, and a copy would touch every page of one with huge strides.
    executor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None
    scopes: dict[int, Any] = {}

    @replace(stock, "_patch_lang")
    def patch_language(original: Original, function: Any) -> Any:
        """Patches `tl` once for each module in a launch. The interpreter would for each call of a device function."""
        if id(function.__globals__) not in scopes:
            scopes[id(function.__globals__)] = original(function)
        return types.SimpleNamespace(restore=lambda: None)

    @replace(stock.InterpreterBuilder, "set_grid_dim")
    def set_grid(original: Original, self: Any, *grid: int) -> None:
        original(self, *grid)
        memcheck.begin(grid)

    @replace(executor, "__call__")
    def launch(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
        arguments = [*zip(self.arg_names, args, strict=False), *kwargs.items()]
        tensors = [pair for name, value in arguments for pair in _named_tensors(name, value)]
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings(), memcheck.launch(self.fn.__name__, tensors):
                warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
                original(self, *args, **kwargs)
        except stock.InterpreterError as error:
            cause: BaseException = error
            while isinstance(cause, stock.InterpreterError) and cause.__cause__:
                cause = cause.__cause__
            if isinstance(cause, Fault):
                raise cause from None
            # The interpreter's own NotImplementedError must not pass for an implementation that declines a call.
            raise stock.InterpreterError(f"{self.fn.__name__}: {cause!r}") from cause
        finally:
            while scopes:
                scopes.popitem()[1].restore()


@contextlib.contextmanager
def last_programs(count: int) -> Iterator[None]:
    """Each launch runs only so many programs along its first axis, from the end. They see the whole grid."""
    builder, run = stock.interpreter_builder, stock.InterpretedFunction.run
    set_size, set_place = builder.set_grid_dim, builder.set_grid_idx

    def run_last(function: Any, *args: Any, grid: tuple[int, ...], **kwargs: Any) -> Any:
        skipped = max(0, grid[0] - count)
        with (
            mock.patch.object(builder, "set_grid_dim", lambda x, y, z: set_size(skipped + x, y, z)),
            mock.patch.object(builder, "set_grid_idx", lambda x, y, z: set_place(skipped + x, y, z)),
        ):
            return run(function, *args, grid=(grid[0] - skipped, *grid[1:]), **kwargs)

    with mock.patch.object(stock.InterpretedFunction, "run", run_last):
        yield


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, TensorDescriptor | triton.runtime.jit.TensorWrapper):
        yield from _named_tensors(name, value.base)
    elif isinstance(value, tuple):
        for item in value:
            yield from _named_tensors(name, item)
