"""The references of `compressed_probs`, in float64, against plain loops."""

import math

import pytest
import torch

from kernelgate.references.compressed_probs import low_precision, reference

from ._compressed_loops import CALLS, float64_inputs, visible_logits


@pytest.mark.parametrize("formula", [reference, low_precision])
@pytest.mark.parametrize("call", CALLS)
def test_the_formula_equals_plain_loops(formula, call):
    args = float64_inputs(CALLS[call])
    probs = torch.zeros(args["k"].shape[1], len(args["q"]), args["max_seqlen_k"], dtype=torch.float64)
    for _, key_head, row, logits in visible_logits(args):
        for j, logit in enumerate(logits):
            probs[key_head, row, j] += math.exp(logit) / math.fsum(map(math.exp, logits))
    torch.testing.assert_close(formula(**args), probs)
