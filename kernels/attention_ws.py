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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kernelgate.kernels._helpers import LOG2_E, gpu_of, persistent_programs
from kernelgate.kernels.attention_tiles import empty_outputs
from kernelgate.kernels.attention_ws_consumer import consume
from kernelgate.kernels.attention_ws_ring import TILE, Problem, allocate_ring, produce
from kernelgate.kernels.attention_ws_softmax import ROWS

_CACHED_BYTES = 8 * 2**20
_SWIZZLED = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)


@gluon.jit(do_not_specialize=Problem._fields)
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
) -> None:
    problem = Problem(queries, keys, reach, heads, group, batch_heads, interleaved)
    ring = allocate_ring(q_tiles)
    upper = gl.allocate_shared_memory(out_tiles.dtype, out_tiles.block_shape, out_tiles.layout)
    lower = gl.allocate_shared_memory(out_tiles.dtype, out_tiles.block_shape, out_tiles.layout)
    gl.warp_specialize(
        [
            (consume, (ring, out_tiles, upper, lse_ptr, log2_scale, problem, gl.constexpr(0))),
            (consume, (ring, out_tiles, lower, lse_ptr, log2_scale, problem, gl.constexpr(1))),
            (produce, (ring, q_tiles, k_tiles, v_tiles, drawn_ptr, problem)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[240, 24],
    )


def unsupported(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> str | None:
    """Why this back end can't take the call, if it can't."""
    if triton.knobs.runtime.interpret:
        return "Gluon doesn't run under Triton's interpreter"
    return unsupported_on_hopper(q, scale)


def unsupported_on_hopper(q: Tensor, scale: float) -> str | None:
    """The limits that this back end shares with the TileLang one."""
    if gpu_of(q).capability != 90:
        return "it needs a Hopper GPU"
    if q.dtype == torch.float32:
        return "it takes bfloat16 and float16 only"
    if q.shape[3] not in (64, 128):
        return "it takes head dimensions 64 and 128 only"
    if scale < torch.finfo(torch.float32).tiny:
        return "it masks before it scales, so the scale must be positive"
    return None


def _tiles_of(tensor: Tensor, tokens: int) -> TensorDescriptor:
    batch, length, heads, dim = tensor.shape
    batch_stride, token_stride, head_stride, _ = tensor.stride()
    strides = [batch_stride, head_stride, token_stride, 1]
    return TensorDescriptor(tensor, [batch, heads, length, dim], strides, [1, 1, tokens, dim], _SWIZZLED)


def forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty."""
    batch, queries, heads, dim = q.shape
    _, keys, key_heads, _ = k.shape
    group = heads // key_heads
    cached_heads = max(1, _CACHED_BYTES // (2 * keys * dim * k.element_size())) * group
    problem = Problem(
        queries, keys, keys - queries if causal else keys, heads, group, batch * heads, min(cached_heads, batch * heads)
    )
    jobs = batch * heads * -(-queries // TILE.value)

    out, lse = empty_outputs(q)
    # A counter of its own for each call keeps streams and graph replays apart.
    drawn = torch.zeros(1, dtype=torch.int32, device=q.device)
    attention_ws_fwd_kernel[(persistent_programs(q, jobs),)](
        *(_tiles_of(tensor, TILE.value) for tensor in (q, k, v)),
        *(_tiles_of(out, ROWS.value), lse, drawn, scale * LOG2_E, *problem),
        num_warps=4,
        # The mean over the three warpgroups, which share it out once they have split.
        maxnreg=168,
    )
    return out, lse
