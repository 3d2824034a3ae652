"""Is head slower than base by more than a threshold? Paired rounds, until a confidence interval says so or not.

The interval is that of the median of the rounds' ratios, between two order statistics. It assumes nothing about their
distribution, so a round that was disturbed counts for no more than any other.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

Block = Callable[[], Sequence[float]]
"""Takes a few samples in a row, in seconds."""

RISK = 0.001
"""The chance that the true median lies beyond one given end of one interval."""

LOOKS = (10, 14, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640)
"""After how many rounds the interval is consulted. Each look adds to the risk, so there are few."""


@dataclass(frozen=True)
class Comparison:
    """Changes are fractions: 0.05 means that head takes 5% longer."""

    base: Sequence[float]
    head: Sequence[float]
    """The median of each block, round by round."""
    threshold: float

    @property
    def changes(self) -> list[float]:
        return sorted(head / base - 1 for base, head in zip(self.base, self.head, strict=True))

    @property
    def change(self) -> float:
        return statistics.median(self.changes)

    @property
    def interval(self) -> tuple[float, float]:
        changes = self.changes
        rank = _rank(len(changes))
        return (changes[rank - 1], changes[-rank]) if rank else (-math.inf, math.inf)

    @property
    def outcome(self) -> Literal["slower", "within", "unsure"]:
        low, high = self.interval
        if low > self.threshold:
            return "slower"
        return "within" if high <= self.threshold else "unsure"

    def described(self, unit: Literal["ms", "µs"]) -> str:
        before, after = (statistics.median(side) * (1e3 if unit == "ms" else 1e6) for side in (self.base, self.head))
        low, high = self.interval
        change = f"{self.change:+.1%} ({low:+.1%} to {high:+.1%}, {len(self.base)} rounds)"
        return f"{before:.4g} → {after:.4g} {unit}, {change}"


def _rank(count: int) -> int:
    """The largest k such that the k-th smallest of `count` values exceeds their true median with chance `RISK`."""
    rank, ways = 0, 1
    while ways / 2**count <= RISK:
        rank += 1
        ways += math.comb(count, rank)
    return rank


def measure(base: Block, head: Block, rounds: int, shuffler: random.Random) -> tuple[list[float], list[float]]:
    """Each side's median in each round. Each goes first once in two rounds, at random, so no drift favours it."""
    medians: tuple[list[float], list[float]] = ([], [])
    first = 0
    for number in range(rounds):
        first = 1 - first if number % 2 else shuffler.randrange(2)
        for side in (first, 1 - first):
            medians[side].append(statistics.median((base, head)[side]()))
    return medians


def compare(
    base: Block,
    head: Block,
    threshold: float,
    seconds: float,
    shuffler: random.Random,
    clock: Callable[[], float] = time.monotonic,
    least_seconds: float = 0.0,
) -> Comparison:
    """Measures `base` and `head` until the outcome is sure, or `seconds` have passed.

    The `threshold` is raised, if need be, to allow a growth of `least_seconds`.
    """
    deadline, so_far = clock() + seconds, Comparison([], [], threshold)
    for rounds in LOOKS:
        more = measure(base, head, rounds - len(so_far.base), shuffler)
        before, after = [*so_far.base, *more[0]], [*so_far.head, *more[1]]
        so_far = Comparison(before, after, max(threshold, least_seconds / statistics.median(before)))
        if so_far.outcome != "unsure" or clock() > deadline:
            break
    return so_far
