"""Plans the work of `_attention_ragged` on the device, so that the host never needs to know a length.

A *row* is a query of one head. The rows of a sequence that share a key head are cut into tiles, and a tile's keys may
be split into parts. An *item* is one part of one tile. A *short* sequence has few rows, as in decoding,
and is bound by reading its keys. A *long* one, as in prefill, takes tall tiles and is bound by the tensor cores.

The plan has a record for each sequence, padding included (see `_attention_sequences`), and a last one with the totals
and the counters. Whatever the lengths hold, a record lies inside the tensors.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kernelgate.kernels._attention_sequences import bound

FIELDS = tl.constexpr(8)
SHORT, LONG = tl.constexpr(6), tl.constexpr(7)
"""The fields that count the items of each kind before this sequence."""
SHARES, UNSPLIT = tl.constexpr(-1), tl.constexpr(-2)
"""In place of a kind, without a plan: programs take `_attention_ragged_shares`, or each sequence has as many."""

# Keys in a part. A call with little work gets short parts to fill the card, and any other those that keep its end
# short.
LEAST_SPAN, _LEAST_LONG_SPAN = tl.constexpr(128), tl.constexpr(512)
WAVES = tl.constexpr(16)
"""A program gets at most about so many parts of short sequences."""
_TAPERED_WAVES = tl.constexpr(4)
"""So many of them are kept for the last sequences, whose parts get ever shorter so that all programs end together."""
MOST_PARTS = tl.constexpr(64)
INVARIANT_SPAN, INVARIANT_QUERIES = tl.constexpr(512), tl.constexpr(4)
"""Where bits must not depend on the batch, a part has this span for each query, and more queries are never split."""
_LONG_COST, _JOB_KEYS = tl.constexpr(1.2), tl.constexpr(256)
"""What a key costs a tile of `_attention_ws`, over its cost in a short one. Starting that tile costs so many keys."""


class Batch(NamedTuple):
    """With pages, `lengths_ptr` has each sequence's keys. Otherwise it has their prefix sums."""

    cu_q_ptr: tl.tensor
    lengths_ptr: tl.tensor
    sequences: tl.tensor
    queries: tl.tensor
    most_keys: tl.tensor


class Sequence(NamedTuple):
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor
    """In packed keys. With pages it is the sequence's row of the table."""
    keys: tl.tensor
    parts: tl.tensor
    first_part: tl.tensor
    """Where its parts lie in the buffer, counted in queries. For padding it is −1."""


@triton.jit
def sequence_at(plan_ptr: tl.tensor, index: tl.tensor) -> Sequence:
    own = plan_ptr + index * FIELDS
    return Sequence(
        tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3), tl.load(own + 4), tl.load(own + 5)
    )


@triton.jit
def find(plan_ptr: tl.tensor, sequences: tl.tensor, item: tl.tensor, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the sequence of an item of that kind, and the item's number within it."""
    index, after = 0, sequences
    while after - index > 1:
        middle = (index + after) // 2
        reached = tl.load(plan_ptr + middle * FIELDS + KIND) <= item
        index, after = tl.where(reached, middle, index), tl.where(reached, after, middle)
    return sequence_at(plan_ptr, index), item - tl.load(plan_ptr + index * FIELDS + KIND)


@triton.jit
def queue_of(plan_ptr: tl.tensor, sequences: tl.tensor, KIND: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns how many items of that kind there are, and a pointer to their counter.

    A program's first item is its own number, and each further one the counter plus the size of the grid.
    """
    totals_ptr = plan_ptr + sequences * FIELDS
    return tl.load(totals_ptr + KIND), totals_ptr + (KIND - SHORT)


@triton.jit
def long_programs_of(plan_ptr: tl.tensor, sequences: tl.tensor) -> tl.tensor:
    """How many programs of `_attention_ws` are to draw items. The others leave their multiprocessors at once."""
    return tl.load(plan_ptr + sequences * FIELDS + 2)


@triton.jit
def start_next_kernel() -> None:
    """From Hopper on: lets a kernel that was launched with `launch_pdl` start before this one ends."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def await_last_kernel() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def lengths_of(batch: Batch, index: tl.tensor, PAGED: tl.constexpr) -> Sequence:
    """Returns the record of a sequence, or of several, as it is before any keys are split."""
    cu_q_ptr, lengths_ptr, sequences, total_queries, most_keys = batch
    real = (index > 0) & (index < sequences - 1)
    first_query = bound(cu_q_ptr, index, sequences, total_queries)
    queries = tl.maximum(bound(cu_q_ptr, index + 1, sequences, total_queries) - first_query, 0)
    if PAGED:
        first_key, keys = tl.where(real, index - 1, 0), tl.minimum(tl.load(lengths_ptr + index - 1, real, 0), most_keys)
    else:
        first_key = bound(lengths_ptr, index, sequences, most_keys)
        keys = bound(lengths_ptr, index + 1, sequences, most_keys) - first_key
    return Sequence(first_query, queries, first_key, tl.where(real, tl.maximum(keys, 0), 0), 1, tl.where(real, 0, -1))


@triton.jit
def tiles_of(queries: tl.tensor, group: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Returns ⌈queries·group / rows⌉, without a product that could overflow."""
    return queries // rows * group + (queries % rows * group + rows - 1) // rows


@triton.jit
def _kind_and_tiles(queries: tl.tensor, group: tl.tensor, tilings: tl.tuple):  # type: ignore[no-untyped-def]
    short_rows, long_rows, long_from = tilings
    long = (queries >= long_from) & (long_from > 0)
    # Tiles of 0 rows stand for those of `_attention_ws`, which hold 128 queries of one head and are never split.
    rows = tl.where(long, long_rows, short_rows)
    return long, tl.where(rows > 0, tiles_of(queries, group, tl.maximum(rows, 1)), tl.cdiv(queries, 128) * group)


@triton.jit(
    do_not_specialize=[
        *["sequences", "queries", "most_keys", "group", "key_heads", "reach", "right", "capacity"],
        *["short_rows", "short_programs", "usual_span", "last_span", "long_rows", "long_programs", "long_from"],
    ],
    do_not_specialize_on_alignment=["cu_q_ptr", "lengths_ptr"],
)
def attention_plan_kernel(
    cu_q_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    sequences: tl.int32,
    queries: tl.int32,
    most_keys: tl.int32,
    group: tl.int32,
    key_heads: tl.int32,
    reach: tl.int32,
    right: tl.int32,
    capacity: tl.int32,
    short_rows: tl.int32,
    short_programs: tl.int32,
    usual_span: tl.int32,
    last_span: tl.int32,
    long_rows: tl.int32,
    long_programs: tl.int32,
    long_from: tl.int32,
    PAGED: tl.constexpr,
    INVARIANT: tl.constexpr,
    OVERLAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the plan.

    `reach` is the width of the window, `right` its right side, and `capacity` the size of the buffer of parts, in
    queries. A sequence is long from `long_from` queries on, or with 0 never. With INVARIANT, its parts depend on its
    own lengths alone.
    """
    if OVERLAP:
        start_next_kernel()
    batch, tilings = Batch(cu_q_ptr, lengths_ptr, sequences, queries, most_keys), (short_rows, long_rows, long_from)
    short_works, long_works = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, sequences, BLOCK):
        own = lengths_of(batch, first + tl.arange(0, BLOCK), PAGED)
        long, tiles = _kind_and_tiles(own.queries, group, tilings)
        seen = tl.minimum(own.keys - tl.maximum(tl.minimum(own.queries, own.keys) - right, 0) // 2, reach)
        short_works += tl.where(long, 0.0, tiles.to(tl.float32) * tl.minimum(own.keys, reach) * key_heads)
        long_works += tl.where(long, tiles.to(tl.float32) * (seen + _JOB_KEYS) * key_heads, 0.0)
    short_work, long_work = tl.sum(short_works), tl.sum(long_works)
    # Each program gets a whole number of parts of about the usual length.
    share = tl.minimum(short_work / short_programs, 2.0**30)
    waves = tl.minimum(tl.maximum(tl.floor(share / usual_span + 0.5), 1.0), WAVES - _TAPERED_WAVES)
    short_span = tl.maximum(tl.ceil(share / waves).to(tl.int32), LEAST_SPAN)
    long_span = tl.maximum(tl.minimum(long_work / long_programs, 2.0**30).to(tl.int32), _LEAST_LONG_SPAN)
    # Prefill and decoding run side by side, each on its share of the card. Two thirds of it can use up the bandwidth.
    long_share = tl.maximum(_LONG_COST * long_work / tl.maximum(_LONG_COST * long_work + short_work, 1.0), 1 / 3)
    sharing = tl.where(long_rows == 0, tl.ceil(long_share * long_programs).to(tl.int32), long_programs)
    sharing = tl.minimum(sharing, long_programs)

    used, short_items, long_items = 0, 0, 0
    for first in range(0, sequences + 1, BLOCK):
        index = first + tl.arange(0, BLOCK)
        own = lengths_of(batch, index, PAGED)
        long, tiles = _kind_and_tiles(own.queries, group, tilings)
        if INVARIANT:
            span = tl.where(own.queries <= INVARIANT_QUERIES, INVARIANT_SPAN * tl.maximum(own.queries, 1), 2**31 - 1)
        else:
            work = tl.where(long, 0.0, tiles.to(tl.float32) * tl.minimum(own.keys, reach) * key_heads)
            tapered = tl.maximum((short_work - tl.cumsum(work) + work) / short_programs, last_span)
            span = tl.where(long, long_span, tl.minimum(tapered, short_span).to(tl.int32))
            short_work -= tl.sum(work)
        seen = tl.minimum(own.keys, reach)
        parts = seen // span if INVARIANT else tl.minimum((seen + span // 2) // span, seen // LEAST_SPAN)
        parts = tl.where(long & (long_rows == 0), 1, tl.minimum(parts, MOST_PARTS))
        wanted = tl.where(parts > 1, parts * own.queries, 0)
        end = used + tl.cumsum(wanted)
        # The buffer may be too small, above all where a length passes its stated maximum.
        parts = tl.where((parts > 1) & (end <= capacity), parts, 1)
        items = tiles * parts * key_heads
        shorts, longs = tl.where(long, 0, items), tl.where(long, items, 0)
        record = (
            tl.where(index < sequences, own.first_query, 0),
            tl.where(index < sequences, own.queries, sharing - long_programs),
            tl.where(index < sequences, own.first_key, sharing),
            own.keys,
            parts,
            tl.where(own.first_part < 0, -1, end - wanted),
            short_items + tl.cumsum(shorts) - shorts,
            long_items + tl.cumsum(longs) - longs,
        )
        for field in tl.static_range(FIELDS):
            tl.store(plan_ptr + index * FIELDS + field, record[field], index <= sequences)
        used, short_items, long_items = used + tl.sum(wanted), short_items + tl.sum(shorts), long_items + tl.sum(longs)
