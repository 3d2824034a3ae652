"""The references of `select_blocks`, against the weights of the paper and against each other."""

import math

import pytest
import torch

from kernelgate import Draw, Query
from kernelgate.references import select_blocks as references

from .test_select_blocks import CASES, make_inputs


@pytest.mark.parametrize(("pooling", "weights"), [("sum", [1, 2, 2, 2, 1]), ("max", [1, 1, 1, 1, 1])])
def test_a_block_of_64_scores_five_keys_of_32(pooling, weights):
    # Each head holds one key.
    probs = torch.eye(20)[:, None].expand(20, 330, 20)
    scores = references.scores(probs, torch.tensor([0, 330]), 32, 16, pooling=pooling)
    assert scores[:, -1, 2].tolist() == [0] * 7 + weights + [0] * 8
    assert scores[0, 200].tolist() == [math.inf, 0, math.inf, math.inf, -math.inf, -math.inf]


@pytest.mark.parametrize("case", [c for c in CASES if not c.gpu_only and not c.many_programs], ids=lambda c: c.id)
def test_a_models_formula_picks_blocks_that_score_the_same(case):
    args = make_inputs(Draw(torch.float32, "cpu", 0), **case.params)
    scores = torch.nn.functional.pad(references.scores(**args), (1, 0), value=-1)
    ours, theirs = (formula(**args).long() + 1 for formula in (references.reference, references.low_precision))
    torch.testing.assert_close(*(scores.gather(2, indices).sort().values for indices in (ours, theirs)))


def test_a_sample_is_a_part_of_the_whole(monkeypatch):
    query = Query(make_inputs(Draw(torch.float32, "cpu", 0), lengths=(300, 500), top_k=4), {}, torch.float32, {}, 0)
    whole = references.expected(query)["indices"]
    monkeypatch.setattr(references, "_MOST_SCORES", 0)
    part = references.expected(query)["indices"]
    assert torch.equal(part.value, part.sample.take(whole.value))
    assert torch.equal(part.scores.value, part.sample.take(whole.scores.value))
