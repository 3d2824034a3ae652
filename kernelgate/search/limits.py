"""Finds the cases that an implementation accepts, by asking it: it declines the others with NotImplementedError."""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from kernelgate.domain import Adjustment, Params, Point, distinct
from kernelgate.draw import Draw
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.records import Record
from kernelgate.search import shrinking
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET, Space
from kernelgate.spec import Case
from kernelgate.suite import signatures
from kernelgate.trial import Trial

_TILES = (128, 64, 256, 16, 1)
_RANDOM_ANCHORS = 150
_SAMPLES = 24
# A probe may cost this many times the anchor: enough for a few heads and batch items of several tiles.
_ROOM = 20
_GRID_LIMIT = 65_535


class Limits:
    """Finds cases that one implementation accepts in one dtype. They depend on its answers alone."""

    def __init__(self, trial: Trial) -> None:
        self._trial = replace(trial, record=Record("", trial.spec.name, ""), observers=[])
        if decide := signatures.deciding_step(trial.impl.function):
            # It returns no outputs, and so fails where it doesn't decline. That spares compiling and running a kernel.
            self._trial = self._trial.with_function(decide)
        self._space = Space(trial.spec, trial.dtype)
        self._parameters = self._space.domain.parameters
        self._answers: dict[str, bool] = {}
        self._levels: dict[str, list[Adjustment]] = {}

    def accepts(self, params: Params) -> bool:
        """Whether it takes a call with these `params`. One that fails counts as taken, so that a check shows it."""
        trial, key = self._trial, repr(params)
        if key not in self._answers:
            args = trial.spec.make_inputs(Draw(trial.dtype, trial.device, 0), **params)
            try:
                trial.forward(calling.with_leaves(trial.spec, args))
                self._answers[key] = True
            except Exception as error:
                self._answers[key] = not isinstance(error, Unsupported | torch.OutOfMemoryError)
        return self._answers[key]

    def _takes(self, point: Point, budget: float) -> bool:
        return self._space.fits(point, budget) and self.accepts(self._space.domain.params_at(point))

    @functools.cached_property
    def anchor(self) -> Point:
        """A small point that it accepts, or {} if there is none. Others are found by changing a parameter at a time."""
        return next((point for point in self._plain_points() if self._takes(point, GPU_BUDGET // 8)), {})

    def _plain_points(self) -> Iterator[Point]:
        regular = [{name: kind.regular(tile) for name, kind in self._parameters.items()} for tile in _TILES]
        yield from regular
        values = {name: self._plain_values(name) for name in self._parameters}
        yield from (point | {name: value} for point in regular[:2] for name in values for value in values[name])
        chance = random.Random(0)
        for _ in range(_RANDOM_ANCHORS):
            changed = chance.sample(list(values), min(len(values), chance.randint(2, 4)))
            yield chance.choice(regular[:3]) | {name: chance.choice(values[name]) for name in changed}

    def _plain_values(self, name: str) -> list[Any]:
        adjustments = self._parameters[name].adjustments()[-2:] or [lambda value: value]
        values = [adjust(value) for value in self._samples(name) for adjust in adjustments]
        return self._simplest_first(name, values)[:8]

    def _samples(self, name: str) -> list[Any]:
        """Values of all sizes, each halved down to the smallest."""
        kind, chance, values = self._parameters[name], random.Random(name), []
        for _ in range(_SAMPLES):
            values.append(kind.draw(chance))
            while (smaller := kind.halved(values[-1])) != values[-1]:
                values.append(smaller)
        return distinct(values)

    def _simplest_first(self, name: str, values: list[Any]) -> list[Any]:
        simpler = self._parameters[name].simpler
        return sorted(distinct(values), key=lambda value: sum(1 for _ in itertools.islice(simpler(value), 200)))

    @functools.cached_property
    def _budget(self) -> float:
        return min(max(4 * CPU_BUDGET, _ROOM * self._space.cost(self.anchor)), GPU_BUDGET)

    def _adjustments(self, name: str) -> list[Adjustment]:
        """Adjustments for a parameter, from the mildest that it mostly accepts to taking the anchor's value."""
        if name not in self._levels:
            anchor = self.anchor
            levels: list[Adjustment] = [lambda value: value, *self._parameters[name].adjustments()]
            samples = [value for value in self._samples(name) if self._space.fits(anchor | {name: value}, self._budget)]
            while levels:
                values = distinct(map(levels[0], samples))
                points = [anchor | {name: value} for value in values if value != anchor[name]]
                asked = [point for point in points if self._space.fits(point, self._budget)][:6]
                if asked and 3 * sum(self._takes(point, self._budget) for point in asked) >= 2 * len(asked):
                    break
                del levels[0]
            self._levels[name] = [*levels, lambda _: anchor[name]]
        return self._levels[name]

    def _adjusted(self, name: str, value: Any) -> Any:
        if self._parameters[name].adjustments():
            return self._adjustments(name)[0](value)
        return value if self._takes(self.anchor | {name: value}, self._budget) else self.anchor[name]

    def nearest(self, wanted: Point, chance: random.Random, budget: float) -> Point | None:
        """The accepted point within `budget` that keeps the most of `wanted`, or None if it accepts nothing."""
        if self.accepts(self._space.domain.params_at(wanted)):
            return wanted
        if not self.anchor:
            return None
        candidates = self._ever_plainer(wanted, chance)
        return next((point for point in candidates if self._takes(point, max(budget, self._budget))), self.anchor)

    def _ever_plainer(self, wanted: Point, chance: random.Random) -> Iterator[Point]:
        point = {name: self._adjusted(name, value) for name, value in wanted.items()}
        yield point
        # Some limits concern two parameters at once, or only large values.
        for name in chance.sample(list(point), len(point)):
            for other in chance.sample(list(point), len(point)):
                yield from (point | {other: adjust(point[other])} for adjust in self._adjustments(other)[1:])
                yield point | {other: self.anchor[other]}
            point = point | {name: self.anchor[name]}

    @functools.cached_property
    def most_awkward(self) -> Case | None:
        """The accepted small case that is most like a probe: several items on each axis, odd sizes, options set."""
        if not (point := self.anchor):
            return None
        # Every axis gets a second item before any gets an odd number.
        for thoroughness in (1, 2, 4):
            for name in self._parameters:
                samples = self._samples(name)
                values = self._simplest_first(name, [*samples, *(self._adjusted(name, value) for value in samples)])
                rank = functools.partial(self._awkwardness, criteria=thoroughness)
                fitting = [other for value in values if self._space.fits(other := point | {name: value}, self._budget)]
                ranked = sorted([point, *fitting], key=rank, reverse=True)
                point = next(other for other in ranked if self._takes(other, self._budget))
        return self._space.case(point)

    def _awkwardness(self, point: Point, criteria: int) -> tuple[float, ...]:
        args = self._space.meta_inputs(point)
        sizes = [size for tensor in calling.tensors(args).values() for size in tensor.shape]
        declared = calling.signature(self._space.spec.kernel).parameters
        options = [name for name in args if name in declared and declared[name].default is not declared[name].empty]
        scores = (
            sum(size > 1 for size in sizes) - len(sizes) * (0 in sizes),
            self._space.case(point).ordinary,
            sum(repr(args[name]) != repr(declared[name].default) for name in options),
            sum(size.bit_count() > 1 for size in sizes) + len(set(sizes)),
        )
        return (*scores[:criteria], -self._space.cost(point))

    @property
    def plainest(self) -> Case | None:
        return self._space.case(self.anchor) if self.anchor else None

    @functools.cached_property
    def largest(self) -> Case | None:
        chance = random.Random(0)
        drawn = sorted((self._space.draw(chance, GPU_BUDGET) for _ in range(40)), key=self._space.cost)[-8:]
        points = [point for wanted in drawn if (point := self.nearest(wanted, chance, GPU_BUDGET))]
        return self._space.case(max(points, key=self._space.cost)) if points else None

    def with_many_items(self, declined: Case) -> Case | None:
        """The smallest case that it accepts, with those params of `declined` that are too large for a grid's axis."""
        many = {name: size for name, size in declined.params.items() if type(size) is int and size > _GRID_LIMIT}
        if not self.anchor or not many:
            return None

        def taken(point: Point) -> bool:
            filled = all(tensor.numel() for tensor in calling.tensors(self._space.meta_inputs(point)).values())
            return filled and self._takes(point, self._budget)

        params = self._space.domain.params_at(shrinking.shrink(self._space.domain, self.anchor, taken, lambda: True))
        return replace(declined, params=params | many, ordinary=False)


_known: dict[tuple[Any, ...], Limits] = {}


def limits_of(trial: Trial) -> Limits:
    """The limits of the trial's implementation, found once in each process. Its spec must have a domain."""
    key = (trial.spec.make_inputs, id(trial.spec.domain), trial.impl.function, trial.dtype, trial.device)
    if key not in _known:
        _known[key] = Limits(trial)
    return _known[key]
