"""Offsets beyond 2³¹ in what a launcher allocates itself, which no input's strides can bring about.

One small problem is repeated millions of times with a stride of 0, results get address space without memory, and the
interpreter runs only the last programs. The last copy's results must be those of the small problem.
"""

import contextlib
import mmap

import pytest
import torch

from kernelgate import interpreter
from kernelgate.numerics import calling
from kernelgate.runtime.memory import OperatorMode

# Linux's MAP_NORESERVE, which Python names only from 3.13 on.
NO_RESERVE = 0x4000
# An offset that wraps around lands in this gap, and not in another tensor.
GAP_BYTES = 2**36
LARGE = 2**24


class AddressSpaceOnly(OperatorMode):
    def __init__(self, allowed=()):
        """The operators that are `allowed` may read a large tensor."""
        super().__init__()
        self._allowed = allowed

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.is_custom(operator):
            with self:
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        reads = not operator.is_view and operator.overloadpacket not in self._allowed
        if "empty" in operator.__name__ or "zeros" in operator.__name__:
            sketch = operator(*args, **kwargs | {"device": "meta"})
            if sketch.numel() > LARGE:
                return unbacked(sketch)
        elif reads and any(torch.is_tensor(arg) and arg.numel() > LARGE for arg in args):
            pytest.fail(f"{operator} would go through all the copies")
        return operator(*args, **kwargs)


def unbacked(sketch):
    try:
        space = mmap.mmap(-1, GAP_BYTES + sketch.nbytes, flags=mmap.MAP_PRIVATE | NO_RESERVE)
    except OSError:
        pytest.skip(f"needs {sketch.nbytes / 2**30:.0f} GiB of address space, which this machine refuses")
    return torch.frombuffer(space, dtype=sketch.dtype, offset=GAP_BYTES).as_strided(sketch.shape, sketch.stride())


@contextlib.contextmanager
def at_far_end(trial, programs=1, allowed=()):
    if trial.device.type != "cpu":
        pytest.skip("only the interpreter can run a part of a grid")
    with AddressSpaceOnly(allowed), interpreter.last_programs(programs):
        yield


def assert_last_copy_is_right(trial, args, copies, axes, programs=1, backward=True):
    """`axes` name the axis of size 1 that is repeated. `programs` is the most that a launch spends on one copy."""

    def repeated(tensors, declared):
        sizes = {each.name: [copies if axis in axes else -1 for axis in each.axes] for each in declared}
        return {name: value.expand(sizes[name]) if name in sizes else value for name, value in tensors.items()}

    with at_far_end(trial, programs):
        alone = trial.attempt(args, trial.gradients if backward else None)
        many, grads = repeated(args, trial.spec.inputs), repeated(alone.grads, trial.spec.outputs)
        results = calling.call_with_gradients(trial.spec, trial.impl.function, many, grads)
    trial.assess(alone)
    for name, expected in alone.results.items():
        last = tuple(slice(-1 if axis in axes else 0, None) for axis in trial.spec.results[name].axes)
        torch.testing.assert_close(results[name][last], expected, rtol=0, atol=0)
