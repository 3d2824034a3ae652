"""The references of `sol_prepare`, in float64, against plain loops and PyTorch's own statistics."""

import itertools
import math

import pytest
import torch

from kernelgate.draw import Draw
from kernelgate.references import sol_prepare as references


def by_loops(q, k, v, tau, scale, thresh_type):
    def per_block(x, reduce):
        return torch.stack([reduce(block, dim=1) for block in x.split(64, dim=1)], dim=1)

    q_mean, kc, vc = per_block(q, torch.mean), per_block(k, torch.mean), per_block(v, torch.sum)
    threshold = torch.empty(kc.shape[:3], dtype=torch.float64)
    for batch, block, head in itertools.product(*map(range, threshold.shape)):
        # Each channel's share of this block's base-2 logit against each row of kc.
        shares = scale * math.log2(math.e) * q_mean[batch, block, head] * kc[batch, :, head]
        logits = shares.sum(dim=1)
        variance = logits.var(correction=0) if thresh_type == "exact" else shares.var(dim=0, correction=0).sum()
        threshold[batch, block, head] = logits.mean() + tau * math.sqrt(variance + 1e-6)
    return kc, vc, threshold


@pytest.mark.parametrize("formula", [references.reference, references.low_precision])
@pytest.mark.parametrize("thresh_type", ["diag", "exact"])
@pytest.mark.parametrize("tokens", [1, 128, 331])
def test_the_formula_equals_plain_loops(formula, thresh_type, tokens, monkeypatch):
    monkeypatch.setattr(references, "_CHUNK_ELEMENTS", 2 * 128 * 3 * 8)
    draw = Draw(torch.float64, "cpu", seed=0)
    q, k, v = (draw.normal(2, tokens, 3, 8, mean=0.5) for _ in range(3))
    options = {"tau": 1.7, "scale": 0.6, "thresh_type": thresh_type}
    kc, vc, threshold = formula(q, k, v, **options)
    true_kc, true_vc, true_threshold = by_loops(q, k, v, **options)
    torch.testing.assert_close((kc, vc, threshold), (true_kc, true_vc, true_threshold.to(threshold.dtype)))
