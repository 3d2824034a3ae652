"""A reference that gathers each query's keys gives the values and magnitudes of one that masks the others."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import Draw, Query
from kernelgate.references import (
    attention,
    attention_band,
    attention_gathering,
    attention_magnitudes,
    selected_attention,
    sliding_window,
)

HEADS = {"key_heads": st.integers(1, 3), "group": st.integers(1, 3)}


def drawn(queries, keys, key_heads, group):
    draw = Draw(torch.float64, "cpu", 0)
    q, grad = (draw.normal(*queries, key_heads * group, 8) for _ in range(2))
    return {"q": q, "k": draw.normal(*keys, key_heads, 8), "v": draw.normal(*keys, key_heads, 8)}, grad


def assert_same_either_way(references, args, grad):
    def answer(blocks):
        with mock.patch.object(attention_magnitudes, "fastest_blocks", blocks):
            found = references.expected(Query(args, {"out": grad}, torch.float16, {}, 0))
        return {name: (each.value, each.magnitude, each.drift) for name, each in found.items()}

    with mock.patch.object(attention_gathering, "_BLOCK_ELEMENTS", 2**12):
        gathered = answer(attention_gathering.gathered_blocks)
    torch.testing.assert_close(gathered, answer(attention_band.blocks), rtol=1e-9, atol=1e-12)


@given(length=st.integers(1, 60), window=st.tuples(st.integers(0, 70), st.integers(0, 9)), **HEADS)
def test_a_window(length, window, key_heads, group):
    tensors, grad = drawn((2, length), (2, length), key_heads, group)
    assert_same_either_way(sliding_window, tensors | {"window": window}, grad)


@given(queries=st.integers(1, 30), keys=st.integers(1, 30), causal=st.booleans(), **HEADS)
def test_unequal_lengths_and_queries_that_see_nothing(queries, keys, causal, key_heads, group):
    tensors, grad = drawn((2, queries), (2, keys), key_heads, group)
    assert_same_either_way(attention, tensors | {"causal": causal}, grad)


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=4).filter(sum),
    top_k=st.integers(1, 5),
    block_size=st.sampled_from([1, 3, 8, 2**30]),
    sampled=st.booleans(),
    **HEADS,
)
def test_blocks_that_are_repeated_negative_or_ahead(lengths, top_k, block_size, sampled, key_heads, group):
    total, draw = sum(lengths), Draw(torch.float64, "cpu", 1)
    tensors, grad = drawn((total,), (total,), key_heads, group)
    indices = draw.integers(key_heads, total, top_k, low=-3, high=8, dtype=torch.int32)
    sums = draw.int32([0, *lengths]).cumsum(0, dtype=torch.int32)
    args = tensors | {"block_indices": indices.where(indices < 7, 2**31 - 1), "cu_seqlens": sums}
    limits = {"_MOST_SCORES": 0, "_MOST_SCORES_OF_A_GROUP": 0} if sampled else {}
    with mock.patch.multiple(selected_attention, _LAST_TOKENS=(total + 1) // 2, **limits):
        assert_same_either_way(selected_attention, args | {"block_size": block_size}, grad)


@pytest.mark.parametrize(("width", "gathered"), [(3, True), (3000, False)])
def test_only_few_of_many_keys_are_gathered(width, gathered):
    q, band = torch.empty(1, 65_536, 64, device="meta"), attention_band.Band(1 - width, 0)
    block = next(attention_gathering.fastest_blocks(q, q, torch.arange(65_536), band, 1.0))
    assert (block.p.shape[2] == width) == gathered
