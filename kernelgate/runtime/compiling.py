"""Compiles kernels for a GPU that isn't there, through their ordinary launchers. Not for a process that interprets."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernelgate import suite
from kernelgate.draw import Draw
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.runtime import launches
from kernelgate.spec import Arguments, Case, Spec
from kernelgate.suite import implementations
from kernelgate.suite.overrides import Gpu, overrides

_MULTIPROCESSORS = {80: 108, 90: 132}


@dataclass(frozen=True)
class Resources:
    """What one compiled kernel needs."""

    kernel: str
    shared_bytes: int


@dataclass(frozen=True)
class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    capability: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"

    def get_current_stream(self, device: str) -> int:
        return 0


@contextlib.contextmanager
def compile_only(capability: int) -> Iterator[list[Any]]:
    """Makes launches on CPU tensors compile for the architecture `capability`, and yields the list of the kernels."""
    compiled: list[Any] = []
    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        launches.compiling_instead(compiled.append),
        mock.patch.object(overrides, "gpu", Gpu(capability, _MULTIPROCESSORS.get(capability, 132))),
        launches.stand_in_timer(run=True),
    ):
        yield compiled


def _stand_ins(spec: Spec, case: Case, dtype: torch.dtype) -> Arguments:
    """Returns arguments with empty floating-point tensors. Integers are valid, since a launcher may read them."""
    args = spec.meta_inputs(dtype, case.params)
    metas = {name: tensor for name, tensor in calling.tensors(args).items() if tensor.is_meta}
    if not all(tensor.is_floating_point() for tensor in metas.values()):
        # These integers were worked out from random values.
        return spec.make_inputs(Draw(dtype, "cpu", 0), **case.params)
    return calling.with_tensors(args, {name: torch.empty_like(x, device="cpu") for name, x in metas.items()})


def compile_case(
    where: suite.Location, kernel: str, name: str, dtype: torch.dtype, case_id: str, capability: int
) -> list[Resources]:
    """Compiles what one case launches, forward and backward. No kernel runs, so any size will do.

    Args:
        where: the suite.
        kernel: the kernel's name.
        name: the implementation's name.
        dtype: the dtype of the inputs.
        case_id: the id of a case or benchmark.
        capability: the architecture, such as 90.
    """
    spec = where.load(kernel).specs[kernel]
    impl = implementations.load(spec, name)
    case = next(case for case in (*spec.benchmarks, *spec.cases) if case.id == case_id)
    leaves = calling.with_leaves(spec, _stand_ins(spec, case, dtype))
    with compile_only(capability) as compiled:
        try:
            outputs = calling.call(spec, impl.function, leaves)
        except NotImplementedError as error:
            if not impl.partial:
                raise
            raise Unsupported(str(error)) from None
        grads = calling.map_floats(calling.differentiable_outputs(spec, outputs), torch.empty_like)
        calling.backward(spec, leaves, outputs, grads)
    return [Resources(kernel.name, kernel.metadata.shared) for kernel in compiled]
