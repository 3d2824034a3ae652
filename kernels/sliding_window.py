"""Attention in which query i sees keys i − left … i + right.

    q, out [B,N,Hq,D]    k, v [B,N,Hk,D]

    out_i = Σ_j softmax_j(scale q_i·k_j) v_j        Query head h uses key head ⌊h / (Hq/Hk)⌋.

A narrow window is bound by memory. All the keys of a tile of queries then fit in one tile, so the kernel here needs
neither a loop nor a running maximum. Wider windows, and the backward pass, use the banded kernels of `attention`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels import attention_forward
from kernelgate.kernels._helpers import aligned, on_device_of, resolve_scale
from kernelgate.kernels.attention_backward import register_backward
from kernelgate.kernels.attention_memory import Tiles, load_tile, store_tile, tiles_of
from kernelgate.kernels.attention_tiles import (
    blank_outputs,
    check_qkv,
    empty_outputs,
    grid_over,
    mask_band,
    positive_scale,
    store_lse,
)

_ROWS = 64
_COLUMNS = 128
_LONGEST = 2**31 - 1


@triton.jit(do_not_specialize=["length", "heads", "group", "left", "right"])
def _attend_nearby(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    out_tiles: "Tiles",
    lse_ptr: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    log2_scale: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    # Heads vary fastest, as they do in memory.
    head = tl.program_id(0) % heads
    tiles = tl.cdiv(length, ROWS)
    batch = tl.program_id(0) // heads // tiles
    query = tl.program_id(0) // heads % tiles * ROWS
    key = tl.maximum(query - left, 0)
    q = load_tile(q_tiles, batch, query, head)
    k = load_tile(k_tiles, batch, key, head // group)
    v = load_tile(v_tiles, batch, key, head // group)

    scores = mask_band(tl.dot(q, k.T), query, key, -left, right, length, float("-inf"))
    peak = tl.max(scores, 1) * log2_scale
    p = tl.exp2(scores * log2_scale - peak[:, None])
    total = tl.sum(p, 1)
    store_tile(out_tiles, batch, query, head, tl.dot(p.to(v.dtype), v) * (1 / total)[:, None])
    store_lse(lse_ptr, batch * heads + head, query, length, peak, total)


def _forward_nearby(q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float) -> tuple[Tensor, Tensor]:
    _, length, heads, _ = q.shape
    q, log2_scale = positive_scale(q, scale)
    out, lse = empty_outputs(q)
    _attend_nearby[grid_over(q, _ROWS)](
        *(tiles_of(q, _ROWS), tiles_of(k, _COLUMNS), tiles_of(v, _COLUMNS), tiles_of(out, _ROWS), lse),
        *(length, heads, heads // k.shape[2], left, right, log2_scale),
        ROWS=_ROWS,
    )
    return out, lse


@torch.library.custom_op("kernelgate::sliding_window", mutates_args=())
def _sliding_window(q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float) -> tuple[Tensor, Tensor]:
    if not q.numel():
        return blank_outputs(q)
    nearby = _ROWS + left + right <= _COLUMNS and q.shape[3] <= 128 and q.dtype != torch.float32
    forward = _forward_nearby if nearby else attention_forward.forward
    with on_device_of(q):
        return forward(aligned(q), aligned(k), aligned(v), left, right, scale)


_sliding_window.register_fake(lambda q, *_: empty_outputs(q))
register_backward(_sliding_window, lambda left, right, scale: (left, right, scale))


def _sides(window: int | tuple[int, int]) -> tuple[int, int]:
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or any(isinstance(side, bool) or not isinstance(side, int) for side in sides):
        raise TypeError(f"window must be an integer or a pair of integers, not {window!r}")
    left, right = sides
    if left < 0 or right < 0:
        raise ValueError(f"window must not be negative, but is {window}")
    # An operator's integers have 64 bits, and Python's have no limit.
    return min(left, _LONGEST), min(right, _LONGEST)


def sliding_window(
    q: Tensor, k: Tensor, v: Tensor, window: int | tuple[int, int] = 17, *, scale: float | None = None
) -> Tensor:
    """`window` is (left, right), or one number for both sides. `scale` defaults to D^−½."""
    check_qkv(q, k, v)
    if k.shape[1] != q.shape[1]:
        raise ValueError(f"k has {k.shape[1]} tokens, but q has {q.shape[1]}")
    return _sliding_window(q, k, v, *_sides(window), resolve_scale(scale, q.shape[3]))[0]
