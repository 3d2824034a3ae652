"""A benchmark's changing values, the memory in which calls get them, and their references."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from kernelgate.draw import stable_seed
from kernelgate.errors import SetupError
from kernelgate.expected import Expected
from kernelgate.numerics import calling
from kernelgate.numerics.calling import Results
from kernelgate.spec import Arguments, Case, Query
from kernelgate.trial import Grads, Trial

_LARGEST_KEPT_REFERENCE = 2**31


def _bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage. Writing to this leaves the tensor's version counter as it is."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Buffers:
    """Tensors that keep their addresses and versions while their values change."""

    def __init__(self, like: Mapping[str, Tensor]) -> None:
        # A deep copy keeps strides, offsets and shared storage.
        self.tensors = copy.deepcopy(dict(like))
        self._names = {_address(tensor): name for name, tensor in self.tensors.items()}
        self._bytes = {name: _bytes_of(self.tensors[name]) for name in self._names.values()}

    def holds(self, tensor: Tensor) -> bool:
        return _address(tensor) in self._names

    def fill(self, source: Mapping[str, Tensor]) -> None:
        for name, target in self._bytes.items():
            target.copy_(_bytes_of(source[name]))

    def blank(self) -> None:
        """Zeroes the floating-point tensors. Integers stay, since they may be indices."""
        for name, target in self._bytes.items():
            if self.tensors[name].is_floating_point():
                target.zero_()


@dataclass(eq=False)
class Values:
    """One draw of the inputs, which no implementation ever touches."""

    trial: Trial
    args: Arguments
    grads: Grads = field(default_factory=dict)
    """Drawn when the outputs' shapes are known."""
    expected: Mapping[str, Expected] = field(default_factory=dict)
    """The reference, if it holds for every implementation."""


class _Watched(Mapping[str, Tensor]):
    """Notes whether a reference looks at the implementation's outputs."""

    def __init__(self, outputs: Mapping[str, Tensor]) -> None:
        self._outputs, self.read = outputs, False

    def __getitem__(self, name: str) -> Tensor:
        self.read = True
        return self._outputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._outputs)

    def __len__(self) -> int:
        return len(self._outputs)


class Workload:
    """One case in one dtype, which all implementations and both passes share."""

    def __init__(self, trial: Trial, case: Case) -> None:
        self._trial, self.case = trial, case
        self._seeds = (stable_seed(trial.seed, "values", number) for number in itertools.count())
        self.known = (self._draw(trial.seed), self._draw(next(self._seeds)))
        """Timed calls take turns on these."""
        first, second = (calling.tensors(values.args) for values in self.known)
        if resized := [name for name in first if first[name].shape != second[name].shape]:
            raise SetupError(f"benchmark {case.id}: the shape of {resized[0]} must not depend on the seed")
        self.grads = Buffers({})
        self.move()

    def move(self) -> None:
        """Moves the inputs and incoming gradients to newly allocated memory."""
        self.inputs = Buffers(calling.tensors(self.known[0].args))
        self.args = calling.with_tensors(self.known[0].args, self.inputs.tensors)
        self.grads = Buffers(self.grads.tensors)

    def holds(self, tensor: Tensor) -> bool:
        return self.inputs.holds(tensor) or self.grads.holds(tensor)

    def unseen(self, backward: bool) -> Values:
        """Values that no call has had. Integers are the known ones, since the amount of work may depend on them."""
        values = self._draw(next(self._seeds))
        known = calling.tensors(self.known[0].args)
        integers = {name: tensor for name, tensor in known.items() if not tensor.is_floating_point()}
        grads = values.trial.gradients(self.grads.tensors) if backward else {}
        return Values(values.trial, calling.with_tensors(values.args, integers), grads)

    def draw_gradients(self, values: Values, outputs: Results) -> None:
        values.grads = values.grads or values.trial.gradients(outputs)
        if not self.grads.tensors:
            self.grads = Buffers(values.grads)

    def expect(self, values: Values, results: Results, backward: bool) -> Mapping[str, Expected]:
        """The reference for `values`. All implementations share it, unless it reads `Query.actual` or is too large."""
        if results.keys() <= values.expected.keys():
            return values.expected
        trial, reference, watched = values.trial, values.trial.spec.expected, []

        def watching(query: Query) -> Mapping[str, Expected]:
            assert reference is not None
            watched.append(_Watched(query.actual))
            return reference(dataclasses.replace(query, actual=watched[-1]))

        if reference is not None:
            trial = dataclasses.replace(trial, spec=dataclasses.replace(trial.spec, expected=watching))
        expected = trial.expect(values.args, results, values.grads if backward else {}, self.case.float64)
        small = 2 * sum(item.value.nbytes for item in expected.values()) <= _LARGEST_KEPT_REFERENCE
        if small and not any(outputs.read for outputs in watched):
            values.expected = expected
        return expected

    def _draw(self, seed: int) -> Values:
        trial = dataclasses.replace(self._trial, seed=seed)
        return Values(trial, trial.inputs(**self.case.params))
