"""All the cases that a contract allows: its parameters, their ranges and constraints, and what a case costs."""

import abc
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

Point = dict[str, Any]
"""A value for each parameter of a domain. A `Maybe` that is left out has the value None."""

Params = dict[str, Any]
"""What `Spec.make_inputs` takes."""

Taming = Callable[[Any], Any]

_TINY = (1, 1, 1, 1, 2, 2, 3, 4, 5, 7, 8)
# A size that can be this large is taken for a length, which kernels cut into tiles, and any other for a count.
_LONG = 256


class Parameter(abc.ABC):
    @property
    @abc.abstractmethod
    def simplest(self) -> Any: ...

    @abc.abstractmethod
    def draw(self, chance: random.Random) -> Any: ...

    @abc.abstractmethod
    def __contains__(self, value: Any) -> bool: ...

    @abc.abstractmethod
    def simpler(self, value: Any) -> Iterator[Any]:
        """What a failing value may shrink to, the simplest first."""

    def regular(self, tile: int) -> Any:
        """The value that an implementation with tiles of this length is likeliest to take."""
        return self.simplest

    def halved(self, value: Any) -> Any:
        """For a draw that costs too much. What isn't a size stays as it is."""
        return value

    def nonempty(self, value: Any) -> Any:
        """The nearest value without a size of zero."""
        return value

    def tamings(self) -> list[Taming]:
        """Ever more regular versions of a value, for an implementation that declines it."""
        return []


@dataclass(frozen=True)
class Size(Parameter):
    """A multiple of `step` from `least` to `most`. Half of the draws are among the `usual` values, if there are any."""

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
        """Faults gather at tiny sizes, beside the edges of tiles, and beyond some width of integer."""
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
        """A ladder whose rungs are at most 1.5× apart, with those that share the value's remainder by a power of 2."""
        powers = [self.step << bits for bits in range((value // self.step).bit_length())]
        rungs = {self.least, *self.usual}
        for power in powers:
            rungs |= {power, power + self.step, power + power // 2, value % power, power + value % power}
        return iter(sorted(rung for rung in rungs if rung < value and rung in self))

    def regular(self, tile: int) -> int:
        if self.usual:
            return min(self.usual, key=lambda usual: abs(usual - tile))
        return self.nearest(max(tile if self.most >= _LONG else 1, self.step))

    def halved(self, value: int) -> int:
        """One beside a power of 2 stays beside one, and a usual one stays usual."""
        if value in self.usual and min(self.usual) < value:
            return max(usual for usual in self.usual if usual < value)
        steps = value // self.step
        half = steps // 2 + (steps % 4 == 1 and steps > 2)
        return self.nearest(max(half, min(steps, 1)) * self.step)

    def nonempty(self, value: int) -> int:
        return value or self.nearest(self.step)

    def tamings(self) -> list[Taming]:
        def multiple_of(unit: int) -> Taming:
            return lambda value: self.nearest(min(max(1, -(-value // unit)), max(1, self.most // unit)) * unit)

        def power_of_2(value: int) -> int:
            return self.nearest(1 << min((max(value, 1) - 1).bit_length(), self.most.bit_length() - 1))

        multiples = [multiple_of(unit) for unit in (1, 8, 16, 32, 64, 128, 256) if unit <= self.most]
        return [*multiples, power_of_2, *([self.regular] if self.usual else [])]


class OneOf(Parameter):
    """One of these, the simplest first. A value that is repeated is drawn more often."""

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

    def __repr__(self) -> str:
        return f"OneOf({', '.join(map(repr, self.values))})"


@dataclass(frozen=True)
class Maybe(Parameter):
    """Given in this share of the draws. Otherwise it is left out, so that its default applies."""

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

    def halved(self, value: Any) -> Any:
        return None if value is None else self.parameter.halved(value)

    def nonempty(self, value: Any) -> Any:
        return None if value is None else self.parameter.nonempty(value)

    def tamings(self) -> list[Taming]:
        def if_given(tame: Taming) -> Taming:
            return lambda value: None if value is None else tame(value)

        return [if_given(tame) for tame in self.parameter.tamings()]


@dataclass(frozen=True)
class Several(Parameter):
    """A tuple of `count` values, such as the lengths of packed sequences."""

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

    def regular(self, tile: int) -> tuple[Any, ...]:
        return (self.parameter.regular(tile),) * self.count.nearest(1)

    def halved(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        smaller = tuple(map(self.parameter.halved, values))
        return smaller if smaller != values else values[: self.count.halved(len(values))]

    def nonempty(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(map(self.parameter.nonempty, values or (self.parameter.simplest,) * self.count.nonempty(0)))

    def tamings(self) -> list[Taming]:
        def each(tame: Taming) -> Taming:
            return lambda values: tuple(map(tame, values))

        def all_alike(values: tuple[Any, ...]) -> tuple[Any, ...]:
            return values[:1] * len(values)

        return [*map(each, self.parameter.tamings()), all_alike]


@dataclass(frozen=True)
class Domain:
    """What the search draws from. Each function takes keywords, as `make_inputs` does after `draw`."""

    parameters: Mapping[str, Parameter]
    _: KW_ONLY
    params: Callable[..., Params] | None = None
    """Makes a case's params from a value of each parameter, as H = Hk·group. By default they are the same."""
    where: Callable[..., bool] | None = None
    """Whether the contract allows these params."""
    cost: Callable[..., float] | None = None
    """About how many elements the reference works through, if that is more than the largest input has."""
    ordinary: Callable[..., bool] | None = None
    """Whether errors are independent, so that `rms` and `bias` apply too: see `Case.ordinary`. By default, never."""

    def __post_init__(self) -> None:
        for name, parameter in self.parameters.items():
            if not isinstance(parameter, Parameter):
                raise TypeError(f"the domain's {name} must be a Size, OneOf, Maybe or Several, not {parameter!r}")

    def params_at(self, point: Point) -> Params:
        left_out = {name for name, kind in self.parameters.items() if isinstance(kind, Maybe) and point[name] is None}
        given = {name: value for name, value in point.items() if name not in left_out}
        return self.params(**given) if self.params else given

    def allows(self, params: Mapping[str, Any]) -> bool:
        return self.where is None or bool(self.where(**params))

    def is_ordinary(self, params: Mapping[str, Any]) -> bool:
        return self.ordinary is not None and bool(self.ordinary(**params))
