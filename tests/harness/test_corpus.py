"""A seeded sample of the corpus: correct kernels pass with default magnitudes, and planted faults fail."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch

from kernelgate import assert_correct

from . import corpus
from .running import ROOT

SAMPLES = {"opinfo": 40, "authors": 8, "models": 3, "liger": 8, "fla": 3}


def run_corpus(*arguments):
    command = [sys.executable, "-m", corpus.__name__, "--workers=1", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1200)


def verdicts(folder):
    return [outcome["verdict"] for outcome in json.loads((folder / "outcomes.json").read_text())["outcomes"]]


@pytest.mark.parametrize("group", corpus.GROUPS)
def test_a_sample_meets_the_targets(context, group):
    if missing := corpus.missing(group):
        pytest.skip(f"it needs {' and '.join(missing)}")
    process = run_corpus(group, "-v", f"--sample={SAMPLES[group]}", f"--device={context.device.type}")
    assert process.returncode == 0, process.stdout


def test_saved_calls_can_be_judged_without_their_device(context, tmp_path):
    cases = ["authors", "-k", "(swiglu-eager|adam)/bfloat16"]
    run_corpus(*cases, "--defer=authors", f"--device={context.device.type}", "--output", tmp_path)
    assert verdicts(tmp_path) == ["unjudged"] * 2
    assert run_corpus(*cases, "--again", tmp_path, "--output", tmp_path / "again").returncode == 0
    assert verdicts(tmp_path / "again") == ["passed"] * 2


def decayed_sums(q, k, g):
    state, outs = 0, []
    for step in range(len(q)):
        state = state * g[step].exp() + k[step]
        outs.append(q[step] * state)
    return torch.stack(outs)


@pytest.mark.parametrize("by_running_sum", [False, True])
def test_a_gates_gradient_loses_precision_as_a_running_sum_of_rounded_products(by_running_sum):
    """The chunked kernels of fla-core take it so. Here all else is exact, and only dq and dk are rounded."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return decayed_sums(*(x.double() for x in inputs)).bfloat16()

        @staticmethod
        def backward(ctx, grad):
            q, k, g = (x.double() for x in ctx.saved_tensors)
            dq, dk, dg = (
                x.bfloat16() for x in torch.autograd.functional.vjp(decayed_sums, (q, k, g), grad.double())[1]
            )
            return dq, dk, (q * dq - k * dk).flip(0).cumsum(0).flip(0).bfloat16() if by_running_sum else dg

    q, k, g = torch.randn(3, 40, 64, generator=torch.Generator().manual_seed(0))
    args = [x.bfloat16().requires_grad_() for x in (q, k, torch.nn.functional.logsigmoid(g + 2))]
    with pytest.raises(AssertionError, match="\nthe gradient of g") if by_running_sum else contextlib.nullcontext():
        assert_correct(lambda q, k, g: Kernel.apply(q, k, g), decayed_sums, args)


@pytest.mark.parametrize("products", [torch.float64, torch.bfloat16], ids=str)
def test_a_solver_loses_precision_if_each_iteration_rounds_its_operands(products):
    """fla-core's `chunk_gka` solves (k·kᵀ + λ)·x = q so at its first token. Here all else is exact."""

    def reference(q, k):
        matrix = k[:, :, None].float() * k[:, None].float() + 0.02 * torch.eye(64)
        return (torch.linalg.solve(matrix, q.float()) * k).sum(-1)

    def by_chebyshev(q, k):
        q, k, step = q.double(), k.double(), 2 / 1.04
        x, before, weight = step * q, 0, 2
        for _ in range(80):
            weight = 1 / (1 - weight / (2 * 1.04) ** 2)
            residual = (x.to(products) * k).sum(-1, keepdim=True).to(products) * k + 0.02 * x - q
            x, before = weight * (x - step * residual) + (1 - weight) * before, x
        return (x * k).sum(-1).float()

    args = torch.nn.functional.normalize(torch.randn(2, 256, 64, generator=torch.Generator().manual_seed(0)), dim=-1)
    with pytest.raises(AssertionError, match="out: max") if products == torch.bfloat16 else contextlib.nullcontext():
        assert_correct(by_chebyshev, reference, tuple(args.bfloat16()))
