"""Finds the elements of a call's inputs on which the reference doesn't depend, and which inputs are paged caches."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelgate.draw import Draw
from kernelgate.numerics import calling, magnitudes
from kernelgate.spec import Arguments, Spec, declared_name


@dataclass(frozen=True)
class Pool:
    """An input whose pages are reached through a table. Both masks broadcast to its shape.

    Args:
        used: the pages on which the reference depends.
        remote: pages that no table names, apart from the first and the last, to which a kernel may clamp an index.
    """

    used: Tensor
    remote: Tensor


class _Recording(TorchFunctionMode):
    """Lets autograd see a reference that turns it off."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch.enable_grad():
            return function(*args, **kwargs or {})


class Dependence:
    """How the reference of `spec` depends on the floating-point tensors in `args`.

    Autograd proposes, and calls of the reference on other values confirm, so a gradient that misleads does no harm.

    Raises:
        RuntimeError: autograd can't follow the reference.
    """

    def __init__(self, spec: Spec, args: Arguments) -> None:
        self._spec, self._args = spec, calling.without_nan(args)
        filled = [each.name for each in spec.inputs if each.write_only]
        self._floats = {x: t for x, t in calling.floats(self._args).items() if not calling.select({x: t}, filled)}
        self._results = magnitudes.exact_results(spec, self._args)
        grads = magnitudes.Reference(self._gradients, self._args, {}, spec.changed_by_forward).values
        self._unreached = {name: grads[f"{name} by nan"] == 0 for name in self._floats}
        self._flat = {name: grads[f"{name} by 1"] == 0 for name in self._floats}

    def unused(self, names: Collection[str]) -> dict[str, Tensor]:
        """Returns a mask of the unused elements, for those of the inputs `names` that have any."""
        found, names = {}, [name for name in self._floats if name in names]
        read_only = [name for name in names if declared_name(name) not in self._spec.writable]
        for name in names:
            mask, tensor = self._unreached[name], self._floats[name]
            # A reference that masks its logits never reaches a masked key, but multiplies that key's value by 0.
            for other in (x for x in read_only if self._floats[x].shape[:-1] == tensor.shape[:-1]):
                mask = mask | (self._flat[name] & self._unreached[other].all(-1, keepdim=True))
            noise = Draw(tensor.dtype, tensor.device, 0).normal(*tensor.shape, std=100)
            if mask.any() and self._stays({name: noise.double().where(mask, tensor.double()).to(tensor)}, mask):
                found[name] = mask
        return found

    def pools(self) -> dict[str, Pool]:
        """Returns the inputs in which two pages can change places, if their numbers do in an integer input."""
        found: dict[str, Pool] = {}
        for table, axis, used in self._possible_pools():
            counts = torch.stack([*used.values()]).sum(0)
            # The most and the least used, since two full pages of one sequence may change places anyway.
            first, second = counts.argsort()[[-1, 0]].tolist()
            order = torch.arange(len(counts), device=counts.device)
            order[first], order[second] = second, first
            swapped = {name: self._floats[name].index_select(axis, order) for name in used}
            numbers = calling.tensors(self._args)[table]
            renumbered = numbers.masked_fill(numbers == first, second).masked_fill(numbers == second, first)
            on_host = numbers.dim() == 1 and bool((numbers.diff() >= 0).all())
            if self._stays(swapped | {table: renumbered}, on_host=on_host) and not self._stays(swapped):
                remote = ~torch.isin(order.sort().values, numbers.to(order))
                remote[0] = remote[-1] = False
                for name in used:
                    shape = [-1, *[1] * (self._floats[name].dim() - axis - 1)]
                    found[name] = Pool((counts > 0).view(shape), remote.view(shape))
        return found

    def _possible_pools(self) -> Iterator[tuple[str, int, dict[str, Tensor]]]:
        """Yields a table, an axis, and how much of each page is used, for inputs whose used pages the table names."""
        partly = {name: ~flat for name, flat in self._flat.items() if flat.any() and not flat.all()}
        fronts = {used.shape[:end]: None for used in partly.values() for end in range(1, used.dim())}
        tables = {name: x for name, x in calling.tensors(self._args).items() if is_integer(x)}
        for (table, numbers), front in itertools.product(tables.items(), fronts):
            axis = len(front) - 1
            alike = {name: x for name, x in partly.items() if x.shape[: axis + 1] == front and x.dim() > len(front)}
            items = {name: x.movedim(axis, 0).flatten(1).sum(1) for name, x in alike.items()}
            named = {name: x for name, x in items.items() if torch.isin(x.nonzero(), numbers.to(x.device).long()).all()}
            if named and front[-1] > 1:
                yield table, axis, named

    def _gradients(self, args: Arguments, _: Mapping[str, Tensor]) -> calling.Results:
        """Returns each input's gradient for random weights, and for NaN, which travels back even where a slope is 0."""
        spec, found = self._spec, {}
        leaves = {name: x.detach().requires_grad_() for name, x in calling.floats(args).items()}
        with _Recording():
            copies = calling.cloned(calling.with_tensors(args, leaves))
            returned = calling.tensors({"returned": calling.apply(spec, spec.reference, copies)})
            results = [*returned.values(), *calling.select(calling.tensors(copies), spec.updated).values()]
        for (name, leaf), factor in itertools.product(calling.select(leaves, self._floats).items(), (math.nan, 1)):
            outputs = [x for x in results if x.requires_grad and not self._is_new_value(x, name)]
            weights = [(torch.randn_like(x, dtype=torch.float32) * factor).to(x.dtype) for x in outputs]
            grad = torch.autograd.grad(outputs, leaf, weights, True, allow_unused=True)[0] if outputs else None
            found[f"{name} by {factor}"] = torch.zeros_like(leaf) if grad is None else grad
        return found

    def _is_new_value(self, result: Tensor, name: str) -> bool:
        declared = self._spec.input(name)
        return declared is not None and declared.in_place and result.shape == self._floats[name].shape

    def _stays(self, changes: dict[str, Tensor], ignored: Tensor | None = None, on_host: bool = False) -> bool:
        """Whether the results stay as they are with `changes`. In a changed input's new value, `ignored` may differ."""
        results = results_if_valid(self._spec, calling.with_tensors(self._args, changes), on_host)
        for result, before in self._results.items():
            if result not in results or results[result].shape != before.shape:
                return False
            same = are_close(before, results[result])
            if any(self._is_new_value(before, name) for name in changes if name in self._floats):
                same |= True if ignored is None else ignored
            if not same.all():
                return False
        return True


def results_if_valid(spec: Spec, args: Arguments, on_host: bool = False) -> calling.Results:
    """Returns the reference's results for `args` that we have made up, or none if it raises.

    `on_host` is for prefix sums that may be out of order, on which an assertion could end the CUDA context.
    """
    if on_host:
        args = calling.with_tensors(args, {name: x.cpu() for name, x in calling.tensors(args).items()})
    try:
        return magnitudes.exact_results(spec, args)
    except Exception:
        return {}


def are_close(first: Tensor, second: Tensor) -> Tensor:
    """Returns where two results of the reference differ by no more than the order of their sums explains."""
    return torch.isclose(first, second.to(first), rtol=1e-6, atol=1e-12, equal_nan=True)


def is_integer(tensor: Tensor) -> bool:
    """Whether `tensor` holds integers, and not booleans, real or complex numbers."""
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
