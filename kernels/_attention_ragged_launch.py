"""Launches the kernels of the ragged forward pass: the plan, the long and the short sequences, and the join."""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernelgate.kernels import _attention_ragged_plan as planning
from kernelgate.kernels._attention_ragged import Rows, attention_ragged_join_kernel, attention_ragged_kernel
from kernelgate.kernels._attention_tiles import hopper_refusal, positive_scale
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import Gpu, choose, gpu_of, next_power_of_2
from kernelgate.kernels._plans import launch

_NO_BOUND = 2**31 - 1
_FIELDS, _WAVES, _LEAST_SPAN = planning.FIELDS.value, planning.WAVES.value, planning.LEAST_SPAN.value
_INVARIANT_SPAN, _MOST_PARTS = planning.INVARIANT_SPAN.value, planning.MOST_PARTS.value
_MOST_SHORT_ROWS = 128
"""In a batch that has long sequences. A batch has none unless one may have more than twice as many."""
_USUAL_PAGES = (1, 16, 32, 64, 128, 256)
"""These sizes get a compilation of their own, which finds a key's page without a division."""


class Paging(NamedTuple):
    table: Tensor
    """Its rows are dense."""
    k_scale: Tensor | None
    v_scale: Tensor | None


class Config(NamedTuple):
    tile: tuple[int, int, int]
    """Rows, columns and stages."""
    warps: int
    programs: int
    span: int = 1100
    """The usual keys in a part."""


def _config(width: int, size: int, gpu: Gpu, rows: int) -> Config:
    """For tiles of this width and about so many rows, where an element of a key has `size` bytes."""
    roomy, multiprocessors = gpu.shared_bytes > 200_000, gpu.multiprocessors
    if size == 4:
        return Config((16, 32 if width <= 64 else 16, 1), 4 if width <= 256 else 8, 2 * multiprocessors)
    if width > 256:
        return Config((16, 32, 3) if roomy else (16, 16, 1), 4, 2 * multiprocessors, span=384)
    if rows > 64 and width <= 128 and roomy:
        return Config((128, 64, 3), 8, multiprocessors)
    if rows > 16:
        tile = 64, 32 if width > 192 else 64, 3 if roomy and width <= 128 else 2
        return Config(tile, 4, (2 if width > 64 else 3) * multiprocessors, span=3000)
    # Few warps spend little time at barriers, and many programs keep the memory busy.
    if size == 1 and width <= 128:
        return Config((16, 16, 4), 1, 8 * multiprocessors)
    return Config(
        (16, 64 if width <= 64 else 32 if width <= 128 else 16, 3),
        2,
        4 * multiprocessors,
        1100 if width <= 128 else 768,
    )


@functools.cache
def _configs(dim: int, v_dim: int, size: int, gpu: Gpu, short_rows: int) -> tuple[tuple[int, int, int], Config, Config]:
    """Returns the value of DIMS, and the configurations for short and for long sequences."""
    # Tiles of 32 channels have a swizzle of their own. Where one takes turns with a wider tile at one address of shared
    # memory, ptxas 12.8 computes its descriptors from registers that were never written.
    least = 32 if max(dim, v_dim) <= 32 else 64
    front = 512 if dim > 256 else 128 if 128 < dim <= 192 else max(least, next_power_of_2(dim))
    dims = front, 64 if dim > front else 0, max(least, next_power_of_2(v_dim))
    width = max(front + dims[1], dims[2])
    return dims, _config(width, size, gpu, short_rows), _config(width, size, gpu, 128)


def _rows(tensor: Tensor, dim: int) -> Rows:
    strides, size = tensor.stride(), tensor.element_size()
    page_bytes = strides[0] * size if len(strides) == 4 else 0
    return Rows(tensor, page_bytes, strides[-3] * size, strides[-2] * size, dim * size, strides[-1])


def _by_head(scale: Tensor | None) -> tuple[Tensor, int] | None:
    return None if scale is None else (scale, scale.stride(0) if scale.dim() else 0)


def _warp_specialised(q: Tensor, k: Tensor, v: Tensor, variant: Variant, paging: Paging | None) -> Any:
    """Returns `_attention_ws` if it is to take the long sequences, and otherwise None."""
    if paging is None or paging.k_scale is not None or paging.v_scale is not None or hopper_refusal(q, variant):
        return None
    import kernelgate.kernels._attention_ws as module

    fits = paging.table.numel() and module.takes_pages(q, k, v)
    return module if fits and choose(("warp-specialised", "portable")) != "portable" else None


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a contiguous out [Tq,Hq,Dv] and lse [Hq,Tq]."""
    queries, heads, _ = q.shape
    return q.new_empty(queries, heads, v.shape[-1]), q.new_empty(heads, queries, dtype=torch.float32)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    variant: Variant,
    paging: Paging | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) for an aligned q that isn't empty. k and v may have any strides.

    With `paging`, k and v are pages and `lengths` are the sequences' keys. Otherwise they are packed, with prefix sums.
    """
    queries, heads, dim = q.shape
    *pool, key_heads, v_dim = v.shape
    group, batch, gpu = heads // key_heads, cu_seqlens_q.shape[0] - 1, gpu_of(q)
    left = _NO_BOUND if variant.left is None else variant.left
    right = _NO_BOUND if variant.right is None else variant.right
    reach, invariant, longest = (
        min(left + right + 1, _NO_BOUND),
        variant.batch_invariant,
        min(max_seqlen_q, queries) or 1,
    )
    table, k_scale, v_scale = paging or (None, None, None)
    most_keys = pool[0] if table is None else min(pool[0] and table.shape[1] * pool[1], 2**30)

    # Where bits mustn't depend on the batch, nor may the tiles.
    mixed = invariant or (longest > 1 and longest * group > 2 * _MOST_SHORT_ROWS)
    rows = min(group if mixed else longest * group, 64)
    dims, short, long = choose((_configs(dim, v_dim, k.element_size(), gpu, rows),))
    warp_specialised = _warp_specialised(q, k, v, variant, paging) if mixed else None
    overlap = gpu.capability >= 90 and not triton.knobs.runtime.interpret

    # The buffer of parts holds the most that the plan can ask for.
    parts = min(min(max_seqlen_k, most_keys, reach) // (_INVARIANT_SPAN if invariant else _LEAST_SPAN), _MOST_PARTS)
    if parts < 2:
        capacity = 0
    elif invariant:
        capacity = min(queries, batch * planning.INVARIANT_QUERIES.value) * parts
    else:
        split_rows = (
            short.programs * _WAVES * min(short.tile[0], longest * group) + mixed * long.programs * long.tile[0]
        )
        capacity = min(queries * parts, split_rows // heads)
    capacity = min(capacity, 2**33 // (heads * v_dim))

    q, log2_scale = positive_scale(q, variant.scale)
    cu_seqlens_q, lengths, plan = cu_seqlens_q.contiguous(), lengths.contiguous(), None
    if mixed or capacity:
        plan, block = q.new_empty(batch + 3, _FIELDS, dtype=torch.int32), 128 if batch <= 125 else 512
        launch(planning.attention_plan_kernel, (1,))(
            *(cu_seqlens_q, lengths, plan, batch + 2, queries, most_keys, group, key_heads, reach, capacity),
            *(short.tile[0], short.programs, short.span, 0 if warp_specialised else long.tile[0], long.programs),
            *(max(_MOST_SHORT_ROWS // group + 1, 2) if mixed else 0, table is not None, invariant, overlap, block),
            num_warps=block // 32,
        )
    else:
        # A few tiles of keys leave nothing to split or to load far ahead.
        tile, overlap = (short.tile[0], min(short.tile[1], 32), min(short.tile[2], 2)), False
        short = Config(tile, short.warps, (batch + 2) * key_heads * -(-longest * group // tile[0]))
    out, lse = q.new_empty(queries, heads, v_dim), q.new_empty(heads, queries, dtype=torch.float32)
    sums = lse.new_empty(capacity * heads * (v_dim + 2)) if capacity else lse
    if gpu.capability < 89 and k.dtype == torch.float8_e4m3fn:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    shared = v_dim == dims[0] and v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    arguments = (
        *(_rows(q, dim), _rows(k, dim), None if shared else _rows(v, v_dim)),
        *((None, 0, 0, 0) if table is None else (table, table.stride(0), *pool)),
        *(plan, cu_seqlens_q, lengths, batch + 2, most_keys, out, lse, sums, capacity, queries, key_heads, group),
        *(v_dim // 8, left, right, log2_scale, variant.log2_cap, variant.sinks, _by_head(k_scale), _by_head(v_scale)),
    )
    fixed = pool[1] if table is not None and pool[1] in _USUAL_PAGES else 0, dims, overlap
    if warp_specialised:
        warp_specialised.forward_long((q, k, v, out, lse), table, plan, variant, most_keys, max_seqlen_k)
    elif mixed:
        start = launch(attention_ragged_kernel, (long.programs,))
        start(*arguments, 0, *fixed, planning.LONG, long.tile, num_warps=long.warps, launch_pdl=overlap)
    start = launch(attention_ragged_kernel, (short.programs,))
    start(*arguments, int(mixed), *fixed, planning.SHORT, short.tile, num_warps=short.warps, launch_pdl=overlap)
    if capacity and batch:
        at_a_time, octets = choose(((4, 64), (64, 2), (16, 16)), best=2 if invariant else batch <= 4)
        shares = min(-(-longest * heads * v_dim // (8 * octets)), -(-2048 // batch))
        launch(attention_ragged_join_kernel, (batch * shares,))(
            *(plan, sums, out, lse, capacity, queries, heads, v_dim // 8, shares, overlap, at_a_time, octets),
            launch_pdl=overlap,
        )
    return out, lse
