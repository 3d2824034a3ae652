"""How the warp-specialised attention's tiles reach its consumers: a queue of jobs, a ring of slots, and the producer.

A job is 128 queries of one head, and all their keys or a part of them. Its key tiles are walked from the last, n, down
to its first, here 0, so the masked ones come first. Tiles of q, k and v have one shape and share one ring in shared
memory. They have 128 tokens, or for wide heads 64, and then q takes two. A tile of v is needed a step after its keys,
so the order in the ring is

    … | q, k[n], v[0] of the job before | k[n−1], v[n] | … | k[0], v[1] | the next q …

Every program starts with the v of a job that doesn't exist, and ends with the q and k of one. Their results are
dropped, and in return the pipeline needs no code to fill or drain it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kernelgate.kernels._attention_memory import coordinates
from kernelgate.kernels._attention_sequences import QUERIES, Sizes, Tokens, locate
from kernelgate.kernels._attention_ws_memory import CHANNELS, box_of, load, matrix, shape_like
from kernelgate.kernels._attention_ws_pages import RUN, Pages, load_runs, locate_long, run_ends

TILE = gl.constexpr(128)
WARPGROUP = gl.constexpr(128)
"""Threads."""
SLOTS = gl.constexpr(6)

# Consumers signal through hardware barriers 8 to 15, above those that Triton uses. Unlike arriving at an mbarrier,
# that doesn't make a warpgroup's four warps wait for each other.
_FIRST_SLOT_BARRIER = gl.constexpr(8)
FIRST_TURN_BARRIER = gl.constexpr(14)
_SLOT_THREADS = gl.constexpr(2 * WARPGROUP + 32)


class Problem(NamedTuple):
    """A packed sequence is the last tokens of a batch item (see `_attention_memory`), so all share one band."""

    sizes: Sizes
    heads: gl.tensor
    group: gl.tensor
    """Query heads for each key head."""
    low: gl.tensor | None
    high: gl.tensor
    """Query i sees key j when low ≤ j − i ≤ high."""
    jobs: gl.tensor
    parts: gl.tensor
    """Into how many the keys are split."""
    span: gl.tensor
    """The keys in a part."""
    queued: gl.tensor
    """Whether programs draw their jobs from a counter, and don't take them in turn."""


class Job(NamedTuple):
    exists: gl.tensor
    batch: gl.tensor
    head: gl.tensor
    query: gl.tensor
    first_key: gl.tensor
    last_key: gl.tensor
    """Where the last tile starts."""
    part: gl.tensor
    """In a packed batch, which is never split, whether the queries are padding."""


_FIELDS = gl.constexpr(len(Job._fields))


class Ring(NamedTuple):
    tiles: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    tickets: gl.shared_memory_descriptor
    """Beside a tile of q, its job's fields. Working them out from its number would take a quarter of a short job."""


@gluon.jit
def job_of(ticket: gl.tensor, problem: Problem, KEYS: gl.constexpr, PAGED: gl.constexpr) -> tuple[Job, Tokens]:
    """Returns the job and its sequence's keys. The longest jobs come first, so that all end together."""
    sizes, exists = problem.sizes, ticket < problem.jobs * problem.parts
    ticket = gl.where(exists, ticket, 0)
    if PAGED:
        own = locate_long(ticket, sizes, problem.heads, TILE)
    else:
        own = locate(ticket // problem.parts, sizes, problem.heads, QUERIES, TILE, DESCENDING=True)
    query = sizes.queries - own.queries.length + own.row
    if sizes.bounds_ptr is None:
        part = ticket % problem.parts
        first_key = part * problem.span
    else:
        part, first_key = own.padding.to(gl.int32), sizes.keys - own.keys.length
    if problem.low is not None:
        hidden = gl.maximum(query + problem.low - first_key, 0)
        first_key += hidden // RUN * RUN if PAGED else hidden
    end = gl.minimum(gl.minimum(query + TILE + problem.high, sizes.keys) - first_key, problem.span)
    # A job whose queries see nothing still takes one tile, which is masked.
    last_key = first_key + gl.where(exists, gl.maximum(end - 1, 0) // KEYS * KEYS, 0)
    return Job(exists, own.queries.item, own.head, query, first_key, last_key, part), own.keys


@gluon.jit
def barrier(ACTION: gl.constexpr, index: gl.tensor, THREADS: gl.constexpr) -> None:
    """`sync` waits until that many threads have come to a hardware barrier; `arrive` counts, but goes on."""
    operands = (gl.to_tensor(index), gl.to_tensor(THREADS))
    gl.inline_asm_elementwise("bar." + ACTION + " $1, $2;", "=r,r,n", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def allocate_ring(q_tiles: tma.tensor_descriptor) -> Ring:
    TOKENS: gl.constexpr = q_tiles.block_shape[-2]
    DIM: gl.constexpr = q_tiles.block_shape[-1]
    tiles = gl.allocate_shared_memory(
        q_tiles.dtype, shape_like(q_tiles.block_shape, TOKENS, DIM, SLOTS), q_tiles.layout
    )
    filled = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    tickets = gl.allocate_shared_memory(gl.int32, [SLOTS * _FIELDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    for slot in gl.static_range(SLOTS):
        mbarrier.init(filled.index(slot), count=1)
    fence_async_shared()
    return Ring(tiles, filled, tickets)


@gluon.jit
def _slot(position: gl.tensor) -> gl.tensor:
    return (position.to(gl.uint32) % SLOTS).to(gl.int32)


@gluon.jit
def await_tile(ring: Ring, position: gl.tensor) -> None:
    """Positions count tiles from the start of the program."""
    lap = (position.to(gl.uint32) // SLOTS).to(gl.int32)
    mbarrier.wait(ring.filled.index(_slot(position)), lap & 1)


@gluon.jit
def slot_at(ring: Ring, position: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.tiles.index(_slot(position))


@gluon.jit
def tile_at(ring: Ring, position: gl.tensor) -> gl.shared_memory_descriptor:
    return matrix(slot_at(ring, position))


@gluon.jit
def uniform(value: gl.tensor) -> gl.tensor:
    """The shuffle shows ptxas that a warp agrees, which keeps loop counters and addresses in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [value], gl.int32, False, 1)


@gluon.jit
def _word_at(ring: Ring, position: gl.tensor, WORD: gl.constexpr) -> gl.tensor:
    word = ring.tickets.index(_slot(position) * _FIELDS + WORD)
    return uniform(gl.max(word.load(gl.BlockedLayout([1], [32], [4], [0])), 0))


@gluon.jit
def job_at(ring: Ring, position: gl.tensor) -> Job:
    fields = ()
    for field in gl.static_range(_FIELDS):
        fields += (_word_at(ring, position, field),)  # type: ignore[assignment]
    return Job(fields[0] != 0, *fields[1:])  # type: ignore[call-arg, misc]


@gluon.jit
def release(position: gl.tensor) -> None:
    """Frees a slot, once a product that used its tile has ended.

    Having issued loads from it is not enough: arriving doesn't wait for them, and the next tile can overtake them.
    """
    barrier("arrive", _FIRST_SLOT_BARRIER + _slot(position), _SLOT_THREADS)


@gluon.jit
def _await_release(position: gl.tensor) -> None:
    if position >= SLOTS:
        barrier("sync", _FIRST_SLOT_BARRIER + _slot(position), _SLOT_THREADS)


@gluon.jit
def _put(
    ring: Ring,
    position: gl.tensor,
    tiles: tma.tensor_descriptor,
    batch: gl.tensor,
    head: gl.tensor,
    token: gl.tensor,
    job: Job | None = None,
) -> gl.tensor:
    slot = _slot(position)
    _await_release(position)
    if job is not None:
        for word in gl.static_range(_FIELDS):
            value = gl.full([1], job[word].to(gl.int32), gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
            ring.tickets.index(slot * _FIELDS + word).store(value)
    mbarrier.expect(ring.filled.index(slot), tiles.block_type.nbytes)
    load(tiles, coordinates(tiles, batch, head, token), ring.filled.index(slot), ring.tiles.index(slot))
    return position + 1


@gluon.jit
def _put_keys(
    ring: Ring,
    position: gl.tensor,
    tiles: tma.tensor_descriptor,
    keys: Tokens,
    head: gl.tensor,
    key: gl.tensor,
    problem: Problem,
    pages: Pages | None,
    STRIPS: gl.constexpr,
) -> gl.tensor:
    """Loads only the first so many strips of channels. A strip of zeros would take as long as a real one."""
    KEYS: gl.constexpr = ring.tiles.shape[-2]
    remaining, slot = problem.sizes.keys - key, _slot(position)
    if pages is not None:
        ends = run_ends(pages, keys, keys.length - remaining, KEYS)
    _await_release(position)
    filled = ring.filled.index(slot)
    mbarrier.expect(filled, 2 * KEYS * CHANNELS * STRIPS)
    if pages is None:
        for strip in gl.static_range(STRIPS):
            place = coordinates(tiles, keys.item, head, key, strip * CHANNELS)
            load(tiles, place, filled, box_of(ring.tiles, tiles, slot, strip, 0))
    else:
        load_runs(tiles, ends, remaining, head, filled, ring.tiles, slot, STRIPS)
    return position + 1


@gluon.jit
def produce(
    ring: Ring,
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    drawn_ptr: gl.tensor,
    problem: Problem,
    pages: Pages | None,
    K_STRIPS: gl.constexpr,
    V_STRIPS: gl.constexpr,
) -> None:
    """One warp hands out the jobs. Which program gets a job changes no bit of its result."""
    KEYS: gl.constexpr = q_tiles.block_shape[-2]
    ticket = gl.program_id(0)
    # The first tile of v lies past the last key, and is zero.
    position, keys, head, first_key, more = 0, Tokens(0, 0, 0, 0), 0, problem.sizes.keys, True
    while more:
        job, own_keys = job_of(ticket, problem, KEYS, pages is not None)
        more, own_head = job.exists, job.head // problem.group
        # A spare slot of a packed sequence has no queries.
        if (job.query < problem.sizes.queries) | ~job.exists:
            position = _put(ring, position, q_tiles, job.batch, job.head, job.query, job)
            if KEYS < TILE:
                position = _put(ring, position, q_tiles, job.batch, job.head, job.query + KEYS)
            position = _put_keys(ring, position, k_tiles, own_keys, own_head, job.last_key, problem, pages, K_STRIPS)
            position = _put_keys(ring, position, v_tiles, keys, head, first_key, problem, pages, V_STRIPS)
            keys, head, first_key = own_keys, own_head, job.first_key
            for key in range(job.last_key, first_key, -KEYS):
                position = _put_keys(ring, position, k_tiles, keys, head, key - KEYS, problem, pages, K_STRIPS)
                position = _put_keys(ring, position, v_tiles, keys, head, key, problem, pages, V_STRIPS)
        if problem.queued:
            ticket = gl.atomic_add(drawn_ptr, 1, sem="relaxed")
        ticket += gl.num_programs(0)
    # No barrier is left half full at exit.
    for ahead in range(SLOTS):
        _await_release(position + ahead)
