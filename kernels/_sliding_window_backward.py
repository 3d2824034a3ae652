"""The backward pass of a narrow sliding window in one kernel, by the formulas of `_attention_backward`.

It is bound by memory. A program holds one square of scores, with all the queries that see its own keys and all the keys
that its own queries see. So each tensor is read once, but for the margins, and each gradient has one owner.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, Tiles, addresses, load_tile, strided, tiler
from kernelgate.kernels._attention_sequences import grid_over
from kernelgate.kernels._attention_tiles import in_band
from kernelgate.kernels._helpers import LOG2_E, choose, gpu_of, persistent_programs
from kernelgate.kernels._plans import launch

_LOG2_E = tl.constexpr(LOG2_E)
_MOST_REACH = 64
_SHORT_REACH = 40


@triton.jit
def _store_own(
    tiles: "Strided",
    batch: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    own: tl.tensor,
    end: tl.tensor,
    tile: tl.tensor,
) -> None:
    pointers, inside = addresses(tiles, batch, token, head, end)
    tl.store(pointers, tile, inside & (tl.arange(0, tiles.tokens)[:, None] >= own - token))


@triton.jit(do_not_specialize=["items", "length", "heads", "left", "right", "step"])
def sliding_window_narrow_bwd_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    g_tiles: "Tiles",
    out_tiles: "Tiles",
    dq_tiles: "Strided",
    dk_tiles: "Strided",
    dv_tiles: "Strided",
    lse_ptr: tl.tensor,
    items: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    step: tl.tensor,
    scale: tl.tensor,
    STAGES: tl.constexpr,
) -> None:
    """An item is `step` tokens of one head. Heads vary fastest, as they do in memory."""
    tiles = tl.cdiv(length, step)
    for item in tl.range(tl.program_id(0), items, tl.num_programs(0), num_stages=STAGES):
        head = item % heads
        batch = item // heads // tiles
        own = item // heads % tiles * step
        end = tl.minimum(own + step, length)
        query, key = tl.maximum(own - right, 0), tl.maximum(own - left, 0)
        q = load_tile(q_tiles, batch, query, head)
        k = load_tile(k_tiles, batch, key, head)
        v = load_tile(v_tiles, batch, key, head)
        g = load_tile(g_tiles, batch, query, head)
        delta = tl.sum(g.to(tl.float32) * load_tile(out_tiles, batch, query, head), 1) * scale
        rows = query + tl.arange(0, dq_tiles.tokens)
        lse = tl.load(lse_ptr + (batch * heads + head).to(tl.int64) * length + rows, rows < length, 0.0)

        p = tl.exp2(tl.dot(q, k.T) * (scale * _LOG2_E) - lse[:, None] * _LOG2_E)
        p = tl.where(in_band(p, query, key, -left, right, length), p, 0.0)
        ds = (p * (tl.dot(g, v.T) * scale - delta[:, None])).to(q.dtype)
        _store_own(dv_tiles, batch, key, head, own, end, tl.dot(p.to(q.dtype).T, g))
        _store_own(dq_tiles, batch, query, head, own, end, tl.dot(ds, k))
        _store_own(dk_tiles, batch, key, head, own, end, tl.dot(ds.T, q))


def fits(q: Tensor, k: Tensor, left: int, right: int) -> bool:
    return (
        left + right <= _MOST_REACH
        and q.shape[2] == k.shape[2]
        and q.shape[3] <= 64
        and q.dtype != torch.float32
        and gpu_of(q).capability == 90
    )


def fill_gradients(
    inputs: tuple[Tensor, ...], lse: Tensor, gradients: tuple[Tensor, ...], left: int, right: int, scale: float
) -> None:
    """`inputs` are aligned q, k, v, g and out that `fits` accepts and that aren't empty. lse is contiguous."""
    q = inputs[0]
    # Small squares have wider margins for their size, but leave room to load ahead, and for a second program.
    side, stages, residents = choose([(64, 3, 2) if left + right <= _SHORT_REACH else (128, 2, 1)])
    step = side - left - right
    (items,) = grid_over(q, step)
    tiles_of = tiler(q)
    launch(sliding_window_narrow_bwd_kernel, (persistent_programs(q, items, residents),))(
        *(tiles_of(tensor, side) for tensor in inputs),
        *(strided(tensor, side) for tensor in gradients),
        *(lse, items, q.shape[1], q.shape[2], left, right, step, scale),
        num_warps=side // 16,
        STAGES=stages,
    )
