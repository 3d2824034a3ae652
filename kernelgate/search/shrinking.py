"""Makes a failing point as simple as it can be while it still fails."""

import itertools
from collections.abc import Callable, Iterator

from kernelgate.domain import Domain, Point


def shrink(domain: Domain, point: Point, fails: Callable[[Point], bool], go_on: Callable[[], bool]) -> Point:
    """`fails` is asked at most once about each point, and only while `go_on` says so."""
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
                point = first_failing(_in_step(domain, point))
    return point


def _alone(domain: Domain, point: Point, name: str) -> Iterator[Point]:
    return (point | {name: value} for value in domain.parameters[name].simpler(point[name]))


def _in_step(domain: Domain, point: Point) -> Iterator[Point]:
    """Two sizes that keep their distance, for a fault that needs them to be equal or nearly so."""
    sizes = [name for name, value in point.items() if type(value) is int]
    for name, other in itertools.combinations(sizes, 2):
        if abs(distance := point[other] - point[name]) <= 1:
            for smaller in _alone(domain, point, name):
                if smaller[name] is not None and smaller[name] + distance in domain.parameters[other]:
                    yield smaller | {other: smaller[name] + distance}
