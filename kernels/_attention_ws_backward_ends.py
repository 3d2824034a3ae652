"""The kernels before and after Hopper's backward pass. Each program takes one tile of queries of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, load_tile, store_tile, strided
from kernelgate.kernels._attention_sequences import QUERIES, Sizes, band_shift, batches_of, grid_over, locate, slots_of
from kernelgate.kernels._attention_softmax import LOG2_E
from kernelgate.kernels._plans import launch

SUMS_SHAPE = torch.Size([32, 256])
"""A tile of ∂q in the float32 buffer: two squares of 64, each in the order in which a warpgroup's threads hold it."""


@triton.jit
def _locate(sizes: Sizes, heads: tl.tensor, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns this program's tile, and its number in the buffers."""
    own = locate(tl.program_id(0), sizes, heads, QUERIES, ROWS, DESCENDING=False)
    first_slot, slots = slots_of(sizes, own.sequence, own.queries.start, own.queries.length, ROWS)
    return own, (first_slot * heads + own.head * slots + own.row // ROWS).to(tl.int64)


@triton.jit(do_not_specialize=["batches", "queries", "heads"])
def attention_bwd_prepare_kernel(
    g_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    bounds_ptr: tl.tensor | None,
    batches: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Past the last query, an infinite lse makes p zero."""
    ROWS: tl.constexpr = g_tiles.tokens
    # Heads vary fastest, as they do in memory.
    sizes = Sizes(batches, queries, queries, heads, bounds_ptr)
    own, number = _locate(sizes, heads, ROWS)
    row = tl.arange(0, ROWS)
    lse_ptr += (own.queries.batch * heads + own.head).to(tl.int64) * queries + own.queries.start + own.row
    lse = tl.load(lse_ptr + row, row < own.queries.length - own.row, float("inf"))
    g = load_tile(g_tiles, own.queries, own.row, own.head)
    out = load_tile(out_tiles, own.queries, own.row, own.head)
    tl.store(statistics_ptr + 2 * number * ROWS + row, lse * LOG2_E)
    tl.store(statistics_ptr + (2 * number + 1) * ROWS + row, tl.sum(g.to(tl.float32) * out, 1) * scale)
    tl.store(turns_ptr + 1 + number, 0)
    tl.store(turns_ptr, 0, number == 0)


@triton.jit(do_not_specialize=["batches", "queries", "keys", "heads", "high"])
def attention_bwd_finish_kernel(
    sums_ptr: tl.tensor,
    dq_tiles: "Strided",
    bounds_ptr: tl.tensor | None,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    high: tl.tensor,
) -> None:
    """No program has written a tile whose queries see nothing."""
    ROWS: tl.constexpr = dq_tiles.tokens
    sizes = Sizes(batches, queries, keys, heads, bounds_ptr)
    own, number = _locate(sizes, heads, ROWS)
    written = (
        (own.row < own.queries.length) & (own.keys.length > 0) & (own.row + ROWS + high + band_shift(sizes, own) > 0)
    )
    sums = tl.load(sums_ptr + number * 8192 + tl.arange(0, 8192), written, 0.0)
    # [square, 8 columns, 16 rows, row, 2 columns, 8 rows, column]
    sums = sums.to(dq_tiles.base.dtype.element_ty).reshape(2, 8, 4, 8, 4, 2, 2)
    if ROWS == 64:
        tile = sums.permute(2, 5, 3, 0, 1, 4, 6).reshape(64, 128)
    else:
        tile = sums.permute(0, 2, 5, 3, 1, 4, 6).reshape(128, 64)
    store_tile(dq_tiles, own.queries, own.row, own.head, tile)


def prepare(
    g: Tensor, out: Tensor, lse: Tensor, scale: float, rows: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns each tile's rows of base-2 lse and of scale·δ, and counters at zero.

    The first counts the jobs that were drawn, and the others the programs that have added to each tile.
    """
    (tiles,) = grid = grid_over(g, rows, bounds)
    statistics, turns = lse.new_empty(2 * tiles, rows), lse.new_empty(1 + tiles, dtype=torch.int32)
    sizes = batches_of(g, bounds), g.shape[1], g.shape[2]
    launch(attention_bwd_prepare_kernel, grid)(
        strided(g, rows), strided(out, rows), lse, statistics, turns, bounds, *sizes, scale
    )
    return statistics, turns


def finish(sums: Tensor, dq: Tensor, keys: int, high: int, rows: int, bounds: Tensor | None = None) -> None:
    """Rounds the float32 sums into ∂q."""
    tiles = strided(dq, rows)._replace(padded_dim=tl.constexpr(SUMS_SHAPE.numel() // rows))
    sizes = batches_of(dq, bounds), dq.shape[1], keys, dq.shape[2]
    launch(attention_bwd_finish_kernel, grid_over(dq, rows, bounds))(sums, tiles, bounds, *sizes, high)
