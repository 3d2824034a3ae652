"""References for `selected_attention`: causal attention under one more mask, with the magnitudes of `attention`."""

import bisect
import dataclasses
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgate.expected import Expected, Sample
from kernelgate.references.attention_band import Band, attend
from kernelgate.references.attention_expected import heads_of, last_and_another, sampled_rows
from kernelgate.references.attention_magnitudes import Problem
from kernelgate.references.packing import longest_sequence, sequence_starts
from kernelgate.spec import Query

# Hidden scores count too. Past the first limit the reference takes a sample, and past the second a smaller one.
_MOST_SCORES = 2**29
_MOST_SCORES_OF_A_GROUP = 2**34
_LAST_TOKENS = 1024


@dataclass(frozen=True)
class _Selection(Band):
    """A slice is a key head."""

    indices: Tensor
    starts: Tensor
    block_size: int
    sums: list[int]
    """The prefix sums, on the host."""

    def first_key(self, query: int) -> int:
        return self.sums[bisect.bisect_right(self.sums, query) - 1]

    @property
    def most_seen(self) -> int:
        return min(self.width, max(1, self.indices.shape[2] * self.block_size))

    def visible(self, slices: slice, queries: Tensor, keys: Tensor) -> Tensor:
        indices, blocks = self.indices[slices, queries].long(), self.width // self.block_size + 1
        # A last column takes what names no block.
        chosen = torch.zeros((*indices.shape[:2], blocks + 1), dtype=torch.bool, device=keys.device)
        chosen.scatter_(2, indices.where((indices >= 0) & (indices < blocks), blocks), True)
        positions = keys - self.starts[queries, None]
        block = (positions // self.block_size).clamp(0, blocks).expand(len(chosen), -1, -1)
        return chosen.gather(2, block) & (positions >= 0) & (keys <= queries[:, None])


def _selection(q: Tensor, block_indices: Tensor, cu_seqlens: Tensor, block_size: int) -> _Selection:
    sums = cu_seqlens.cpu()
    starts = sequence_starts(cu_seqlens, len(q), q.device)
    return _Selection(1 - longest_sequence(sums), 0, block_indices.to(q.device), starts, block_size, sums.tolist())


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    *,
    block_size: int = 64,
    scale: float | None = None,
) -> Tensor:
    return attend(q[None], k[None], v[None], _selection(q, block_indices, cu_seqlens, block_size), scale=scale)[0][0]


def _problem(query: Query, band: _Selection, of_q: Sample, of_k: Sample, rows: Tensor) -> Problem:
    q, k, v = (query.args[name] for name in "qkv")
    batched = dataclasses.replace(query, grads={name: grad[None] for name, grad in query.grads.items()})
    return Problem(of_q.take(q)[None], of_k.take(k)[None], of_k.take(v)[None], rows, band, batched)


def _unbatched(expected: Expected, sample: Sample, kept: slice = slice(None)) -> Expected:
    value, magnitude = expected.value[0, kept], expected.magnitude[0, kept]
    return dataclasses.replace(expected, value=value, magnitude=magnitude, sample=sample if sample.indices else None)


def _gradients(query: Query, band: _Selection, large: bool, chance: random.Random) -> dict[str, Expected]:
    """Of a large case, whole key heads. Of a very long one, their last tokens, which no earlier query sees."""
    q, k = query.args["q"], query.args["k"]
    total, heads, key_heads = len(q), q.shape[1], k.shape[1]
    first, of_q, of_k = 0, {}, {}
    if large:
        of_k = {1: last_and_another(key_heads, chance)}
        of_q = {1: heads_of(of_k[1], q, k)}
        band = dataclasses.replace(band, indices=band.indices[of_k[1]])
        if total * band.width * heads // key_heads > _MOST_SCORES_OF_A_GROUP:
            first = total - _LAST_TOKENS
    rows = torch.arange(first, total)
    last = {0: rows} if first else {}
    queries, keys = Sample(tuple(q.shape), of_q | last), Sample(tuple(k.shape), of_k | last)
    problem = _problem(query, band, queries, Sample(tuple(k.shape), of_k), rows)
    found = problem.gradients(queries.take(query.grads["out"])[None])
    of_keys = {name: _unbatched(found[name], keys, slice(first, None)) for name in ("dk", "dv")}
    return {"dq": _unbatched(found["dq"], queries), **of_keys}


def expected(query: Query) -> dict[str, Expected]:
    args = query.args
    q, k = args["q"], args["k"]
    if not q.numel():
        zeros = {"out": q} | ({"dq": q, "dk": k, "dv": k} if query.grads else {})
        return {name: Expected(torch.zeros_like(like), torch.zeros_like(like)) for name, like in zeros.items()}
    band = _selection(q, args["block_indices"], args["cu_seqlens"], args.get("block_size", 64))
    chance, large = random.Random(query.seed), len(q) * q.shape[1] * band.width > _MOST_SCORES
    rows = sampled_rows(len(q), chance) if large else torch.arange(len(q))
    sample = Sample(tuple(q.shape), {0: rows} if large else {})
    out = _problem(query, band, sample, Sample(tuple(k.shape), {}), rows).outputs()["out"]
    return {"out": _unbatched(out, sample)} | (_gradients(query, band, large, chance) if query.grads else {})


def low_precision(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    cu_seqlens: Tensor,
    *,
    block_size: int = 64,
    scale: float | None = None,
) -> Tensor:
    """As a model would do it without a kernel: gather each query's keys, and attend to those."""
    total, key_heads, dim = k.shape
    token = torch.arange(total, device=q.device, dtype=torch.int32)
    first = cu_seqlens[torch.bucketize(token, cu_seqlens, right=True) - 1][:, None]
    within = (block_indices[..., None] * block_size + torch.arange(block_size, device=q.device)).flatten(2)
    hidden = (within < 0) | (first + within > token[:, None])
    places = (first + within).masked_fill(hidden, 0), torch.arange(key_heads, device=q.device)[:, None, None]
    scores = q.unflatten(1, (key_heads, -1)).transpose(0, 1) @ k[places].mT * (dim**-0.5 if scale is None else scale)
    weights = scores.float().masked_fill(hidden[:, :, None], float("-inf")).softmax(-1)
    return (weights.masked_fill(hidden[:, :, None], 0).to(v.dtype) @ v[places]).transpose(0, 1).flatten(1, 2)
