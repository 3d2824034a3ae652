"""The timing verdict, on simulated samples."""

import itertools
import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.gate import interval
from kernelgate.gate.interval import Comparison


class Card:
    """Its speed drifts by ±10%, each block lands on luckier or unluckier memory, and a few are badly disturbed."""

    def __init__(self, seed, scatter=0.01, switch_cost=0.0):
        self.random, self.scatter, self.switch_cost = random.Random(seed), scatter, switch_cost
        self.blocks, self.last = 0, None

    def side(self, seconds):
        def block():
            self.blocks += 1
            factor = (1 + 0.1 * math.sin(self.blocks / 20)) * self.random.lognormvariate(0, self.scatter)
            factor *= 3 if self.random.random() < 0.03 else 1
            factor *= 1 + self.switch_cost * (self.last is not block)
            self.last = block
            return [seconds * factor * self.random.lognormvariate(0, 0.005) for _ in range(3)]

        return block

    def compare(self, slowdown, seconds=math.inf):
        base, head = self.side(2e-5), self.side(2e-5 * (1 + slowdown))
        return interval.compare(base, head, 0.03, seconds, self.random, clock=lambda: self.blocks)


def outcomes(slowdown, runs=100, **card):
    return Counter(Card(seed, **card).compare(slowdown).outcome for seed in range(runs))


@pytest.mark.parametrize("card", [{}, {"scatter": 0.03}, {"switch_cost": 0.04}], ids=["quiet", "noisy", "switching"])
@pytest.mark.parametrize(("slowdown", "outcome"), [(0, "within"), (-0.2, "within"), (0.05, "slower")])
def test_five_percent_is_told_from_none_every_time(slowdown, outcome, card):
    assert outcomes(slowdown, **card) == {outcome: 100}


def test_a_change_at_the_threshold_is_rarely_called_either_way():
    assert outcomes(0.03, runs=40)["unsure"] >= 38


def test_a_noisier_card_is_measured_for_longer():
    quiet, noisy = (len(Card(0, scatter).compare(0).base) for scatter in (0.002, 0.08))
    assert quiet <= 20 < noisy


def test_hopeless_noise_is_given_up_when_patience_ends():
    comparison = Card(0, scatter=0.5).compare(0.03, seconds=50)
    assert (comparison.outcome, len(comparison.base)) == ("unsure", 30)


def test_each_side_goes_first_once_in_every_two_rounds_and_in_no_fixed_rhythm():
    order = []
    base, head = (lambda name=name: order.append(name) or [1.0] for name in "bh")
    interval.measure(base, head, 40, random.Random(0))
    assert {"".join(order[start : start + 4]) for start in range(0, 80, 4)} == {"bhhb", "hbbh"}


@pytest.mark.parametrize(("rounds", "rank"), [(10, 1), (14, 2), (20, 3), (100, 35)])
def test_the_interval_ends_at_the_sign_tests_critical_rank(rounds, rank):
    comparison = Comparison([1] * rounds, range(2, rounds + 2), 0.03)
    assert comparison.interval == (rank, rounds + 1 - rank)
    tail = list(itertools.accumulate(math.comb(rounds, below) / 2**rounds for below in range(rank + 1)))
    assert tail[-2] <= interval.RISK < tail[-1]


def test_nine_rounds_can_prove_nothing():
    assert Comparison([1.0] * 9, [2.0] * 9, 0.03).outcome == "unsure"


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.floats(1e-6, 1)] * 2), min_size=10, max_size=40))
def test_swapping_the_sides_never_finds_both_slower(rounds):
    base, head = zip(*rounds, strict=True)
    one, other = Comparison(base, head, 0.03), Comparison(head, base, 0.03)
    assert one.interval[0] <= one.change <= one.interval[1]
    assert (one.outcome, other.outcome) != ("slower", "slower")
