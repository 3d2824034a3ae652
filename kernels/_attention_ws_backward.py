"""A backward pass of dense and causal attention for Hopper, in Gluon, with five products and the same bits every time.

A program owns 128 keys, and walks over the tiles of queries that see them. It keeps ∂k and ∂v in registers, and adds
its part of each tile's ∂q to a float32 buffer when its turn has come: the last keys first. Programs draw their jobs
from a counter in that order, so one waits only for programs that are already running, in whichever order the GPU starts
them. The formulas are in `_attention_backward`.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_tiles import band
from kernelgate.kernels._attention_ws_backward_consumer import consume
from kernelgate.kernels._attention_ws_backward_ends import SUMS_SHAPE, finish, prepare
from kernelgate.kernels._attention_ws_backward_traffic import KEYS, add_in_turn, allocate, job_of, produce
from kernelgate.kernels._attention_ws_memory import swizzled_dim, swizzled_tiles
from kernelgate.kernels._helpers import gpu_of
from kernelgate.kernels._plans import Descriptor, launch

_SIZES = ["queries", "keys", "reach", "heads", "group", "interleaved"]
_EVEN, _ODD = gl.constexpr(0), gl.constexpr(1)


@gluon.jit(do_not_specialize=_SIZES)
def attention_ws_bwd_kernel(
    q_tiles: tma.tensor_descriptor,
    k_tiles: tma.tensor_descriptor,
    v_tiles: tma.tensor_descriptor,
    g_tiles: tma.tensor_descriptor,
    dk_tiles: tma.tensor_descriptor,
    dv_tiles: tma.tensor_descriptor,
    statistics_tiles: tma.tensor_descriptor,
    sums_tiles: tma.tensor_descriptor,
    turns_ptr: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    reach: gl.tensor,
    heads: gl.tensor,
    group: gl.tensor,
    interleaved: gl.tensor,
    scale: gl.tensor,
) -> None:
    ticket = gl.atomic_add(turns_ptr, 1, sem="relaxed")
    job = job_of(ticket, queries, keys, reach, heads, group, interleaved, q_tiles.block_shape[2])
    shared = allocate(q_tiles, k_tiles, statistics_tiles, sums_tiles)
    gl.warp_specialize(
        [
            (consume, (shared, job, dk_tiles, dv_tiles, scale, _EVEN)),
            (consume, (shared, job, dk_tiles, dv_tiles, scale, _ODD)),
            (produce, (shared, job, q_tiles, k_tiles, v_tiles, g_tiles, statistics_tiles)),
            (add_in_turn, (shared, job, sums_tiles, turns_ptr + 1, _EVEN)),
            (add_in_turn, (shared, job, sums_tiles, turns_ptr + 1, _ODD)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[240, 24, 24, 24],
    )


def fits(q: Tensor) -> bool:
    return q.dtype != torch.float32 and q.shape[3] <= 128


def pays(q: Tensor, k: Tensor) -> bool:
    """Short walks don't earn its two further kernels, and few programs would leave multiprocessors idle."""
    batch, keys, key_heads, _ = k.shape
    return min(q.shape[1], keys) >= 1024 and batch * key_heads * keys >= 2 * KEYS.value * gpu_of(q).multiprocessors


def _interleaved(q: Tensor, tiles: int, causal: bool) -> int:
    """Without a diagonal to stagger them, enough heads at a time that a head's programs start two steps apart."""
    return 1 if causal else -(-2 * gpu_of(q).multiprocessors // tiles)


def _plain_tiles(tensor: Tensor, block: tuple[int, ...]) -> Descriptor:
    return Descriptor(tensor, tensor.shape, tensor.stride(), block, swizzle=0)


def fill_gradients(
    inputs: tuple[Tensor, ...], lse: Tensor, gradients: tuple[Tensor, ...], left: None, right: int | None, scale: float
) -> None:
    """`inputs` are aligned q, k, v, g and out that `fits` accepts and that aren't empty. lse is contiguous."""
    (q, k, v, g, out), (dq, dk, dv) = inputs, gradients
    batch, queries, heads, _ = q.shape
    _, keys, key_heads, _ = k.shape
    _, reach = band(queries, keys, left, right)
    dim = swizzled_dim(q)
    rows = SUMS_SHAPE.numel() // dim
    statistics, turns = prepare(g, out, lse, scale, rows)
    sums = lse.new_empty(((turns.shape[0] - 1) * SUMS_SHAPE[0], SUMS_SHAPE[1]))
    interleaved = _interleaved(q, -(-queries // rows), causal=right is not None)
    launch(attention_ws_bwd_kernel, (batch * key_heads * -(-keys // KEYS.value),))(
        *(swizzled_tiles(q, rows), swizzled_tiles(k, KEYS.value), swizzled_tiles(v, KEYS.value)),
        *(swizzled_tiles(g, rows), swizzled_tiles(dk, KEYS.value), swizzled_tiles(dv, KEYS.value)),
        *(_plain_tiles(statistics, (1, rows)), _plain_tiles(sums, SUMS_SHAPE), turns),
        *(queries, keys, reach, heads, heads // key_heads, interleaved, scale),
        num_warps=4,
        # The mean over the three warpgroups, which share it out once they have split.
        maxnreg=168,
    )
    finish(sums, dq, reach, rows)
