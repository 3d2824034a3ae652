"""Lends tensors to a call: those that it may change get their values back, and the others must keep their bits."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping

from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.numerics import calling, compare, fetching, locate
from kernelgate.numerics.calling import Results
from kernelgate.spec import Arguments, Spec

# Larger inputs aren't copied to see whether a call changes them.
_WATCHED_ELEMENTS = 2**24


class Loan:
    def __init__(self, spec: Spec, tensors: Mapping[str, Tensor], writable: Collection[str], gradients: bool) -> None:
        self._spec, self._tensors, self._gradients = spec, tensors, gradients
        self._writable = calling.among(tensors, writable)
        self._before = {
            name: tensor.detach().clone()
            for name, tensor in tensors.items()
            if name in self._writable or tensor.numel() <= _WATCHED_ELEMENTS
        }

    def start_last_check(self) -> Callable[[], None]:
        """Once the call is over. The function raises if it changed a tensor that it may only read."""
        return self._start_check([name for name in self._tensors if name not in self._writable], "the call")

    def _start_check(self, names: Collection[str], culprit: str) -> Callable[[], None]:
        def changes(name: str) -> Tensor:
            return compare.other_bits(self._tensors[name].detach(), self._before[name])

        changed = fetching.marked(calling.among(self._before, names), changes)

        def require_unchanged() -> None:
            for name in changed():
                what = f"the gradient of {name}" if self._gradients else name
                raise Fault(f"{culprit} changed {what}: {self._whereabouts(name, changes(name))}")

        return require_unchanged

    def after_forward(self, outputs: Results) -> Results:
        """Checks what holds between the two passes, and gives the outputs `apart`."""
        spec = self._spec
        self._start_check([name for name in spec.used_up_inputs if name not in spec.in_place], "the forward pass")()
        for name, tensor in calling.among(self._tensors, spec.updated).items():
            returned = outputs.get(name, tensor).detach()
            if (returned.shape, returned.dtype, returned.device) != (tensor.shape, tensor.dtype, tensor.device):
                raise Fault(f"the call must return its argument {name}, but gave another shape, dtype or device")
            if (differs := compare.other_bits(tensor.detach(), returned)).any():
                raise Fault(f"the argument {name} doesn't hold what was returned: {self._whereabouts(name, differs)}")
        return self.apart(outputs)

    def apart(self, results: Results) -> Results:
        """Detached, and with a copy of each that lies in memory which is to be given back."""
        if not self._writable:
            return calling.detached(results)
        lent = {tensor.untyped_storage().data_ptr() for tensor in self._writable.values()}
        return {
            name: tensor.clone() if tensor.untyped_storage().data_ptr() in lent else tensor
            for name, tensor in calling.detached(results).items()
        }

    @contextlib.contextmanager
    def running(self) -> Iterator["Loan"]:
        try:
            yield self
        finally:
            for name, tensor in self._writable.items():
                overwrite(tensor, self._before[name])

    def _whereabouts(self, name: str, wrong: Tensor) -> str:
        declared = self._spec.results[name] if self._gradients else self._spec.input(name)
        return locate.whereabouts(locate.axes_of(declared.axes if declared else (), wrong.shape), wrong)


@contextlib.contextmanager
def lending_inputs(spec: Spec, args: Arguments) -> Iterator[Loan]:
    tensors = calling.tensors(args)
    with Loan(spec, tensors, spec.writable, gradients=False).running() as loan:
        for tensor in calling.among(tensors, [each.name for each in spec.inputs if each.write_only]).values():
            # NaN in every floating-point dtype, and an integer that is no usual padding.
            filler = -1 if tensor.is_floating_point() else -11
            compare.bits(tensor.data).fill_(filler % 256 if tensor.element_size() == 1 else filler)
        yield loan


def lending_gradients(spec: Spec, grads: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[Loan]:
    return Loan(spec, grads, [output.name for output in spec.outputs if output.grad_used_up], gradients=True).running()


def without_overlap(spec: Spec, args: Arguments) -> Arguments:
    """Nobody can write to a broadcast tensor, so a call that may do so gets a dense copy."""
    if not spec.writable:
        return args
    writable = calling.among(calling.tensors(args), spec.writable)
    return calling.with_tensors(args, {name: x.contiguous() for name, x in writable.items() if 0 in x.stride()})


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Through `data`, so that not even the version counter tells, as with a write by another kernel."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor.data[once].copy_(values.detach()[once])
