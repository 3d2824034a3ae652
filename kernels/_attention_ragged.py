"""The portable forward pass over sequences of unequal lengths, whose keys are packed or lie in pages.

Programs are persistent. In decoding, each takes one of `_attention_ragged_shares`. Otherwise they draw the items of
`_attention_ragged_plan` from a counter, in one launch for the short sequences and another for the long ones. A tile
holds all the heads of a group, so a key is read once for all of them. No slot outside a tile's keys is ever read.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from kernelgate.kernels._attention_parts import joined, places, runs_of
from kernelgate.kernels._attention_ragged_plan import (
    SHARES,
    UNSPLIT,
    Batch,
    Sequence,
    await_last_kernel,
    find,
    lengths_of,
    queue_of,
    sequence_at,
    start_next_kernel,
    tiles_of,
)
from kernelgate.kernels._attention_ragged_shares import Line, leave_record, records_after, start_of, visit
from kernelgate.kernels._attention_softmax import (
    accumulate,
    add_sink,
    logits_of,
    lse_of,
    matmul,
    nothing_seen,
    reciprocal,
)


class Rows(NamedTuple):
    """A tensor of [page, token, head, channel]. In bytes, the usual strides are all multiples of 16."""

    base: Any
    page_bytes: int
    token_bytes: int
    head_bytes: int
    row_bytes: int
    channel_stride: int


class Pages(NamedTuple):
    table_ptr: tl.tensor
    row_stride: tl.tensor
    count: tl.tensor
    slots: tl.tensor


class Call(NamedTuple):
    """What every item needs. `pages` is None for packed keys, and `v` where it is the first channels of k."""

    q: Rows
    k: Rows
    v: Rows | None
    pages: Pages | None
    pitch: tl.tensor | None
    """A page's stride in tokens, where k and v have the same strides and a token's number then fits in 32 bits."""
    out_ptr: tl.tensor
    lse_ptr: tl.tensor | None
    parts_ptr: tl.tensor
    capacity: tl.tensor
    queries: tl.tensor
    key_heads: tl.tensor
    group: tl.tensor
    v_dim: tl.tensor
    left: tl.tensor
    right: tl.tensor
    log2_scale: tl.tensor
    log2_cap: tl.tensor | None
    sinks_ptr: tl.tensor | None
    k_scale: tl.tuple | None
    v_scale: tl.tuple | None
    """A pointer, and the stride between heads."""


@triton.jit
def _starts(rows: Rows, page: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where these rows start, in elements."""
    size: tl.constexpr = rows.base.dtype.element_ty.primitive_bitwidth // 8
    starts = token.to(tl.int64) * (rows.token_bytes // size) + head.to(tl.int64) * (rows.head_bytes // size)
    return starts + tl.cast(page, tl.int64) * (rows.page_bytes // size)


@triton.jit
def _starts_of_keys(call: Call, rows: Rows, page: tl.tensor, slot: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`_starts` in k or v. Addresses take nearly half of a step's instructions, and a pitch spares a third of those."""
    if call.pitch is None:
        starts = _starts(rows, page, slot, head)
    else:
        size: tl.constexpr = call.k.base.dtype.element_ty.primitive_bitwidth // 8
        token, stride = page * call.pitch.to(tl.uint32) + slot, tl.cast(call.k.token_bytes // size, tl.uint32)
        starts = token.to(tl.int64) * stride.to(tl.int64) + head.to(tl.int64) * (call.k.head_bytes // size)
    return starts


@triton.jit
def _from_e4m3(code: tl.tensor) -> tl.tensor:
    """For cards that lack the type. As a float16, the same exponent and mantissa stand for 2⁻⁸ of the value."""
    bits = (code & 0x80).to(tl.uint16) << 8 | (code & 0x7F).to(tl.uint16) << 7
    return tl.where(code & 0x7F == 0x7F, float("nan"), bits.to(tl.float16, bitcast=True).to(tl.float32) * 256)


@triton.jit
def _load(
    rows: Rows, starts: tl.tensor, real: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    size: tl.constexpr = rows.base.dtype.element_ty.primitive_bitwidth // 8
    channels = FIRST + tl.arange(0, WIDTH)[None, :]
    pointers = rows.base + starts[:, None] + channels.to(tl.int64) * rows.channel_stride
    tile = tl.load(pointers, real[:, None] & (channels < rows.row_bytes // size), 0.0)
    if tile.dtype.is_uint8():
        tile = _from_e4m3(tile)
    # Straight from FP8 to bfloat16, the compiler would take a slow instruction.
    return (tile.to(tl.float32) if size == 1 and DTYPE.is_bf16() else tile).to(DTYPE)


@triton.jit
def _pages_of(call: Call, sequence: Sequence, keys: tl.tensor, end: tl.tensor) -> tl.tensor:
    """The table's entries for these keys, which are yet to be clamped."""
    if call.pages is None:
        entries = tl.zeros_like(keys)
    else:
        row_ptr = call.pages.table_ptr + sequence.first_key.to(tl.int64) * call.pages.row_stride
        entries = tl.load(row_ptr + (keys.to(tl.uint32) // call.pages.slots).to(tl.int32), keys < end, 0)
    return entries


@triton.jit
def _attend(
    call: Call,
    sequence: Sequence,
    item: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIMS: tl.constexpr,
    STAGES: tl.constexpr,
    steps: tl.tuple | None = None,
) -> None:
    """Computes one item. DIMS has the widths of two pieces of q and k, of which the second may be 0, and of v.

    `steps` are the first of the item's walk over the keys, and the one after its last. By default, parts are equal.
    """
    DTYPE: tl.constexpr = call.q.base.dtype.element_ty
    group, queries, keys = call.group, sequence.queries, sequence.keys
    # Heads vary fastest, as they do in a page, and the tiles that see most keys come first.
    key_head, part = item % call.key_heads, item // call.key_heads % sequence.parts
    number = tiles_of(queries, group, ROWS) - 1 - item // call.key_heads // sequence.parts
    first_query, first_member = number // group * ROWS + number % group * ROWS // group, number % group * ROWS % group
    member = first_member + tl.arange(0, ROWS)
    query, head = first_query + member // group, key_head * group + member % group
    real = (query >= 0) & (query < queries)
    last_query = tl.minimum(first_query + (first_member + ROWS - 1) // group, queries - 1)
    low, high = keys - queries - tl.minimum(call.left, keys), keys - queries + tl.minimum(call.right, queries)
    start, end = tl.maximum(first_query + low, 0), tl.minimum(last_query + high + 1, keys)
    if steps is None:
        span = tl.cdiv(tl.cdiv(tl.maximum(end - start, 0), COLUMNS), sequence.parts)
        start, most_keys = start + part * span * COLUMNS, span * COLUMNS
    else:
        start, most_keys = start + steps[0] * COLUMNS, (steps[1] - steps[0]) * COLUMNS
    end = start + tl.minimum(most_keys, end - start)

    entries = _pages_of(call, sequence, start + tl.arange(0, COLUMNS), end)
    q_starts = _starts(call.q, 0, sequence.first_query + query, head)
    q = _load(call.q, q_starts, real, 0, DIMS[0], DTYPE)
    if DIMS[1]:
        q_back = _load(call.q, q_starts, real, DIMS[0], DIMS[1], DTYPE)
    if call.k_scale is not None:
        k_scale = tl.load(call.k_scale[0] + key_head * call.k_scale[1])
    peak, total, weighted = nothing_seen(ROWS, DIMS[2])
    if call.sinks_ptr is not None:
        sinks = tl.load(call.sinks_ptr + head, real & (part == 0) & (sequence.first_part >= 0), float("-inf"))
        peak, total, _ = add_sink(peak, total, sinks)

    for key in tl.range(start, end, COLUMNS, num_stages=STAGES):
        columns = key + tl.arange(0, COLUMNS)
        if call.pages is None:
            page, slot = 0, sequence.first_key + columns
        else:
            page = tl.minimum(entries.to(tl.uint32), call.pages.count - 1)
            slot = columns.to(tl.uint32) % call.pages.slots
        # Read a step ahead, so that the loads of k and v never wait for the table.
        entries = _pages_of(call, sequence, columns + COLUMNS, end)
        k_starts = _starts_of_keys(call, call.k, page, slot, key_head)
        k = _load(call.k, k_starts, columns < end, 0, DIMS[0], DTYPE)
        products = matmul(q, k.T)
        if DIMS[1]:
            k_back = _load(call.k, k_starts, columns < end, DIMS[0], DIMS[1], DTYPE)
            products = matmul(q_back, k_back.T, products)
        if call.k_scale is not None:
            products *= k_scale
        tile, factor = logits_of(products, call.log2_scale, call.log2_cap)
        if (key < last_query + low) | (key + COLUMNS > tl.minimum(first_query + high + 1, end)):
            offsets = tl.arange(0, COLUMNS)[None, :]
            least, most = query + low - key, tl.minimum(query + high, end - 1) - key
            tile = tl.where((offsets >= least[:, None]) & (offsets <= most[:, None]), tile, float("-inf"))
        if call.v is None:
            v = k
        else:
            v_starts = _starts_of_keys(call, call.v, page, slot, key_head)
            v = _load(call.v, v_starts, columns < end, 0, DIMS[2], DTYPE)
        peak, total, weighted = accumulate(peak, total, weighted, tile, v, factor)

    if call.v_scale is not None:
        weighted *= tl.load(call.v_scale[0] + key_head * call.v_scale[1])
    heads, channels = call.key_heads * group, tl.arange(0, DIMS[2])[None, :]
    inside = real[:, None] & (channels < call.v_dim)
    if sequence.parts == 1:
        token = (sequence.first_query + query).to(tl.int64)
        out_ptr = call.out_ptr + (token * heads + head) * call.v_dim
        tl.store(out_ptr[:, None] + channels, weighted * reciprocal(total)[:, None], inside)
        if call.lse_ptr is not None:
            tl.store(call.lse_ptr + head.to(tl.int64) * call.queries + token, lse_of(peak, total), real)
    else:
        row = (sequence.first_part + part * queries + query).to(tl.int64) * heads + head
        weighted_ptr, peak_ptr = places(call.parts_ptr, row, call.capacity.to(tl.int64) * heads, call.v_dim)
        tl.store(weighted_ptr[:, None] + channels, weighted, inside)
        tl.store(peak_ptr, peak, real)
        tl.store(peak_ptr + 1, total, real)


@triton.jit(
    do_not_specialize=[
        *["table_stride", "page_count", "page_slots", "page_pitch", "sequences", "most_keys", "capacity"],
        *["queries", "key_heads", "group", "octets", "left", "right", "longest", "after_long"],
    ],
    do_not_specialize_on_alignment=["table_ptr", "cu_q_ptr", "lengths_ptr", "sinks_ptr"],
)
def attention_ragged_kernel(
    q: "Rows",
    k: "Rows",
    v: "Rows | None",
    table_ptr: tl.tensor | None,
    table_stride: tl.int64,
    page_count: tl.int32,
    page_slots: tl.int32,
    page_pitch: tl.tensor | None,
    plan_ptr: tl.tensor | None,
    cu_q_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    sequences: tl.int32,
    most_keys: tl.int32,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor | None,
    parts_ptr: tl.tensor,
    capacity: tl.int32,
    queries: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    octets: tl.int32,
    left: tl.int32,
    right: tl.int32,
    log2_scale: tl.tensor,
    log2_cap: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    k_scale: "tl.tuple | None",
    v_scale: "tl.tuple | None",
    longest: tl.int32,
    SLOTS: tl.constexpr,
    DIMS: tl.constexpr,
    OVERLAP: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    after_long: tl.int32,
) -> None:
    """TILE is (rows, columns, stages). SLOTS is the size of a page where that spares a division, and otherwise 0.

    With OVERLAP it may start while the kernel before it runs. It waits for that one, which writes the plan, unless it
    comes `after_long` sequences.
    """
    if OVERLAP:
        if after_long == 0:
            await_last_kernel()
        start_next_kernel()
    pages = None
    if table_ptr is not None:
        slots = tl.cast(SLOTS if SLOTS else page_slots, tl.uint32)
        pages = Pages(table_ptr, table_stride, page_count.to(tl.uint32), slots)
    call = Call(
        q, k, v, pages, page_pitch, out_ptr, lse_ptr, parts_ptr, capacity, queries, key_heads, group, 8 * octets, left,
        right, log2_scale, log2_cap, sinks_ptr, k_scale, v_scale,
    )  # fmt: skip
    batch = Batch(cu_q_ptr, lengths_ptr, sequences, queries, most_keys)
    if KIND == UNSPLIT:
        share = tl.num_programs(0) // sequences
        sequence = lengths_of(batch, tl.program_id(0) // share, table_ptr is not None)
        item, items = tl.program_id(0) % share, tiles_of(sequence.queries, group, TILE[0]) * key_heads
        while item < items:
            _attend(call, sequence, item, TILE[0], TILE[1], DIMS, TILE[2])
            item += share
    elif KIND == SHARES:
        line = Line(batch, group, left, longest, tl.num_programs(0) // key_heads)
        share, key_head = tl.program_id(0) // key_heads, tl.program_id(0) % key_heads
        records_ptr = records_after(parts_ptr, capacity.to(tl.int64) * key_heads * group, 8 * octets)
        span, place = start_of(line, share, table_ptr is not None, TILE)
        if (key_head == 0) & (sequences - 2 > line.shares):
            leave_record(records_ptr, line, share, 0, Sequence(0, 0, 0, 0, 1, 0))
        while (place.sequence < sequences) & (place.position < (share + 1) * span):
            sequence, part, steps, after = visit(line, place, share, span, table_ptr is not None, TILE)
            if (key_head == 0) & (part == 0) & (place.tile == 0):
                leave_record(records_ptr, line, share, place.sequence, sequence)
            if (part >= 0) & (part < sequence.parts) & (sequence.queries > 0):
                item = (place.tile * sequence.parts + part) * key_heads + key_head
                _attend(call, sequence, item, TILE[0], TILE[1], DIMS, TILE[2], steps)
            place = after
    else:
        items, drawn_ptr = queue_of(plan_ptr, sequences, KIND)
        ticket, first_drawn = tl.program_id(0), tl.num_programs(0)
        # Beside the long sequences, most programs start late. No item may wait for one of them.
        if after_long:
            ticket, first_drawn = tl.atomic_add(drawn_ptr, 1, sem="relaxed"), 0
        while ticket < items:
            sequence, item = find(plan_ptr, sequences, ticket, KIND)
            _attend(call, sequence, item, TILE[0], TILE[1], DIMS, TILE[2])
            ticket = first_drawn + tl.atomic_add(drawn_ptr, 1, sem="relaxed")
    if OVERLAP:
        # Whoever waits for this kernel thereby waits for the one before it too.
        await_last_kernel()


@triton.jit(do_not_specialize=["capacity", "queries", "heads", "octets", "sharers"])
def attention_ragged_join_kernel(
    plan_ptr: tl.tensor | None,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor | None,
    capacity: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    sharers: tl.int32,
    OVERLAP: tl.constexpr,
    PARTS: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    """So many programs share the rows of each sequence, if its keys were split."""
    if OVERLAP:
        await_last_kernel()
    records_ptr = records_after(parts_ptr, capacity * heads, 8 * octets) if plan_ptr is None else plan_ptr
    sequence = sequence_at(records_ptr, 1 + tl.program_id(0) // sharers)
    # The buffer's capacity keeps these within 32 bits.
    rows = tl.where(sequence.parts > 1, sequence.queries, 0) * heads
    first_row, stride, dim = sequence.first_part.to(tl.int64) * heads, rows.to(tl.int64), 8 * octets
    for step in range(tl.program_id(0) % sharers, tl.cdiv(rows * octets, OCTETS), sharers):
        row, channel, leading = runs_of(step, octets, OCTETS)
        weighted_ptr, peak_ptr = places(parts_ptr, first_row + row, capacity * heads, dim)
        out, lse = joined(weighted_ptr + channel, stride * dim, peak_ptr, 2 * stride, sequence.parts, row < rows, PARTS)
        tl.store(out_ptr + (sequence.first_query.to(tl.int64) * heads + row) * dim + channel, out, row < rows)
        if lse_ptr is not None:
            lse_offsets = (row % heads).to(tl.int64) * queries + sequence.first_query + row // heads
            tl.store(lse_ptr + lse_offsets, lse, (row < rows) & leading)
