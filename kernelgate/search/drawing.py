"""Draws seeded random points from a domain, each within a budget."""

import math
import random
from dataclasses import dataclass

import torch

from kernelgate.domain import Domain, Maybe, Parameter, Point, Size
from kernelgate.errors import SetupError
from kernelgate.numerics import calling
from kernelgate.search import notation
from kernelgate.spec import Arguments, Case, Spec

GPU_BUDGET = 2**24
"""The most that any draw costs, in elements."""
CPU_BUDGET = 2**15
"""What the interpreter gets through in about a second."""

_ATTEMPTS = 2000
_COINCIDENCES = 0.2


@dataclass(frozen=True)
class Space:
    """A spec's domain in one dtype."""

    spec: Spec
    dtype: torch.dtype

    @property
    def domain(self) -> Domain:
        assert self.spec.domain is not None
        return self.spec.domain

    def case(self, point: Point) -> Case:
        return notation.case_of(self.spec, self.domain.params_at(point))

    def meta_inputs(self, point: Point) -> Arguments:
        """The kernel's arguments at `point`, as meta tensors: shapes without memory."""
        return self.spec.meta_inputs(self.dtype, self.domain.params_at(point))

    def allows(self, point: Point) -> bool:
        return self.domain.allows(self.domain.params_at(point))

    def cost(self, point: Point, beyond: float = math.inf) -> float:
        """The elements that an allowed `point` works through. A result above `beyond` may be too low."""
        declared = self.domain.cost(**self.domain.params_at(point)) if self.domain.cost else 0
        if declared > beyond:
            return declared
        return max([declared, *(tensor.numel() for tensor in calling.tensors(self.meta_inputs(point)).values())])

    def fits(self, point: Point, budget: float) -> bool:
        return self.allows(point) and self.cost(point, budget) <= budget

    def affords(self, point: Point, budget: float) -> bool:
        """Like `fits`, but a size of zero counts as one: a reference still builds its masks from the other sizes."""
        filled = {name: kind.nonempty(point[name]) for name, kind in self.domain.parameters.items()}
        checked = [point] if filled == point or not self.allows(filled) else [filled, point]
        return all(self.fits(each, budget) for each in checked)

    def draw(self, chance: random.Random, budget: float) -> Point:
        """A random point that costs at most `budget`, if the domain has any that cheap."""
        for _ in range(_ATTEMPTS):
            point = {name: parameter.draw(chance) for name, parameter in self.domain.parameters.items()}
            if chance.random() < _COINCIDENCES:
                point |= self._coincidence(point, chance)
            if fitted := self._fitted(point, chance, budget):
                return fitted
        raise SetupError(
            f"{self.spec.name}'s domain gave no case in {_ATTEMPTS:,} attempts: `where` allows too few, or even the "
            f"smallest costs more than {GPU_BUDGET:,} elements"
        )

    def _coincidence(self, point: Point, chance: random.Random) -> Point:
        """Makes one size equal to another, or off by one, since kernels often treat equal sizes apart."""
        sizes = {name: size for name, kind in self.domain.parameters.items() if (size := _size_in(kind))}
        given = [name for name in sizes if point[name] is not None]
        if len(given) < 2:
            return {}
        name, other = chance.choices(given, [sizes[name].most.bit_length() ** 3 + 1 for name in given], k=2)
        return {name: sizes[name].nearest(point[other] + chance.choice((-1, 0, 0, 1)))}

    def _fitted(self, point: Point, chance: random.Random, budget: float) -> Point | None:
        """Halves sizes until it fits. Some are spared in each draw, so that every range is reached to its end."""
        parameters = self.domain.parameters
        priority = {name: chance.random() ** 4 + 1e-9 for name in parameters}
        halvings: dict[str, int] = {}
        while self.allows(point):
            if self.affords(point, budget):
                return point
            halvings = halvings or {name: _halvings(kind, point[name]) for name, kind in parameters.items()}
            weights = [priority[name] * halvings[name] ** 2 for name in parameters]
            if not any(weights):
                # A domain that has no case as small as a CPU's budget is searched there all the same.
                return point if self.cost(point) <= GPU_BUDGET else None
            (name,) = chance.choices(list(parameters), weights)
            point = point | {name: parameters[name].halved(point[name])}
            halvings[name] -= 1
        return None


def _size_in(parameter: Parameter) -> Size | None:
    inner = parameter.parameter if isinstance(parameter, Maybe) else parameter
    return inner if isinstance(inner, Size) else None


def _halvings(parameter: Parameter, value: object) -> int:
    count = 0
    while (smaller := parameter.halved(value)) != value:
        count, value = count + 1, smaller
    return count
