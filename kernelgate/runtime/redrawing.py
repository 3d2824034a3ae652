"""New values, integers included, for a call that keeps its shapes."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgate.domain import Domain
from kernelgate.numerics import calling, in_place
from kernelgate.spec import Arguments
from kernelgate.trial import Trial

_MOST_TRIES = 32

Lists = dict[str, Any]
"""The params that are lists or tuples, by name."""


def outline(args: Arguments) -> dict[str, str]:
    """Returns all that describes the call `args`, except the values in its tensors."""
    shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in calling.tensors(args).items()}
    return {name: repr(value) for name, value in calling.with_tensors(args, shapes).items()}


def redrawn(trial: Trial, params: Mapping[str, Any], args: Arguments, step: int = 1, longer: bool = False) -> Arguments:
    """Returns new arguments with the `outline` of `args`, in which the same total of lengths is split in other places.

    Args:
        trial: its `make_inputs` makes them, and so still answers for the integers being valid.
        params: those from which `args` were made.
        args: the earlier arguments.
        step: how far lists among the params, such as the lengths of packed sequences, are rotated.
        longer: whether the longest sequence should grow too. Integer options, such as its length, may then change.
    """
    domain = trial.spec.domain
    has_integers = len(calling.floats(args)) < len(calling.tensors(args))
    lists = {name: x for name, x in params.items() if has_integers and type(x) in (list, tuple) and len(x) > 1}
    turned = {name: value[step % len(value) :] + value[: step % len(value)] for name, value in lists.items()}
    # All lists change, then ever fewer: rotating the numbers of heads changes a shape.
    subsets = (names for count in range(len(lists), 0, -1) for names in itertools.combinations(lists, count))
    rotations = [{name: turned[name] for name in names} for names in itertools.islice(subsets, _MOST_TRIES)]
    stretches = (each for lists in rotations for each in _stretched(lists, domain)) if longer and domain else ()
    integers = [name for name, value in args.items() if type(value) is int]
    for changes, free in ((itertools.islice(stretches, _MOST_TRIES), dict.fromkeys(integers)), (rotations, {})):
        for changed in ({**params, **lists} for lists in changes):
            # These params are our invention, so the spec may refuse them in any way.
            with contextlib.suppress(Exception):
                fresh = trial.inputs(**changed) if domain is None or domain.allows(changed) else {}
                if outline(fresh | free) == outline(args | free):
                    return fresh
    if outline(fresh := trial.inputs(**params)) == outline(args):
        return fresh
    # Random integers decide a shape or an option, so they have to stay.
    return calling.map_floats(calling.cloned(args), lambda x: x.double().roll(step, 0).to(x.dtype) if x.dim() else x)


def refill(args: Arguments, fresh: Arguments) -> Arguments:
    """Writes the values of the tensors in `fresh` into those in `args`, and returns these with `fresh`'s options."""
    values = calling.tensors(fresh)
    for name, tensor in calling.tensors(args).items():
        in_place.overwrite(tensor, values[name])
    return calling.with_tensors(fresh, calling.tensors(args))


def _stretched(lists: Lists, domain: Domain) -> Iterator[Lists]:
    """Yields the lists with ever less moved from the second longest item to the longest, where `domain` has them.

    All lists change alike, since their differences may matter, as those of queries and keys do.
    """
    if len({len(values) for values in lists.values()}) > 1 or not all(_has(domain, x) for x in lists.values()):
        return
    items = list(zip(*lists.values(), strict=True))
    if not all(type(length) is int for item in items for length in item):
        return
    *_, second, longest = sorted(range(len(items)), key=lambda at: sum(items[at]))
    most = min(items[second]) - 1
    for amount in range(most, 0, -max(1, most // 8)):
        moves = {longest: amount, second: -amount}
        moved = {name: type(x)(size + moves.get(at, 0) for at, size in enumerate(x)) for name, x in lists.items()}
        if all(_has(domain, values) for values in moved.values()):
            yield moved


def _has(domain: Domain, values: Any) -> bool:
    return any(tuple(values) in parameter for parameter in domain.parameters.values())
