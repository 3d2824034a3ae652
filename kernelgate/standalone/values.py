"""Other values for an example, which keep whatever structure its inputs have.

An example doesn't say that one input holds probabilities, and another the lengths of the rows of a third. So only noise
may take any values. The rest changes only as far as the reference, or else the kernel itself, shows to be safe.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from kernelgate.expected import is_inexact
from kernelgate.numerics import calling, compare, in_place, views
from kernelgate.runtime import layouts
from kernelgate.runtime.dependence import are_close, is_integer, results_if_valid
from kernelgate.spec import Spec

Tensors = dict[str, Tensor]

# Unlike powers of 2, these change every value's digits.
_FACTORS = (0.93, 0.71, 0.82, 0.64, 0.87)
_TRIES = 3


class Values:
    """The example's tensors, and safe variations of them.

    Args:
        spec: the example's, with the ranges that its user has declared.
        args: its tensors.
        lists: the lengths of the Python lists among its arguments.
        is_right: judges the kernel on some tensors.

    Attributes:
        structured: the floating-point inputs that have no range and don't look like noise, each with the reason.
        fixed: those, and the others that no check may alter.
    """

    def __init__(self, spec: Spec, args: Tensors, lists: Collection[int], is_right: Callable[[Tensors], bool]) -> None:
        self._spec, self._args, self._is_right = spec, args, is_right
        self._results = results_if_valid(spec, args)
        self._asked: list[Tensors] = []
        filled = [each.name for each in spec.inputs if each.write_only]
        floats = {name: x for name, x in calling.floats(args).items() if name not in filled and x.numel()}
        ranges = {each.name: each.range for each in spec.inputs if each.range and each.name in floats}
        self.structured = {name: why for name, why in self._structures(floats).items() if why and name not in ranges}
        self.fixed = [*self.structured, *(name for name, bounds in ranges.items() if bounds == "fixed"), *filled]
        # Scaling down keeps a value within any range that holds 0.
        bounded = [name for name, x in ranges.items() if x != "fixed" and not x[0] <= 0 <= x[1]]
        self._scaled = [name for name in floats if name not in (*self.fixed, *bounded)]
        self._scaled += [x for x in self.structured if self._takes({x: args[x].double() * min(_FACTORS)})]
        self._moved = self._renumbered(lists)

    @property
    def unchanged(self) -> list[str]:
        """The inputs that have the example's values in every variation."""
        first, second = self.variation(0), self.variation(1)
        read = [each.name for each in self._spec.inputs if each.name in first and not each.write_only]
        return [name for name in read if first[name].numel() and compare.same_bits(first[name], second[name]).all()]

    def variation(self, number: int) -> Tensors:
        """Returns new tensors. Number 0 has the example's values, and each other differs from the one before it."""
        values = self._args | (self._moved if number % 2 else {})
        factors = itertools.islice(itertools.cycle(_FACTORS), number, None)
        values |= {name: values[name].double() * next(factors) for name in self._scaled if number}
        return copies(self._args, values if number else {})

    def _takes(self, changes: Tensors) -> bool:
        """Whether the kernel is right with `changes`, in tensors that it hasn't seen.

        They stay alive and it gets several tries, since a stale cache would know the address of a freed tensor.
        """
        for _ in range(_TRIES):
            self._asked.append(copies(self._args, changes))
            if self._is_right(self._asked[-1]):
                return True
        return False

    def _structures(self, floats: Tensors) -> dict[str, str]:
        for name in floats.keys() - {*self._spec.used_up_inputs}:
            other = (1.5 * floats[name].double() + 1).to(floats[name].dtype)
            changed = results_if_valid(self._spec, self._args | {name: other})
            if changed and all(_same(x, changed[key]) for key, x in self._results.items()):
                # The kernel may take from it what the reference works out, as with a saved mean.
                return dict.fromkeys(floats, "the reference ignores an input, which may be derived from the others")
        addresses = [tensor.data_ptr() for tensor in floats.values()]
        return {
            name: "it overlaps another input" if addresses.count(x.data_ptr()) > 1 else _structure(x)
            for name, x in floats.items()
        }

    def _renumbered(self, lists: Collection[int]) -> Tensors:
        """Returns the inputs that change when the last item of the batch comes first, if that is the same problem."""
        args = self._args
        integers = [name for name, x in args.items() if not is_inexact(x.dtype) and x.numel() > 1]
        fixed = [each.name for each in self._spec.inputs if each.range == "fixed"]
        for count in dict.fromkeys(size for name in [*integers, *args] for size in _batch_sizes(args[name])):
            sums = {name: x for name, x in args.items() if _is_prefix_sums(x) and len(x) == count + 1}
            # Packed rows move by the length of the last sequence.
            shifts = {count: 1} | {int(x[-1]): int(x[-1] - x[-2]) for x in sums.values()}
            dims = {name: _axes(x, shifts)[0] for name, x in args.items() if name not in sums and _axes(x, shifts)}
            moved = {name: _rolled(args[name], dim, shifts) for name, dim in dims.items()}
            moved |= {name: torch.cat([x[:1], x.diff().roll(1).cumsum(0)]).to(x.dtype) for name, x in sums.items()}
            was_sorted = any(_is_sorted(args[name], dims[name]) for name in integers if name in dims)
            new = {} if moved.keys() & {*fixed} else results_if_valid(self._spec, args | moved, on_host=was_sorted)
            if new and all(_is_renumbered(new[name], old, shifts) for name, old in self._results.items()):
                # The kernel may rely on an order, or on what stays behind and is derived from what moves.
                stays = {*integers} - moved.keys() or {count, count + 1} & {*lists}
                if not (was_sorted or stays or moved.keys() & self.structured.keys()) or self._takes(moved):
                    return moved
        return {}


def copies(args: Tensors, values: Tensors) -> Tensors:
    """Returns copies of `args` in their own layouts, some with other `values`. Views of one storage stay views."""
    found: Tensors = {}
    for group in views.groups(args):
        alone = len(group) == 1
        found |= (
            {name: layouts.surrounded_as_it_is(x) for name, x in group.items()} if alone else views.copied(group, group)
        )
    for name, tensor in values.items():
        in_place.overwrite(found[name], tensor)
    return {name: found[name] for name in args}


def _structure(tensor: Tensor) -> str:
    """Says in what way `tensor` isn't noise around zero, if in any."""
    values = tensor.double()
    shares = [float(sign.sum()) / values.numel() for sign in (values < 0, values > 0)]
    if not values.isfinite().all():
        return "it holds NaN or ±∞"
    if min(shares) < 0.1:
        return "it isn't spread around zero"
    if sum(shares) < 0.95 or values.equal(values.round()) or len(values.unique()) <= min(16, values.numel() // 2):
        return "it holds zeros, whole numbers or few values"
    if ((values.norm(dim=-1) - 1).abs() < 0.01).all():
        return "its rows have length 1"
    return "its rows are sorted" if values.shape[-1] > 4 and _is_sorted(values, -1) else ""


def _is_sorted(tensor: Tensor, dim: int) -> bool:
    steps = tensor.double().diff(dim=dim)
    return bool(steps.any() and ((steps >= 0).all() or (steps <= 0).all()))


def _is_prefix_sums(tensor: Tensor) -> bool:
    return is_integer(tensor) and tensor.dim() == 1 and len(tensor) > 2 and not tensor[0] and _is_sorted(tensor, 0)


def _batch_sizes(tensor: Tensor) -> Iterator[int]:
    if _is_prefix_sums(tensor):
        yield len(tensor) - 1
    yield from [size for size in tensor.shape if size > 1][:1]


def _axes(tensor: Tensor, shifts: Mapping[int, int]) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if size in shifts]


def _rolled(tensor: Tensor, dim: int, shifts: Mapping[int, int]) -> Tensor:
    order = torch.arange(tensor.shape[dim], device=tensor.device).roll(shifts[tensor.shape[dim]])
    return tensor.index_select(dim, order)


def _same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool(are_close(first, second).all())


def _is_renumbered(new: Tensor, old: Tensor, shifts: Mapping[int, int]) -> bool:
    """Whether the result `new` is `old`: as it was, like a loss, or with its items in their new places."""
    return _same(new, old) or any(_same(new, _rolled(old, dim, shifts)) for dim in _axes(old, shifts))
