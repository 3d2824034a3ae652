"""Lends tensors to a call: those that it may change get their values back, and the others must keep their bits."""

from collections.abc import Collection, Mapping
from typing import Self

import torch
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.expected import is_inexact
from kernelgate.numerics import calling, checksums, compare, locate, views
from kernelgate.numerics.calling import Results
from kernelgate.spec import Arguments, Spec

# A larger tensor that may only be read is watched through checksums.
_MOST_COPIED_ELEMENTS = 2**24


class Loan:
    """A context manager around a call. On exit it raises Fault if a read-only tensor changed, and restores the others.

    Args:
        spec: the kernel's spec.
        tensors: the inputs by name, or the incoming gradients by output name.
        writable: the names of those that the call may change.
        gradients: whether `tensors` are incoming gradients.
    """

    def __init__(self, spec: Spec, tensors: Mapping[str, Tensor], writable: Collection[str], gradients: bool) -> None:
        self._spec, self._tensors, self._gradients = spec, tensors, gradients
        self._writable = calling.select(tensors, writable)
        self._copies = {
            name: tensor.detach().clone()
            for name, tensor in tensors.items()
            if name in self._writable or tensor.numel() <= _MOST_COPIED_ELEMENTS
        }
        self._checksums = {name: checksums.of_blocks(x) for name, x in tensors.items() if name not in self._copies}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # First, since a tensor that may only be read can overlap one that may be written.
        for name, tensor in self._writable.items():
            overwrite(tensor, self._copies[name])
        if error is None:
            self._require_unchanged([name for name in self._tensors if name not in self._writable], "the call")

    def check_forward(self, outputs: Results) -> None:
        """Raises Fault if the forward pass changed what only backward may use up, or `outputs` misstate an update."""
        spec = self._spec
        for_backward = calling.select(
            self._tensors, [each.name for each in spec.inputs if each.used_up_by == "backward"]
        )
        self._require_unchanged([name for name in for_backward if name not in self._updated()], "the forward pass")
        for name, tensor in self._updated().items():
            returned = outputs.get(name, tensor).detach()
            if (returned.shape, returned.dtype, returned.device) != (tensor.shape, tensor.dtype, tensor.device):
                raise Fault(f"the call must return its argument {name}, but gave another shape, dtype or device")
            if (differs := compare.other_bits(tensor.detach(), returned)).any():
                where = locate.whereabouts(self._axes(name), differs)
                raise Fault(f"the argument {name} doesn't hold what was returned: {where}")

    def keep(self, results: Results) -> Results:
        """Returns `results` detached, with a copy of each that lies in memory which this loan will restore."""
        lent = {tensor.untyped_storage().data_ptr() for tensor in self._writable.values()}
        return {
            name: tensor.clone() if lent and tensor.untyped_storage().data_ptr() in lent else tensor
            for name, tensor in calling.detached(results).items()
        }

    def _updated(self) -> dict[str, Tensor]:
        return calling.select(self._tensors, self._spec.updated)

    def _require_unchanged(self, names: Collection[str], culprit: str) -> None:
        for name in names:
            if where := self._changes(name):
                raise Fault(f"{culprit} changed {'the gradient of ' if self._gradients else ''}{name}: {where}")

    def _changes(self, name: str) -> str:
        """Says where a tensor has changed, or nothing if it hasn't."""
        tensor = self._tensors[name].detach()
        if name in self._copies:
            if torch.equal(compare.bits(tensor), compare.bits(self._copies[name])):
                return ""
            return locate.whereabouts(self._axes(name), compare.other_bits(tensor, self._copies[name]))
        if not (blocks := (checksums.of_blocks(tensor) != self._checksums[name]).nonzero().flatten().tolist()):
            return ""
        start = locate.position(self._axes(name), checksums.start_of_block(tensor, blocks[0]))
        return f"in {len(blocks):,} of its {len(self._checksums[name]):,} blocks, the first of which starts at {start}"

    def _axes(self, name: str) -> list[locate.Axis]:
        declared = self._spec.results[name] if self._gradients else self._spec.input(name)
        return locate.axes_of(declared.axes if declared else (), self._tensors[name].shape)


def lending_inputs(spec: Spec, args: Arguments) -> Loan:
    """Returns the loan of the tensors in `args`, and fills those that `spec` calls write-only with nonsense."""
    tensors = calling.tensors(args)
    loan = Loan(spec, tensors, spec.writable, gradients=False)
    filled = calling.select(tensors, [each.name for each in spec.inputs if each.write_only])
    for group in views.groups(tensors) if filled else ():
        # An `out=` may be the very input.
        read = {
            name: tensor.detach().clone()
            for name, tensor in group.items()
            if name not in filled and filled.keys() & group.keys()
        }
        for name in filled.keys() & group.keys():
            fill(group[name])
        for name, values in read.items():
            overwrite(group[name], values)
    return loan


def fill(tensor: Tensor) -> None:
    """Fills `tensor` with NaN, or with an integer that is no usual padding."""
    compare.bits(tensor.data).fill_(_filler(tensor))


def is_filler(tensor: Tensor) -> Tensor:
    """Returns where `tensor` holds what `fill` leaves."""
    found = compare.bits(tensor) == _filler(tensor)
    return found.all(-1) if found.dim() > tensor.dim() else found


def _filler(tensor: Tensor) -> int:
    filler = -1 if is_inexact(tensor.dtype) else -11
    return filler % 256 if tensor.element_size() == 1 else filler


def lending_gradients(spec: Spec, grads: Mapping[str, Tensor]) -> Loan:
    """Returns the loan of the incoming gradients `grads`, which may be changed only where `spec` says so."""
    return Loan(spec, grads, [output.name for output in spec.outputs if output.grad_used_up], gradients=True)


def without_overlap(spec: Spec, args: Arguments) -> Arguments:
    """Returns `args` with a dense copy of each broadcast tensor that `spec` lets the call write to."""
    writable = calling.select(calling.tensors(args), spec.writable)
    return calling.with_tensors(args, {name: x.contiguous() for name, x in writable.items() if 0 in x.stride()})


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Copies `values` into `tensor` as another kernel would: without raising its version counter."""
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    tensor.data[once].copy_(values.detach()[once])
