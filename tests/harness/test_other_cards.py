"""Our kernels refuse a card that they can't run on, and a kernel of one's own may still use the helpers there."""

import types

import pytest
import torch

from kernelgate import Draw
from kernelgate.kernels import _helpers


def test_every_kernel_refuses_a_card_before_ampere(context, monkeypatch):
    monkeypatch.setattr(_helpers, "gpu_of", lambda tensor: _helpers.Gpu(75, 40))
    for spec in context.suite.specs.values():
        args = spec.make_inputs(Draw(torch.float16, context.device, 0), **spec.probes[0].params)
        with pytest.raises(RuntimeError, match=r"need sm_80 .* is sm_75"):
            spec.kernel(**args)


def test_rocm_is_refused_although_it_reports_hoppers_capability(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    monkeypatch.setattr(_helpers, "_cuda_gpu", lambda index: _helpers.Gpu(90, 104))
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1, raising=False)
    tensor = types.SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0), get_device=lambda: 0)
    with pytest.raises(RuntimeError, match="don't run on ROCm"):
        _helpers.on_supported_gpu(tensor)
    assert _helpers.on_device_of(tensor).idx == 0


def test_a_card_that_is_not_listed_is_taken_to_have_the_least_shared_memory():
    assert _helpers.Gpu(121, 48).shared_bytes == 101_376
