"""The forward pass of a narrow sliding window, which is bound by memory.

All the keys of a tile of queries fit on chip together, so the softmax needs no running maximum. They come in two
tiles, a front and a back one, because tiles are powers of two and 64 + 32 keys cost a quarter less than 128. Programs
are persistent, so that the next tiles load while this one is computed. Results go out through pointers, since a
descriptor can't leave out a tile's last rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, Tiles, addresses, load_tile, strided, tiler
from kernelgate.kernels._attention_softmax import lse_of, see_at_once
from kernelgate.kernels._attention_tiles import in_band, positive_scale, store_lse
from kernelgate.kernels._helpers import choose, gpu_of
from kernelgate.kernels._plans import launch

_ROWS = 64


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, query: tl.tensor, key: tl.tensor, left: tl.tensor, right: tl.tensor, length: tl.tensor
) -> tl.tensor:
    scores = tl.dot(q, k.T)
    return tl.where(in_band(scores, query, key, -left, right, length), scores, float("-inf"))


@triton.jit(do_not_specialize=["items", "length", "heads", "group", "left", "right", "step", "keep_lse"])
def sliding_window_narrow_fwd_kernel(
    q_tiles: "Tiles",
    k_front_tiles: "Tiles",
    k_back_tiles: "Tiles",
    v_front_tiles: "Tiles",
    v_back_tiles: "Tiles",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    items: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    step: tl.tensor,
    keep_lse: tl.tensor,
    log2_scale: tl.tensor,
) -> None:
    """An item is `step` queries of one head. Heads vary fastest, as they do in memory."""
    tiles = tl.cdiv(length, step)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        head = item % heads
        batch = item // heads // tiles
        query = item // heads % tiles * step
        end = tl.minimum(query + step, length)
        key_head = head // group
        front = tl.maximum(query - left, 0)
        back = front + out_tiles.tokens
        q = load_tile(q_tiles, batch, query, head)
        k_front = load_tile(k_front_tiles, batch, front, key_head)
        v_front = load_tile(v_front_tiles, batch, front, key_head)
        k_back = load_tile(k_back_tiles, batch, back, key_head)
        v_back = load_tile(v_back_tiles, batch, back, key_head)

        scores_front = _scores(q, k_front, query, front, left, right, length)
        scores_back = _scores(q, k_back, query, back, left, right, length)
        peak, total, weighted = see_at_once((scores_front, scores_back), (v_front, v_back), log2_scale)

        pointers, inside = addresses(out_tiles, batch, query, head, end)
        tl.store(pointers, weighted * (1 / total)[:, None], inside, eviction_policy="evict_first")
        if keep_lse:
            store_lse(lse_ptr + (batch * heads + head).to(tl.int64) * length, query, end, lse_of(peak, total))


def fits(q: Tensor, left: int, right: int) -> bool:
    return left + right <= _ROWS and q.shape[3] <= 128 and q.dtype != torch.float32


def forward(
    q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float, keep_lse: bool
) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that `fits` accepts and that aren't empty. lse is empty without `keep_lse`."""
    batch, length, heads, dim = q.shape
    gpu, tiles_of, reach = gpu_of(q), tiler(q), left + right
    # Three stages of wide heads need Hopper's shared memory.
    back, stages = choose(((64, 2) if reach > 40 else (32, 3 if dim <= 64 or gpu.capability == 90 else 2),))
    # Leaving a few rows idle costs less than a wider tile of keys.
    step = min(_ROWS, _ROWS + back - reach)
    items = batch * heads * -(-length // step)
    q, log2_scale = positive_scale(q, scale)
    out = q.new_empty(batch, length, heads, dim)
    lse = q.new_empty(batch, heads, length, dtype=torch.float32) if keep_lse else q.new_empty(0, dtype=torch.float32)
    launch(sliding_window_narrow_fwd_kernel, (min(items, gpu.multiprocessors * (2 if dim <= 64 else 1)),))(
        *(tiles_of(q, _ROWS), tiles_of(k, _ROWS), tiles_of(k, back), tiles_of(v, _ROWS), tiles_of(v, back)),
        *(strided(out, _ROWS), lse, items, length, heads, heads // k.shape[2], left, right, step),
        *(1 if keep_lse else 0, log2_scale),
        num_stages=stages,
    )
    return out, lse
