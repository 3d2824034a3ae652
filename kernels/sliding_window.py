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
from kernelgate.kernels._helpers import aligned, choose, on_device_of, resolve_scale
from kernelgate.kernels.attention_backward import register_backward
from kernelgate.kernels.attention_memory import Strided, addresses, strided
from kernelgate.kernels.attention_tiles import (
    Tiling,
    blank_outputs,
    check_qkv,
    empty_outputs,
    grid_over,
    in_band,
    positive_scale,
    store_lse,
)

_LONGEST = 2**31 - 1


@triton.jit(do_not_specialize=["length", "heads", "group", "left", "right", "step"])
def _attend_nearby(
    q_tiles: "Strided",
    k_tiles: "Strided",
    v_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    step: tl.tensor,
    log2_scale: tl.tensor,
) -> None:
    """A program owns `step` queries of one head. Heads vary fastest, as they do in memory."""
    head = tl.program_id(0) % heads
    tiles = tl.cdiv(length, step)
    batch = tl.program_id(0) // heads // tiles
    query = tl.program_id(0) // heads % tiles * step
    end = tl.minimum(query + step, length)
    key = tl.maximum(query - left, 0)
    keys_end = tl.minimum(end + right, length)
    q = _stream(q_tiles, batch, query, head, end)
    k = _stream(k_tiles, batch, key, head // group, keys_end)
    v = _stream(v_tiles, batch, key, head // group, keys_end)

    scores = tl.dot(q, k.T)
    scores = tl.where(in_band(scores, query, key, -left, right, length), scores, float("-inf"))
    peak = tl.max(scores, 1) * log2_scale
    p = tl.exp2(scores * log2_scale - peak[:, None])
    total = tl.sum(p, 1)
    pointers, inside = addresses(out_tiles, batch, query, head, end)
    tl.store(pointers, tl.dot(p.to(v.dtype), v) * (1 / total)[:, None], inside)
    store_lse(lse_ptr + (batch * heads + head).to(tl.int64) * length, query, end, peak, total)


@triton.jit
def _stream(tiles: "Strided", batch: tl.tensor, token: tl.tensor, head: tl.tensor, end: tl.tensor) -> tl.tensor:
    pointers, inside = addresses(tiles, batch, token, head, end)
    return tl.load(pointers, inside, 0.0)


def _forward(q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float) -> tuple[Tensor, Tensor]:
    _, length, heads, dim = q.shape
    if left + right > 64 or dim > 128 or q.dtype == torch.float32:
        return attention_forward.forward(q, k, v, left, right, scale)

    rows, columns, warps, _ = choose([Tiling(32, 64, 2, 1) if left + right <= 40 else Tiling(64, 128, 4, 1)])
    # Leaving a few rows idle costs less than a tile of keys twice as wide.
    step = min(rows, columns - left - right)
    q, log2_scale = positive_scale(q, scale)
    out, lse = empty_outputs(q)
    _attend_nearby[grid_over(q, step)](
        *(strided(q, rows), strided(k, columns), strided(v, columns), strided(out, rows), lse),
        *(length, heads, heads // k.shape[2], left, right, step, log2_scale),
        num_warps=warps,
    )
    return out, lse


@torch.library.custom_op("kernelgate::sliding_window", mutates_args=())
def _sliding_window(q: Tensor, k: Tensor, v: Tensor, left: int, right: int, scale: float) -> tuple[Tensor, Tensor]:
    if not q.numel():
        return blank_outputs(q)
    with on_device_of(q):
        return _forward(aligned(q), aligned(k), aligned(v), left, right, scale)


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
