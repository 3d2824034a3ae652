"""How the warp-specialised attention finds and loads the long sequences of a paged batch.

A tile of keys is loaded in runs of 16 slots, each of which lies within one page. A run is the last tokens of an item of
an `overlapping` descriptor, so the hardware fills the slots past a sequence's end with zeros, whatever they hold.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_memory import coordinates
from kernelgate.kernels._attention_ragged_plan import LONG, find
from kernelgate.kernels._attention_sequences import Sizes, Tile, Tokens, order
from kernelgate.kernels._attention_ws_memory import CHANNELS, box_of, load

RUN = gl.constexpr(16)


class Pages(NamedTuple):
    table_ptr: gl.tensor
    row_stride: gl.tensor
    pool: gl.tensor
    """The number of pages."""
    slots: gl.tensor
    page_stride: gl.tensor
    """In units of the stride between slots."""


@gluon.jit
def locate_long(ticket: gl.tensor, sizes: Sizes, heads: gl.tensor, ROWS: gl.constexpr) -> Tile:
    """As `locate`, where `sizes` holds a ragged plan. The keys' batch is their row of the table."""
    own, item = find(sizes.bounds_ptr, sizes.batches, ticket, LONG)
    head, slot = order(item, gl.maximum((own.queries + ROWS - 1) // ROWS, 1), heads, sizes.interleaved, DESCENDING=True)
    queries = Tokens(0, own.first_query, own.queries, own.first_query + own.queries)
    return Tile(head, slot * ROWS, 0, queries, Tokens(own.first_key, 0, own.keys, 0), own.first_part < 0)


@gluon.jit
def run_ends(pages: Pages, keys: Tokens, key: gl.tensor, KEYS: gl.constexpr) -> gl.tensor:
    """Returns the token of the pool at which a run ends. Lane r of the warp gets that of run r."""
    lane = gl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], gl.int32, is_pure=False, pack=1)
    key += lane * RUN
    entry_ptr = pages.table_ptr + keys.batch.to(gl.int64) * pages.row_stride + key // pages.slots
    page = gl.minimum(gl.maximum(gl.load(entry_ptr, (lane < KEYS // RUN) & (key < keys.length), 0), 0), pages.pool - 1)
    return page * pages.page_stride + key % pages.slots + gl.minimum(gl.maximum(keys.length - key, 0), RUN)


@gluon.jit
def load_runs(
    tiles: tma.tensor_descriptor,
    ends: gl.tensor,
    remaining: gl.tensor,
    head: gl.tensor,
    filled: gl.shared_memory_descriptor,
    slots: gl.shared_memory_descriptor,
    slot: gl.tensor,
    STRIPS: gl.constexpr,
) -> None:
    """Loads a tile into one of the `slots`. From its first key on, the sequence has `remaining` keys."""
    for run in gl.static_range(slots.shape[-2] // RUN):
        operands = ends, gl.to_tensor(run)
        end = gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,n", operands, gl.int32, False, 1)
        skipped = gl.minimum(gl.maximum((run + 1) * RUN - remaining, 0), RUN)
        for strip in gl.static_range(STRIPS):
            place = coordinates(tiles, end, head, skipped, strip * CHANNELS)
            load(tiles, place, filled, box_of(slots, tiles, slot, strip, run))
