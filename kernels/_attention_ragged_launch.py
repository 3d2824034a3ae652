"""Launches the kernels of the ragged forward pass: the plan, the long and the short sequences, and the join."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from kernelgate.kernels import _attention_ragged_plan as planning
from kernelgate.kernels._attention_narrow_groups import is_narrow
from kernelgate.kernels._attention_ragged import Rows, attention_ragged_join_kernel, attention_ragged_kernel
from kernelgate.kernels._attention_ragged_schedule import MOST_SHORT_ROWS, schedules
from kernelgate.kernels._attention_tiles import hopper_refusal, positive_scale
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import choose, gpu_of
from kernelgate.kernels._plans import launch

_NO_BOUND = 2**31 - 1
_FIELDS, _LEAST_SPAN = planning.FIELDS.value, planning.LEAST_SPAN.value
_MOST_SPANS = planning.MOST_PARTS.value * planning.INVARIANT_SPAN.value // _LEAST_SPAN
_USUAL_PAGES = (1, 16, 32, 64, 128, 256)
"""These sizes get a compilation of their own, which finds a key's page without a division."""


class Paging(NamedTuple):
    table: Tensor
    """Its rows are dense."""
    k_scale: Tensor | None
    v_scale: Tensor | None


def _rows(tensor: Tensor, strides: tuple[int, ...], size: int, dim: int) -> Rows:
    page, token, head, channel = strides if len(strides) == 4 else (0, *strides)
    return tuple.__new__(Rows, (tensor, page * size, token * size, head * size, dim * size, channel))


def _pitch(strides: tuple[int, ...], pool: int, slots: int) -> int | None:
    page, token, _, _ = strides
    fits = 0 < token < 2**31 and page % token == 0 and pool * (page // token) + slots < 2**31
    return page // token if fits else None


def _by_head(scale: Tensor) -> tuple[Tensor, int]:
    return scale, scale.stride(0) if scale.dim() else 0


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
    with_lse: bool = True,
) -> list[Tensor]:
    """Returns out, and `with_lse` also lse, for an aligned q that isn't empty. k and v may have any strides.

    With `paging`, k and v are pages and `lengths` are the sequences' keys. Otherwise they are packed, with prefix sums.
    """
    queries, heads, dim = q_shape = q.shape
    batch, gpu, size = cu_seqlens_q.numel() - 1, gpu_of(q), k.itemsize
    left, right, scale, _, sinks, _, invariant = variant
    left, right = _NO_BOUND if left is None else left, _NO_BOUND if right is None else right
    if paging is None:
        (most_keys, key_heads, v_dim), table, table_stride, pool, slots = v.shape, None, 0, 0, 0
        k_scale = v_scale = None
    else:
        (pool, slots, key_heads, v_dim), (table, k_factor, v_factor) = v.shape, paging
        most_keys, (table_stride, _) = min(pool and table.shape[1] * slots, 2**30), table.stride()
        k_scale = None if k_factor is None else _by_head(k_factor)
        v_scale = None if v_factor is None else _by_head(v_factor)
    group, reach, narrow = heads // key_heads, left + right + 1, is_narrow(q, v, variant)
    longest = (max_seqlen_q if max_seqlen_q < queries else queries) or 1
    spans = min(max_seqlen_k, most_keys, reach, _MOST_SPANS * _LEAST_SPAN) // _LEAST_SPAN
    k_strides, v_strides = k.stride(), v.stride()
    dense = k_strides[-1] == v_strides[-1] == 1
    chosen = choose(schedules(q_shape, key_heads, v_dim, size, dense, gpu, batch, longest, spans, invariant, narrow))
    kind, short, long, capacity, records = chosen.kind, chosen.short, chosen.long, chosen.capacity, chosen.records
    warp_specialised = long and _warp_specialised(q, k, v, variant, paging)
    overlap = gpu.capability >= 90 and kind is not planning.UNSPLIT and not triton.knobs.runtime.interpret

    q, log2_scale = positive_scale(q, scale)
    cu_seqlens_q, lengths, plan = cu_seqlens_q.contiguous(), lengths.contiguous(), None
    if kind is planning.SHORT:
        plan, block = q.new_empty(batch + 3, _FIELDS, dtype=torch.int32), 128 if batch <= 125 else 512
        long_rows, long_residents = (0, 1) if warp_specialised or not long else (long.tile[0], long.residents)
        launch(planning.attention_plan_kernel, (1,))(
            *(cu_seqlens_q, lengths, plan, batch + 2, queries, most_keys, group, key_heads, min(reach, _NO_BOUND)),
            *(right, capacity, short.tile[0], chosen.programs, short.span, short.last_span, long_rows),
            *(long_residents * gpu.multiprocessors, max(MOST_SHORT_ROWS // group + 1, 2) if long else 0),
            *(table is not None, invariant, overlap, block),
            num_warps=block // 32,
        )
    # In decoding, an allocation on the host takes a tenth as long as the kernels.
    out, spared = q.new_empty(queries, heads, v_dim), kind is planning.SHARES and not with_lse
    lse: Any = None if spared else q.new_empty(heads, queries, dtype=torch.float32)
    floats = capacity * heads * (v_dim + 2) + (records + 2) * _FIELDS
    sums = q.new_empty(floats, dtype=torch.float32) if capacity else lse
    if gpu.capability < 89 and k.dtype == torch.float8_e4m3fn:
        k, v = k.view(torch.uint8), v.view(torch.uint8)
    alike = v_strides == k_strides
    shared = alike and v_dim == chosen.dims[0] and v.data_ptr() == k.data_ptr()
    pitch = _pitch(k_strides, pool, slots) if alike and pool else None
    arguments = (
        _rows(q, q.stride(), q.itemsize, dim), _rows(k, k_strides, size, dim),
        None if shared else _rows(v, v_strides, size, v_dim), table, table_stride, pool, slots, pitch, plan,
        cu_seqlens_q, lengths, batch + 2, most_keys, out, lse, sums, capacity, queries, key_heads, group, v_dim // 8,
        left, right, log2_scale, variant.log2_cap, sinks, k_scale, v_scale, longest,
        slots if slots in _USUAL_PAGES else 0, chosen.dims, overlap,
    )  # fmt: skip
    if warp_specialised:
        warp_specialised.forward_long((q, k, v, out, lse), table, plan, variant, most_keys, max_seqlen_k)
    elif long:
        start = launch(attention_ragged_kernel, (long.residents * gpu.multiprocessors,))
        start(*arguments, planning.LONG, long.tile, 0, num_warps=long.warps, maxnreg=long.registers, launch_pdl=overlap)
    launch(attention_ragged_kernel, (chosen.programs,))(
        *arguments,
        kind,
        short.tile,
        1 if long else 0,
        num_warps=short.warps,
        maxnreg=short.registers,
        launch_pdl=overlap,
    )
    if records:
        usual_parts = 16 if invariant else chosen.programs // key_heads // batch
        at_a_time, octets = choose(((4, 64), (16, 16), (64, 2)), (usual_parts > 6) + (usual_parts > 16))
        sharers = min(-(-longest * heads * v_dim // (8 * octets)), -(-2048 // records))
        launch(attention_ragged_join_kernel, (records * sharers,))(
            plan, sums, out, lse, capacity, queries, heads, v_dim // 8, sharers, overlap, at_a_time, octets,
            launch_pdl=overlap,
        )  # fmt: skip
    return [out, lse] if with_lse else [out]
