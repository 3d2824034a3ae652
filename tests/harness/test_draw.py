"""Small tensors have the same values on every device."""

import pytest
import torch

from kernelgate import Draw


def some_of_each(device):
    draw = Draw(torch.bfloat16, device, 3)
    return [
        draw.normal(700, 300, mean=1.0, std=2.0),
        draw.uniform(50, bound=2.0, dtype=torch.float32),
        draw.normal(0, 4),
        draw.integers(5, 3, high=9, dtype=torch.int32),
        draw.permutation(7),
        draw.int32([]),
    ]


def test_meta_tensors_have_the_shapes_and_dtypes_and_integers_keep_their_values():
    for meta, real in zip(some_of_each("meta"), some_of_each("cpu"), strict=True):
        assert (meta.shape, meta.dtype) == (real.shape, real.dtype)
        assert meta.is_meta if real.is_floating_point() else torch.equal(meta, real)


@pytest.mark.gpu
def test_a_gpu_gets_the_hosts_values():
    torch.testing.assert_close(some_of_each("cuda"), [x.cuda() for x in some_of_each("cpu")], rtol=0, atol=0)
