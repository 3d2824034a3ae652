"""Softmax attention over a band of keys: the formula behind `attention` and `sliding_window`, a block at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgate.references._helpers import true_float32

_BLOCK_ROWS = 512
_BLOCK_SCORES = 2**24

Index = tuple[slice, slice]


@dataclass(frozen=True)
class Band:
    """Query i sees key j when low ≤ j − i ≤ high."""

    low: int
    high: int

    @property
    def width(self) -> int:
        return self.high - self.low + 1

    @property
    def most_seen(self) -> int:
        return self.width

    def visible(self, slices: slice, queries: Tensor, keys: Tensor) -> Tensor:
        """[queries, keys] for these positions, or [slices, queries, keys] for a mask that differs between slices."""
        return (queries[:, None] + self.low <= keys) & (keys <= queries[:, None] + self.high)

    def first_key(self, query: int) -> int:
        """Neither this query nor a later one sees an earlier key."""
        return max(query + self.low, 0)


@dataclass(frozen=True)
class Block:
    """Whole groups of rows of some slices, with the keys that they see. `rows` and `keys` index folded tensors."""

    rows: Index
    keys: Index
    visible: Tensor
    logits: Tensor
    """−∞ where the key isn't visible."""
    p: Tensor

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        """`total` is [..., slices, keys, n]."""
        total[..., *self.keys, :].add_(part)


def fold(tensor: Tensor, key_heads: int) -> Tensor:
    """[B,S,H,D] → [B·Hk, S·H/Hk, D]: a slice for each key head, whose rows are all the queries that use it."""
    return tensor.unflatten(2, (key_heads, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)


def unfold(folded: Tensor, like: Tensor) -> Tensor:
    """Undoes `fold(like)`, whatever the size of the last dimension."""
    batch, length, heads, _ = like.shape
    key_heads = len(folded) // batch
    return folded.reshape(batch, key_heads, length, heads // key_heads, -1).transpose(1, 2).flatten(2, 3)


def resolve_scale(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _runs(positions: list[int], group: int, keys: int, band: Band) -> Iterator[tuple[int, int, int, int]]:
    """Where each run of `positions` starts and stops, and where the keys that it sees do.

    A run fills `_BLOCK_SCORES` with one slice's scores, unless a narrow band would then hide most of them.
    """
    most = 16 * _BLOCK_ROWS if band.width >= keys else min(max(band.width // 4, _BLOCK_ROWS), 16 * _BLOCK_ROWS)
    start = 0
    while start < len(positions):
        first, count = band.first_key(positions[start]), min(most, len(positions) - start)
        while True:
            end = max(min(positions[start + count - 1] + band.high + 1, keys), first + 1)
            if count == 1 or count * group * (end - first) <= _BLOCK_SCORES:
                break
            count = count * 3 // 4
        yield start, start + count, first, end
        start += count


def blocks(q: Tensor, k: Tensor, positions: Tensor, band: Band, scale: float) -> Iterator[Block]:
    """The softmax of folded q and k, whose queries stand at the ascending `positions`, a tensor on the host."""
    group, queries = q.shape[1] // len(positions), positions.to(q.device, non_blocking=True)
    for start, stop, first, end in _runs(positions.tolist(), group, k.shape[1], band):
        together = max(1, _BLOCK_SCORES // (max((stop - start) * group, q.shape[2]) * (end - first)))
        for index in range(0, len(q), together):
            slices = slice(index, index + together)
            rows, keys = (slices, slice(start * group, stop * group)), (slices, slice(first, end))
            visible = band.visible(slices, queries[start:stop], torch.arange(first, end, device=q.device))
            visible = visible.repeat_interleave(group, dim=-2)
            logits = (scale * (q[rows] @ k[keys].mT)).where(visible, -math.inf)
            yield Block(rows, keys, visible, logits, logits.softmax(-1).where(visible, 0))


@true_float32()
def attend(q: Tensor, k: Tensor, v: Tensor, band: Band, scale: float | None) -> tuple[Tensor, Tensor]:
    """(out, lse) in the dtype of the inputs. Autograd can differentiate out."""
    batch, queries, heads, _ = q.shape
    if not q.numel() or not k.numel():
        # Sums over nothing: zeros that autograd can trace to the inputs.
        nothing = sum(tensor[:0].sum() for tensor in (q, k, v))
        return torch.zeros_like(q) + nothing, q.new_full((batch, heads, queries), -math.inf)
    rows, keys, values = (fold(tensor, k.shape[2]) for tensor in (q, k, v))
    out, lse = torch.empty_like(rows), rows.new_empty(rows.shape[:2])
    for block in blocks(rows, keys, torch.arange(queries), band, resolve_scale(scale, q)):
        out[block.rows] = block.p @ values[block.keys]
        lse[block.rows] = block.logits.detach().logsumexp(-1)
    return unfold(out, q), unfold(lse, q).squeeze(3).mT
