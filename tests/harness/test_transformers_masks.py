"""One layer of the transformers integration, against the mask that transformers itself builds."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils as masking

from kernelgate.integrations.transformers import layer, sequences
from kernelgate.integrations.transformers.masks import make_mask
from kernelgate.integrations.transformers.rules import Rule, rule_of

from ._models import assert_near

MODULE = torch.nn.Module()


def drawn(device, batch, queries, keys, v_dim=16):
    generator = torch.Generator().manual_seed(0)
    shapes = (batch, 4, queries, 16), (batch, 2, keys, 16), (batch, 2, keys, v_dim), (4,)
    return [torch.randn(shape, generator=generator).to(device).requires_grad_() for shape in shapes]


def formula(q, k, v, visible, cap=None, sinks=None):
    logits = q @ k.repeat_interleave(2, 1).mT / 4
    weights = (logits if cap is None else cap * (logits / cap).tanh()).exp() * visible
    total = weights.sum(3, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total.where(total > 0, 1) @ v.repeat_interleave(2, 1)).transpose(1, 2)


def marks(data, device, batch, length):
    rows = st.lists(st.sampled_from([True, True, False]), min_size=length, max_size=length)
    return torch.tensor([data.draw(rows) for _ in range(batch)], device=device)


@pytest.mark.parametrize("compiling", [False, True], ids=["eager", "deferred"])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_any_causal_batch_gives_what_its_mask_says(context, monkeypatch, training, compiling):
    device = context.device
    monkeypatch.setattr("kernelgate.integrations.transformers.masks.is_compiling", lambda: compiling)

    @settings(max_examples=40)
    @given(st.data())
    def check(data):
        batch, queries, window = data.draw(st.tuples(st.integers(1, 3), st.integers(1, 7), st.integers(0, 5)))
        dropped, past, spare = (data.draw(st.sampled_from([0, 0, 1, 4])) for _ in range(3))
        keys, position = past + queries + spare, dropped + past
        function = masking.sliding_window_causal_mask_function(window) if window else masking.causal_mask_function
        if not position and not spare and data.draw(st.booleans()):
            documents = (~marks(data, device, batch, keys)).cumsum(1)
            function = masking.and_masks(function, masking.packed_sequence_mask_function(documents))
        padding = marks(data, device, batch, position + queries) if data.draw(st.booleans()) else None
        offset = torch.tensor(position, device=device) if spare and data.draw(st.booleans()) else position
        described = batch, queries, keys, offset, dropped, function, padding

        q, k, v, sinks = drawn(device, batch, queries, keys, data.draw(st.sampled_from([16, 8])))
        cap, sinks = data.draw(st.sampled_from([(None, None), (1.5, sinks)]))
        expected = formula(
            q, k, v, masking.sdpa_mask(*described, allow_is_causal_skip=False, device=device), cap, sinks
        )
        with torch.set_grad_enabled(training):
            mask = make_mask(*described, device=q.device, allow_is_causal_skip=True)
            actual, _ = layer.attend(MODULE, q, k, v, mask, softcap=cap, s_aux=sinks)

        promised = torch.ones(batch, queries, dtype=torch.bool, device=device)
        if padding is not None:
            promised[:, :-1] = padding[:, position:-1]
        assert actual.isfinite().all()
        torch.testing.assert_close(actual[promised], expected[promised], rtol=1e-4, atol=1e-5)
        if training:
            inputs = [q, k, v] if sinks is None else [q, k, v, sinks]
            gradients = [torch.autograd.grad(out[promised].sin().sum(), inputs) for out in (actual, expected)]
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

    check()


@pytest.mark.parametrize(
    ("function", "rule"),
    [
        (masking.causal_mask_function, Rule(None, 0)),
        (masking.bidirectional_mask_function, Rule()),
        (masking.sliding_window_causal_mask_function(5), Rule(4, 0)),
        (masking.sliding_window_bidirectional_mask_function(5), Rule(5, 5)),
        (masking.chunked_causal_mask_function(4, torch.zeros(1)), None),
        (masking.or_masks(masking.causal_mask_function, masking.bidirectional_mask_function), None),
        (masking.and_masks(masking.sliding_window_overlay(2), masking.sliding_window_overlay(3)), None),
        (lambda batch, head, query, key: key < query, None),
        (lambda batch, head, query, key: query <= key, None),
        (lambda batch, head, query, key: key <= query - 1, None),
        (lambda batch, head, query, key: (key <= query) & (key != query), None),
        (lambda batch, head, query, key: (key <= query) & (head == 0), None),
    ],
)
def test_only_exact_rules_are_recognised(function, rule):
    assert rule_of(function) == rule


@pytest.mark.parametrize(
    ("positions", "packed", "recognised"),
    [([0, 1, 2, 0, 1], True, True), ([0, 1, 2, 0, 1], False, False), ([0, 1, 3, 0, 1], True, False)],
)
def test_a_window_on_positions_is_a_rule_where_they_count_up_in_each_document(positions, packed, recognised):
    """Later releases of transformers write a packed batch's mask so."""
    positions, documents = torch.tensor([positions]), torch.tensor([[0, 0, 0, 1, 1]])
    window = masking.sliding_window_causal_mask_function(2)

    def remapped(batch, head, query, key):
        return window(batch, head, positions[batch, query], positions[batch, key])

    rule = rule_of(masking.and_masks(remapped, *[masking.packed_sequence_mask_function(documents)] * packed))
    assert rule == (Rule(1, 0, documents) if recognised else None)


def test_a_document_in_two_pieces_goes_through_a_bias(context):
    documents = torch.tensor([[0, 1, 1, 0]], device=context.device)
    function = masking.and_masks(masking.causal_mask_function, masking.packed_sequence_mask_function(documents))
    q, k, v, _ = drawn(context.device, 1, 4, 4)
    actual, _ = layer.attend(MODULE, q, k, v, make_mask(1, 4, 4, mask_function=function, device=q.device))
    assert_near(actual, formula(q, k, v, (documents == documents.T).tril()))


def test_prefix_sums_combine_with_padding_and_refuse_a_cache(context):
    q, k, v, _ = drawn(context.device, 1, 5, 5)
    sums, keep = torch.tensor([0, 2, 5], device=q.device), torch.tensor([[1, 1, 1, 0, 1]], device=q.device).bool()
    documents = torch.tensor([[0, 0, 1, 1, 1]], device=q.device)
    mask = make_mask(1, 5, 5, attention_mask=keep, device=q.device)
    actual, _ = layer.attend(MODULE, q, k, v, mask, cu_seq_lens_q=sums, cu_seq_lens_k=sums.clone())
    assert_near(actual[keep], formula(q, k, v, (documents == documents.T).tril() & keep)[keep])
    with pytest.raises(NotImplementedError, match="cached keys"):
        layer.attend(MODULE, q[:, :, 4:], k, v, make_mask(1, 1, 5, 4, device=q.device), cu_seq_lens_q=sums)


def test_a_mask_from_another_device_is_moved_once(context):
    mask = make_mask(1, 1, 3, 2, attention_mask=torch.tensor([[False, True, True]]))
    moved = mask.on(torch.device("meta"))
    assert moved.bias.is_meta
    assert mask.on(torch.device("meta")) is moved


def test_keys_that_an_indexer_selects_are_refused(context):
    q, k, v, _ = drawn(context.device, 1, 2, 2)
    with pytest.raises(NotImplementedError, match="indexer"):
        layer.attend(MODULE, q, k, v, None, block_indices=torch.zeros(1))


@torch.no_grad()
def test_decoding_reads_the_cache_in_place_through_one_table(context, monkeypatch):
    calls = []
    monkeypatch.setattr(sequences, "paged_attention", lambda q, *rest, **_: calls.append(rest) or q)
    q, k, v, sinks = drawn(context.device, 2, 1, 5)
    mask = make_mask(2, 1, 5, 4, attention_mask=torch.ones(2, 5, device=q.device).triu().bool(), device=q.device)
    for _ in range(2):
        layer.attend(MODULE, q, k, v, mask, s_aux=sinks)
    (k_pages, v_pages, *tables), (_, _, *again) = calls
    assert (k_pages.data_ptr(), v_pages.data_ptr()) == (k.data_ptr(), v.data_ptr())
    assert all(first is second for first, second in zip(tables, again, strict=True))


def test_it_imports_neither_pytest_nor_the_machinery():
    program = "import sys, kernelgate.integrations.transformers; print(*sys.modules)"
    names = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[1] for name in names if name.startswith("kernelgate.")} == {"integrations", "kernels"}
    assert "pytest" not in names
