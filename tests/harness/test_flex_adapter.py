"""How the FlexAttention adapter packs heads and lists blocks, with a plain stand-in for the compiled kernel."""

import math
import types

import pytest
import torch

from ..peers import _flex


def by_blocks(q, k, v, score_mod=None, block_mask=None, scale=None, enable_gqa=False, return_aux=None):
    """As the kernel does, looks only at the listed blocks, and doesn't mask the full ones."""
    rows, columns = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])

    def listed(counts, indices):
        blocks = torch.zeros_like(indices[0, 0], dtype=torch.bool)
        blocks.scatter_(1, indices[0, 0].long(), torch.arange(indices.shape[3]) < counts[0, 0, :, None])
        return blocks[rows // _flex.BLOCK, columns // _flex.BLOCK]

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & block_mask.mask_mod(0, 0, rows, columns)
    visible |= listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    out, lse = masked_attention(q, k, v, score_mod(scale, 0, 0, 0, 0) if score_mod else scale, visible)
    return out, types.SimpleNamespace(lse=lse)


def masked_attention(q, k, v, scale, visible):
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    logits = (q @ k.mT * scale).masked_fill(~visible, -math.inf)
    return logits.softmax(-1).nan_to_num(0) @ v, logits.logsumexp(-1)


@pytest.mark.parametrize("own_graph_from", [0, math.inf], ids=["as-given", "padded"])
@pytest.mark.parametrize(
    ("queries", "keys", "low", "high"),
    [(67, 300, -67, 300), (300, 401, -300, 101), (300, 67, -300, -233), (401, 401, -17, 17), (401, 401, -270, 0)],
    ids=["dense", "causal", "blind-rows", "window", "wide-window"],
)
def test_each_query_attends_to_its_band(monkeypatch, own_graph_from, queries, keys, low, high):
    monkeypatch.setattr(_flex, "flex_attention", by_blocks)
    monkeypatch.setattr(_flex, "_compiled", lambda function, dynamic: function)
    monkeypatch.setattr(_flex, "OWN_GRAPH_FROM", own_graph_from)
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, length, heads, 24, generator=generator, dtype=torch.float64)
        for length, heads in ((queries, 6), (keys, 2), (keys, 2))
    )
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    visible = (distance >= low) & (distance <= high)
    out, lse = masked_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), 0.25, visible)

    results = _flex.band_attention(q, k, v, low, high, 0.25, return_lse=True)
    torch.testing.assert_close(results, (out.transpose(1, 2), lse))
