"""Evaluates a formula that treats each token alone, a chunk of tokens at a time, so that large cases fit in memory."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgate.expected import Expected, Sample

CHUNK_ELEMENTS = 2**24
COMPARED_ELEMENTS = 2**25


class Term(NamedTuple):
    name: str
    value: Tensor
    parts2: Tensor
    """The sum of the squares of what is rounded on the way. With the value's own square, the squared magnitude."""


def chunks(shape: Sequence[int], axis: int) -> list[slice]:
    """Slices of the token `axis` of the largest tensor. There is one even if it is empty."""
    step = max(1, CHUNK_ELEMENTS * shape[axis] // max(1, math.prod(shape)))
    return [slice(start, start + step) for start in range(0, max(1, shape[axis]), step)]


def by_chunks(
    formula: Callable[[slice], Iterable[Term]],
    shape: Sequence[int],
    axis: int,
    terms: int,
    summed: Mapping[str, int],
    seed: int,
    working: Sequence[int] | None = None,
) -> dict[str, Expected]:
    """Joins the chunks' results along `axis`, but adds up those in `summed`, which says how many terms each has.

    `shape` is that of the largest result, and `working` that of any larger tensor on the way.
    """
    kept = _kept_tokens(shape, axis, seed)
    pieces: dict[str, list[list[Tensor]]] = defaultdict(list)
    for tokens in chunks(working or shape, axis):
        index = kept[tokens].nonzero()[:, 0]
        for name, *pair in formula(tokens):
            index = index.to(pair[0].device, non_blocking=True)
            pieces[name].append(pair if name in summed else [x.index_select(axis, index) for x in pair])

    def joined(name: str) -> Expected:
        columns = zip(*pieces[name], strict=True)
        value, parts2 = (torch.stack(xs).sum(dim=0) if name in summed else torch.cat(xs, axis) for xs in columns)
        sample = None
        if name not in summed and not kept.all():
            whole = (*value.shape[:axis], shape[axis], *value.shape[axis + 1 :])
            sample = Sample(whole, {axis: kept.nonzero()[:, 0]})
        return Expected(value, (value.double().square() + parts2).sqrt(), max(terms, summed.get(name, 0)), sample)

    return {name: joined(name) for name in pieces}


def _kept_tokens(shape: Sequence[int], axis: int, seed: int) -> Tensor:
    """A mask of every token, or for a large case of a seeded share of them and both ends."""
    share = COMPARED_ELEMENTS / max(1, math.prod(shape))
    kept = torch.rand(shape[axis], generator=torch.Generator().manual_seed(seed)) < share
    kept[:1] = kept[-1:] = True
    return kept
