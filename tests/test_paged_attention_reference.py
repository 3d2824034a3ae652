"""The references of `paged_attention`, in float64 against loops."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from kernelgate import Draw
from kernelgate.references import paged_attention as references

from ._attention_loops import ask, assert_matches_loops, one_sequence

QUERIES, KEYS, PAGE = (3, 0, 5, 1, 3, 2), (11, 2, 2, 9, 11, 0), 3


def draw_call(**options):
    """With a row of padding. Sequences share pages by chance."""
    draw = Draw(torch.float64, "cpu", 0)
    args = {
        "q": draw.normal(sum(QUERIES) + 1, 6, 8),
        "k_pages": draw.normal(9, PAGE, 3, 8),
        "v_pages": draw.normal(9, PAGE, 3, 16),
        "cu_seqlens_q": draw.int32([0, *itertools.accumulate(QUERIES)]),
        "seqlens_k": draw.int32(KEYS),
        "page_table": draw.integers(len(KEYS), 5, high=9, dtype=torch.int32),
    }
    tensors = {name: draw.normal(*options.pop(name)) for name in ("sinks", "k_scale", "v_scale") if name in options}
    return args | tensors | options | {"return_lse": True}


def loops(q, k_pages, v_pages, cu_seqlens_q, seqlens_k, page_table, return_lse, k_scale=None, v_scale=None, **options):
    def read(pages, factor, b):
        tokens = pages.new_zeros(seqlens_k[b], *pages.shape[2:])
        for j, head in itertools.product(range(seqlens_k[b]), range(3)):
            tokens[j, head] = pages[page_table[b, j // PAGE], j % PAGE, head]
            tokens[j, head] *= 1 if factor is None else factor.expand(3)[head]
        return tokens

    out, lse = q.new_zeros(len(q), 6, 16), q.new_full((6, len(q)), -math.inf)
    for b in range(len(seqlens_k)):
        rows = slice(*cu_seqlens_q[b : b + 2])
        out[rows], lse[:, rows] = one_sequence(q[rows], read(k_pages, k_scale, b), read(v_pages, v_scale, b), **options)
    return out, lse


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "sinks": (6,)},
        {"window": (1, 2), "softcap": 1.5, "scale": -0.4},
        {"k_scale": (3,), "v_scale": ()},
        {"k_scale": (), "v_scale": (3,), "window": (4, None), "causal": True},
    ],
    ids=str,
)
def test_the_references_agree_with_loops(options):
    assert_matches_loops(references, references.paged_attention, loops, draw_call(**options), {})


def test_they_never_follow_the_entries_of_unused_pages_or_of_those_left_of_every_window():
    args = draw_call(window=(2, 0))
    want = loops(**args)
    used = [range(2, 4), (), range(1), range(2, 3), range(2, 4), ()]
    for b, column in itertools.product(range(len(KEYS)), range(5)):
        if column not in used[b]:
            args["page_table"][b, column] = 2**31 - 1
    assert_close(references.paged_attention(**args), want)
    assert_close(ask(references, args, {})["out"].value, want[0])
    assert_close(references.low_precision(**args)[0].float(), want[0].float())


def test_a_pool_too_large_for_any_memory_is_neither_widened_nor_copied():
    args = draw_call()
    one = {name: args[name][:1].to(torch.float8_e4m3fn) for name in ("k_pages", "v_pages")}
    pools = {name: page.expand(2**40, -1, -1, -1) for name, page in one.items()}
    want = loops(**args | {name: page.double().expand(9, -1, -1, -1) for name, page in one.items()})
    assert_close(references.paged_attention(**args | pools), want)
    assert_close(ask(references, args | pools, {})["out"].value, want[0])
