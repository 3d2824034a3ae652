"""Describes every case that a kernel's contract allows, so that the search can draw from them."""

import abc
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

Point = dict[str, Any]
"""A value for each parameter of a domain. A `Maybe` that is left out has the value None."""

Params = dict[str, Any]
"""The keyword arguments of `Spec.make_inputs`."""

Adjustment = Callable[[Any], Any]

_TINY = (1, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8)
# A size that can be this large is taken for a length, which kernels cut into tiles, and any other for a count.
_LONG = 256


def distinct(values: Iterable[Any]) -> list[Any]:
    """The `values` without repeats, in order. They needn't be hashable, and 0 differs from False."""
    return list({repr(value): value for value in values}.values())


class Parameter(abc.ABC):
    """The values that one parameter of a domain can take."""

    @property
    @abc.abstractmethod
    def simplest(self) -> Any: ...

    @abc.abstractmethod
    def draw(self, chance: random.Random) -> Any: ...

    @abc.abstractmethod
    def __contains__(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def simpler(self, value: Any) -> Iterator[Any]:
        """The values that a failing `value` may shrink to, the simplest first."""

    @abc.abstractmethod
    def edges(self, tile: int) -> list[Any]:
        """The values at which a kernel with tiles of length `tile` is likeliest to go wrong."""

    @property
    def small(self) -> Any:
        """A cheap value that isn't degenerate, for a case that is about other parameters."""
        return self.simplest

    def is_degenerate(self, value: Any) -> bool:
        """Whether `value` can hide faults that other parameters would show, as a size or a scale of 0 does."""
        return type(value) in (int, float) and value == 0

    def regular(self, tile: int) -> Any:
        """The value that an implementation with tiles of length `tile` is likeliest to accept."""
        return self.simplest

    def halved(self, value: Any) -> Any:
        """About half of `value`, for a draw that costs too much. What isn't a size stays as it is."""
        return value

    def nonempty(self, value: Any) -> Any:
        """The nearest to `value` that has no size of zero."""
        return value

    def adjustments(self) -> list[Adjustment]:
        """Functions that make a value ever more regular, for an implementation that declines it."""
        return []


@dataclass(frozen=True)
class Size(Parameter):
    """A whole number, such as a length or a number of heads.

    Args:
        least: The smallest value.
        most: The largest value.
        step: Every value is a multiple of this, `least` and `most` included.
        usual: The values that real models use, the commonest first. They get half of the random draws.
    """

    least: int
    most: int
    _: KW_ONLY
    step: int = 1
    usual: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not (0 <= self.least <= self.most and self.step > 0) or self.least % self.step or self.most % self.step:
            raise ValueError(f"{self} needs 0 ≤ least ≤ most, and both must be multiples of step")
        if not all(value in self for value in self.usual):
            raise ValueError(f"{self} has a usual value outside its range")

    @property
    def simplest(self) -> int:
        return self.least

    def draw(self, chance: random.Random) -> int:
        """Favours tiny sizes, sizes beside a multiple of a power of 2, and the top of the range."""
        if self.usual and chance.random() < 0.5:
            return chance.choice(self.usual)
        most, kind = self.most // self.step, chance.random()
        if kind < 0.01:
            return self.least
        if kind < 0.25:
            steps = chance.choice(_TINY)
        elif kind < 0.55:
            edge = 2 ** chance.randint(1, max(1, most.bit_length() - 1))
            steps = edge * chance.choice([n for n in (1, 1, 1, 2, 3, 5) if n == 1 or n * edge <= most])
            steps += chance.choice((-1, 0, 1))
        elif kind < 0.82:
            steps = int((most + 1) ** chance.random())
        elif kind < 0.92:
            steps = chance.randint(most // 2, most)
        else:
            steps = chance.randint(most - most // 16, most)
        return self.nearest(steps * self.step)

    def nearest(self, value: int) -> int:
        return min(max(value // self.step * self.step, self.least), self.most)

    def __contains__(self, value: Any) -> bool:
        return type(value) is int and value == self.nearest(value)

    def simpler(self, value: int) -> Iterator[int]:
        """Smaller sizes that are at most 1.5× apart, and those with the same remainder by a power of 2."""
        powers = [self.step << bits for bits in range((value // self.step).bit_length())]
        rungs = {self.least, *self.usual}
        for power in powers:
            rungs |= {power, power + self.step, power + power // 2, value % power, power + value % power}
        return iter(sorted(rung for rung in rungs if rung < value and rung in self))

    def edges(self, tile: int) -> list[int]:
        step, end = self.step, (self.least // tile + 1) * tile
        beside_a_tile = [end - step, end, end + step] if self.most > end else []
        return sorted({*map(self.nearest, (0, step, 3 * step, *distinct(self.usual)[:2], *beside_a_tile, self.most))})

    @property
    def small(self) -> int:
        return self.usual[0] if self.usual else self.nearest((5 if self.most >= _LONG else 1) * self.step)

    def is_degenerate(self, value: int) -> bool:
        """A length of 1 is too: a softmax over one key ignores the query."""
        return value not in self.usual and value <= (1 if self.most >= _LONG else 0)

    def regular(self, tile: int) -> int:
        if self.usual:
            return min(self.usual, key=lambda usual: abs(usual - tile))
        return self.nearest(max(tile if self.most >= _LONG else 1, self.step))

    def halved(self, value: int) -> int:
        """A size beside a power of 2 stays beside one, and a usual size stays usual."""
        if value in self.usual and min(self.usual) < value:
            return max(usual for usual in self.usual if usual < value)
        steps = value // self.step
        half = steps // 2 + (steps % 4 == 1 and steps > 2)
        return self.nearest(max(half, min(steps, 1)) * self.step)

    def nonempty(self, value: int) -> int:
        return value or self.nearest(self.step)

    def adjustments(self) -> list[Adjustment]:
        def multiple_of(unit: int) -> Adjustment:
            return lambda value: self.nearest(min(max(1, -(-value // unit)), max(1, self.most // unit)) * unit)

        def power_of_2(value: int) -> int:
            return self.nearest(1 << min((max(value, 1) - 1).bit_length(), self.most.bit_length() - 1))

        multiples = [multiple_of(unit) for unit in (1, 8, 16, 32, 64, 128, 256) if unit <= self.most]
        return [*multiples, power_of_2, *([self.regular] if self.usual else [])]


class OneOf(Parameter):
    """A choice among a few values, such as the settings of an option.

    Args:
        first: The simplest value, towards which a failing case shrinks.
        others: The other values. One that is repeated is drawn more often.
    """

    def __init__(self, first: Any, *others: Any) -> None:
        self.values = (first, *others)

    @property
    def simplest(self) -> Any:
        return self.values[0]

    def draw(self, chance: random.Random) -> Any:
        return chance.choice(self.values)

    def __contains__(self, value: Any) -> bool:
        return value in self.values

    def simpler(self, value: Any) -> Iterator[Any]:
        return iter(self.values[: self.values.index(value)])

    def edges(self, tile: int) -> list[Any]:
        return distinct(self.values)

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.values))})"


@dataclass(frozen=True)
class Maybe(Parameter):
    """A parameter that is sometimes left out, so that its default in `make_inputs` applies.

    Args:
        parameter: Its values when it is given.
        share: The share of the random draws in which it is given.
    """

    parameter: Parameter
    share: float = 0.5

    @property
    def simplest(self) -> None:
        return None

    def draw(self, chance: random.Random) -> Any:
        return self.parameter.draw(chance) if chance.random() < self.share else None

    def __contains__(self, value: Any) -> bool:
        return value is None or value in self.parameter

    def simpler(self, value: Any) -> Iterator[Any]:
        if value is not None:
            yield None
            yield from self.parameter.simpler(value)

    def edges(self, tile: int) -> list[Any]:
        return distinct([None, *self.parameter.edges(tile)])

    @property
    def small(self) -> Any:
        return self.parameter.small if self.share >= 0.5 else None

    def is_degenerate(self, value: Any) -> bool:
        return value is not None and self.parameter.is_degenerate(value)

    def halved(self, value: Any) -> Any:
        return None if value is None else self.parameter.halved(value)

    def nonempty(self, value: Any) -> Any:
        return None if value is None else self.parameter.nonempty(value)

    def adjustments(self) -> list[Adjustment]:
        def if_given(adjust: Adjustment) -> Adjustment:
            return lambda value: None if value is None else adjust(value)

        return [if_given(adjust) for adjust in self.parameter.adjustments()]


@dataclass(frozen=True)
class Several(Parameter):
    """A tuple of values, such as the lengths of packed sequences.

    Args:
        parameter: The values of each item.
        count: How many items there are.
    """

    parameter: Parameter
    count: Size

    @property
    def simplest(self) -> tuple[Any, ...]:
        return (self.parameter.simplest,) * self.count.least

    def draw(self, chance: random.Random) -> tuple[Any, ...]:
        return tuple(self.parameter.draw(chance) for _ in range(self.count.draw(chance)))

    def __contains__(self, values: Any) -> bool:
        return type(values) is tuple and len(values) in self.count and all(value in self.parameter for value in values)

    def simpler(self, values: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        for count in self.count.simpler(len(values)):
            yield from (values[:count], values[len(values) - count :])
        if len(values) - 1 in self.count:
            yield from (values[:at] + values[at + 1 :] for at in range(len(values)))
        for at, value in enumerate(values):
            yield from ((*values[:at], other, *values[at + 1 :]) for other in self.parameter.simpler(value))

    def edges(self, tile: int) -> list[tuple[Any, ...]]:
        """Each edge of an item alone, each edge of the count, and mixed items in three rotations."""
        items, few = self.parameter.edges(tile), self.count.nearest(3)
        alone = [(item,) * self.count.nearest(1) for item in items]
        counts = [(self.parameter.small,) * count for count in self.count.edges(tile) if count != 1]
        # For lengths: an empty sequence, a single token, and one past a tile.
        mix = [*items[:2], *items[-2:][:1]]
        mixed = [tuple(mix[(first + at) % len(mix)] for at in range(few)) for first in range(len(mix))]
        return distinct([*alone, *counts, *mixed])

    @property
    def small(self) -> tuple[Any, ...]:
        return (self.parameter.small,) * self.count.nearest(1)

    def is_degenerate(self, values: tuple[Any, ...]) -> bool:
        return all(map(self.parameter.is_degenerate, values))

    def regular(self, tile: int) -> tuple[Any, ...]:
        return (self.parameter.regular(tile),) * self.count.nearest(1)

    def halved(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        smaller = tuple(map(self.parameter.halved, values))
        return smaller if smaller != values else values[: self.count.halved(len(values))]

    def nonempty(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self.parameter.nonempty, values or (self.parameter.simplest,) * self.count.nonempty(0)))

    def adjustments(self) -> list[Adjustment]:
        def each(adjust: Adjustment) -> Adjustment:
            return lambda values: tuple(map(adjust, values))

        def all_alike(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return values[:1] * len(values)

        return [*map(each, self.parameter.adjustments()), all_alike]


@dataclass(frozen=True)
class Domain:
    """Every case that a kernel's contract allows. Give it to `Spec(domain=...)`, and the search draws from it.

    Args:
        parameters: A `Size`, `OneOf`, `Maybe` or `Several` for each name.
        params: Turns a value of each parameter into the keywords of `make_inputs`, as in H = Hk·group. By default
            they are the same. The next three functions take its result as keywords.
        where: Returns whether the contract allows a case. By default, it allows all.
        cost: Returns about how many elements the reference works through, if that is more than the largest input has.
        ordinary: Returns whether a case's errors are independent, so that the limits `rms` and `bias` apply as well
            as `max`. By default they never do.
    """

    parameters: Mapping[str, Parameter]
    _: KW_ONLY
    params: Callable[..., Params] | None = None
    where: Callable[..., bool] | None = None
    cost: Callable[..., float] | None = None
    ordinary: Callable[..., bool] | None = None

    def __post_init__(self) -> None:
        for name, parameter in self.parameters.items():
            if not isinstance(parameter, Parameter):
                raise TypeError(f"the domain's {name} must be a Size, OneOf, Maybe or Several, not {parameter!r}")

    def params_at(self, point: Point) -> Params:
        """The keywords of `make_inputs` for `point`."""
        left_out = {name for name, kind in self.parameters.items() if isinstance(kind, Maybe) and point[name] is None}
        given = {name: value for name, value in point.items() if name not in left_out}
        return self.params(**given) if self.params else given

    def allows(self, params: Mapping[str, Any]) -> bool:
        return self.where is None or bool(self.where(**params))

    def is_ordinary(self, params: Mapping[str, Any]) -> bool:
        return self.ordinary is not None and bool(self.ordinary(**params))
