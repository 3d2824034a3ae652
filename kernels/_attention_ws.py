"""The `triton_ws` back end of attention: a persistent, warp-specialised forward pass for Hopper, in Gluon.

One warp feeds tiles to two warpgroups that compute. With λ = scale·log₂e, each query keeps a reference logit m and

    l = Σ 2^(λ q·k − m)        a = Σ 2^(λ q·k − m) v        out = a / l        lse = (m + log₂ l) ln 2

This holds for any m, which only has to keep the weights in range. So m is the greatest logit of the first key tile,
and moves only when a later tile's weights come near overflow: they are then computed again, from that tile's maximum.
Other tiles need no maximum and no rescaling.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_parts import empty_parts, join, split_keys, worth_splitting
from kernelgate.kernels._attention_tiles import empty_outputs
from kernelgate.kernels._attention_ws_consumer import consume
from kernelgate.kernels._attention_ws_memory import swizzled_tiles
from kernelgate.kernels._attention_ws_pieces import dims_for
from kernelgate.kernels._attention_ws_ring import TILE, Problem, allocate_ring, produce
from kernelgate.kernels._attention_ws_softmax import ROWS
from kernelgate.kernels._helpers import LOG2_E, choose, gpu_of, persistent_programs
from kernelgate.kernels._plans import launch

_CACHED_BYTES = 8 * 2**20
_LEAST_SCALE = torch.finfo(torch.float32).tiny
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)


@gluon.jit(do_not_specialize=[*Problem._fields, "octets"])
def attention_ws_fwd_kernel(
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    out_tiles: tma.tensor_descriptor,
    lse_ptr: gl.tensor,
    drawn_ptr: gl.tensor,
    log2_scale: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    reach: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    batch_heads: gl.tensor,
    interleaved: gl.tensor,
    parts: gl.tensor,
    span: gl.tensor,
    queued: gl.tensor,
    parts_ptr: gl.tensor | None,
    octets: gl.tensor,
    BACK: gl.constexpr,
) -> None:
    problem = Problem(queries, keys, reach, heads, group, batch_heads, interleaved, parts, span, queued)
    ring = allocate_ring(q_tiles)
    STAGED: gl.constexpr = out_tiles.block_shape[3] if q_tiles.block_shape[2] == TILE else BACK
    upper = gl.allocate_shared_memory(out_tiles.dtype, [1, 1, ROWS, STAGED], out_tiles.layout)
    lower = gl.allocate_shared_memory(out_tiles.dtype, [1, 1, ROWS, STAGED], out_tiles.layout)
    gl.warp_specialize(
        [
            (consume, (ring, out_tiles, upper, lse_ptr, log2_scale, problem, _UPPER, BACK, parts_ptr, 8 * octets)),
            (consume, (ring, out_tiles, lower, lse_ptr, log2_scale, problem, _LOWER, BACK, parts_ptr, 8 * octets)),
            (produce, (ring, q_tiles, k_tiles, v_tiles, drawn_ptr, problem)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def unsupported(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> str | None:
    """Why this back end can't take the call, if it can't."""
    if triton.knobs.runtime.interpret:
        return "Gluon doesn't run under Triton's interpreter"
    return _unsupported_call(q, scale)


def unsupported_on_hopper(q: Tensor, scale: float) -> str | None:
    """The limits of the TileLang back end: those of this one, and two head dimensions."""
    return _unsupported_call(q, scale) or (
        None if q.shape[3] in (64, 128) else "it takes head dimensions 64 and 128 only"
    )


def _unsupported_call(q: Tensor, scale: float) -> str | None:
    if gpu_of(q).capability != 90:
        return "it needs a Hopper GPU"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16 only"
    if scale < _LEAST_SCALE:
        return "it masks before it scales, so the scale must be positive"
    return None


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty."""
    batch, queries, heads, dim = q.shape
    _, keys, key_heads, _ = k.shape
    group = heads // key_heads
    cached_heads = max(1, _CACHED_BYTES // (2 * keys * dim * k.element_size())) * group
    dims = dims_for(dim)
    columns = TILE.value if sum(dims) <= 128 else ROWS.value
    jobs, tiles = batch * heads * -(-queries // TILE.value), -(-keys // columns)
    multiprocessors = gpu_of(q).multiprocessors
    fastest = split_keys(jobs, tiles, multiprocessors, overhead=4) if worth_splitting(q, k) else (1, tiles)
    parts, span = fastest if choose(["fastest", "halves"]) == "fastest" else (min(tiles, 2), -(-tiles // 2))
    # Jobs of one length need no queue, nor do those that all start at once.
    queued = causal and parts == 1 and jobs > multiprocessors
    reach, interleaved = keys - queries if causal else keys, min(cached_heads, batch * heads)
    problem = Problem(queries, keys, reach, heads, group, batch * heads, interleaved, parts, span, int(queued))

    out, lse = empty_outputs(q)
    sums = empty_parts(out, parts) if parts > 1 else None
    # A counter of its own for each call keeps streams and graph replays apart.
    drawn = (q.new_zeros if queued else q.new_empty)(1, dtype=torch.int32)
    launch(attention_ws_fwd_kernel, (persistent_programs(q, jobs * parts),))(
        *(swizzled_tiles(tensor, columns) for tensor in (q, k, v)),
        *(swizzled_tiles(out, ROWS.value), lse, drawn, scale * LOG2_E, *problem, sums, dim // 8),
        BACK=sum(dims[1:]),
        num_warps=4,
        # The mean over the three warpgroups, which share it out once they have split.
        maxnreg=168,
    )
    if sums is not None:
        join(sums, parts, out, lse)
    return out, lse
