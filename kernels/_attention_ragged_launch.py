"""Launches the three kernels of the ragged forward pass: the plan, the items, and the join of split keys."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from kernelgate.kernels._attention_ragged import Rows, attention_ragged_join_kernel, attention_ragged_kernel
from kernelgate.kernels._attention_ragged_plan import (
    FIELDS,
    INVARIANT_PARTS,
    INVARIANT_SPAN,
    LEAST_SPAN,
    WAVES,
    attention_plan_kernel,
)
from kernelgate.kernels._attention_tiles import positive_scale
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import Gpu, cdiv, choose, gpu_of, next_power_of_2
from kernelgate.kernels._plans import launch

_NO_BOUND = 2**31 - 1
_USUAL_PAGES = (1, 16, 32, 64, 128, 256)
"""These sizes get a compilation of their own, which finds a key's page without a division."""


class Paging(NamedTuple):
    """The table's rows are dense."""

    table: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None


class Config(NamedTuple):
    dims: tuple[int, int, int]
    short: tuple[int, int, int]
    long: tuple[int, int, int]
    """Rows, columns and stages. A call that can have no long sequence has the short tile here too."""
    warps: int
    residents: int
    """Programs on each multiprocessor."""
    span: int = 768
    """The keys in a part of a short sequence, in a call that has enough work."""


@functools.cache
def _config(dim: int, v_dim: int, size: int, gpu: Gpu, rows: int, only_short: bool) -> Config:
    """`size` is the bytes of an element of q, and `rows` a power of 2 that short sequences have at most."""
    front = 512 if dim > 256 else max(32, next_power_of_2(dim))
    dims = (128, 64) if 128 < dim <= 192 else (front, 64 if dim > front else 0), max(32, next_power_of_2(v_dim))
    width, roomy = max(front, dims[1]), gpu.shared_bytes > 200_000
    if size == 4:
        short = long = 16, 32 if width <= 64 else 16, 1
        warps, residents = 4 if width <= 256 else 8, 2
    elif width > 256:
        short = long = (16, 32, 3) if roomy else (16, 16, 1)
        warps, residents = 4, 1 + roomy
    else:
        columns, stages = 32 if width == 256 else 64, 3 if roomy else 2
        short, long = (rows, columns, stages), (64, columns, stages)
        warps, residents = 4, 4 if width <= 64 else 2
    return Config((*dims[0], dims[1]), short, short if only_short else long, warps, residents)


def _rows(tensor: Tensor) -> Rows:
    *outer, token, head, channel = tensor.stride()
    size = tensor.element_size()
    return Rows(tensor, outer[0] * size if outer else 0, token * size, head * size, tensor.shape[-1] * size, channel)


def _by_head(scale: Tensor | None) -> tuple[Tensor, int] | None:
    return None if scale is None else (scale, scale.stride(0) if scale.dim() else 0)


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
    left, right = (_NO_BOUND if side is None else side for side in variant[:2])
    reach = min(left + right + 1, _NO_BOUND)
    most_keys = min(pool[0] and paging.table.shape[1] * pool[1], _NO_BOUND) if paging else pool[0]

    # Where bits mustn't depend on the batch, nor may the tiles.
    only_short = not variant.batch_invariant and min(max_seqlen_q, queries) * group <= 64
    rows = min(max(16, next_power_of_2(min(max_seqlen_q, queries) * group if only_short else group)), 64)
    config = choose([_config(dim, v_dim, q.element_size(), gpu, rows, only_short)])
    short_rows, long_rows, programs = config.short[0], config.long[0], gpu.multiprocessors * config.residents
    seen = min(max_seqlen_k, most_keys, reach)
    if variant.batch_invariant:
        parts, splittable = (
            min(seen // INVARIANT_SPAN.value, INVARIANT_PARTS.value),
            batch * max(1, short_rows // group),
        )
        capacity = min(queries, splittable) * parts
    else:
        parts = seen // LEAST_SPAN.value
        capacity = min(queries * parts, programs * (WAVES.value * short_rows + long_rows) // heads + 1)
    capacity = min(capacity, 2**30) if parts > 1 else 0

    plan = q.new_empty((batch + 3) * FIELDS.value, dtype=torch.int32)
    launch(attention_plan_kernel, (1,))(
        *(cu_seqlens_q.contiguous(), lengths.contiguous(), plan, batch + 2, queries, most_keys, group, key_heads),
        *(
            reach,
            programs,
            capacity,
            config.span,
            short_rows,
            long_rows,
            paging is not None,
            variant.batch_invariant,
            256,
        ),
    )
    q, log2_scale = positive_scale(q, variant.scale)
    out, lse = empty_results(q, v)
    sums = lse.new_empty(max(1, capacity * heads * (v_dim + 2))) if capacity else lse
    shared = v_dim == config.dims[0] and v.data_ptr() == k.data_ptr() and v.stride() == k.stride()
    table, k_scale, v_scale = paging or (None, None, None)
    launch(attention_ragged_kernel, (programs,))(
        *(_rows(q), _rows(k), None if shared else _rows(v)),
        *((None, 0, 0, 0) if table is None else (table, table.stride(0), *pool)),
        *(plan, batch + 2, out, lse, sums, capacity, queries, key_heads, group, v_dim // 8, left, right),
        *(log2_scale, variant.log2_cap, variant.sinks, _by_head(k_scale), _by_head(v_scale)),
        *(pool[1] if paging and pool[1] in _USUAL_PAGES else 0, config.dims, config.short, config.long),
        num_warps=config.warps,
    )
    if capacity and batch:
        at_a_time, octets = choose([(8, 32), (32, 4)], best=int(batch <= 4 and not variant.batch_invariant))
        shares = min(cdiv(max(1, min(max_seqlen_q, queries)) * heads * v_dim, 8 * octets), cdiv(2048, batch))
        launch(attention_ragged_join_kernel, (batch * shares,))(
            plan, sums, out, lse, capacity, queries, heads, v_dim // 8, shares, at_a_time, octets
        )
    return out, lse
