"""The reference's bias, cap, sinks and windows: against loops in float64, and what its magnitudes allow of a tanh."""

import math

import pytest
import torch
from torch.testing import assert_close

from kernelgate import Draw, Query
from kernelgate.numerics import compare
from kernelgate.references import attention as references
from kernelgate.references import attention_band, attention_expected

from ._attention_loops import ask, assert_is_a_sample, assert_matches_loops, one_sequence

BIAS_SHAPES = [(3, 6, 5, 9), (3, 1, 1, 9), (1, 6, 5, 1), (6, 1, 9), (5, 9), (9,), ()]


def loops(q, k, v, return_lse, bias=None, **options):
    biases = [None] * len(q) if bias is None else bias.expand(len(q), q.shape[2], q.shape[1], k.shape[1])
    found = [one_sequence(*qkv, bias=own, **options) for *qkv, own in zip(q, k, v, biases, strict=True)]
    return [torch.stack(parts) for parts in zip(*found, strict=True)]


def draw_call(queries=5, keys=9, bias=None, sinks=False, **options):
    """A floating-point bias of this shape, with some −∞."""
    draw = Draw(torch.float64, "cpu", 0)
    args = {"q": draw.normal(3, queries, 6, 8), "k": draw.normal(3, keys, 3, 8), "v": draw.normal(3, keys, 3, 16)}
    if bias is not None:
        args["bias"] = draw.normal(*bias).masked_fill(draw.uniform(*bias) > 0.5, -math.inf)
    if sinks:
        args["sinks"] = draw.normal(6, mean=1)
    return args | options | {"return_lse": True}, {"out": draw.normal(3, queries, 6, 16)}


@pytest.mark.parametrize(
    "options",
    [
        *({"bias": shape, "causal": True} for shape in BIAS_SHAPES),
        {"softcap": 1.5, "scale": -0.7},
        {"sinks": True, "queries": 12, "causal": True},
        {"sinks": True, "keys": 0, "bias": (5, 0)},
        {"window": (2, 1)},
        {"window": (None, 1), "queries": 12},
        {"window": (1, 2**40), "causal": True},
        {"window": (3, None), "softcap": 2.0, "sinks": True, "bias": (6, 5, 9)},
    ],
    ids=str,
)
def test_the_references_agree_with_loops(options):
    assert_matches_loops(references, references.attention, loops, *draw_call(**options))


def test_a_boolean_bias_hides_what_is_false_and_has_no_gradient():
    args, grads = draw_call(bias=(3, 1, 5, 9))
    args["bias"] = args["bias"] > 0
    args["bias"][1, 0, 2] = False
    assert_matches_loops(references, references.attention, loops, args, grads)


@pytest.mark.parametrize("shape", BIAS_SHAPES, ids=str)
@pytest.mark.parametrize("sinks", [False, True])
def test_neither_blocks_nor_samples_change_a_value_or_a_magnitude(monkeypatch, shape, sinks):
    args, grads = draw_call(bias=shape, sinks=sinks, softcap=2.0, window=(3, 1))
    whole = ask(references, args, grads)
    monkeypatch.setattr(attention_band, "_BLOCK_ROWS", 2)
    monkeypatch.setattr(attention_band, "_BLOCK_SCORES", 40)
    monkeypatch.setattr(attention_expected, "_MOST_SCORES", 0)
    assert_is_a_sample(ask(references, args, grads), whole)


def test_the_lowest_finite_bias_leaves_every_magnitude_finite():
    args, grads = draw_call(bias=(5, 9))
    args = {name: x.float() if torch.is_tensor(x) else x for name, x in args.items()}
    args["bias"][2] = torch.finfo(torch.float32).min
    assert all(
        result.magnitude.isfinite().all() for result in ask(references, args, {"out": grads["out"].float()}).values()
    )


def test_a_sink_that_takes_half_of_the_weight_has_the_stated_gradient():
    q, v = torch.zeros(1, 1, 1, 8), torch.ones(1, 1, 1, 8)
    found = ask(references, {"q": q, "k": q, "v": v, "sinks": torch.zeros(1)}, {"out": v})
    assert_close(found["out"].value, v / 2)
    assert_close(found["lse"].value, torch.full((1, 1, 1), math.log(2)))
    assert_close(found["dsinks"].value, torch.tensor([-0.5 * 8 * 0.5]))


def passes_with(tanh, dtype, softcap, gain):
    """Whether a kernel that is exact but for its tanh is within the limits of attention."""
    draw = Draw(dtype, "cpu", 0)
    q, k, v, g = (draw.normal(100, 64, std=std).double() for std in (gain, 1, 1, 1))
    t = tanh(q @ k.T / 8 / softcap)
    p = (softcap * t).softmax(1)
    ds = p * (g @ v.T - (g * (p @ v)).sum(1, keepdim=True)) * (1 - t * t) / 8
    results = {name: x.to(dtype)[None, :, None] for name, x in {"out": p @ v, "dq": ds @ k, "dk": ds.T @ q}.items()}
    results["lse"] = (softcap * t).logsumexp(1).float()[None, None]
    args = {name: x.float()[None, :, None] for name, x in {"q": q, "k": k, "v": v}.items()} | {"softcap": softcap}
    expected = references.expected(Query(args, {"out": g.float()[None, :, None]}, dtype, {}, 0))
    limits = {"max": 4.0, "rms": 0.58, "bias": 0.1}
    return all(compare.strict(name, x, expected[name], limits, ordinary=True).passed for name, x in results.items())


def with_relative_error(error):
    return lambda x: x.tanh() * (1 + error * (1000 * x).sin())


def from_exponentials(x):
    return (1 - 2 / ((2 * x.float()).exp() + 1)).double()


@pytest.mark.parametrize(("softcap", "gain"), [(50.0, 1), (1000.0, 1), (30.0, 8), (1.0, 8), (5.0, 100)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_tanh_may_be_made_from_exponentials_and_in_16_bits_by_the_hardware(dtype, softcap, gain):
    assert passes_with(from_exponentials, dtype, softcap, gain)
    assert dtype == torch.float32 or passes_with(with_relative_error(2**-16), dtype, softcap, gain)


def test_a_coarser_tanh_fails():
    assert not passes_with(with_relative_error(2**-16), torch.float32, 30.0, 8)
    assert not passes_with(with_relative_error(2**-12), torch.bfloat16, 30.0, 8)
