"""The references of `compressed_scores`, in float64, against plain loops."""

import math

import pytest
import torch

from kernelgate.references import compressed_keys
from kernelgate.references.compressed_scores import expected, low_precision, reference
from kernelgate.spec import Query

from ._compressed import packed
from ._compressed_loops import CALLS, float64_inputs, visible_logits


@pytest.mark.parametrize("formula", [reference, low_precision])
@pytest.mark.parametrize("call", CALLS)
def test_the_formula_equals_plain_loops(formula, call):
    args = float64_inputs(CALLS[call])
    total_q, heads, _ = args["q"].shape
    scores = torch.full((heads, total_q, args["max_seqlen_k"]), -math.inf, dtype=torch.float64)
    for head, _, row, logits in visible_logits(args):
        for j, logit in enumerate(logits):
            scores[head, row, j] = logit * math.log2(math.e)
    torch.testing.assert_close(formula(**args), scores)


def test_chunks_and_samples_agree_with_the_whole(monkeypatch):
    args = float64_inputs(packed([150, 0, 131], 4, 8))
    query = Query(args, grads={}, dtype=torch.float32, actual={}, seed=0)
    whole = expected(query)["scores"]
    monkeypatch.setattr(compressed_keys, "_CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(compressed_keys, "_SAMPLED_FROM_LOGITS", 1000)
    part = expected(query)["scores"]
    assert whole.sample is None
    assert part.sample.shape == whole.value.shape
    assert (part.sample.indices[1] // 64).unique().tolist() == [0, 1, 2, 3, 4]
    torch.testing.assert_close(part.value, part.sample.take(whole.value))
    torch.testing.assert_close(part.magnitude, part.sample.take(whole.magnitude))
