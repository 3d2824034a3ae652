"""The references of `packed_attention`, in float64 against loops and autograd."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from kernelgate import Draw
from kernelgate.references import attention as dense
from kernelgate.references import attention_expected, attention_sequences
from kernelgate.references import packed_attention as references

from ._attention_loops import ask, assert_is_a_sample, assert_matches_loops, one_sequence

QUERIES, KEYS = (3, 0, 5, 1, 3, 2), (7, 2, 2, 6, 7, 0)


def draw_call(queries=QUERIES, keys=KEYS, sinks=False, **options):
    """With two rows of padding, which hold NaN."""
    draw = Draw(torch.float64, "cpu", 0)
    shapes = {"q": (sum(queries), 6, 8), "k": (sum(keys), 3, 8), "v": (sum(keys), 3, 16)}
    args = {name: torch.cat([draw.normal(*x), draw.full(2, *x[1:], value=math.nan)]) for name, x in shapes.items()}
    sums = [draw.int32([0, *itertools.accumulate(lengths)]) for lengths in (queries, keys)]
    args |= {"cu_seqlens_q": sums[0], "cu_seqlens_k": sums[1], "return_lse": True, **options}
    return args | ({"sinks": draw.normal(6, mean=1)} if sinks else {}), {"out": draw.normal(sum(queries) + 2, 6, 16)}


def loops(q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse, **options):
    out, lse = q.new_zeros(len(q), 6, 16), q.new_full((6, len(q)), -math.inf)
    for b in range(len(cu_seqlens_q) - 1):
        rows, keys = (slice(*sums[b : b + 2]) for sums in (cu_seqlens_q, cu_seqlens_k))
        out[rows], lse[:, rows] = one_sequence(q[rows], k[keys], v[keys], **options)
    return out, lse


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "sinks": True},
        {"window": (1, 2), "softcap": 1.5, "scale": -0.4},
        {"window": (0, None), "sinks": True},
        {"queries": (), "keys": (), "sinks": True},
    ],
    ids=str,
)
def test_the_references_agree_with_loops(options):
    assert_matches_loops(references, references.packed_attention, loops, *draw_call(**options))


def test_equal_lengths_give_the_magnitudes_of_a_dense_batch():
    args, grads = draw_call((5,) * 4, (7,) * 4, sinks=True, softcap=3.0, causal=True)
    batched = {name: args[name][:-2].unflatten(0, (4, -1)) for name in "qkv"}
    want = ask(dense, args | batched, {"out": grads["out"][:-2].unflatten(0, (4, -1))})
    found = ask(references, args, grads)
    for name in ("out", "dq", "dk", "dv"):
        assert_close(found[name].magnitude[:-2], want[name].magnitude.flatten(0, 1))
        assert not found[name].magnitude[-2:].any()
    assert_close(found["dsinks"].magnitude, want["dsinks"].magnitude)


def test_a_large_call_is_sampled_in_every_sequence_and_in_the_padding(monkeypatch):
    args, grads = draw_call((200, 0, 3, 200, 9), (300, 2, 0, 300, 9), sinks=True, window=(20, 3))
    whole = ask(references, args, grads)
    monkeypatch.setattr(attention_expected, "_MOST_SCORES", 0)
    sampled = ask(references, args, grads)
    assert_is_a_sample(sampled, whole)
    rows = set(sampled["out"].sample.indices[0].tolist())
    assert rows >= {0, 199, 200, 202, 203, 402, 403, 411, 412, 413}
    assert len(rows) < 50


def test_thousands_of_tiny_sequences_take_a_batch_for_each_pair_of_lengths():
    args, _ = draw_call(QUERIES * 1000, KEYS * 1000)
    found = attention_sequences.batches(args["cu_seqlens_q"], KEYS * 1000, {})
    assert sorted(len(batch.sequences) for batch in found) == [1000, 1000, 1000, 2000]
