"""The examples of docs/sparse-attention.md. On a CPU, only their sizes are changed."""

import re

import torch
import triton.testing

from kernelgate import Call

from . import plain
from .running import ROOT, trial_of

SWAP, LAYER = re.findall(r"```python\n(.*?)```", (ROOT / "docs/sparse-attention.md").read_text(), re.DOTALL)


def run(example, device, small):
    torch.manual_seed(0)
    names = {}
    exec(example if device.type == "cuda" else re.sub(r'= "cuda", .*', f'= "cpu", {small}', example), names)
    return names


def test_the_error_against_dense_attention_grows_with_tau(context, monkeypatch, capsys):
    if context.device.type == "cpu":
        monkeypatch.setattr(triton.testing, "do_bench", lambda call: 0.0)
    run(SWAP, context.device, "8, 1")
    errors = [float(error) for error in re.findall(r"error (.*)%", capsys.readouterr().out)]
    assert len(errors) == 4
    assert errors == sorted(errors)
    assert errors[0] < 0.5 < errors[-1] < 30


def test_the_layer_matches_plain_pytorch_given_the_same_choices(context):
    names = run(LAYER, context.device, "[1, 13], 2, 1, 2, 4")
    q, k, v, blocks = (names[name] for name in ("q", "k", "v", "blocks"))
    assert blocks[0, -1, -1] >= blocks.shape[2], "no block was left out"
    rest = {
        "block_indices": blocks,
        "cu_seqlens": names["prefix_sums"](names["lengths"]),
        "block_size": names["block_size"],
    }
    out, grad = names["layer"](q, k, v)[0], torch.randn_like(q)
    results = dict(
        zip(("out", "dq", "dk", "dv"), (out.detach(), *torch.autograd.grad(out, (q, k, v), grad)), strict=True)
    )
    trial = trial_of(context, "selected_attention", f"{plain.__name__}:selected_attention")
    trial.assess(Call({"q": q.detach(), "k": k.detach(), "v": v.detach(), **rest}, {"out": grad}, results))
