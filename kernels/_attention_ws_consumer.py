"""A consumer of the warp-specialised attention: one of two warpgroups, each with half of a job's queries.

A step starts two products, q·kᵀ for one key tile and p·v for the tile before it, and then takes exponentials. The
consumers take turns to start their products, so that the tensor cores work for one while the other computes. They stay
busy only if all else in a step is quicker than its products: every instruction between two turns counts.
A job's last p·v shares a step with the next job's first q·kᵀ.

A wide head, of more than 128 channels, leaves no room for all of q in registers, nor for a staged output in shared
memory. So q's second piece takes the place of that, and the output is staged in the slot in which the next q came.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from kernelgate.kernels import _attention_ws_pieces as pieces
from kernelgate.kernels import _attention_ws_softmax as softmax
from kernelgate.kernels._attention_memory import coordinates
from kernelgate.kernels._attention_parts import places
from kernelgate.kernels._attention_softmax import LOWEST, add_sink, lse_of, reciprocal
from kernelgate.kernels._attention_ws_memory import matrix, store
from kernelgate.kernels._attention_ws_ring import (
    FIRST_TURN_BARRIER,
    TILE,
    WARPGROUP,
    Problem,
    Ring,
    await_tile,
    barrier,
    job_at,
    release,
    slot_at,
    tile_at,
)
from kernelgate.kernels._attention_ws_softmax import ROWS, Scoring


class Rows(NamedTuple):
    """The running state of 64 queries. `packed` holds the weights that are in `sums` but not yet in `weighted`."""

    reference: gl.tensor
    sums: gl.tensor
    packed: gl.tensor
    weighted: gl.tuple


@gluon.jit
def _start_products(
    ring: Ring, position: gl.tensor, q: gl.tuple, rows: Rows, HALF: gl.constexpr, DIMS: gl.constexpr
) -> tuple[gl.base_value, gl.tuple]:
    """The keys have been awaited. Like the values, they are awaited while a product runs, when that costs nothing."""
    barrier("sync", FIRST_TURN_BARRIER + HALF, 2 * WARPGROUP)
    scores = pieces.start_scores(q, tile_at(ring, position), DIMS)
    await_tile(ring, position + 1)
    weighted = pieces.start_weighted(rows.packed, tile_at(ring, position + 1), rows.weighted, DIMS)
    barrier("arrive", FIRST_TURN_BARRIER + 1 - HALF, 2 * WARPGROUP)
    return scores, weighted


@gluon.jit
def _step(
    ring: Ring,
    position: gl.tensor,
    q: gl.tuple,
    rows: Rows,
    scoring: Scoring,
    HALF: gl.constexpr,
    DIMS: gl.constexpr,
    query: gl.tensor = None,
    key: gl.tensor = None,
    problem: Problem | None = None,
) -> Rows:
    """Any key tile but a job's first. One that needs a mask comes with its first query and key, and the problem."""
    DTYPE: gl.constexpr = ring.tiles.dtype
    scores, weighted = _start_products(ring, position, q, rows, HALF, DIMS)
    scores = warpgroup_mma_wait(len(weighted), deps=[scores])
    release(position)
    await_tile(ring, position + 2)
    weighted = pieces.await_weighted(weighted)
    release(position + 1)
    scores = softmax.capped(scores, scoring)
    if query is not None:
        scores = softmax.mask(scores, query, key, problem)
    reference, sums = rows.reference, rows.sums
    packed, added = softmax.weigh(scores, reference, scoring.factor, DTYPE)
    if softmax.too_heavy(added, DTYPE):
        reference = softmax.moved_reference(scores, reference, scoring.factor, DTYPE)
        packed, added = softmax.weigh(scores, reference, scoring.factor, DTYPE)
        shrink = gl.exp2(rows.reference - reference)
        sums, weighted = softmax.scale_rows(sums, shrink), pieces.scale_rows(weighted, shrink)
    return Rows(reference, sums + added, packed, weighted)


@gluon.jit
def _write(
    out_tiles: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    lse_ptr: gl.tensor,
    place: gl.tuple,
    rows: Rows,
    problem: Problem,
    scoring: Scoring,
    DIMS: gl.constexpr,
) -> None:
    batch, head, query, padding = place
    sizes, peak = problem.sizes, rows.reference
    total = gl.convert_layout(gl.sum(rows.sums, 1), rows.reference.type.layout, assert_trivial=True)
    shrink = 1.0
    if scoring.sinks_ptr is not None:
        peak, total, shrink = add_sink(peak, total, gl.load(scoring.sinks_ptr + head, padding == 0, float("-inf")))
    out = pieces.scale_rows(rows.weighted, reciprocal(total) * shrink)
    tma.store_wait(0)
    for piece in gl.static_range(len(DIMS)):
        pieces.columns_of(matrix(staged), DIMS, piece).store(out[piece].to(out_tiles.dtype))
    fence_async_shared()
    store(out_tiles, coordinates(out_tiles, batch, head, query), staged)

    queries = query + gl.arange(0, ROWS, total.type.layout)
    if sizes.bounds_ptr is None:
        lse_ptr += (batch * problem.heads + head).to(gl.int64) * sizes.queries
    else:
        lse_ptr += head.to(gl.int64) * sizes.queries + batch - sizes.queries
    gl.store(lse_ptr + queries, lse_of(peak, total), queries < sizes.queries)


@gluon.jit
def _write_part(
    parts_ptr: gl.tensor, dim: gl.tensor, place: gl.tuple, rows: Rows, problem: Problem, DIMS: gl.constexpr
) -> None:
    batch, head, query, part = place
    first_row = (batch.to(gl.int64) * problem.sizes.queries + query) * problem.heads + head
    all_rows = problem.sizes.batches.to(gl.int64) * problem.sizes.queries * problem.heads
    weighted_ptr, peak_ptr = places(parts_ptr, part * all_rows + first_row, problem.parts * all_rows, dim)
    for piece in gl.static_range(len(DIMS)):
        tile = rows.weighted[piece]
        row = gl.arange(0, ROWS, gl.SliceLayout(1, tile.type.layout))[:, None]
        channel = DIMS[0] * piece + gl.arange(0, DIMS[piece], gl.SliceLayout(0, tile.type.layout))[None, :]
        inside = (row < problem.sizes.queries - query) & (channel < dim)
        gl.store(weighted_ptr + row.to(gl.int64) * problem.heads * dim + channel, tile, inside)
    total = gl.convert_layout(gl.sum(rows.sums, 1), rows.reference.type.layout, assert_trivial=True)
    own = gl.arange(0, ROWS, total.type.layout)
    gl.store(peak_ptr + 2 * own * problem.heads, rows.reference, own < problem.sizes.queries - query)
    gl.store(peak_ptr + 2 * own * problem.heads + 1, total, own < problem.sizes.queries - query)


@gluon.jit
def _take_queries(
    ring: Ring, position: gl.tensor, staged: gl.shared_memory_descriptor, HALF: gl.constexpr, DIMS: gl.constexpr
) -> gl.tuple:
    """The first tile has been awaited."""
    LAYOUT: gl.constexpr = softmax.operand_layout(ring.tiles.shape[-2])
    if ring.tiles.shape[-2] == ROWS:
        await_tile(ring, position + 1)
        tile = tile_at(ring, position + HALF)
        back = matrix(staged)
        back.store(pieces.columns_of(tile, DIMS, 1).load(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])))
        fence_async_shared()
        q = pieces.columns_of(tile, DIMS, 0).load(LAYOUT), back
    else:
        tile = tile_at(ring, position).slice(HALF * ROWS, ROWS)
        q = ()  # type: ignore[assignment]
        for piece in gl.static_range(len(DIMS)):
            q += (pieces.columns_of(tile, DIMS, piece).load(LAYOUT),)  # type: ignore[assignment]
    return q


@gluon.jit
def consume(
    ring: Ring,
    out_tiles: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    lse_ptr: gl.tensor,
    scoring: Scoring,
    problem: Problem,
    HALF: gl.constexpr,
    BACK: gl.constexpr,
    V_PIECES: gl.constexpr,
    parts_ptr: gl.tensor | None,
    dim: gl.tensor,
) -> None:
    """BACK is the width of the second piece, which a narrower v may lack.

    With `parts_ptr`, it leaves parts for `_attention_parts` to join.
    """
    DIMS: gl.constexpr = (out_tiles.block_shape[-1] // 2, BACK) if BACK else (out_tiles.block_shape[-1],)
    V_DIMS: gl.constexpr = DIMS if len(DIMS) == V_PIECES else (DIMS[0],)
    KEYS: gl.constexpr = ring.tiles.shape[-2]
    Q_SLOTS: gl.constexpr = TILE // KEYS
    if HALF == 1:
        barrier("arrive", FIRST_TURN_BARRIER, 2 * WARPGROUP)

    # The job before the first lies past the last query, where stores are clipped.
    batch, head, query, part = 0, 0, problem.sizes.queries, 0
    reference = gl.max(softmax.zeros(KEYS), 1)
    packed, sums = softmax.weigh(softmax.zeros(KEYS), reference, 0.0, out_tiles.dtype)
    rows = Rows(reference, sums, packed, pieces.zeros(V_DIMS))
    position, more = 0, True
    await_tile(ring, position)
    while more:
        q = _take_queries(ring, position, staged, HALF, DIMS)
        await_tile(ring, position + Q_SLOTS)
        scores, weighted = _start_products(ring, position + Q_SLOTS, q, rows, HALF, DIMS)
        job = job_at(ring, position)
        key, first_key = job.last_key, job.first_key
        scores = warpgroup_mma_wait(0, deps=[scores])
        rows = Rows(rows.reference, rows.sums, rows.packed, pieces.await_weighted(weighted))
        for used in gl.static_range(Q_SLOTS + 2):
            if Q_SLOTS == 1 or used != HALF:
                release(position + used)
        scores = softmax.capped(scores, scoring)
        end = gl.minimum(job.query + HALF * ROWS + problem.high + 1, problem.sizes.keys)
        # Beside the stores of a part, a branch here makes ptxas wait for every product.
        if parts_ptr is not None or problem.low is not None or key + KEYS > end:
            scores = softmax.mask(scores, job.query + HALF * ROWS, key, problem)
        reference = gl.maximum(gl.max(scores, 1) * scoring.factor, LOWEST)
        packed, sums = softmax.weigh(scores, reference, scoring.factor, out_tiles.dtype)
        if parts_ptr is not None:
            _write_part(parts_ptr, dim, (batch, head, query, part), rows, problem, V_DIMS)
        else:
            stage = staged if Q_SLOTS == 1 else slot_at(ring, position + HALF)
            _write(out_tiles, stage, lse_ptr, (batch, head, query, part), rows, problem, scoring, V_DIMS)
        if Q_SLOTS == 2:
            tma.store_wait(0)
            release(position + HALF)
        position += Q_SLOTS + 2
        if job.exists:
            await_tile(ring, position)

        batch, head, query, part, more = job.batch, job.head, job.query + HALF * ROWS, job.part, job.exists
        rows = Rows(reference, sums, packed, pieces.zeros(V_DIMS))
        # A diagonal that misses the corners of the tiles crosses more of them.
        while (key > first_key) & (key - 1 > query + problem.high):
            key -= KEYS
            rows = _step(ring, position, q, rows, scoring, HALF, DIMS, query, key, problem)
            position += 2
        inner_key = first_key
        if problem.low is not None:
            crossed = (gl.maximum(query + ROWS - 1 + problem.low - first_key, 0) + KEYS - 1) // KEYS
            inner_key = gl.minimum(first_key + crossed * KEYS, key)
        for _key in range(inner_key, key, KEYS):
            rows = _step(ring, position, q, rows, scoring, HALF, DIMS)
            position += 2
        if problem.low is not None:
            for after in range(inner_key, first_key, -KEYS):
                rows = _step(ring, position, q, rows, scoring, HALF, DIMS, query, after - KEYS, problem)
                position += 2

    if HALF == 0:
        barrier("sync", FIRST_TURN_BARRIER, 2 * WARPGROUP)
    tma.store_wait(0)
