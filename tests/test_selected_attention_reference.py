"""The references of `selected_attention`, in float64, against PyTorch's own attention and autograd."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate import Draw, Query
from kernelgate.references import attention_band
from kernelgate.references import selected_attention as references

from .test_selected_attention import make_inputs

LENGTHS = (37, 0, 150)


@pytest.fixture(params=[True, False], ids=["forced", "with-empty-rows"])
def problem(request, monkeypatch):
    """The arguments, an incoming gradient, and the true results."""
    monkeypatch.setattr(attention_band, "_BLOCK_SCORES", 2**13)
    draw = Draw(torch.float64, "cpu", 0)
    args = make_inputs(draw, lengths=LENGTHS, H=6, Hk=3, top_k=3, block_size=7, forced=request.param, scale=0.4)
    mask = torch.zeros(3, 187, 187, dtype=torch.bool)
    for head, rows in enumerate(args["block_indices"].tolist()):
        for token, row in enumerate(rows):
            start = 0 if token < 37 else 37
            for block in filter(lambda block: block >= 0, row):
                mask[head, token, start + 7 * block : min(start + 7 * block + 7, token + 1)] = True
    leaves = [args[name].clone().requires_grad_() for name in "qkv"]
    by_head = (tensor.transpose(0, 1) for tensor in leaves)
    out = F.scaled_dot_product_attention(*by_head, mask.repeat_interleave(2, 0), scale=0.4, enable_gqa=True)
    out, grad = out.transpose(0, 1), draw.normal(187, 6, 24)
    return args, grad, dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, grad)), strict=True))


@pytest.mark.parametrize(("formula", "within"), [(references.reference, 1e-12), (references.low_precision, 1e-5)])
def test_the_formula_equals_masked_attention(problem, formula, within):
    args, _, true = problem
    torch.testing.assert_close(formula(**args), true["out"], rtol=0, atol=within)


@pytest.mark.parametrize("lowered", [(), ("_MOST_SCORES",), ("_MOST_SCORES", "_MOST_SCORES_OF_A_GROUP")], ids=len)
def test_what_is_expected_equals_autograd_also_in_a_sample(problem, lowered, monkeypatch):
    args, grad, true = problem
    monkeypatch.setattr(references, "_LAST_TOKENS", 40)
    for name in lowered:
        monkeypatch.setattr(references, name, 0)
    found = references.expected(Query(args, {"out": grad}, torch.bfloat16, {}, 0))
    for name, whole in true.items():
        sample = found[name].sample
        assert bool(sample) == bool(lowered)
        torch.testing.assert_close(found[name].value, sample.take(whole) if sample else whole)
