"""The references of `merge_attention`, in float64 against loops and autograd."""

import itertools
import math

import pytest
import torch

from kernelgate import Draw
from kernelgate.references import merge_attention as references

from ._attention_loops import ask, assert_is_a_sample, assert_matches_loops


def draw_call(parts, tokens=5):
    """A third of the parts count for nothing, and so do all of the first token's."""
    draw = Draw(torch.float64, "cpu", 0)
    empty = draw.uniform(parts, 3, tokens) > 1 / 3
    empty[:, :, 0] = True
    outs = draw.normal(parts, tokens, 3, 8).masked_fill(empty.mT[..., None], math.nan)
    args = {"outs": outs, "lses": draw.normal(parts, 3, tokens).masked_fill(empty, -math.inf)}
    return args, {"out": draw.normal(tokens, 3, 8), "lse": draw.normal(3, tokens)}


def loops(outs, lses):
    parts, tokens, heads, _ = outs.shape
    out, lse = outs.new_zeros(outs.shape[1:]), lses.new_full(lses.shape[1:], -math.inf)
    for t, h in itertools.product(range(tokens), range(heads)):
        if counting := [k for k in range(parts) if lses[k, h, t] > -math.inf]:
            total = sum(lses[k, h, t].exp() for k in counting)
            out[t, h], lse[h, t] = sum(lses[k, h, t].exp() * outs[k, t, h] for k in counting) / total, total.log()
    return out, lse


@pytest.mark.parametrize("outputs", [["out", "lse"], ["out"], ["lse"]], ids="-".join)
@pytest.mark.parametrize("parts", [0, 1, 4])
def test_the_references_agree_with_loops(parts, outputs):
    args, grads = draw_call(parts)
    assert_matches_loops(references, references.merge_attention, loops, args, {name: grads[name] for name in outputs})


def test_a_large_call_is_sampled(monkeypatch):
    args, grads = draw_call(3, tokens=300)
    whole = ask(references, args, grads)
    monkeypatch.setattr(references, "_MOST_ELEMENTS", 0)
    assert_is_a_sample(ask(references, args, grads), whole)
