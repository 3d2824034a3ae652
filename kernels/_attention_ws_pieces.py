"""The head dimension of the warp-specialised attention, in pieces.

A product's sizes are powers of two, so 96 channels are computed as 64 and 32. DIMS is such a tuple of one or two
widths, and q and the weighted sums are tuples with a tile for each.
"""

import functools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from kernelgate.kernels import _attention_ws_softmax as softmax


@functools.cache
def dims_for(dim: int) -> tuple[int, ...]:
    return next(dims for dims in [(64,), (64, 32), (128,), (128, 64), (128, 128)] if sum(dims) >= dim)


@gluon.jit
def columns_of(tile: gl.shared_memory_descriptor, DIMS: gl.constexpr, PIECE: gl.constexpr) -> gl.base_value:
    return tile.slice(DIMS[0] * PIECE, DIMS[PIECE], dim=1) if DIMS[PIECE] < tile.shape[1] else tile


@gluon.jit
def zeros(DIMS: gl.constexpr) -> gl.tuple:
    pieces = ()
    for piece in gl.static_range(len(DIMS)):
        pieces += (softmax.zeros(DIMS[piece]),)  # type: ignore[assignment]
    return pieces


@gluon.jit
def scale_rows(pieces: gl.tuple, factors: gl.tensor) -> gl.tuple:
    scaled = ()
    for piece in gl.static_range(len(pieces)):
        scaled += (softmax.scale_rows(pieces[piece], factors),)  # type: ignore[assignment]
    return scaled


@gluon.jit
def start_scores(q: gl.tuple, k: gl.shared_memory_descriptor, DIMS: gl.constexpr) -> gl.base_value:
    scores = softmax.start_scores(q[0], columns_of(k, DIMS, 0))
    if len(DIMS) == 2:
        scores = softmax.start_scores(q[1], columns_of(k, DIMS, 1), scores)
    return scores


@gluon.jit
def start_weighted(packed: gl.tensor, v: gl.shared_memory_descriptor, pieces: gl.tuple, DIMS: gl.constexpr) -> gl.tuple:
    started = ()
    for piece in gl.static_range(len(pieces)):
        started += (softmax.start_weighted(packed, columns_of(v, DIMS, piece), pieces[piece]),)  # type: ignore[assignment]
    return started


@gluon.jit
def await_weighted(started: gl.tuple) -> gl.tuple:
    ended = warpgroup_mma_wait(0, deps=started)
    return (ended,) if len(started) == 1 else (ended[0], ended[1])
