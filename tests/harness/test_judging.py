"""What counts beside the values that are compared: the rest of a sampled result, and the inputs."""

import dataclasses
import functools
import math

import pytest
import torch

from kernelgate import Expected, Output, Record, Sample
from kernelgate.errors import Fault
from kernelgate.numerics import compare, judging

from .running import trial_of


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


@pytest.mark.parametrize("reference_breaks", [False, True])
def test_a_changed_input_is_named_before_anything_is_judged(context, reference_breaks):
    trial = trial_of(context, "sliding_window", "triton")
    kernel, expected = trial.impl.function, trial.spec.expected

    def spoiling(q, *args, **options):
        results = kernel(q, *args, **options)
        q.data[0, 0] = math.nan
        return results

    trial.impl = dataclasses.replace(trial.impl, function=spoiling)
    trial.spec = dataclasses.replace(trial.spec, expected=(lambda _: {}["q"]) if reference_breaks else expected)
    with pytest.raises(Fault, match=r"^the call changed q"):
        trial.verify(trial.inputs(N=5, H=1, D=16))
    assert not trial.record.measures


def test_a_changed_index_never_reaches_the_reference(context):
    trial = trial_of(context, "selected_attention", "triton")
    kernel, asked = trial.impl.function, []

    def spoiling(q, k, v, block_indices, *args, **options):
        results = kernel(q, k, v, block_indices.clone(), *args, **options)
        block_indices += 10**6
        return results

    trial.impl = dataclasses.replace(trial.impl, function=spoiling)
    trial.spec = dataclasses.replace(trial.spec, expected=asked.append)
    with pytest.raises(Fault, match=r"^the call changed block_indices"):
        trial.verify(trial.inputs(lengths=(2,)))
    assert not asked
