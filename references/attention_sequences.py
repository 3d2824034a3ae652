"""Attention over a batch of sequences of different lengths: what the packed and the paged references share.

Sequences of equal lengths form one dense batch, which goes through the formula of `attention_band`. Keys that lie
left of every window are never read, and so may hold anything.
"""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from kernelgate.expected import Expected, Sample
from kernelgate.references._helpers import true_float32
from kernelgate.references.attention_band import Band, attend
from kernelgate.references.attention_expected import expect, heads_of, is_large, last_and_another, sampled_rows
from kernelgate.references.attention_magnitudes import Problem
from kernelgate.spec import Query

Gather = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes the numbers of n sequences as [n,1] and m positions in them, on the host. Returns k and v as [n,m,Hk,D]."""

# The most queries or keys that are gathered at a time, unless one sequence has more.
_MOST_ROWS = 2**16


@dataclass(frozen=True)
class Batch:
    """Sequences of equal lengths. Its tensors are on the host."""

    sequences: Tensor
    """[n,1]: their numbers."""
    rows: Tensor
    """[n, queries]: where their queries lie in q."""
    keys: Tensor
    """The positions of the keys that are read."""
    band: Band
    """Over those keys."""


def batches(cu_seqlens_q: Tensor, key_lengths: Sequence[int], options: Mapping[str, Any]) -> list[Batch]:
    """Sorts the sequences that have queries into batches. `options` may hold `causal` and `window`."""
    causal, window = options.get("causal", False), options.get("window", (None, None))
    starts = cu_seqlens_q.cpu().long()
    alike: dict[tuple[int, int], list[int]] = {}
    for number, lengths in enumerate(zip(starts.diff().tolist(), key_lengths, strict=True)):
        if lengths[0]:
            alike.setdefault(lengths, []).append(number)
    found = []
    for (queries, keys), numbers in alike.items():
        first = Band.of(queries, keys, causal, window).first_key(0)
        # The mask is aligned bottom right, so it stays as it is without the first keys.
        band, read = Band.of(queries, keys - first, causal, window), torch.arange(first, keys)
        for sequences in torch.tensor(numbers)[:, None].split(max(1, _MOST_ROWS // max(queries, len(read)))):
            found.append(Batch(sequences, starts[sequences] + torch.arange(queries), read, band))
    return found


def attend_each(
    q: Tensor, found: Sequence[Batch], gather: Gather, value_dim: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """Returns out [Tq,Hq,Dv] and lse [Hq,Tq]. Rows in no batch are padding. `options` are those of `attend`."""
    out, lse = q.new_zeros(*q.shape[:2], value_dim), q.new_full(q.shape[:2], -math.inf)
    for batch in found:
        part, part_lse = attend(q[batch.rows], *gather(batch.sequences, batch.keys), batch.band, **options)
        out[batch.rows], lse[batch.rows] = part, part_lse.mT
    return out, lse.T


class _Assembly:
    """One result, which the batches fill in along its first axis. What none of them reaches is exact."""

    def __init__(self, like: Tensor, shape: Sequence[int], blank: float = 0.0) -> None:
        self.whole = Expected(like.new_full(shape, blank), like.new_zeros(shape))

    def put(self, rows: Tensor, part: Expected) -> None:
        whole = self.whole
        whole.value[rows], whole.magnitude[rows] = part.value, part.magnitude
        self.whole = replace(whole, terms=max(whole.terms, part.terms), drift=max(whole.drift, part.drift))


def _transposed(expected: Expected) -> Expected:
    return replace(expected, value=expected.value.mT, magnitude=expected.magnitude.mT)


def _is_large(q: Tensor, found: Sequence[Batch]) -> bool:
    pairs = sum(batch.rows.numel() * min(len(batch.keys), batch.band.width) for batch in found)
    return is_large(pairs * q.shape[1], q.numel())


@true_float32()
def expect_outputs(query: Query, found: Sequence[Batch], gather: Gather, value_dim: int) -> dict[str, Expected]:
    """Returns out and lse. Of a large call, that is some rows of every sequence and of the padding."""
    q, chance = query.args["q"], random.Random(query.seed)
    (total, heads, _), large = q.shape, _is_large(q, found)
    positions = [sampled_rows(b.rows.shape[1], chance) if large else torch.arange(b.rows.shape[1]) for b in found]
    kept = torch.arange(total)
    if large:
        used = sum(batch.rows.numel() for batch in found)
        parts = [batch.rows[:, some].flatten() for batch, some in zip(found, positions, strict=True)]
        kept = torch.cat([*parts, used + sampled_rows(total - used, chance)]).sort().values
    out, lse = _Assembly(q, (len(kept), heads, value_dim)), _Assembly(q, (len(kept), heads), -math.inf)
    for batch, some in zip(found, positions, strict=True):
        rows = batch.rows[:, some]
        places, queries, (k, v) = torch.searchsorted(kept, rows), q[rows], gather(batch.sequences, batch.keys)
        dense = replace(query, args=query.args | {"q": queries, "k": k, "v": v}, grads={})
        part = Problem(queries, k, v, some, batch.band, dense).outputs() if k.numel() else expect(dense, batch.band)
        out.put(places, part["out"])
        lse.put(places, _transposed(part["lse"]))
    return {
        "out": replace(out.whole, sample=Sample((total, heads, value_dim), {0: kept}) if large else None),
        "lse": replace(_transposed(lse.whole), sample=Sample((heads, total), {1: kept}) if large else None),
    }


@true_float32()
def expect_gradients(query: Query, found: Sequence[Batch], key_starts: Tensor) -> dict[str, Expected]:
    """Returns dq, dk, dv and dsinks of packed tensors. Of a large call, that is two key heads of every sequence."""
    inputs = {name: query.args[name] for name in ("q", "k", "v", "sinks") if query.args.get(name) is not None}
    grad, samples = query.grads["out"], {}
    if _is_large(inputs["q"], found):
        key_heads = last_and_another(inputs["k"].shape[1], random.Random(query.seed))
        heads = heads_of(key_heads, inputs["q"], inputs["k"])
        indices = {"q": {1: heads}, "k": {1: key_heads}, "v": {1: key_heads}, "sinks": {0: heads}}
        samples = {name: Sample(tuple(tensor.shape), indices[name]) for name, tensor in inputs.items()}
        inputs, grad = {name: samples[name].take(tensor) for name, tensor in inputs.items()}, samples["q"].take(grad)
    query = replace(query, args=query.args | inputs)
    gradients, of_sinks = {name: _Assembly(inputs[name], inputs[name].shape) for name in "qkv"}, []
    for batch in (batch for batch in found if len(batch.keys)):
        keys = key_starts[batch.sequences] + batch.keys
        places = {"q": batch.rows, "k": keys, "v": keys}
        (q, k, v), g = (inputs[name][places[name]] for name in "qkv"), grad[batch.rows]
        part = Problem(q, k, v, torch.arange(q.shape[1]), batch.band, replace(query, grads={"out": g})).gradients(g)
        for name, gradient in gradients.items():
            gradient.put(places[name], part[f"d{name}"])
        of_sinks += [part["dsinks"]] if "sinks" in inputs else []
    results = {name: gradient.whole for name, gradient in gradients.items()}
    if "sinks" in inputs:
        results["sinks"] = _sum(of_sinks, inputs["sinks"], len(grad))
    return {f"d{name}": replace(result, sample=samples.get(name)) for name, result in results.items()}


def _sum(parts: Sequence[Expected], like: Tensor, rows: int) -> Expected:
    zero = torch.zeros_like(like, dtype=torch.float64)
    value = sum((part.value for part in parts), zero)
    # A lone part's magnitude holds its value already.
    squares = sum((part.magnitude.double().square() for part in parts), value.square() if len(parts) > 1 else zero)
    terms, drift = max([rows, 1, *(part.terms for part in parts)]), max((part.drift for part in parts), default=0.0)
    return Expected(value.to(like.dtype), squares.sqrt().to(like.dtype), terms, drift=drift)
