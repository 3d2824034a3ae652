"""Is head's domain narrower than base's? Base's process lists points of its own, and head's looks for them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from kernelgate.domain import Maybe, Parameter, Point
from kernelgate.numerics import calling
from kernelgate.search import notation
from kernelgate.search.drawing import GPU_BUDGET, Space

_DRAWS, _TILE = 300, 128


@dataclass(frozen=True)
class Outline:
    values: dict[str, list[Any]]
    """Each parameter's edge values."""
    shares: dict[str, float]
    draws: list[tuple[Point, dict[str, tuple[int, ...]], bool]]
    """Each with its shapes, and whether it is ordinary."""


def outline(space: Space) -> Outline:
    """What `space` can draw, as data for another tree's process."""
    parameters, chance = space.domain.parameters, random.Random(0)
    points = [space.draw(chance, GPU_BUDGET) for _ in range(_DRAWS)]
    return Outline(
        {name: kind.edges(_TILE) for name, kind in parameters.items()},
        {name: _share(kind) for name, kind in parameters.items()},
        [(point, _shapes(space, point), space.case(point).ordinary) for point in points],
    )


def losses(space: Space, base: Outline) -> Iterator[str]:
    """Says what `space` can no longer draw of `base`, with one example of each kind."""
    parameters, whole = space.domain.parameters, True
    for name, values in base.values.items():
        if name not in parameters:
            yield f"{name} is no longer drawn"
        elif lost := [value for value in values if value not in parameters[name]]:
            yield f"{name} can no longer be {lost[-1]!r}"
        elif _share(parameters[name]) < base.shares[name] / 2:
            yield f"{name} is given in far fewer draws"
        else:
            continue
        whole = False
    found: dict[str, Point] = {}
    for known, shapes, ordinary in base.draws if whole else ():
        point = {name: kind.simplest for name, kind in parameters.items()} | known
        if not all(value in parameters[name] for name, value in known.items()) or not space.allows(point):
            found.setdefault("it no longer holds", known)
        elif not space.fits(point, GPU_BUDGET):
            found.setdefault("no draw can now afford", known)
        elif any(_shapes(space, point).get(name) != shape for name, shape in shapes.items()):
            found.setdefault("other shapes are now made from", known)
        elif ordinary and not space.case(point).ordinary:
            found.setdefault("rms and bias no longer apply to", known)
    yield from (f"{words} {notation.written(point)}" for words, point in found.items())


def _shapes(space: Space, point: Point) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in calling.tensors(space.meta_inputs(point)).items()}


def _share(parameter: Parameter) -> float:
    return parameter.share if isinstance(parameter, Maybe) else 1.0
