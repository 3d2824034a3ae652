"""The reference of `attn_residual_merge`, in float64, against the contract's formula and PyTorch's autograd."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate.draw import Draw
from kernelgate.references import attn_residual_merge as references
from kernelgate.spec import Query


def through_pytorch(partial, query, out, lse, eps):
    """A softmax over two sides: the earlier blocks, and the partial sum."""
    logit = F.rms_norm(partial, partial.shape[-1:], eps=eps) @ query
    weights = torch.stack([lse, logit]).softmax(dim=0)
    return (weights[..., None] * torch.stack([out, partial])).sum(dim=0)


@pytest.mark.parametrize("eps", [2**-23, 2**-7])
def test_values_and_gradients_match_pytorch(eps):
    draw = Draw(torch.float64, "cpu", seed=0)
    shapes = {"partial": (2, 11, 24), "query": (24,), "out": (2, 11, 24), "lse": (2, 11)}
    tensors, grad = {name: draw.normal(*shape, std=0.3) for name, shape in shapes.items()}, draw.normal(2, 11, 24)
    merged, pull_back = torch.func.vjp(lambda *inputs: through_pytorch(*inputs, eps), *tensors.values())
    truth = {"merged": merged} | {f"d{name}": value for name, value in zip(tensors, pull_back(grad), strict=True)}

    expected = references.expected(Query(tensors | {"eps": eps}, {"merged": grad}, torch.float32, {}, seed=0))
    torch.testing.assert_close({name: result.value for name, result in expected.items()}, truth)
    torch.testing.assert_close(references.attn_residual_merge(**tensors, eps=eps), merged)
    torch.testing.assert_close(references.low_precision(**tensors, eps=eps), merged)


def test_a_logit_that_cancels_passes_its_rounding_on_to_dpartial():
    # z is 0, and in the last channel so are w and g. All that is left of ∂u there is the error of z, times δ r² u / D.
    partial, query, grad = torch.ones(1, 1, 3), torch.tensor([8.0, -8.0, 0.0]), torch.tensor([[[1.0, 1.0, 0.0]]])
    args = {"partial": partial, "query": query, "out": 0 * partial, "lse": torch.zeros(1, 1), "eps": 0.0}
    dpartial = references.expected(Query(args, {"merged": grad}, torch.float32, {}, seed=0))["dpartial"]
    assert dpartial.value[0, 0, 2] == 0
    assert dpartial.magnitude[0, 0, 2] >= 0.5 / 3 * query.norm()
