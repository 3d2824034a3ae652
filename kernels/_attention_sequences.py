"""Which tile of which sequence and head a program works on, in a dense batch or a packed one.

The *bounds* of a packed batch are its prefix sums, made safe: they rise, and stay inside the tensors. The rows before
the first sequence and after the last count as two more sequences, which are *padding*.

The host doesn't know the lengths, so it gives sequence b the tile slots from ⌊start / ROWS⌋ + b on. Those are enough
for its tiles, with at most one to spare, and a binary search finds the sequence of a slot.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import cdiv
from kernelgate.kernels._plans import launch

QUERIES, KEYS = tl.constexpr(0), tl.constexpr(1)
"""The side that is cut into tiles."""


class Sizes(NamedTuple):
    """A call's sizes, in a kernel. A packed batch is one batch item, whose sequences `bounds_ptr` gives."""

    batches: tl.tensor
    queries: tl.tensor
    keys: tl.tensor
    interleaved: tl.tensor
    """How many heads are worked on at a time."""
    bounds_ptr: tl.tensor | None = None
    """`batches` then counts the sequences, padding included."""


class Tokens(NamedTuple):
    """A sequence's queries or keys."""

    batch: tl.tensor
    start: tl.tensor
    length: tl.tensor
    item: tl.tensor
    """The batch item of a descriptor, whose last tokens they are: see `_attention_memory.descriptor`."""


class Tile(NamedTuple):
    """A tile of one head, and its sequence. Padding has nothing on the other side."""

    head: tl.tensor
    row: tl.tensor
    """The first, counted within the sequence. In a spare slot it is past the end."""
    sequence: tl.tensor
    queries: Tokens
    keys: Tokens
    padding: tl.tensor


@triton.jit
def bound(sums_ptr: tl.tensor, index: tl.tensor, sequences: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Where sequence `index` starts, of so many with their padding. The sums are clamped, but may not rise."""
    given = tl.load(sums_ptr + index - 1, (index > 0) & (index < sequences), 0)
    return tl.where(index < sequences, tl.minimum(tl.maximum(given, 0), total), total)


@triton.jit
def _greater(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right)


@triton.jit(do_not_specialize=["sequences", "queries", "keys"], do_not_specialize_on_alignment=["cu_q_ptr", "cu_k_ptr"])
def attention_bounds_kernel(
    cu_q_ptr: tl.tensor,
    cu_k_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    sequences: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes the queries, and one the keys."""
    side = tl.program_id(0)
    sums_ptr, total = tl.where(side == QUERIES, cu_q_ptr, cu_k_ptr), tl.where(side == QUERIES, queries, keys)
    reached = 0
    for first in range(0, sequences + 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        starts = tl.associative_scan(tl.maximum(bound(sums_ptr, index, sequences, total), reached), 0, _greater)
        tl.store(bounds_ptr + 2 * index + side, starts, index <= sequences)
        reached = tl.max(starts)


def bounds_of(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, queries: int, keys: int) -> Tensor:
    """Returns int32 [B + 3, 2]: where each sequence's queries and keys start, and then how many there are in all."""
    sequences = cu_seqlens_q.shape[0] + 1
    bounds = cu_seqlens_q.new_empty(sequences + 1, 2, dtype=torch.int32)
    block = 32 if sequences < 256 else 1024
    launch(attention_bounds_kernel, (2,))(
        cu_seqlens_q.contiguous(),
        cu_seqlens_k.contiguous(),
        bounds,
        sequences,
        queries,
        keys,
        block,
        num_warps=block // 32,
    )
    return bounds


def batches_of(tensor: Tensor, bounds: Tensor | None) -> int:
    """The value of `Sizes.batches`."""
    return tensor.shape[0] if bounds is None else bounds.shape[0] - 1


def grid_over(tensor: Tensor, tokens: int, bounds: Tensor | None = None) -> tuple[int]:
    """A program for each tile of so many tokens of each head of a dense or a packed tensor."""
    length, heads = tensor.shape[-3], tensor.shape[-2]
    return (
        heads * (tensor.shape[0] * cdiv(length, tokens) if bounds is None else length // tokens + bounds.shape[0] - 1),
    )


@triton.jit
def slots_of(sizes: Sizes, sequence: tl.tensor, start: tl.tensor, length: tl.tensor, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns a sequence's first slot, and how many it has."""
    if sizes.bounds_ptr is None:
        slots = (length + ROWS - 1) // ROWS
        first = sequence * slots
    else:
        first, slots = start // ROWS + sequence, (start + length) // ROWS - start // ROWS + 1
    return first, slots


@triton.jit
def order(ticket: tl.tensor, slots: tl.tensor, heads: tl.tensor, interleaved: tl.tensor, DESCENDING: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the head and the slot of that number.

    Tiles come `interleaved` heads at a time. So those heads stay in the cache, and the long tiles of a causal band,
    which are at one end of the sequence, can all start before the short ones.
    """
    first_head = ticket // slots // interleaved * interleaved
    width = tl.minimum(interleaved, heads - first_head)
    place = ticket - first_head * slots
    return first_head + place % width, slots - 1 - place // width if DESCENDING else place // width


@triton.jit
def locate(
    ticket: tl.tensor, sizes: Sizes, heads: tl.tensor, SIDE: tl.constexpr, ROWS: tl.constexpr, DESCENDING: tl.constexpr
) -> Tile:
    """Returns the tile of that number."""
    if sizes.bounds_ptr is None:
        queries, keys, padding = sizes.queries, sizes.keys, False
        _, slots = slots_of(sizes, 0, 0, queries if SIDE == QUERIES else keys, ROWS)
        batch_heads = sizes.batches * heads
    else:
        sequence, after = 0, sizes.batches
        while after - sequence > 1:
            middle = (sequence + after) // 2
            reached = (tl.load(sizes.bounds_ptr + 2 * middle + SIDE) // ROWS + middle) * heads <= ticket
            sequence, after = tl.where(reached, middle, sequence), tl.where(reached, after, middle)
        own_ptr = sizes.bounds_ptr + 2 * sequence
        first_query, first_key = tl.load(own_ptr), tl.load(own_ptr + 1)
        queries, keys = tl.load(own_ptr + 2) - first_query, tl.load(own_ptr + 3) - first_key
        padding = (sequence == 0) | (after == sizes.batches)
        if SIDE == QUERIES:
            first_slot, slots = slots_of(sizes, sequence, first_query, queries, ROWS)
            keys = tl.where(padding, 0, keys)
        else:
            first_slot, slots = slots_of(sizes, sequence, first_key, keys, ROWS)
            queries = tl.where(padding, 0, queries)
        ticket, batch_heads = ticket - first_slot * heads, heads
    head, slot = order(ticket, slots, batch_heads, sizes.interleaved, DESCENDING)
    if sizes.bounds_ptr is None:
        sequence, head = head // heads, head % heads
        own_queries, own_keys = Tokens(sequence, 0, queries, sequence), Tokens(sequence, 0, keys, sequence)
    else:
        own_queries = Tokens(0, first_query, queries, first_query + queries)
        own_keys = Tokens(0, first_key, keys, first_key + keys)
    return Tile(head, slot * ROWS, sequence, own_queries, own_keys, padding)


@triton.jit
def band_shift(sizes: Sizes, tile: Tile) -> tl.tensor:
    """What to add to the band of the whole tensors, to get that of the tile's sequence."""
    return (sizes.queries - tile.queries.length) - (sizes.keys - tile.keys.length)
