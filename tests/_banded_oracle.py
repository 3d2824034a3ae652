"""Checks the references of `attention` and `sliding_window` in float64 against code that we didn't write."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from kernelgate.draw import Draw
from kernelgate.spec import Query


def draw_problem(queries, keys):
    """q, k and v by name, with 6 query heads on 3 key heads, and an incoming gradient."""
    draw = Draw(torch.float64, "cpu", seed=0)
    tensors = {"q": draw.normal(2, queries, 6, 8), "k": draw.normal(2, keys, 3, 8), "v": draw.normal(2, keys, 3, 8)}
    return tensors, draw.normal(2, queries, 6, 8)


def ask(references, args, grad):
    return references.expected(Query(args, {"out": grad}, torch.bfloat16, actual={}, seed=0))


def _differentiate(function, tensors, grad):
    leaves = [tensors[name].clone().requires_grad_() for name in "qkv"]
    out = function(*leaves)
    return dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, grad)), strict=True))


def assert_matches_pytorch(references, formula, tensors, grad, mask, **options):
    """The formula under autograd, the expected values and the low-precision version all give what PyTorch does."""

    def pytorch(*qkv):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        out = scaled_dot_product_attention(*heads_first, attn_mask=mask, scale=options.get("scale"), enable_gqa=True)
        return out.transpose(1, 2)

    want = _differentiate(pytorch, tensors, grad)
    expected = ask(references, tensors | options, grad)
    # The usual tolerances for float64 would pass a float32 intermediate.
    exactly = {"rtol": 1e-11, "atol": 1e-11}
    assert_close({name: expected[name].value for name in want}, want, **exactly)
    assert_close(_differentiate(lambda *qkv: formula(*qkv, **options), tensors, grad), want, **exactly)
    assert_close(references.low_precision(**tensors, **options).float(), want["out"].float())
