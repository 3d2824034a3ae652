"""What a sampled reference says about the rest of a result."""

import functools
import math

import pytest
import torch

from kernelgate import Expected, Output, Record, Sample
from kernelgate.numerics import compare, judging


@pytest.mark.parametrize(
    ("sampled", "outside", "passes"),
    [
        (1.0, 7.0, True),
        (1.0, math.nan, False),
        (1.0, math.inf, False),
        (1.0, -math.inf, False),
        (-math.inf, -math.inf, True),
        (-math.inf, math.nan, False),
    ],
)
def test_the_rest_holds_no_nan_and_infinities_only_if_the_sample_does(sampled, outside, passes):
    expected = Expected(torch.tensor([sampled]), torch.ones(1), sample=Sample((3,), {0: torch.tensor([1])}))
    rule, screen = (functools.partial(each, ordinary=False) for each in (compare.strict, compare.screen))
    actual, record = torch.tensor([0.0, sampled, outside]), Record("", "kernel", "strict")
    problem = judging.start(rule, screen, "out", Output("out", ("row",)), actual, expected, {"max": 4.0}, record)
    assert problem() == ("" if passes else "out holds NaN or ±∞ outside the part that was compared")
