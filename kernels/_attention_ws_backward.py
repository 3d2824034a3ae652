"""A backward pass of attention for Hopper, in Gluon, with five products and the same bits every time.

A program owns 128 keys, and walks over the tiles of queries that see them. It keeps ∂k and ∂v in registers, and adds
its part of each tile's ∂q to a float32 buffer when its turn has come: the last keys first. Programs draw their jobs
from a counter in that order, so one waits only for programs that are already running, in whichever order the GPU starts
them. The formulas are in `_attention_backward`.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kernelgate.kernels._attention_memory import descriptor
from kernelgate.kernels._attention_sequences import Sizes, batches_of, grid_over
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._attention_ws_backward_consumer import consume
from kernelgate.kernels._attention_ws_backward_ends import SUMS_SHAPE, finish, prepare
from kernelgate.kernels._attention_ws_backward_traffic import KEYS, add_in_turn, allocate, job_of, produce
from kernelgate.kernels._attention_ws_memory import SWIZZLE, swizzled_dim
from kernelgate.kernels._helpers import cdiv, gpu_of
from kernelgate.kernels._plans import Descriptor, launch

_SIZES = ["batches", "queries", "keys", "interleaved", "heads", "group", "low", "high"]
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
    batches: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    interleaved: gl.tensor,
    bounds_ptr: gl.tensor | None,
    heads: gl.tensor,
    group: gl.tensor,
    low: gl.tensor,
    high: gl.tensor,
    scale: gl.tensor,
    WINDOWED: gl.constexpr,
) -> None:
    ticket = gl.atomic_add(turns_ptr, 1, sem="relaxed")
    sizes = Sizes(batches, queries, keys, interleaved, bounds_ptr)
    job = job_of(ticket, sizes, heads, group, low, high, q_tiles.block_shape[-2])
    shared = allocate(q_tiles, k_tiles, statistics_tiles, sums_tiles)
    gl.warp_specialize(
        [
            (consume, (shared, job, dk_tiles, dv_tiles, scale, _EVEN, WINDOWED)),
            (consume, (shared, job, dk_tiles, dv_tiles, scale, _ODD, WINDOWED)),
            (produce, (shared, job, q_tiles, k_tiles, v_tiles, g_tiles, statistics_tiles)),
            (add_in_turn, (shared, job, sums_tiles, turns_ptr + 1, _EVEN)),
            (add_in_turn, (shared, job, sums_tiles, turns_ptr + 1, _ODD)),
        ],
        worker_num_warps=[4, 1, 1, 1],
        worker_num_regs=[240, 24, 24, 24],
    )


def pays(q: Tensor, k: Tensor, variant: Variant, longest: int) -> bool:
    """Short walks don't earn its two further kernels, and few programs would leave multiprocessors idle."""
    batch, keys, key_heads, _ = k.shape
    low, high = variant.band(q.shape[1], keys)
    walk = min(q.shape[1], longest, high - low + 1)
    # The portable kernels lose more to a packed batch's search than this one.
    return (
        walk >= (1024 if longest == keys else 256)
        and batch * key_heads * keys >= 2 * KEYS.value * gpu_of(q).multiprocessors
    )


def _plain_tiles(tensor: Tensor, block: tuple[int, ...]) -> Descriptor:
    return Descriptor(tensor, tensor.shape, tensor.stride(), block, swizzle=0)


def fill_gradients(
    inputs: tuple[Tensor, ...],
    lse: Tensor,
    gradients: tuple[Tensor, ...],
    variant: Variant,
    longest: int,
    bounds: Tensor | None,
) -> None:
    """`inputs` are aligned q, k, v, g and out in 16 bits, of at most 128 channels, and not empty. lse is contiguous."""
    (q, k, v, g, out), (dq, dk, dv) = inputs, gradients
    _, queries, heads, dim = q.shape
    _, keys, key_heads, v_dim = v.shape
    low, high = variant.band(queries, keys)
    windowed = low > 1 - queries
    width, packed = swizzled_dim(max(dim, v_dim)), bounds is not None
    rows = SUMS_SHAPE.numel() // width
    statistics, turns = prepare(g, out, lse, variant.scale, rows, bounds)
    sums = lse.new_empty((turns.shape[0] - 1) * SUMS_SHAPE[0], SUMS_SHAPE[1])
    # Without a diagonal to stagger them, enough heads at a time that a head's programs start two steps apart.
    walk = cdiv(max(1, longest) if packed else queries, rows)
    interleaved = 1 if variant.right is not None else cdiv(2 * gpu_of(q).multiprocessors, walk)
    launch(attention_ws_bwd_kernel, grid_over(k, KEYS.value, bounds))(
        descriptor(q, rows, width, packed, SWIZZLE),
        *[descriptor(tensor, KEYS.value, width, packed, SWIZZLE) for tensor in (k, v)],
        descriptor(g, rows, width, packed, SWIZZLE),
        *[descriptor(tensor, KEYS.value, width, packed, SWIZZLE) for tensor in (dk, dv)],
        *(_plain_tiles(statistics, (1, rows)), _plain_tiles(sums, SUMS_SHAPE), turns),
        *(batches_of(q, bounds), queries, keys, interleaved, bounds),
        *(heads, heads // key_heads, low, high, variant.scale, windowed),
        num_warps=4,
        # The mean over the three warpgroups, which share it out once they have split.
        maxnreg=168,
    )
    finish(sums, dq, keys, high, rows, bounds)
