"""Batch invariance: an item's results keep their bits whatever else is in the batch, and wherever its pages lie."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Subject, Variant, check
from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import calling, compare, locate
from kernelgate.spec import Arguments, Batch, Case
from kernelgate.trial import Call, Trial, explaining

_MOST_ALONE = 4
# Launchers stop splitting an item's work once the batch fills the card.
_CROWD = {"cpu": 40, "cuda": 600}
_MOST_CROWD_ELEMENTS = 2**27
_SLACK = 16

Indices = Mapping[str, Tensor]
"""Positions along some axes, by the axis's name."""


def _variants(subject: Subject) -> list[Variant]:
    """The probes, and the cases that ask for invariance. Where none has to ask, the large cases."""
    batch, always = subject.spec.batch, subject.impl.declared.batch_invariant
    if not (always or (batch and batch.invariant)):
        return []
    option = batch.invariant if batch and isinstance(batch.invariant, str) else None
    cases = subject.cases(lambda x: x.probe or (subject.meta_inputs(x).get(option, False) if option else x.gpu_only))
    # A batch and its results are held several times over.
    return [Variant(case, extra_bytes=2 * int(subject.traffic(case))) for case in cases]


@check(_variants, interface=True)
def batch_invariance(trial: Trial, case: Case) -> None:
    """Requires the same bits of each item alone, in reverse order, in a crowd, and under higher maxima."""
    if (batch := trial.spec.batch) is None:
        pytest.skip("the spec doesn't say what the items of a batch are: give it a `batch`")
    args = trial.inputs(**case.params)
    if isinstance(batch.invariant, str):
        args.pop(batch.invariant, None)
        args |= {} if trial.impl.declared.batch_invariant else {batch.invariant: True}
    # Another layout may rightly take another path.
    args = calling.with_tensors(args, {name: x.contiguous() for name, x in calling.tensors(args).items()})
    items = _Items(trial, batch, trial.verify(args, case.ordinary, case.float64))
    compared = False
    for description, order, slack in items.other_batches():
        try:
            with explaining(f"{description}, each {batch.axis} must keep its bits"):
                compared |= items.require_same_bits(order, slack)
        except Unsupported:
            trial.record.note("batches that it declines were left out of batch_invariance")
    if not compared:
        pytest.skip("no item's results could be compared in another batch")


class _Items:
    """The items of one `call`, from which other batches are made."""

    def __init__(self, trial: Trial, batch: Batch, call: Call) -> None:
        self._trial, self._batch, self._call = trial, batch, call
        self._tensors = calling.tensors(call.args)
        self._sums = {name: call.args[name].tolist() for name in batch.packed.values()}
        counts = [len(sums) - 1 for sums in self._sums.values()] or self._sizes(batch.axis)
        self._count = counts[0] if counts else 0

    def other_batches(self) -> Iterator[tuple[str, list[int], int]]:
        """Yields a description, the items in order, and the factor by which the maxima are too high."""
        if not self._count:
            return
        everything = list(range(self._count))
        by_size = sorted(everything, key=self._size)
        filled = [item for item in by_size if all(sums[item] < sums[item + 1] for sums in self._sums.values())]
        filled = filled or by_size
        for item in dict.fromkeys([filled[-1], *filled[:: -(-len(filled) // (_MOST_ALONE - 1))]]):
            yield f"with {self._batch.axis} {item} alone", [item], 1
        yield "with the batch in reverse order", everything[::-1], 1
        elements = sum(x.numel() for name, x in self._tensors.items() if not self._is_pool(name)) // self._count
        crowd = min(_CROWD[self._trial.device.type], _MOST_CROWD_ELEMENTS // max(elements, 1))
        yield f"behind {crowd} copies of {self._batch.axis} {filled[0]}", [filled[0]] * crowd + everything, 1
        if self._batch.maxima or self._batch.pages:
            yield f"with maxima and tables that are {_SLACK} times too large", everything, _SLACK

    def require_same_bits(self, order: list[int], slack: int) -> bool:
        """Runs the batch of the items in `order`, and returns whether there were any results to compare."""
        results, indices = self._trial.spec.results, self._indices(order)
        grads = {name: _taken(x, results[name].axes, indices) for name, x in self._call.grads.items()}
        found = self._trial.run(self._arguments(order, indices, slack), grads)
        # A result without such an axis, like the gradient of a weight, belongs to no item.
        own = {name: x for name, x in found.items() if indices.keys() & _axes(results[name].axes, x)}
        for name, actual in own.items():
            before = _taken(self._call.results[name], results[name].axes, indices)
            # A result may be as wide as a maximum.
            common = tuple(map(slice, map(min, actual.shape, before.shape)))
            if (differs := compare.other_bits(actual[common], before[common])).any():
                where = locate.whereabouts(locate.axes_of(results[name].axes, differs.shape), differs)
                raise Fault(f"{name} depends on the batch: {where}")
        return any(tensor.numel() for tensor in own.values())

    def _indices(self, order: list[int]) -> Indices:
        found = {self._batch.axis: torch.tensor(order)}
        for axis, name in self._batch.packed.items():
            found[axis] = torch.cat([torch.arange(*self._sums[name][item : item + 2]) for item in order])
        return found

    def _arguments(self, order: list[int], indices: Indices, slack: int) -> Arguments:
        batch, args = self._batch, self._call.args
        sizes = {axis: self._sizes(axis)[0] for axis in batch.pages}
        moves = {axis: self._trial.draw.permutation(size) for axis, size in sizes.items() if size}
        new = {
            name: _taken(tensor, self._axes_of(name), {**indices, **moves})
            for name, tensor in self._tensors.items()
            if name not in self._sums
        }
        for name, sums in self._sums.items():
            new[name] = args[name].new_tensor([0, *itertools.accumulate(sums[at + 1] - sums[at] for at in order)])
        for axis, name in batch.pages.items():
            table = new[name]
            if axis in moves:
                moved = moves[axis].argsort()[table.clamp(0, sizes[axis] - 1).long()].to(table.dtype)
                table = moved.where((table >= 0) & (table < sizes[axis]), table)
            new[name] = torch.cat([table] * (slack if self._axes_of(name)[0] == batch.axis else 1), dim=-1)
        lengths = {name: new[name].diff() if name in self._sums else new[name] for name in batch.maxima.values()}
        maxima = {option: slack * int(lengths[name].max()) for option, name in batch.maxima.items()}
        return calling.with_tensors(args, new) | maxima

    def _size(self, item: int) -> int:
        """Returns the sum of the item's lengths."""
        plain = [int(self._call.args[name][item]) for name in self._batch.maxima.values() if name not in self._sums]
        return sum(plain) + sum(sums[item + 1] - sums[item] for sums in self._sums.values())

    def _sizes(self, axis: str) -> list[int]:
        axes = {name: self._axes_of(name) for name in self._tensors}
        return [x.shape[axes[name].index(axis)] for name, x in self._tensors.items() if axis in axes[name]]

    def _is_pool(self, name: str) -> bool:
        return bool(self._batch.pages.keys() & self._axes_of(name))

    def _axes_of(self, name: str) -> list[str]:
        return _axes(declared.axes, self._tensors[name]) if (declared := self._trial.spec.input(name)) else []


def _axes(declared: Sequence[str], tensor: Tensor) -> list[str]:
    return [axis.name for axis in locate.axes_of(declared, tensor.shape)]


def _taken(tensor: Tensor, axes: Sequence[str], indices: Indices) -> Tensor:
    for dim, axis in enumerate(_axes(axes, tensor) if axes else ()):
        if axis in indices:
            # An axis of size 1 may be broadcast.
            index = indices[axis].to(tensor.device).clamp(max=tensor.shape[dim] - 1)
            tensor = compare.bits(tensor).index_select(dim, index).view(tensor.dtype)
    return tensor
