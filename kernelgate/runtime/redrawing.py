"""New values, integers included, for a call that keeps its shapes and options."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from kernelgate.numerics import calling, in_place
from kernelgate.spec import Arguments
from kernelgate.trial import Trial

_MOST_ROTATIONS = 32


def outline(args: Arguments) -> dict[str, str]:
    """Returns all that describes the call `args`, except the values in its tensors."""
    shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in calling.tensors(args).items()}
    return {name: repr(value) for name, value in calling.with_tensors(args, shapes).items()}


def redrawn(trial: Trial, params: Mapping[str, Any], args: Arguments, step: int = 1) -> Arguments:
    """Returns new arguments from `trial`, with the `outline` of `args`, which were made from `params`.

    Lists among the params, such as the lengths of packed sequences, are rotated by `step`: the same total is then
    split in other places, and `make_inputs` still answers for the integers being valid.
    """
    domain, wanted = trial.spec.domain, outline(args)
    has_integers = len(calling.floats(args)) < len(calling.tensors(args))
    for rotated in itertools.islice(_rotations(params, step), _MOST_ROTATIONS if has_integers else 0):
        # These params are our invention, so the spec may refuse them in any way.
        with contextlib.suppress(Exception):
            if (domain is None or domain.allows(rotated)) and outline(fresh := trial.inputs(**rotated)) == wanted:
                return fresh
    if outline(fresh := trial.inputs(**params)) == wanted:
        return fresh
    # Random integers decide a shape or an option, so they have to stay.
    return calling.map_floats(calling.cloned(args), lambda x: x.double().roll(step, 0).to(x.dtype) if x.dim() else x)


def refill(args: Arguments, fresh: Arguments) -> None:
    """Writes the values of the tensors in `fresh` into those in `args`."""
    values = calling.tensors(fresh)
    for name, tensor in calling.tensors(args).items():
        in_place.overwrite(tensor, values[name])


def _rotations(params: Mapping[str, Any], step: int) -> Iterator[dict[str, Any]]:
    """Yields the params with all lists rotated, then ever fewer: rotating the numbers of heads changes a shape."""
    lists = {name: value for name, value in params.items() if type(value) in (list, tuple) and len(value) > 1}
    turned = {name: value[step % len(value) :] + value[: step % len(value)] for name, value in lists.items()}
    for count in range(len(lists), 0, -1):
        for names in itertools.combinations(lists, count):
            yield {**params, **{name: turned[name] for name in names}}
