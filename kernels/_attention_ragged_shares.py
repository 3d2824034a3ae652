"""Shares out a batch of short sequences without a plan, whose kernel would add a tenth to the time of a small call.

All tiles are laid end to end on a line, and each is as long as the steps of its walk over the keys. The line is cut
into equal *shares*, each for one program of every key head. A cut splits a tile's keys into parts. Each program finds
its own share from the lengths, and leaves the join a record of what was split.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kernelgate.kernels._attention_ragged_plan import FIELDS, LEAST_SPAN, Batch, Sequence, lengths_of, tiles_of

_BLOCK = tl.constexpr(128)
_START = tl.constexpr(2)
"""To start a tile takes as long as so many steps, which lie on the line before its keys."""


class Line(NamedTuple):
    batch: Batch
    group: tl.tensor
    left: tl.tensor
    longest: tl.tensor
    """The most queries of a sequence that may be split. They fit in one tile."""
    shares: tl.tensor


class Place(NamedTuple):
    """A tile, and where it starts on the line."""

    sequence: tl.tensor
    tile: tl.tensor
    position: tl.tensor


@triton.jit
def _measured(line: Line, index: tl.tensor, PAGED: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns a sequence, its tiles and the length of each. Even an empty one has a place on the line."""
    own = lengths_of(line.batch, index, PAGED)
    hidden = tl.maximum(own.keys - own.queries - tl.minimum(line.left, own.keys), 0)
    steps = tl.where(own.queries > 0, tl.cdiv(own.keys - hidden, TILE[1]), 0)
    tiles = tl.maximum(tiles_of(own.queries, line.group, TILE[0]), 1)
    return own, tiles, tl.where(steps > 0, steps + _START, 1).to(tl.int64)


@triton.jit
def start_of(line: Line, share: tl.tensor, PAGED: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the length of a share, and the tile in which that one starts."""
    sequences, total = line.batch.sequences, tl.zeros([_BLOCK], tl.int64)
    for first in range(0, sequences, _BLOCK):
        index = first + tl.arange(0, _BLOCK)
        _, tiles, length = _measured(line, index, PAGED, TILE)
        total += tl.where(index < sequences, tiles * length, 0)
    span = tl.maximum(tl.cdiv(tl.sum(total), line.shares), LEAST_SPAN // TILE[1] + _START)

    sequence, position, first = 0, tl.cast(0, tl.int64), 0
    while (sequence == first) & (first < sequences):
        index = first + tl.arange(0, _BLOCK)
        _, tiles, length = _measured(line, index, PAGED, TILE)
        before = (index < sequences) & (position + tl.cumsum(tiles * length) <= share * span)
        sequence += tl.sum(before.to(tl.int32))
        position += tl.sum(tl.where(before, tiles * length, 0))
        first += _BLOCK
    _, _, own_length = _measured(line, sequence, PAGED, TILE)
    tile = (share * span - position) // own_length
    return span, Place(sequence, tile.to(tl.int32), position + tile * own_length)


@triton.jit
def visit(  # type: ignore[no-untyped-def]
    line: Line, place: Place, share: tl.tensor, span: tl.tensor, PAGED: tl.constexpr, TILE: tl.constexpr
):
    """Returns the tile's sequence, which part the share has (it may be none of them), its steps, and the next tile."""
    own, tiles, length = _measured(line, place.sequence, PAGED, TILE)
    start, end = place.position + tl.where(length > 1, _START, 0), place.position + length
    first_share = start // span
    last_share = tl.where(own.queries <= line.longest, (end - 1) // span, first_share)
    steps = tl.maximum(share * span, start) - start, tl.where(share < last_share, (share + 1) * span, end) - start
    first_part = tl.where(own.first_part < 0, -1, (first_share.to(tl.int32) + place.sequence) * line.longest)
    parts, ended = (last_share - first_share + 1).to(tl.int32), place.tile + 1 == tiles
    return (
        Sequence(own.first_query, own.queries, own.first_key, own.keys, parts, first_part),
        (share - first_share).to(tl.int32),
        (steps[0].to(tl.int32), steps[1].to(tl.int32)),
        Place(place.sequence + ended, tl.where(ended, 0, place.tile + 1), end),
    )


@triton.jit
def records_after(parts_ptr: tl.tensor, rows: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """They lie after the rows of the buffer of parts, which spares the host an allocation."""
    return (parts_ptr + rows * (dim + 2)).to(tl.pointer_type(tl.int32))


@triton.jit
def leave_record(plan_ptr: tl.tensor, line: Line, share: tl.tensor, index: tl.tensor, sequence: Sequence) -> None:
    """The join has a record for each sequence, or if that is fewer, for the last one that starts in each share."""
    record_ptr = plan_ptr + tl.where(line.batch.sequences - 2 > line.shares, 1 + share, index) * FIELDS
    for field in tl.static_range(len(sequence)):
        tl.store(record_ptr + field, sequence[field])
