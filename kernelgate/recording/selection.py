"""Picks the kinds of call that a run can afford, and weighs them so that they stand for the others."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from kernelgate.recording.file import Kind
from kernelgate.records import grouped

_GOLDEN = (math.sqrt(5) - 1) / 2
_TILE = 128


def families(kinds: Sequence[Kind]) -> list[list[Kind]]:
    """Groups `kinds` that differ only in their lengths, each group by rising size. The most work comes first."""
    groups = grouped(sorted(kinds, key=lambda kind: kind.size), lambda kind: (kind.family, kind.backward > 0)).values()
    return sorted(groups, key=lambda group: -sum(kind.calls * kind.size for kind in group))


def by_priority(kinds: Sequence[Kind], edges: bool) -> Iterator[Kind]:
    """Yields all `kinds` once, so that any first few cover the most. The families take turns.

    Each gives its largest, its smallest and its commonest kind, with `edges` those whose length ends at or beside the
    end of a tile, and then others that lie evenly between.
    """
    turns = itertools.zip_longest(*(_in_order(family, edges) for family in families(kinds)))
    return (kind for turn in turns for kind in turn if kind)


def _in_order(family: list[Kind], edges: bool) -> list[Kind]:
    places = range(len(family))
    first = [places[-1], 0, max(places, key=lambda at: family[at].calls)]
    for rest in (0, 1, _TILE - 1) if edges else ():
        first += [at for at in places if family[at].length % _TILE == rest][-1:]
    # Steps of the golden ratio always land in the widest gap, and at no regular stride.
    spread = (int(step * _GOLDEN % 1 * len(family)) for step in places)
    return [family[at] for at in dict.fromkeys([*first, *spread, *places])]


def weights(kinds: Sequence[Kind], picked: Sequence[Kind], count: Callable[[Kind], int]) -> list[float]:
    """Returns the calls for which each of the `picked` stands, where `count` gives those of one of the `kinds`.

    A kind that wasn't picked is shared between the nearest smaller and larger one of its family, which interpolates its
    time by its size. Without both, it counts for none.
    """
    found = {id(kind): float(count(kind)) for kind in picked}
    for family in families(kinds):
        timed = [kind for kind in family if id(kind) in found]
        sizes = [kind.size for kind in timed]
        for kind in family:
            if id(kind) not in found and sizes and sizes[0] <= kind.size <= sizes[-1]:
                larger = timed[at := bisect.bisect_left(sizes, kind.size)]
                smaller = larger if larger.size == kind.size else timed[at - 1]
                share = (kind.size - smaller.size) / (larger.size - smaller.size or 1)
                found[id(larger)] += share * count(kind)
                found[id(smaller)] += (1 - share) * count(kind)
    return [found[id(kind)] for kind in picked]
