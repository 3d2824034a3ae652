"""A consumer of Hopper's backward pass: one of two warpgroups, each with 64 of the program's keys.

Tiles have keys for rows, so p and ds feed ∂v and ∂k from registers. ∂q sums over all 128 keys, so ds goes through
shared memory too, and each consumer computes one 64 × 64 square of the tile's ∂q.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from kernelgate.kernels import _attention_ws_softmax as softmax
from kernelgate.kernels._attention_memory import coordinates
from kernelgate.kernels._attention_ws_backward_traffic import (
    CONSUMERS_BARRIER,
    KEYS,
    Job,
    Shared,
    hand_over,
    release_queries,
)
from kernelgate.kernels._attention_ws_memory import matrix, reinterpret, store
from kernelgate.kernels._attention_ws_ring import WARPGROUP, barrier, uniform
from kernelgate.kernels._attention_ws_softmax import ROWS
from kernelgate.kernels._helpers import LOG2_E

_LOG2_E = gl.constexpr(LOG2_E)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _for_each_query(row: gl.shared_memory_descriptor, like: gl.tensor) -> gl.tensor:
    return reinterpret(row, gl.float32, [like.shape[1]], _FLAT).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _mask(p: gl.tensor, job: Job, key: gl.tensor, query: gl.tensor, WINDOWED: gl.constexpr) -> gl.tensor:
    keys = key + gl.arange(0, ROWS, gl.SliceLayout(1, p.type.layout))[:, None]
    columns = gl.arange(0, p.shape[1], gl.SliceLayout(0, p.type.layout))[None, :]
    first = gl.where(keys < job.keys, keys - job.high - query, p.shape[1])
    # As in the forward pass, this leaves constants in place of registers.
    visible = (columns & ~6) >= first - (columns & 6)
    if WINDOWED:
        visible &= (columns & ~6) <= keys - job.low - query - (columns & 6)
    return gl.where(visible, p, 0.0)


@gluon.jit
def _start_dq(ds: gl.shared_memory_descriptor, k: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.base_value:
    """A tile of ∂q has 64 queries and 128 channels, or the other way round."""
    barrier("sync", CONSUMERS_BARRIER, 2 * WARPGROUP)
    left = ds if ds.shape[1] == ROWS else ds.slice(HALF * ROWS, ROWS, dim=1)
    right = k if k.shape[1] == ROWS else k.slice(HALF * ROWS, ROWS, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, softmax.zeros(ROWS), use_acc=False, is_async=True)


@gluon.jit
def _stage_dq(shared: Shared, step: gl.tensor, dq: gl.tensor, HALF: gl.constexpr) -> None:
    """In the order in which the threads hold it, so that each stores whole vectors, and no two meet in a bank."""
    mbarrier.wait(shared.drained.index(step & 1), (step >> 1 & 1) ^ 1)
    square = dq.reshape([4, 2, 8, 8, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([16, 256])
    shared.dq.index(step & 1).slice(HALF * 16, 16).store(square)
    hand_over(step)


@gluon.jit
def _step(
    shared: Shared,
    job: Job,
    step: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    scale: gl.tensor,
    HALF: gl.constexpr,
    query: gl.tensor = None,
    WINDOWED: gl.constexpr = False,
) -> tuple[gl.tensor, gl.tensor]:
    """A tile that needs a mask comes with its first query."""
    slot = step & 1
    q, g = matrix(shared.q.index(slot)), matrix(shared.g.index(slot))
    # Zero, but the compiler can't tell. It would keep the addresses in k and v in 48 registers, and spill.
    zero = step >> 30
    k, v = matrix(shared.kv.index(zero)), matrix(shared.kv.index(zero + 1))
    mbarrier.wait(shared.filled.index(slot), step >> 1 & 1)
    scores = softmax.start_scores(k.slice(HALF * ROWS, ROWS), q)
    dp = softmax.start_scores(v.slice(HALF * ROWS, ROWS), g)
    scores = warpgroup_mma_wait(1, deps=[scores])
    p = gl.exp2(gl.fma(scores, scale * _LOG2_E, -_for_each_query(shared.lse.index(slot), scores)))
    if query is not None:
        p = _mask(p, job, job.key + HALF * ROWS, query, WINDOWED)
    dp = warpgroup_mma_wait(0, deps=[dp])
    ds = softmax.pack(p * gl.fma(dp, scale, -_for_each_query(shared.delta.index(slot), scores)), q.dtype)
    dv = softmax.start_weighted(softmax.pack(p, q.dtype), g, dv)
    shared.ds.index(slot).slice(HALF * ROWS, ROWS).store(softmax.as_operand(ds, q.dtype, q.shape[1]))
    fence_async_shared()
    # ∂q is staged while the tensor cores work on ∂k.
    dq = _start_dq(shared.ds.index(slot), k, HALF)
    dk = softmax.start_weighted(ds, q, dk)
    dq, dv = warpgroup_mma_wait(1, deps=[dq, dv])
    _stage_dq(shared, step, dq, HALF)
    dk = warpgroup_mma_wait(0, deps=[dk])
    release_queries(step)
    return dk, dv


@gluon.jit
def consume(
    shared: Shared,
    job: Job,
    dk_tiles: tma.tensor_descriptor,
    dv_tiles: tma.tensor_descriptor,
    scale: gl.tensor,
    HALF: gl.constexpr,
    WINDOWED: gl.constexpr,
) -> None:
    QUERIES: gl.constexpr = shared.q.shape[-2]
    dk, dv = softmax.zeros(shared.q.shape[-1]), softmax.zeros(shared.q.shape[-1])
    # The tiles that the diagonal crosses, or all if the keys end within ours.
    crossed = gl.cdiv(gl.maximum(job.key + KEYS - 1 - job.high - job.first_query, 0), QUERIES)
    crossed = gl.where(job.key + KEYS > job.keys, job.end_tile, gl.minimum(crossed, job.end_tile))
    first_tile, end_tile, group = uniform(job.first_tile), uniform(job.end_tile), uniform(job.group)
    first_inner, end_inner = uniform(crossed), end_tile
    if WINDOWED:
        whole = gl.maximum(job.key - job.low - job.first_query + 1, 0) // QUERIES
        end_inner = uniform(gl.minimum(gl.maximum(whole, crossed), job.end_tile))
    mbarrier.wait(shared.filled.index(2), 0)
    step = 0
    for _member in range(group):
        for tile in range(first_tile, first_inner):
            dk, dv = _step(shared, job, step, dk, dv, scale, HALF, job.first_query + tile * QUERIES, WINDOWED)
            step += 1
        for _tile in range(first_inner, end_inner):
            dk, dv = _step(shared, job, step, dk, dv, scale, HALF)
            step += 1
        if WINDOWED:
            for tile in range(end_inner, end_tile):
                dk, dv = _step(shared, job, step, dk, dv, scale, HALF, job.first_query + tile * QUERIES, WINDOWED)
                step += 1

    # The gradients are staged where k and v were, once the other consumer is done with those.
    barrier("sync", CONSUMERS_BARRIER, 2 * WARPGROUP)
    matrix(shared.kv.index(0)).slice(HALF * ROWS, ROWS).store(dk.to(dk_tiles.dtype))
    matrix(shared.kv.index(1)).slice(HALF * ROWS, ROWS).store(dv.to(dv_tiles.dtype))
    fence_async_shared()
    barrier("sync", CONSUMERS_BARRIER, 2 * WARPGROUP)
    if HALF == 0:
        store(dk_tiles, coordinates(dk_tiles, job.key_batch, job.key_head, job.key), shared.kv.index(0))
        store(dv_tiles, coordinates(dv_tiles, job.key_batch, job.key_head, job.key), shared.kv.index(1))
        tma.store_wait(0)
