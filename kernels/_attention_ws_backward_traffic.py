"""How tiles come and go in Hopper's backward pass: one warp loads them, and two take turns to add ∂q to its buffer.

A step is one tile of queries of one head. Whatever belongs to a step has two slots in shared memory, even and odd.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kernelgate.kernels._attention_memory import coordinates
from kernelgate.kernels._attention_sequences import KEYS as KEY_SIDE
from kernelgate.kernels._attention_sequences import Sizes, locate, slots_of
from kernelgate.kernels._attention_ws_memory import add, load, shape_like, store
from kernelgate.kernels._attention_ws_ring import WARPGROUP, barrier

KEYS = gl.constexpr(128)

_FIRST_USED_BARRIER, _FIRST_STAGED_BARRIER = gl.constexpr(8), gl.constexpr(10)
CONSUMERS_BARRIER = gl.constexpr(12)
_WITH_ONE_WARP = gl.constexpr(2 * WARPGROUP + 32)
_PLAIN = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))

# A turn comes within microseconds. If it hasn't after 2²⁴ looks, some seconds, the kernel ends with an error.
_AWAIT_TURN = gl.constexpr(
    "{ .reg .pred late; .reg .b32 turn; mov.b32 $0, 0;"
    " look: ld.acquire.gpu.b32 turn, [$1]; setp.eq.b32 late, turn, $2; @late bra come;"
    " add.u32 $0, $0, 1; setp.lt.u32 late, $0, 16777216; @late bra look; trap;"
    " come: fence.proxy.async.global; }"
)
# `tma.store_wait` says only that shared memory has been read. This waits until the sums have been written.
_PASS_TURN = gl.constexpr(
    "{ .reg .pred first; cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;"
    " mov.u32 $0, %laneid; setp.eq.u32 first, $0, 0; @first red.release.gpu.global.add.s32 [$1], 1; }"
)


class Job(NamedTuple):
    """A packed sequence is the last tokens of a batch item (see `_attention_memory`), so all share one band."""

    batch: gl.tensor
    key_batch: gl.tensor
    key_head: gl.tensor
    key: gl.tensor
    leading: gl.tensor
    """Whether these are the sequence's first keys, whose turn comes last."""
    first_query: gl.tensor
    """Where the sequence's tile 0 starts."""
    first_tile: gl.tensor
    end_tile: gl.tensor
    """The tiles of queries from the first to before this one see these keys."""
    slots: gl.tensor
    """In the buffers, for each head."""
    first_number: gl.tensor
    """In the buffers, that of the group's first tile."""
    group: gl.tensor
    keys: gl.tensor
    low: gl.tensor
    high: gl.tensor
    """Query i sees key j when low ≤ j − i ≤ high."""


class Shared(NamedTuple):
    kv: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    g: gl.shared_memory_descriptor
    lse: gl.shared_memory_descriptor
    delta: gl.shared_memory_descriptor
    ds: gl.shared_memory_descriptor
    dq: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    """For each slot of q, g, lse and δ, and then for k and v."""
    drained: gl.shared_memory_descriptor
    """For each slot of ∂q."""


@gluon.jit
def job_of(
    ticket: gl.tensor,
    sizes: Sizes,
    heads: gl.tensor,
    group: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    ROWS: gl.constexpr,
) -> Job:
    """A sequence's jobs come from its last keys to its first. That of a spare slot has no queries."""
    own = locate(ticket, sizes, heads // group, KEY_SIDE, KEYS, DESCENDING=True)
    first_query, key = sizes.queries - own.queries.length, sizes.keys - own.keys.length + own.row
    end = gl.minimum(gl.maximum(key + KEYS - low - first_query, 0), own.queries.length)
    end_tile = gl.where(key < sizes.keys, gl.cdiv(end, ROWS), 0)
    first_tile = gl.minimum(gl.maximum(key - high - first_query, 0) // ROWS, end_tile)
    first_slot, slots = slots_of(sizes, own.sequence, own.queries.start, own.queries.length, ROWS)
    first_number = first_slot * heads + own.head * group * slots
    places = own.queries.item, own.keys.item, own.head, key, own.row == 0, first_query
    return Job(*places, first_tile, end_tile, slots, first_number, group, sizes.keys, low, high)


@gluon.jit
def allocate(
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    statistics_tiles: tma.tensor_descriptor,
    sums_tiles: tma.tensor_descriptor,
) -> Shared:
    ROWS: gl.constexpr = q_tiles.block_shape[-2]
    DIM: gl.constexpr = q_tiles.block_shape[-1]
    shared = Shared(
        gl.allocate_shared_memory(k_tiles.dtype, shape_like(k_tiles.block_shape, KEYS, DIM, 2), k_tiles.layout),
        gl.allocate_shared_memory(q_tiles.dtype, shape_like(q_tiles.block_shape, ROWS, DIM, 2), q_tiles.layout),
        gl.allocate_shared_memory(q_tiles.dtype, shape_like(q_tiles.block_shape, ROWS, DIM, 2), q_tiles.layout),
        gl.allocate_shared_memory(gl.float32, [2, 1, ROWS], statistics_tiles.layout),
        gl.allocate_shared_memory(gl.float32, [2, 1, ROWS], statistics_tiles.layout),
        gl.allocate_shared_memory(q_tiles.dtype, [2, KEYS, ROWS], _PLAIN),
        gl.allocate_shared_memory(
            gl.float32, [2, sums_tiles.block_shape[0], sums_tiles.block_shape[1]], sums_tiles.layout
        ),
        gl.allocate_shared_memory(gl.int64, [3, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout()),
    )
    for slot in gl.static_range(2):
        mbarrier.init(shared.filled.index(slot), count=1)
        mbarrier.init(shared.drained.index(slot), count=1)
    mbarrier.init(shared.filled.index(2), count=1)
    fence_async_shared()
    return shared


@gluon.jit
def release_queries(step: gl.tensor) -> None:
    barrier("arrive", _FIRST_USED_BARRIER + (step & 1), _WITH_ONE_WARP)


@gluon.jit
def hand_over(step: gl.tensor) -> None:
    """A consumer has written its square of ∂q."""
    fence_async_shared()
    barrier("arrive", _FIRST_STAGED_BARRIER + (step & 1), _WITH_ONE_WARP)


@gluon.jit
def produce(
    shared: Shared,
    job: Job,
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    g_tiles: tma.tensor_descriptor,
    statistics_tiles: tma.tensor_descriptor,
) -> None:
    mbarrier.expect(shared.filled.index(2), 2 * k_tiles.block_type.nbytes)
    load(
        k_tiles, coordinates(k_tiles, job.key_batch, job.key_head, job.key), shared.filled.index(2), shared.kv.index(0)
    )
    load(
        v_tiles, coordinates(v_tiles, job.key_batch, job.key_head, job.key), shared.filled.index(2), shared.kv.index(1)
    )
    step = 0
    for member in range(job.group):
        for tile in range(job.first_tile, job.end_tile):
            slot, number = step & 1, job.first_number + member * job.slots + tile
            head, query = job.key_head * job.group + member, job.first_query + tile * q_tiles.block_shape[-2]
            if step >= 2:
                barrier("sync", _FIRST_USED_BARRIER + slot, _WITH_ONE_WARP)
            filled = shared.filled.index(slot)
            mbarrier.expect(filled, 2 * (q_tiles.block_type.nbytes + statistics_tiles.block_type.nbytes))
            load(q_tiles, coordinates(q_tiles, job.batch, head, query), filled, shared.q.index(slot))
            load(g_tiles, coordinates(g_tiles, job.batch, head, query), filled, shared.g.index(slot))
            load(statistics_tiles, [2 * number, 0], filled, shared.lse.index(slot))
            load(statistics_tiles, [2 * number + 1, 0], filled, shared.delta.index(slot))
            step += 1
    # No barrier is left half full at exit.
    for last in range(gl.maximum(step - 2, 0), step):
        barrier("sync", _FIRST_USED_BARRIER + (last & 1), _WITH_ONE_WARP)


@gluon.jit
def add_in_turn(
    shared: Shared, job: Job, sums_tiles: tma.tensor_descriptor, turns_ptr: gl.tensor, SLOT: gl.constexpr
) -> None:
    """Waiting for a turn and for the sums to be written takes longer than a step, so each slot has a warp."""
    ROWS: gl.constexpr = shared.q.shape[-2]
    walk = job.end_tile - job.first_tile
    for step in range(SLOT, job.group * walk, 2):
        tile = job.first_tile + step % walk
        number = job.first_number + step // walk * job.slots + tile
        turn = (gl.minimum(job.first_query + tile * ROWS + ROWS - 1 + job.high, job.keys - 1) - job.key) // KEYS
        turn_ptr = (turns_ptr + number).to(gl.int64)
        barrier("sync", _FIRST_STAGED_BARRIER + SLOT, _WITH_ONE_WARP)
        if turn == 0:
            store(sums_tiles, [number * sums_tiles.block_shape[0], 0], shared.dq.index(SLOT))
        else:
            gl.inline_asm_elementwise(_AWAIT_TURN, "=&r,l,r", [turn_ptr, turn], gl.int32, is_pure=False, pack=1)
            add(sums_tiles, [number * sums_tiles.block_shape[0], 0], shared.dq.index(SLOT))
        tma.store_wait(0)
        mbarrier.arrive(shared.drained.index(SLOT))
        if not job.leading:
            gl.inline_asm_elementwise(_PASS_TURN, "=&r,l", [turn_ptr], gl.int32, is_pure=False, pack=1)
