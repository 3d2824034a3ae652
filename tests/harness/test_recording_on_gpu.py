"""Recording sees each of a GPU's fused kernels, disturbs no CUDA graph, and its replay is checked and timed."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelgate.report import replayed

from ._recorded import counts, normal, recording, sdpa
from .running import saved_run

pytestmark = pytest.mark.gpu


def layer(q):
    return sdpa(q, q * 2, q * 3, is_causal=True)


@pytest.fixture
def q(context):
    return normal(2, 4, 200, 64, dtype=torch.bfloat16).to(context.device).requires_grad_()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_kernel_counts_once_with_its_backward_pass(tmp_path, q, backend, compiled):
    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True) if compiled else layer
    with sdpa_kernel(getattr(SDPBackend, backend)):
        with recording(tmp_path) as recorded:
            (out := function(q)).sum().backward()
        assert torch.equal(out, function(q))
    assert counts(recorded) == [("B2-Sq200-Sk200-H4-Hk4-D64", 1, 1)]


def test_a_captured_call_is_named_and_its_graph_still_works(tmp_path, q):
    graph, mask = torch.cuda.CUDAGraph(), (normal(200, 200) > -1).to(q.device)
    with recording(tmp_path, values=True) as recorded, torch.no_grad():
        expected = sdpa(q, q, q, mask)
        with torch.cuda.graph(graph):
            out = sdpa(q, q, q, mask)
        graph.replay()
    assert torch.equal(out, expected)
    assert "1 call of scaled_dot_product_attention: a CUDA graph captured them" in recorded.gaps[0]


def test_a_replay_is_checked_and_has_a_total(tmp_path, q):
    with recording(tmp_path, values=True):
        layer(q).sum().backward()
    options = ["--cases", tmp_path / "calls.safetensors", "--impl=triton", "-n0"]
    process, _ = saved_run(tmp_path, *options, "-k", "test_strict or test_cuda_graph")
    assert process.returncode == 0, process.stdout
    process, run = saved_run(tmp_path, *options, "--benchmark-only")
    assert process.returncode == 0, process.stdout
    assert any("-" not in row[2:5] for row in replayed.totals(run)[1:])
