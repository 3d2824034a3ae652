"""Makes a failing point as simple as it can be while it still fails."""

import itertools
import math
from collections.abc import Callable, Iterator

from kernelgate.domain import Domain, Point


def shrink(domain: Domain, point: Point, fails: Callable[[Point], bool], go_on: Callable[[], bool]) -> Point:
    """Returns the simplest point of `domain` that it can reach from the failing `point`.

    It calls `fails` at most once for each point, and only while `go_on` returns True.
    """
    tried = {repr(point)}

    def first_failing(candidates: Iterator[Point]) -> Point:
        for candidate in candidates:
            if not go_on():
                break
            if repr(candidate) not in tried:
                tried.add(repr(candidate))
                if domain.allows(domain.params_at(candidate)) and fails(candidate):
                    return candidate
        return point

    # Most parameters have no part in a fault, and every later call is cheaper once they are small.
    for depth in (2, None):
        before = None
        while before != point:
            before = point
            for name in domain.parameters:
                point = first_failing(itertools.islice(_alone(domain, point, name), depth))
            if depth is None and point == before:
                point = first_failing(itertools.chain(_in_step(domain, point), _traded(domain, point)))
    return first_failing(_spelt_out(domain, point))


def _alone(domain: Domain, point: Point, name: str) -> Iterator[Point]:
    return (point | {name: value} for value in domain.parameters[name].simpler(point[name]))


def _in_step(domain: Domain, point: Point) -> Iterator[Point]:
    """Shrinks two sizes together, for a fault that needs them to be equal or nearly so."""
    sizes = [name for name, value in point.items() if type(value) is int]
    for name, other in itertools.combinations(sizes, 2):
        if abs(distance := point[other] - point[name]) <= 1:
            for smaller in _alone(domain, point, name):
                if smaller[name] is not None and smaller[name] + distance in domain.parameters[other]:
                    yield smaller | {other: smaller[name] + distance}


def _traded(domain: Domain, point: Point) -> Iterator[Point]:
    """Raises a size of 1 to 2 while another drops to its least. One key, say, shows a fault only in large cases."""
    ones = [name for name, value in point.items() if value is None or (type(value) is int and value == 1)]
    for name in (name for name in ones if 2 in domain.parameters[name]):
        for other, value in point.items():
            least = domain.parameters[other].simplest
            if type(value) is int and 2 * max(least or 0, 1) < value and (least or 1) in domain.parameters[other]:
                yield point | {name: 2, other: least or 1}


def _spelt_out(domain: Domain, point: Point) -> Iterator[Point]:
    """A size that is left out may follow a large one, as the keys do the queries. Giving it can be far smaller."""

    def cost(point: Point) -> float:
        params = domain.params_at(point)
        return domain.cost(**params) if domain.cost and domain.allows(params) else math.inf

    for name in (name for name, value in point.items() if value is None):
        given = (point | {name: 2**bits} for bits in range(8) if 2**bits in domain.parameters[name])
        yield from (other for other in given if 2 * cost(other) < cost(point))
