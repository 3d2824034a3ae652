"""Trains a small Attention Residuals stack through both phases, beside the same model in plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate.kernels.attn_residual import attn_residual
from kernelgate.kernels.attn_residual_merge import attn_residual_merge

BLOCKS, LAYERS_PER_BLOCK, DIM, STEPS = 2, 3, 24, 3
EPS = 2**-7


def layer(hidden, weight):
    return F.gelu(F.rms_norm(hidden, (DIM,), eps=EPS) @ weight)


def plain_stack(embedding, queries, weights):
    """Each layer attends over the finished blocks and its own block's partial sum, in one softmax."""
    blocks = [embedding]
    for block_queries, block_weights in zip(queries, weights, strict=True):
        partial = []
        for query, weight in zip(block_queries, block_weights, strict=True):
            values = torch.stack(blocks + partial)
            attention = (F.rms_norm(values, (DIM,), eps=EPS) @ query).softmax(dim=0)
            partial = [sum(partial) + layer((attention[..., None] * values).sum(dim=0), weight)]
        blocks += partial
    return blocks[-1]


def two_phase_stack(embedding, queries, weights):
    """Phase 1 serves all the layers of a block at once, and phase 2 adds the partial sum for each but the first."""
    blocks = [embedding]
    for block_queries, block_weights in zip(queries, weights, strict=True):
        out, lse = attn_residual(torch.stack(blocks), block_queries, EPS)
        partial = layer(out[0], block_weights[0])
        for index in range(1, LAYERS_PER_BLOCK):
            hidden = attn_residual_merge(partial, block_queries[index], out[index], lse[index], EPS)
            partial = partial + layer(hidden, block_weights[index])
        blocks.append(partial)
    return blocks[-1]


def train(stack, initial, target):
    """The loss and the gradients at each step of gradient descent."""
    parameters = {name: tensor.clone().requires_grad_() for name, tensor in initial.items()}
    optimizer = torch.optim.SGD(parameters.values(), lr=0.5)
    history = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = F.mse_loss(stack(**parameters), target)
        loss.backward()
        history.append({"loss": loss.detach()} | {name: tensor.grad for name, tensor in parameters.items()})
        optimizer.step()
    return history


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float32)
def test_training_through_both_phases_matches_plain_pytorch(trial):
    initial = {
        "embedding": trial.draw.normal(2, 3, DIM),
        "queries": trial.draw.normal(BLOCKS, LAYERS_PER_BLOCK, DIM, std=DIM**-0.5),
        "weights": trial.draw.normal(BLOCKS, LAYERS_PER_BLOCK, DIM, DIM, std=DIM**-0.5),
    }
    target = trial.draw.normal(2, 3, DIM)
    ours, plain = train(two_phase_stack, initial, target), train(plain_stack, initial, target)
    torch.testing.assert_close(ours, plain)
    assert ours[-1]["loss"] < ours[0]["loss"]
