"""Softmax attention over a band of keys, a block of scores at a time: the formula behind every kind of attention.

    s = scale q·k        x = softcap tanh(s / softcap) + bias        Z = exp(sink) + Σ exp x
    out = Σ exp(x) v / Z        lse = ln Z

The sums are over the visible keys. Each of the cap, the bias and the sink may be absent.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelgate.references._helpers import true_float32

_BLOCK_ROWS = 512
_BLOCK_SCORES = 2**24

Index = tuple[slice, slice]
Window = tuple[int | None, int | None]
"""How many keys a query sees to the left and to the right of its own position. None is no bound."""


@dataclass(frozen=True)
class Band:
    """Query i sees key j when low ≤ j − i ≤ high."""

    low: int
    high: int

    @classmethod
    def of(cls, queries: int, keys: int, causal: bool = False, window: Window = (None, None)) -> "Band":
        """Returns the band of a mask that is aligned bottom right: the last query stands at the last key.

        Args:
            queries: how many queries there are.
            keys: how many keys there are.
            causal: whether the window's right side is 0.
            window: its two sides.
        """
        left, right = window[0], 0 if causal else window[1]
        low = -queries if left is None else max(keys - queries - left, -queries)
        return cls(low, keys if right is None else min(keys - queries + right, keys))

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


def resolve_scale(scale: float | None, q: Tensor) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


@dataclass(frozen=True)
class Scoring:
    """How the products of queries and keys become logits."""

    scale: float
    softcap: float | None = None
    bias: Tensor | None = None
    """With four axes, which broadcast to [B,Hq,Sq,Sk]."""
    sinks: Tensor | None = None
    """[1,Hq,1,1]"""
    key_heads: int = 1

    @classmethod
    def of(cls, q: Tensor, k: Tensor, options: Mapping[str, Any]) -> "Scoring":
        """Reads `scale`, `softcap`, `bias` and `sinks` from a call's `options`, where they are present."""
        bias, sinks = options.get("bias"), options.get("sinks")
        return cls(
            resolve_scale(options.get("scale"), q),
            options.get("softcap"),
            None if bias is None else bias[(None,) * (4 - bias.dim())],
            None if sinks is None else sinks[None, :, None, None],
            k.shape[2],
        )


@dataclass(frozen=True)
class Place:
    """Where a block lies in a tensor that broadcasts to [B,Hq,Sq,Sk], such as a bias, which is never expanded."""

    indices: tuple[Tensor, Tensor, Tensor]
    """Of the batch, the head and the query. They broadcast to [slices, queries, group]."""
    keys: slice

    @classmethod
    def of(cls, slices: range, key_heads: int, group: int, queries: Tensor, keys: slice) -> "Place":
        each = torch.arange(slices.start, slices.stop, device=queries.device)[:, None, None]
        heads = each % key_heads * group + torch.arange(group, device=queries.device)
        return cls((each // key_heads, heads, queries[:, None]), keys)

    def take(self, tensor: Tensor) -> Tensor:
        """Returns the block's part, as [slices, rows, keys or 1]."""
        columns, indices = self._within(tensor)
        return columns[indices].flatten(1, 2)

    def add(self, total: Tensor, part: Tensor) -> None:
        """Adds [slices, rows, keys or 1] to `total`, summing over the axes along which that is broadcast."""
        columns, indices = self._within(total)
        part = part.sum(-1, keepdim=True) if total.shape[3] == 1 else part
        columns.index_put_(indices, part.unflatten(1, (len(self.indices[2]), -1)), accumulate=True)

    def _within(self, tensor: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        indices = tuple(index % size for index, size in zip(self.indices, tensor.shape, strict=False))
        return tensor if tensor.shape[3] == 1 else tensor[..., self.keys], indices


@dataclass(frozen=True)
class Block:
    """Whole groups of rows of some slices, with the keys that they see. `rows` and `keys` index folded tensors."""

    rows: Index
    keys: Index
    visible: Tensor
    logits: Tensor
    """−∞ where the key isn't visible."""
    p: Tensor
    scaled: Tensor | None = None
    """s, if a cap or a bias makes the logits differ from it."""
    tanh: Tensor | None = None
    sink: Tensor | None = None
    p_sink: Tensor | None = None
    """The sink's weight. Both are [slices, rows, 1]."""
    place: Place | None = None
    """If there is a bias or a sink."""

    @property
    def lse(self) -> Tensor:
        of_keys = self.logits.detach().logsumexp(-1)
        return of_keys if self.sink is None else of_keys.logaddexp(self.sink.detach()[..., 0])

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


def _softmax(rows: Index, keys: Index, scaled: Tensor, visible: Tensor, scoring: Scoring, place: Place | None) -> Block:
    logits, tanh, sink, p_sink = scaled, None, None, None
    if scoring.softcap is not None:
        tanh = (scaled / scoring.softcap).tanh()
        logits = scoring.softcap * tanh
    if place and scoring.bias is not None:
        bias = place.take(scoring.bias)
        if bias.is_floating_point():
            logits, bias = logits + bias, bias != -math.inf
        visible = visible & bias
    apart = None if logits is scaled else scaled
    logits = logits.where(visible, -math.inf)
    if place and scoring.sinks is not None:
        sink = place.take(scoring.sinks).to(logits.dtype)
        p, p_sink = torch.cat([logits, sink], -1).softmax(-1).split([logits.shape[-1], 1], -1)
    else:
        p = logits.softmax(-1)
    return Block(rows, keys, visible, logits, p.where(visible, 0), apart, tanh, sink, p_sink, place)


def blocks(q: Tensor, k: Tensor, positions: Tensor, band: Band, scoring: Scoring) -> Iterator[Block]:
    """The softmax of folded q and k, whose queries stand at the ascending `positions`, a tensor on the host."""
    group, queries = q.shape[1] // len(positions), positions.to(q.device, non_blocking=True)
    for start, stop, first, end in _runs(positions.tolist(), group, k.shape[1], band):
        together = max(1, _BLOCK_SCORES // (max((stop - start) * group, q.shape[2]) * (end - first)))
        for index in range(0, len(q), together):
            slices, place = slice(index, index + together), None
            rows, keys = (slices, slice(start * group, stop * group)), (slices, slice(first, end))
            visible = band.visible(slices, queries[start:stop], torch.arange(first, end, device=q.device))
            visible = visible.repeat_interleave(group, dim=-2)
            if scoring.bias is not None or scoring.sinks is not None:
                place = Place.of(range(len(q))[slices], scoring.key_heads, group, queries[start:stop], keys[1])
            yield _softmax(rows, keys, scoring.scale * (q[rows] @ k[keys].mT), visible, scoring, place)


@true_float32()
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    band: Band,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns out [B,Sq,Hq,Dv] and lse [B,Hq,Sq] in the dtype of the inputs. Autograd can differentiate out.

    Args:
        q: queries, [B,Sq,Hq,D].
        k: keys, [B,Sk,Hk,D].
        v: values, [B,Sk,Hk,Dv].
        band: which keys each query sees.
        scale: by default D^−½.
        softcap: a positive number, or None for no cap.
        bias: broadcasts to [B,Hq,Sq,Sk]. A boolean one is true where a key is visible.
        sinks: [Hq].
    """
    batch, queries, heads, _ = q.shape
    scoring = Scoring.of(q, k, {"scale": scale, "softcap": softcap, "bias": bias, "sinks": sinks})
    if not q.numel() or not k.numel():
        # Sums over nothing: zeros that autograd can trace to the inputs.
        nothing = sum(x[:0].sum() for x in (q, k, v, scoring.bias, scoring.sinks) if x is not None)
        lse = q.new_full((batch, heads, queries), -math.inf)
        if scoring.sinks is not None:
            lse.copy_(scoring.sinks.detach()[..., 0])
        return q.new_zeros(batch, queries, heads, v.shape[3]) + nothing, lse
    rows, keys, values = (fold(tensor, k.shape[2]) for tensor in (q, k, v))
    out, lse = rows.new_empty(*rows.shape[:2], v.shape[3]), rows.new_empty(rows.shape[:2])
    for block in blocks(rows, keys, torch.arange(queries), band, scoring):
        out[block.rows] = block.p @ values[block.keys]
        lse[block.rows] = block.lse
    return unfold(out, q), unfold(lse, q).squeeze(3).mT
