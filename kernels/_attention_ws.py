"""The `triton_ws` back end of attention: a persistent, warp-specialised forward pass for Hopper, in Gluon.

One warp feeds tiles to two warpgroups that compute. With λ = scale·log₂e, each query keeps a reference logit m and

    l = Σ 2^(λ q·k − m)        a = Σ 2^(λ q·k − m) v        out = a / l        lse = (m + log₂ l) ln 2

This holds for any m, which only has to keep the weights in range. So m is the greatest logit of the first key tile,
and moves only when a later tile's weights come near overflow: they are then computed again, from that tile's maximum.
Other tiles need no maximum and no rescaling.
"""

import functools

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_memory import descriptor, overlapping
from kernelgate.kernels._attention_parts import empty_parts, join, split_keys, worth_splitting
from kernelgate.kernels._attention_ragged_plan import LONG, long_programs_of, queue_of, start_next_kernel
from kernelgate.kernels._attention_sequences import Sizes, batches_of, grid_over
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._attention_ws_consumer import consume
from kernelgate.kernels._attention_ws_memory import CHANNELS, SWIZZLE, shape_like, swizzled_dim
from kernelgate.kernels._attention_ws_pages import RUN, Pages
from kernelgate.kernels._attention_ws_pieces import dims_for
from kernelgate.kernels._attention_ws_ring import TILE, Problem, allocate_ring, produce
from kernelgate.kernels._attention_ws_softmax import ROWS, Scoring
from kernelgate.kernels._helpers import LOG2_E, choose, gpu_of, is_aligned
from kernelgate.kernels._plans import launch

_CACHED_BYTES = 8 * 2**20
# The mean over the three warpgroups, which share it out once they have split.
_REGISTERS = 168
_TILE, _ROWS = TILE.value, ROWS.value
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)


@gluon.jit(
    do_not_specialize=[*Sizes._fields[:4], *Problem._fields[1:], "octets", *Pages._fields[1:]],
    do_not_specialize_on_alignment=["sinks_ptr", "table_ptr"],
)
def attention_ws_fwd_kernel(
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    out_tiles: tma.tensor_descriptor,
    lse_ptr: gl.tensor,
    drawn_ptr: gl.tensor,
    batches: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    interleaved: gl.tensor,
    bounds_ptr: gl.tensor | None,
    heads: gl.tensor,
    group: gl.tensor,
    low: gl.tensor | None,
    high: gl.tensor,
    jobs: gl.tensor,
    parts: gl.tensor,
    span: gl.tensor,
    queued: gl.tensor,
    factor: gl.tensor,
    inner: gl.tensor | None,
    sinks_ptr: gl.tensor | None,
    parts_ptr: gl.tensor | None,
    octets: gl.tensor,
    table_ptr: gl.tensor | None,
    row_stride: gl.int64,
    pool: gl.tensor,
    slots: gl.tensor,
    page_stride: gl.tensor,
    BACK: gl.constexpr,
    V_PIECES: gl.constexpr,
) -> None:
    sizes, scoring = Sizes(batches, queries, keys, interleaved, bounds_ptr), Scoring(factor, inner, sinks_ptr)
    if table_ptr is None:
        pages: gl.constexpr = None
    else:
        # The kernel of the short sequences takes each multiprocessor over as this one leaves it.
        start_next_kernel()
        pages = Pages(table_ptr, row_stride, pool, slots, page_stride)
        jobs, drawn_ptr = queue_of(bounds_ptr, batches, LONG)
        queued = (gl.program_id(0) < long_programs_of(bounds_ptr, batches)).to(gl.int32)
        jobs *= queued
    problem = Problem(sizes, heads, group, low, high, jobs, parts, span, queued)
    ring = allocate_ring(q_tiles)
    STAGED: gl.constexpr = out_tiles.block_shape[-1] if q_tiles.block_shape[-2] == TILE else BACK
    upper = gl.allocate_shared_memory(
        out_tiles.dtype, shape_like(out_tiles.block_shape, ROWS, STAGED), out_tiles.layout
    )
    lower = gl.allocate_shared_memory(
        out_tiles.dtype, shape_like(out_tiles.block_shape, ROWS, STAGED), out_tiles.layout
    )
    FRONT: gl.constexpr = q_tiles.block_shape[-1] // (2 if BACK else 1) // CHANNELS
    K_STRIPS: gl.constexpr = FRONT + (BACK + CHANNELS - 1) // CHANNELS
    V_STRIPS: gl.constexpr = FRONT if V_PIECES == 1 else K_STRIPS
    dim = 8 * octets
    gl.warp_specialize(
        [
            (consume, (ring, out_tiles, upper, lse_ptr, scoring, problem, _UPPER, BACK, V_PIECES, parts_ptr, dim)),
            (consume, (ring, out_tiles, lower, lse_ptr, scoring, problem, _LOWER, BACK, V_PIECES, parts_ptr, dim)),
            (produce, (ring, q_tiles, k_tiles, v_tiles, drawn_ptr, problem, pages, K_STRIPS, V_STRIPS)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


@functools.cache
def _tiling(dim: int, v_dim: int) -> tuple[int, int, int, int]:
    """Returns the keys in a tile and its width, and the values of BACK and V_PIECES."""
    dims, width = dims_for(max(dim, v_dim)), swizzled_dim(max(dim, v_dim))
    return _TILE if width <= 128 else _ROWS, width, sum(dims[1:]), 1 if v_dim <= dims[0] else 2


def _scoring(variant: Variant) -> tuple[float, float | None, Tensor | None]:
    if variant.softcap is None:
        return variant.scale * LOG2_E, None, variant.sinks
    return variant.softcap * LOG2_E, variant.scale / variant.softcap, variant.sinks


def _cached_heads(keys: int, channels: int, group: int) -> int:
    """For how many query heads the cache holds so many keys and their values."""
    return (_CACHED_BYTES // (2 * channels * (keys or 1)) or 1) * group


def forward(
    q: Tensor, k: Tensor, v: Tensor, variant: Variant, longest: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) of aligned tensors that aren't empty. The scale must be positive.

    They are [B,S,H,D], or with `bounds` packed. `longest` is about the most keys of a sequence.
    """
    *batch, queries, heads, dim = q.shape
    *_, keys, key_heads, v_dim = v.shape
    group, packed, multiprocessors = heads // key_heads, bounds is not None, gpu_of(q).multiprocessors
    columns, width, back, v_pieces = _tiling(dim, v_dim)
    low, high = variant.band(queries, keys)
    windowed = low > 1 - queries
    (jobs,) = grid_over(q, _TILE, bounds)
    parts, span = 1, -(-keys // columns)
    if not packed and not windowed:
        if choose(("fastest", "halves")) == "halves":
            parts, span = min(span, 2), -(-span // 2)
        elif worth_splitting(queries, keys):
            parts, span = split_keys(jobs, span, multiprocessors, overhead=4)
    # Jobs of one length need no queue, nor do those that all start at once.
    queued = jobs > multiprocessors and parts == 1 and (packed or windowed or high < keys)
    interleaved = min(_cached_heads(min(longest, high - low), dim + v_dim, group), jobs)

    out, lse = q.new_empty(*batch, queries, heads, v_dim), q.new_empty(*batch, heads, queries, dtype=torch.float32)
    sums = empty_parts(out, parts, lse.numel(), v_dim) if parts > 1 else None
    # A counter of its own for each call keeps streams and graph replays apart.
    drawn = (q.new_zeros if queued else q.new_empty)(1, dtype=torch.int32)
    launch(attention_ws_fwd_kernel, (min(jobs * parts, multiprocessors),))(
        descriptor(q, columns, width, packed, SWIZZLE),
        descriptor(k, columns, CHANNELS.value, packed, SWIZZLE),
        descriptor(v, columns, CHANNELS.value, packed, SWIZZLE),
        *(
            descriptor(out, _ROWS, width, packed, SWIZZLE),
            lse,
            drawn,
            batches_of(q, bounds),
            queries,
            keys,
            interleaved,
        ),
        *(bounds, heads, group, low if windowed else None, high, jobs, parts, span * columns, 1 if queued else 0),
        *(*_scoring(variant), sums, v_dim // 8, None, 0, 0, 0, 0, back, v_pieces),
        num_warps=4,
        maxnreg=_REGISTERS,
    )
    if sums is not None:
        join(sums, parts, out, lse)
    return out, lse


def takes_pages(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `forward_long` can load these pages."""
    (pool, slots, _, dim), (page_stride, stride, *_) = k.shape, k.stride()
    if k.dtype != q.dtype or dim > 256 or not pool or slots % RUN.value or not (is_aligned(k) and is_aligned(v)):
        return False
    spaced = stride > 0 and page_stride % stride == 0 and v.stride(0) * stride == page_stride * v.stride(1)
    return spaced and v.stride(1) > 0 and (pool - 1) * (page_stride // stride) + slots < 2**30 - 2**16


def forward_long(
    tensors: tuple[Tensor, ...], table: Tensor, plan: Tensor, variant: Variant, keys: int, longest: int
) -> None:
    """Writes the rows of out and lse that belong to the long sequences of a plan, none of which has more than `keys`.

    `tensors` are q, the pages of k and v, out and lse.
    """
    q, k, v, out, lse = tensors
    (queries, heads, dim), (pool, slots, key_heads, v_dim) = q.shape, v.shape
    columns, width, back, v_pieces = _tiling(dim, v_dim)
    low, high = variant.band(queries, keys)
    group, block = heads // key_heads, (1, 1, 1, RUN.value, CHANNELS.value)
    interleaved = min(_cached_heads(min(longest, high - low), dim + v_dim, group), heads)
    launch(attention_ws_fwd_kernel, (gpu_of(q).multiprocessors,))(
        descriptor(q, columns, width, True, SWIZZLE),
        *[overlapping(pages, RUN.value, block, SWIZZLE) for pages in (k, v)],
        *(descriptor(out, _ROWS, width, True, SWIZZLE), lse, plan, plan.shape[0] - 1, queries, keys, interleaved),
        *(plan, heads, group, low if low > 1 - queries else None, high, 0, 1, keys, 1),
        *(*_scoring(variant), None, v_dim // 8, table, table.stride(0), pool, slots, k.stride(0) // k.stride(1)),
        *(back, v_pieces),
        num_warps=4,
        maxnreg=_REGISTERS,
    )
