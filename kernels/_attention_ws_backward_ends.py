"""The kernels before and after Hopper's backward pass. Each program takes one tile of queries of one head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, load_tile, store_tile, strided
from kernelgate.kernels._attention_tiles import grid_over
from kernelgate.kernels._helpers import LOG2_E
from kernelgate.kernels._plans import launch

SUMS_SHAPE = torch.Size([32, 256])
"""A tile of ∂q in the float32 buffer: two squares of 64, each in the order in which a warpgroup's threads hold it."""

_LOG2_E = tl.constexpr(LOG2_E)


@triton.jit
def _locate(queries: tl.tensor, heads: tl.tensor, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Batch, head, first query, and the tile's number in the buffers. Heads vary fastest, as they do in memory."""
    tiles = tl.cdiv(queries, ROWS)
    batch, tile, head = tl.program_id(0) // heads // tiles, tl.program_id(0) // heads % tiles, tl.program_id(0) % heads
    return batch, head, tile * ROWS, ((batch * heads + head) * tiles + tile).to(tl.int64)


@triton.jit(do_not_specialize=["queries", "heads"])
def attention_bwd_prepare_kernel(
    g_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    turns_ptr: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
) -> None:
    """Past the last query, an infinite lse makes p zero."""
    ROWS: tl.constexpr = g_tiles.tokens
    batch, head, query, number = _locate(queries, heads, ROWS)
    row = tl.arange(0, ROWS)
    lse_ptr += (batch * heads + head).to(tl.int64) * queries + query
    delta = tl.sum(load_tile(g_tiles, batch, query, head).to(tl.float32) * load_tile(out_tiles, batch, query, head), 1)
    tl.store(
        statistics_ptr + 2 * number * ROWS + row, tl.load(lse_ptr + row, row < queries - query, float("inf")) * _LOG2_E
    )
    tl.store(statistics_ptr + (2 * number + 1) * ROWS + row, delta * scale)
    tl.store(turns_ptr + 1 + number, 0)
    tl.store(turns_ptr, 0, number == 0)


@triton.jit(do_not_specialize=["queries", "heads", "reach"])
def attention_bwd_finish_kernel(
    sums_ptr: tl.tensor, dq_tiles: "Strided", queries: tl.tensor, heads: tl.tensor, reach: tl.tensor
) -> None:
    """No program has written a tile whose queries see nothing."""
    ROWS: tl.constexpr = dq_tiles.tokens
    batch, head, query, number = _locate(queries, heads, ROWS)
    sums = tl.load(sums_ptr + number * 8192 + tl.arange(0, 8192), query + ROWS + reach > 0, 0.0)
    # [square, 8 columns, 16 rows, row, 2 columns, 8 rows, column]
    sums = sums.to(dq_tiles.base.dtype.element_ty).reshape(2, 8, 4, 8, 4, 2, 2)
    if ROWS == 64:
        tile = sums.permute(2, 5, 3, 0, 1, 4, 6).reshape(64, 128)
    else:
        tile = sums.permute(0, 2, 5, 3, 1, 4, 6).reshape(128, 64)
    store_tile(dq_tiles, batch, query, head, tile)


def prepare(g: Tensor, out: Tensor, lse: Tensor, scale: float, rows: int) -> tuple[Tensor, Tensor]:
    """Returns each tile's rows of base-2 lse and of scale·δ, and counters at zero.

    The first counts the jobs that were drawn, and the others the programs that have added to each tile.
    """
    (tiles,) = grid = grid_over(g, rows)
    statistics, turns = lse.new_empty(2 * tiles, rows), lse.new_empty(1 + tiles, dtype=torch.int32)
    launch(attention_bwd_prepare_kernel, grid)(
        strided(g, rows), strided(out, rows), lse, statistics, turns, g.shape[1], g.shape[2], scale
    )
    return statistics, turns


def finish(sums: Tensor, dq: Tensor, reach: int, rows: int) -> None:
    tiles = strided(dq, rows)._replace(padded_dim=tl.constexpr(SUMS_SHAPE.numel() // rows))
    launch(attention_bwd_finish_kernel, grid_over(dq, rows))(sums, tiles, dq.shape[1], dq.shape[2], reach)
