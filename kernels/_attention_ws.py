"""The `triton_ws` back end of attention: a persistent, warp-specialised forward pass for Hopper, in Gluon.

One warp feeds tiles to two warpgroups that compute. With λ = scale·log₂e, each query keeps a reference logit m and

    l = Σ 2^(λ q·k − m)        a = Σ 2^(λ q·k − m) v        out = a / l        lse = (m + log₂ l) ln 2

This holds for any m, which only has to keep the weights in range. So m is the greatest logit of the first key tile,
and moves only when a later tile's weights come near overflow: they are then computed again, from that tile's maximum.
Other tiles need no maximum and no rescaling.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_parts import empty_parts, join, split_keys, worth_splitting
from kernelgate.kernels._attention_sequences import Sizes, batches_of, grid_over
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._attention_ws_consumer import consume
from kernelgate.kernels._attention_ws_memory import swizzled_dim, swizzled_tiles
from kernelgate.kernels._attention_ws_pieces import dims_for
from kernelgate.kernels._attention_ws_ring import TILE, Problem, allocate_ring, produce
from kernelgate.kernels._attention_ws_softmax import ROWS, Scoring
from kernelgate.kernels._helpers import LOG2_E, cdiv, choose, gpu_of
from kernelgate.kernels._plans import launch

_CACHED_BYTES = 8 * 2**20
_TILE, _ROWS = TILE.value, ROWS.value
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)


@gluon.jit(
    do_not_specialize=[*Sizes._fields[:4], *Problem._fields[1:], "octets"], do_not_specialize_on_alignment=["sinks_ptr"]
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
    BACK: gl.constexpr,
    V_PIECES: gl.constexpr,
) -> None:
    sizes, scoring = Sizes(batches, queries, keys, interleaved, bounds_ptr), Scoring(factor, inner, sinks_ptr)
    problem = Problem(sizes, heads, group, low, high, jobs, parts, span, queued)
    ring = allocate_ring(q_tiles)
    STAGED: gl.constexpr = out_tiles.block_shape[3] if q_tiles.block_shape[2] == TILE else BACK
    upper = gl.allocate_shared_memory(out_tiles.dtype, [1, 1, ROWS, STAGED], out_tiles.layout)
    lower = gl.allocate_shared_memory(out_tiles.dtype, [1, 1, ROWS, STAGED], out_tiles.layout)
    dim = 8 * octets
    gl.warp_specialize(
        [
            (consume, (ring, out_tiles, upper, lse_ptr, scoring, problem, _UPPER, BACK, V_PIECES, parts_ptr, dim)),
            (consume, (ring, out_tiles, lower, lse_ptr, scoring, problem, _LOWER, BACK, V_PIECES, parts_ptr, dim)),
            (produce, (ring, q_tiles, k_tiles, v_tiles, drawn_ptr, problem)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def forward(
    q: Tensor, k: Tensor, v: Tensor, variant: Variant, longest: int, bounds: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) of aligned tensors that aren't empty. The scale must be positive.

    They are [B,S,H,D], or with `bounds` packed. `longest` is about the most keys of a sequence.
    """
    *batch, queries, heads, dim = q.shape
    *_, keys, key_heads, v_dim = v.shape
    group, packed = heads // key_heads, bounds is not None
    dims, width = dims_for(max(dim, v_dim)), swizzled_dim(max(dim, v_dim))
    columns = _TILE if width <= 128 else _ROWS
    low, high = variant.band(queries, keys)
    windowed = variant.left is not None and variant.left < keys - 1
    (jobs,), multiprocessors = grid_over(q, _TILE, bounds), gpu_of(q).multiprocessors
    parts, span = 1, cdiv(keys, columns)
    if not packed and not windowed:
        if choose(["fastest", "halves"]) == "halves":
            parts, span = min(span, 2), cdiv(span, 2)
        elif worth_splitting(q, k):
            parts, span = split_keys(jobs, span, multiprocessors, overhead=4)
    # Jobs of one length need no queue, nor do those that all start at once.
    queued = (packed or variant.right is not None or windowed) and parts == 1 and jobs > multiprocessors
    cached_heads = max(1, _CACHED_BYTES // (2 * max(1, min(longest, high - low)) * (dim + v_dim))) * group
    log2_scale, log2_cap = variant.scale * LOG2_E, variant.log2_cap

    out, lse = q.new_empty(*batch, queries, heads, v_dim), q.new_empty(*batch, heads, queries, dtype=torch.float32)
    sums = empty_parts(out, parts) if parts > 1 else None
    # A counter of its own for each call keeps streams and graph replays apart.
    drawn = (q.new_zeros if queued else q.new_empty)(1, dtype=torch.int32)
    launch(attention_ws_fwd_kernel, (min(jobs * parts, multiprocessors),))(
        *[swizzled_tiles(tensor, columns, width, packed) for tensor in (q, k, v)],
        *(swizzled_tiles(out, _ROWS, width, packed), lse, drawn),
        *(batches_of(q, bounds), queries, keys, min(cached_heads, jobs), bounds),
        *(heads, group, low if windowed else None, high, jobs, parts, span * columns, int(queued)),
        *((log2_scale, None) if log2_cap is None else (log2_cap, log2_scale / log2_cap)),
        *(variant.sinks, sums, v_dim // 8, sum(dims[1:]), 1 if v_dim <= dims[0] else 2),
        num_warps=4,
        # The mean over the three warpgroups, which share it out once they have split.
        maxnreg=168,
    )
    if sums is not None:
        join(sums, parts, out, lse)
    return out, lse
