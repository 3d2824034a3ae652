"""The float32 reference of `sliding_window`, run in float64 against PyTorch's own attention and autograd."""

import pytest
import torch

from kernelgate.references import sliding_window as references

from ._banded_oracle import assert_matches_pytorch, draw_problem


@pytest.mark.parametrize("length", [1, 40, 300])
@pytest.mark.parametrize(
    ("options", "left", "right"),
    [({}, 17, 17), ({"window": 0}, 0, 0), ({"window": (3, 0), "scale": 0.7}, 3, 0), ({"window": (2, 500)}, 2, 500)],
)
def test_the_reference_agrees_with_pytorch(length, options, left, right):
    tensors, grad = draw_problem(length, length)
    mask = torch.tensor([[i - left <= j <= i + right for j in range(length)] for i in range(length)])
    assert_matches_pytorch(references, references.sliding_window, tensors, grad, mask, **options)
