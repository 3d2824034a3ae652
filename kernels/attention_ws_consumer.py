"""A consumer of the warp-specialised attention: one of two warpgroups, each with half of a job's queries.

A step starts two products, q·kᵀ for one key tile and p·v for the tile before it, and then takes exponentials. The
consumers take turns to start their products, so that the tensor cores work for one while the other computes. They stay
busy only if all else in a step is quicker than its products: every instruction between two turns counts.
A job's last p·v shares a step with the next job's first q·kᵀ.
"""

import math
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from kernelgate.kernels import attention_ws_softmax as softmax
from kernelgate.kernels.attention_ws_ring import (
    FIRST_TURN_BARRIER,
    TILE,
    WARPGROUP,
    Problem,
    Ring,
    await_tile,
    barrier,
    job_of,
    release,
    ticket_at,
    tile_at,
)
from kernelgate.kernels.attention_ws_softmax import LOWEST, ROWS

_LN_2 = gl.constexpr(math.log(2))

_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


class Rows(NamedTuple):
    """The running state of 64 queries. `packed` holds the weights that are in `sums` but not yet in `weighted`."""

    reference: gl.tensor
    sums: gl.tensor
    packed: gl.tensor
    weighted: gl.tensor


@gluon.jit
def _start_products(
    ring: Ring, position: gl.tensor, q: gl.tensor, rows: Rows, HALF: gl.constexpr
) -> tuple[gl.base_value, gl.base_value]:
    """The keys have been awaited. Like the values, they are awaited while a product runs, when that costs nothing."""
    barrier("sync", FIRST_TURN_BARRIER + HALF, 2 * WARPGROUP)
    scores = softmax.start_scores(q, tile_at(ring, position))
    await_tile(ring, position + 1)
    weighted = softmax.start_weighted(rows.packed, tile_at(ring, position + 1), rows.weighted)
    barrier("arrive", FIRST_TURN_BARRIER + 1 - HALF, 2 * WARPGROUP)
    return scores, weighted


@gluon.jit
def _step(
    ring: Ring,
    position: gl.tensor,
    q: gl.tensor,
    rows: Rows,
    log2_scale: gl.tensor,
    HALF: gl.constexpr,
    corner: gl.tuple = None,
) -> Rows:
    """Any key tile but a job's first. One that needs a mask comes with its first query and key."""
    scores, weighted = _start_products(ring, position, q, rows, HALF)
    scores = warpgroup_mma_wait(1, deps=[scores])
    release(position)
    await_tile(ring, position + 2)
    weighted = warpgroup_mma_wait(0, deps=[weighted])
    release(position + 1)
    if corner is not None:
        scores = softmax.mask(scores, *corner)
    reference, sums = rows.reference, rows.sums
    packed, added = softmax.weigh(scores, reference, log2_scale, q.dtype)
    if softmax.too_heavy(added):
        reference = gl.maximum(gl.max(scores, 1) * log2_scale, reference)
        packed, added = softmax.weigh(scores, reference, log2_scale, q.dtype)
        shrink = gl.exp2(rows.reference - reference)
        sums, weighted = softmax.scale_rows(sums, shrink), softmax.scale_rows(weighted, shrink)
    return Rows(reference, sums + added, packed, weighted)


@gluon.jit
def _write(
    out_tiles: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    lse_ptr: gl.tensor,
    place: gl.tuple,
    rows: Rows,
    weighted: gl.tensor,
    problem: Problem,
) -> None:
    batch, head, query = place
    total = gl.convert_layout(gl.sum(rows.sums, 1), rows.reference.type.layout, assert_trivial=True)
    out = softmax.scale_rows(weighted, gl.where(total == 0, 0.0, 1 / total)).to(out_tiles.dtype)
    tma.store_wait(0)
    staged.reshape(out.shape).store(out)
    fence_async_shared()
    _store(out_tiles, [batch, head, query, 0], staged)

    queries = query + gl.arange(0, ROWS, total.type.layout)
    lse_ptr += (batch * problem.heads + head).to(gl.int64) * problem.queries
    gl.store(lse_ptr + queries, (rows.reference + gl.log2(total)) * _LN_2, queries < problem.queries)


@gluon.jit
def consume(
    ring: Ring,
    out_tiles: tma.tensor_descriptor,
    staged: gl.shared_memory_descriptor,
    lse_ptr: gl.tensor,
    log2_scale: gl.tensor,
    problem: Problem,
    HALF: gl.constexpr,
) -> None:
    DIM: gl.constexpr = out_tiles.block_shape[3]
    if HALF == 1:
        barrier("arrive", FIRST_TURN_BARRIER, 2 * WARPGROUP)

    # The job before the first lies past the last query, where stores are clipped.
    batch, head, query = 0, 0, problem.queries
    reference = gl.max(softmax.zeros(TILE), 1)
    packed, sums = softmax.weigh(softmax.zeros(TILE), reference, 0.0, out_tiles.dtype)
    rows = Rows(reference, sums, packed, softmax.zeros(DIM))
    position, more = 0, True
    await_tile(ring, position)
    while more:
        q = tile_at(ring, position).slice(HALF * ROWS, ROWS).load(softmax.operand_layout(TILE))
        ticket = ticket_at(ring, position)
        await_tile(ring, position + 1)
        scores, weighted = _start_products(ring, position + 1, q, rows, HALF)
        job = job_of(ticket, problem)
        key = job.last_tile * TILE
        scores, weighted = warpgroup_mma_wait(0, deps=[scores, weighted])
        for used in gl.static_range(3):
            release(position + used)
        position += 3
        scores = softmax.mask(scores, job.query + HALF * ROWS, key, problem)
        reference = gl.maximum(gl.max(scores, 1) * log2_scale, LOWEST)
        packed, sums = softmax.weigh(scores, reference, log2_scale, q.dtype)
        _write(out_tiles, staged, lse_ptr, (batch, head, query), rows, weighted, problem)
        if job.exists:
            await_tile(ring, position)

        batch, head, query, more = job.batch, job.head, job.query + HALF * ROWS, job.exists
        rows = Rows(reference, sums, packed, softmax.zeros(DIM))
        # A diagonal that misses the corners of the tiles crosses two of them.
        if (key > 0) & (key - 1 > query + problem.reach):
            key -= TILE
            rows = _step(ring, position, q, rows, log2_scale, HALF, (query, key, problem))
            position += 2
        for _key in range(0, key, TILE):
            rows = _step(ring, position, q, rows, log2_scale, HALF)
            position += 2

    if HALF == 0:
        barrier("sync", FIRST_TURN_BARRIER, 2 * WARPGROUP)
    tma.store_wait(0)
