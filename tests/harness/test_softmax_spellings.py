"""However a reference spells softmax, FlashAttention's backward pass is right, and a faulty one is wrong.

The hard rows are the first of a causal mask, where one or two keys have all the weight. So there are many short heads.
"""

import pytest
import torch

from kernelgate import assert_correct

from .corpus.authors import Flash


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


def shifted(logits):
    return logits - logits.amax(-1, keepdim=True)


def online(logits, v):
    most, total, out = torch.full_like(logits[..., :1], -1e4), 0, 0
    for tile, values in zip(logits.split(4, -1), v.split(4, -2), strict=True):
        new = torch.maximum(most, tile.amax(-1, keepdim=True))
        weights, shrink, most = (tile - new).exp(), (most - new).exp(), new
        total, out = total * shrink + weights.sum(-1, keepdim=True), out * shrink + weights @ values
    return out / total


SPELLINGS = {
    "softmax": lambda s, v: s.softmax(-1) @ v,
    "in float32": lambda s, v: s.softmax(-1, dtype=torch.float32).to(v.dtype) @ v,
    "shifted softmax": lambda s, v: shifted(s).softmax(-1) @ v,
    "exp": lambda s, v: normalised(s.exp()) @ v,
    "amax": lambda s, v: normalised(shifted(s).exp()) @ v,
    "max": lambda s, v: normalised((s - torch.max(s, -1, keepdim=True).values).exp()) @ v,
    "divided last": lambda s, v: (e := shifted(s).exp()) @ v / e.sum(-1, keepdim=True),
    "logsumexp": lambda s, v: (s - s.logsumexp(-1, keepdim=True)).exp() @ v,
    "log_softmax": lambda s, v: s.float().log_softmax(-1).exp().to(v.dtype) @ v,
    "online": online,
}
PRECISIONS = {"bfloat16": (torch.bfloat16, None), "float32": (torch.float32, None), "tf32": (torch.float32, "tf32")}


@pytest.mark.parametrize(("dtype", "precision"), PRECISIONS.values(), ids=PRECISIONS)
@pytest.mark.parametrize("spelling", SPELLINGS.values(), ids=SPELLINGS)
def test_the_verdict_is_the_same(spelling, dtype, precision):
    mask = torch.ones(8, 8, dtype=torch.bool).tril()
    args = [
        x.to(dtype).requires_grad_() for x in torch.randn(3, 512, 8, 64, generator=torch.Generator().manual_seed(1))
    ]

    def reference(q, k, v):
        return spelling((q @ k.mT * 64**-0.5).masked_fill(~mask, -torch.inf), v)

    def kernel(q, k, v):
        return Flash.apply(q, k, v, mask, precision)

    def with_a_larger_dq(q, k, v):
        return kernel(q + 0.03 * (q - q.detach()), k, v)

    assert_correct(kernel, reference, args, precision=precision)
    with pytest.raises(AssertionError, match="the gradient of q: "):
        assert_correct(with_a_larger_dq, reference, args, precision=precision)
