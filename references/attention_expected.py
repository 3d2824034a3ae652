"""What a call of banded attention should give: all of a small one, and a seeded sample of a large one."""

import math
import random
from dataclasses import replace

import torch
from torch import Tensor

from kernelgate.expected import Expected, Sample
from kernelgate.references._helpers import true_float32
from kernelgate.references.attention_band import Band, attend
from kernelgate.references.attention_magnitudes import Problem
from kernelgate.spec import Query

# Beyond either of these, the whole reference takes too long or too much memory.
_MOST_SCORES = 2**29
_MOST_ELEMENTS = 2**27
# The smallest query tile of any kernel that runs such a case.
_TILE = 64


def is_large(scores: int, elements: int) -> bool:
    """Whether a reference takes a sample of a call with so many scores, and so many elements in q."""
    return scores > _MOST_SCORES or elements > _MOST_ELEMENTS


def sampled_rows(length: int, chance: random.Random) -> Tensor:
    """The edges of the first tiles, the middle, the end, and a seeded row of every tile."""
    rows = {row for row in (0, 1, 63, 64, 127, 128, length // 2, length - 2, length - 1) if 0 <= row < length}
    rows |= {chance.randrange(start, min(start + _TILE, length)) for start in range(0, length, _TILE)}
    return torch.tensor(sorted(rows), dtype=torch.int64)


def last_and_another(count: int, chance: random.Random) -> Tensor:
    """The last index has the greatest offsets."""
    return torch.tensor(sorted({chance.randrange(max(count - 1, 1)), count - 1}))


def heads_of(key_heads: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Returns the query heads that use these key heads. Heads are the last axis but one of q and k."""
    return torch.arange(q.shape[-2]).view(k.shape[-2], -1)[key_heads].flatten()


def _sampled(query: Query, band: Band) -> dict[str, Expected]:
    """Some rows of every batch and head for the outputs, and whole (batch, key head) slices for the gradients."""
    q, k, v = (query.args[name] for name in "qkv")
    batch, queries, heads, _ = q.shape
    chance = random.Random(query.seed)
    rows = sampled_rows(queries, chance)
    samples = {"out": Sample((*q.shape[:3], v.shape[3]), {1: rows}), "lse": Sample((batch, heads, queries), {2: rows})}
    results = Problem(samples["out"].take(q), k, v, rows, band, query).outputs()
    if query.grads:
        samples |= _sampled_slices(query, chance)
        args = {name: samples[f"d{name}"].take(x) if f"d{name}" in samples else x for name, x in query.args.items()}
        problem = Problem(args["q"], args["k"], args["v"], torch.arange(queries), band, replace(query, args=args))
        results |= problem.gradients(samples["dq"].take(query.grads["out"]))
    return {name: replace(result, sample=samples[name]) for name, result in results.items()}


def _sampled_slices(query: Query, chance: random.Random) -> dict[str, Sample]:
    """For each input's gradient. That of sinks or a bias needs all the batches and heads that share an element."""
    q, k, bias, sinks = query.args["q"], query.args["k"], query.args.get("bias"), query.args.get("sinks")
    batches, key_heads = last_and_another(len(q), chance), last_and_another(k.shape[2], chance)
    own_axes = [dim for dim in (-4, -3) if bias is not None and bias.dim() >= -dim and bias.shape[dim] > 1]
    trained = bias is not None and bias.is_floating_point()
    if sinks is not None or (trained and -4 not in own_axes):
        batches = torch.arange(len(q))
    if trained and -3 not in own_axes:
        key_heads = torch.arange(k.shape[2])
    heads = heads_of(key_heads, q, k)
    indices = {
        "q": {0: batches, 2: heads},
        "k": {0: batches, 2: key_heads},
        "v": {0: batches, 2: key_heads},
        "bias": {dim: batches if dim == -4 else heads for dim in own_axes},
        "sinks": {0: heads},
    }
    given = {name: tensor for name in indices if (tensor := query.args.get(name)) is not None}
    return {f"d{name}": Sample(tuple(tensor.shape), indices[name]) for name, tensor in given.items()}


def _without_scores(query: Query, band: Band) -> dict[str, Expected]:
    args = query.args
    out, lse = attend(args["q"], args["k"], args["v"], band, sinks=args.get("sinks"))
    inputs = {name: args.get(name) for name in ("q", "k", "v", "bias", "sinks") if query.grads}
    zeros = {f"d{name}": torch.zeros_like(x) for name, x in inputs.items() if x is not None and x.is_floating_point()}
    exact = {name: Expected(value, torch.zeros_like(value)) for name, value in {"out": out, **zeros}.items()}
    return exact | {"lse": Expected(lse, (1 + lse.square()).sqrt().nan_to_num(posinf=0))}


@true_float32()
def expect(query: Query, band: Band) -> dict[str, Expected]:
    """Returns out and lse, and with an incoming gradient also dq, dk, dv, and dbias and dsinks where they exist.

    Args:
        query: its `args` hold q, k and v as `attend` takes them, and any of `attend`'s options.
        band: which keys each query sees.
    """
    q, k, v = (query.args[name] for name in "qkv")
    if not q.numel() or not k.numel():
        return _without_scores(query, band)
    if is_large(math.prod(q.shape[:3]) * min(k.shape[1], band.width), q.numel()):
        return _sampled(query, band)
    problem = Problem(q, k, v, torch.arange(q.shape[1]), band, query)
    return problem.outputs() | (problem.gradients(query.grads["out"]) if query.grads else {})
