"""A short list of cases in which every two edge values meet, and every edge value meets every layout of every tensor.

Random draws seldom meet a fault that needs two rare things at once, such as one query and no keys. So this builds a
pairwise covering array, greedily: each case starts from one pair that is still missing, with all else small, and then
takes on as many other missing pairs as it can afford.
"""

import functools
import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelgate.domain import Maybe, Point
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET, Space
from kernelgate.search.modes import repeats_values
from kernelgate.spec import Arguments, Spec

Row = tuple[Point, dict[str, str]]
"""A case, and the layouts of its tensors by name."""

_TILES = (128, 64, 32)
_RANDOM_BACKGROUNDS = 20


@dataclass(frozen=True, eq=False)
class _Edge:
    """An edge value of a parameter, or a layout of a tensor."""

    name: str
    value: Any
    is_layout: bool = False
    degenerate: bool = False
    """It can hide what other edges do, as a batch of 0 does. A case that has it covers only the pairs that have it."""

    def excludes(self, other: "_Edge") -> bool:
        """A case has one value for each name, and one broadcast tensor, since the errors of two would correlate."""
        both_repeat = all(edge.is_layout and repeats_values(edge.value) for edge in (self, other))
        return both_repeat or (self.name, self.is_layout) == (other.name, other.is_layout)


@dataclass(frozen=True)
class _Facts:
    """What the inputs are like at one point."""

    layouts: list[tuple[str, str]]
    """Each tensor's name with each layout that it can have here."""
    empty_tensors: int


@functools.lru_cache(maxsize=4)
def cover(space: Space, on_gpu: bool, with_layouts: bool, seed: int) -> list[Row]:
    """Returns cases that cover every pair which the domain allows and the device can afford.

    Args:
        space: The domain and the dtype.
        on_gpu: Whether to add the pairs that cost too much for the interpreter.
        with_layouts: Whether to pair the edge values with layouts too.
        seed: Decides which pairs share a case.
    """
    return list(_Covering(space, on_gpu, with_layouts, random.Random(seed)).rows())


class _Covering:
    def __init__(self, space: Space, on_gpu: bool, with_layouts: bool, chance: random.Random) -> None:
        self._space = space
        self._facts: dict[str, _Facts] = {}
        self._affordable: dict[str, bool] = {}
        drawn = [_without_degenerate(space, space.draw(chance, CPU_BUDGET)) for _ in range(_RANDOM_BACKGROUNDS)]
        small = {name: kind.small for name, kind in space.domain.parameters.items()}
        small = small if space.affords(small, GPU_BUDGET) else min(drawn, key=space.cost)
        # Even where each token is a program of its own, there is room for 33 tokens with three heads.
        room = min(max(10 * CPU_BUDGET, 21 * space.cost(small)), GPU_BUDGET)
        # All that fits the first budget is covered within it, so a large size is only in the few cases that need it.
        self._budgets = (room, GPU_BUDGET) if on_gpu else (room / 5, room)
        values = [edge for name in small for edge in self._edge_values(name, small)]
        varied = [small | {edge.name: edge.value} for edge in values if not edge.degenerate]
        # What the parameters outside a pair may be. Most pairs take the first, but a broadcast needs several heads.
        self._backgrounds = [point for point in (small, *varied, *drawn) if self._fits(point, self._budgets[-1])]
        laid_out = [each for point in self._backgrounds for each in self._facts_at(point).layouts if with_layouts]
        self._edges = values + [_Edge(*each, is_layout=True) for each in dict.fromkeys(laid_out)]
        pairs = [[a, b] for a, b in itertools.combinations(self._edges, 2) if not (a.is_layout or a.excludes(b))]
        # A value may have nothing to pair with, as the only size of a tensor does when it is 0.
        self._wanted = [*chance.sample(pairs, len(pairs)), *([edge] for edge in values)]
        self._missing = set(map(frozenset, self._wanted))

    def _edge_values(self, name: str, small: Point) -> list[_Edge]:
        """A parameter's edges, for the largest tile that is affordable. 129 is also one past 64, 32 and 16."""
        kind, budget = self._space.domain.parameters[name], self._budgets[-1] / 3
        tile = min(_TILES, key=lambda tile: sum(not self._fits(small | {name: x}, budget) for x in kind.edges(tile)))
        return [_Edge(name, value, degenerate=kind.is_degenerate(value)) for value in kind.edges(tile)]

    def rows(self) -> Iterator[Row]:
        for budget, pair in itertools.product(self._budgets, self._wanted):
            if frozenset(pair) in self._missing and (point := self._point_for(pair, budget)):
                point, edges = self._filled(point, pair, budget)
                self._missing -= {frozenset(pair), *_covered(edges)}
                yield point, {edge.name: edge.value for edge in edges if edge.is_layout}

    def _point_for(self, pair: Sequence[_Edge], budget: float) -> Point | None:
        """The first background that can take the pair, and if possible one that leaves no tensor empty."""
        points = (_with(background, pair) for background in self._backgrounds)
        possible = (point for point in points if self._takes(point, pair, budget))
        if (first := next(possible, None)) is None or not self._facts_at(first).empty_tensors:
            return first
        return min([first, *possible], key=lambda point: self._facts_at(point).empty_tensors)

    def _filled(self, point: Point, edges: list[_Edge], budget: float) -> tuple[Point, list[_Edge]]:
        """Adds edges for as long as one covers a missing pair, and always that which covers the most."""
        degenerate = [edge for edge in edges if edge.degenerate]
        empty_tensors = self._facts_at(point).empty_tensors
        if len(degenerate) > 1 or (empty_tensors and not degenerate):
            return point, edges
        others = [edge for edge in self._edges if not edge.degenerate and not any(map(edge.excludes, edges))]

        def gain(edge: _Edge) -> int:
            return sum(frozenset((edge, other)) in self._missing for other in degenerate or edges)

        while others and gain(best := max(others, key=gain)):
            others.remove(best)
            tried = _with(point, [best])
            if self._takes(tried, [*edges, best], budget) and self._facts_at(tried).empty_tensors <= empty_tensors:
                point, edges = tried, [*edges, best]
                others = [edge for edge in others if not edge.excludes(best)]
        return point, edges

    def _takes(self, point: Point, edges: Sequence[_Edge], budget: float) -> bool:
        laid_out = [(edge.name, edge.value) for edge in edges if edge.is_layout]
        return self._fits(point, budget) and all(each in self._facts_at(point).layouts for each in laid_out)

    def _fits(self, point: Point, budget: float) -> bool:
        if (key := repr((point, budget))) not in self._affordable:
            self._affordable[key] = self._space.affords(point, budget)
        return self._affordable[key]

    def _facts_at(self, point: Point) -> _Facts:
        if (key := repr(point)) not in self._facts:
            self._facts[key] = _facts_of(self._space.spec, self._space.meta_inputs(point))
        return self._facts[key]


def _without_degenerate(space: Space, point: Point) -> Point:
    """Leaves out the optional values that would hide, in a background, what the edges of a case do."""
    optional = {name: kind for name, kind in space.domain.parameters.items() if isinstance(kind, Maybe)}
    fewer = point | {name: None for name, kind in optional.items() if kind.is_degenerate(point[name])}
    return fewer if space.allows(fewer) else point


def _with(point: Point, edges: Sequence[_Edge]) -> Point:
    return point | {edge.name: edge.value for edge in edges if not edge.is_layout}


def _covered(edges: Sequence[_Edge]) -> Iterator[frozenset[_Edge]]:
    degenerate = {edge for edge in edges if edge.degenerate}
    return (pair for pair in map(frozenset, itertools.product(edges, edges)) if degenerate <= pair)


def _facts_of(spec: Spec, args: Arguments) -> _Facts:
    inputs = calling.tensors(args)
    found = [
        (name, layout.__name__)
        for name, tensor in inputs.items()
        # Two tensors of a list stand for all of it.
        if name.partition("[")[2] in ("", "0]", "1]")
        for layout in layouts.allowed_layouts(spec, name, tensor)
        # One item can't be told from its broadcast.
        if tensor.numel() and not (layout is layouts.broadcast and len(tensor) == 1)
    ]
    for output in (output for output in calling.asked_outputs(spec, args) if output.differentiable):
        # `constant` broadcasts along all axes at once, as the gradient of a sum does.
        keeping = layouts.distinct_layouts(torch.empty([2] * len(output.axes), dtype=torch.int32, device="meta"))
        found += [(f"grad_{output.name}", layout.__name__) for layout in (*keeping, layouts.constant)]
    return _Facts(found, sum(not tensor.numel() for tensor in inputs.values()))
