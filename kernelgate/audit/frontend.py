"""Asks Triton's compiler whether a mutant is a kernel at all.

The interpreter can't tell: it runs code that the compiler refuses, such as a loop that changes a variable's type, and
raises for code that compiles, such as a loop with a step of 0. So the launches that reach a mutant are packed up where
they are interpreted, and put to the compiler's front end in another process.
"""

import contextlib
import functools
import importlib
import io
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from unittest import mock

import torch
import triton
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, KernelInterface
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate import suite
from kernelgate.audit import planting
from kernelgate.audit.mutants import Mutant
from kernelgate.errors import SetupError
from kernelgate.isolation import trees
from kernelgate.runtime import compiling
from kernelgate.suite import tolerances

_CAPABILITY = 90


class Launch(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def signature(self) -> str:
        """A key that is the same for launches with the same types and compile-time constants."""
        annotations = self.function.fn.__annotations__
        named = dict(zip(self.function.arg_names, self.args, strict=False)) | self.kwargs
        parts = [value if "constexpr" in str(annotations.get(name)) else _type(value) for name, value in named.items()]
        return repr((self.function.fn.__name__, parts))

    def packed(self) -> bytes:
        buffer = io.BytesIO()
        _Packer(buffer).dump(tuple(self))
        return buffer.getvalue()


def _type(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype
    if isinstance(value, TensorDescriptor):
        return value.base.dtype, value.block_shape
    if isinstance(value, tuple):
        return [_type(item) for item in value]
    return type(value) if isinstance(value, int | float) else value


class _Packer(pickle.Pickler):
    """Tensors travel without their memory, and device functions by name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return _meta_tensor, (tuple(value.shape), value.dtype)
        if isinstance(value, KernelInterface):
            return _jit_function, (value.fn.__module__, value.fn.__name__)
        return NotImplemented


def _meta_tensor(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _jit_function(module: str, name: str) -> Any:
    function = getattr(importlib.import_module(module), name)
    while not isinstance(function, JITFunction):
        # Inside `triton.autotune` and its like, whose choices are among the arguments by now.
        function = function.fn
    return function


@functools.cache
def load(root: Path, kernels: tuple[str, ...], scratch: str) -> None:
    """Loads the `kernels` of the suite at `root` for the compiler, which keeps its files in `scratch`."""
    specs = suite.load(root, root / tolerances.FILE_NAME, kernels).specs
    trees.prove_imports(spec.kernel for spec in specs.values())
    # A caller's place in the cache doesn't follow a function that is planted under it.
    triton.knobs.compilation.always_compile = True
    triton.knobs.cache.dir = tempfile.tempdir = scratch
    # The compiler prints a whole module for some of the errors that are expected here.
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def refusal(root: Path, mutant: Mutant, launches: list[bytes]) -> str:
    """Returns why the compiler refuses `mutant` for one of the `launches`, if it does. Restores the original."""
    path, name = root / mutant.file, mutant.name.function.rpartition(".")[2]
    planting.plant(path, mutant.source, name)
    complaint = _complaint(launches)
    planting.plant(path, mutant.original, name)
    if complaint and (own := _complaint(launches)):
        raise SetupError(f"{mutant.name.function} doesn't compile even as it is: {own}")
    return complaint


class _Accepted(BaseException):
    """Ends a compilation after the front end. What follows takes ten times as long, and checks no types."""


def _complaint(launches: Iterable[bytes]) -> str:
    make_ir = ASTSource.make_ir

    def front_end_only(*args: Any, **kwargs: Any) -> NoReturn:
        make_ir(*args, **kwargs)
        raise _Accepted

    with compiling.compile_only(_CAPABILITY), mock.patch.object(ASTSource, "make_ir", front_end_only):
        for launch in launches:
            try:
                function, args, kwargs = pickle.loads(launch)
                with contextlib.suppress(_Accepted):
                    function[(1,)](*args, **kwargs)
            except Exception as error:
                cause: BaseException = error
                while cause.__cause__:
                    cause = cause.__cause__
                if isinstance(cause, MemoryError | OSError | subprocess.SubprocessError):
                    # The machine's trouble says nothing about the mutant.
                    raise
                return (str(cause).strip().splitlines() or [repr(cause)])[-1]
    return ""
