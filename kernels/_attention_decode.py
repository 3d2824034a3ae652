"""The forward pass for few queries and many keys, which is bound by reading the keys.

The rows of a tile are the queries of all heads in a group, so that a key is read once for all of them. The keys are
split over the programs, and `_attention_parts` joins what they leave.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias, bias_of, unit_of
from kernelgate.kernels._attention_memory import Strided, Tiles, load_tile, strided, tiler
from kernelgate.kernels._attention_parts import empty_parts, join, places, split_keys, worth_splitting
from kernelgate.kernels._attention_sequences import grid_over
from kernelgate.kernels._attention_softmax import accumulate, logits_of, matmul, nothing_seen
from kernelgate.kernels._attention_tiles import Tiling, empty_outputs, positive_scale
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import Gpu, choose, gpu_of
from kernelgate.kernels._plans import launch

_MOST_PACKED_QUERIES = 64
_RESIDENTS = 2
"""The programs that share a multiprocessor."""


@triton.jit(do_not_specialize=["batches", "queries", "keys", "key_heads", "group", "parts", "span", "reach"])
def attention_decode_kernel(
    q_tiles: "Strided",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    parts_ptr: tl.tensor,
    batches: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    parts: tl.int32,
    span: tl.int32,
    reach: tl.int32,
    log2_scale: tl.tensor,
    bias: "Bias | None",
    UNIT: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Query i sees the keys up to i + reach. Neighbouring programs take neighbouring heads, as they lie in memory."""
    ROWS: tl.constexpr = q_tiles.tokens
    size: tl.constexpr = q_tiles.base.dtype.element_ty.primitive_bitwidth // 8
    tiles, dim = tl.cdiv(queries * group, ROWS), q_tiles.row_bytes // size
    key_head = tl.program_id(0) // tiles % key_heads
    part = tl.program_id(0) // tiles // key_heads % parts
    batch = tl.program_id(0) // tiles // key_heads // parts
    packed = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    query, head = packed // group, key_head * group + packed % group
    dims = tl.arange(0, q_tiles.padded_dim)[None, :]
    inside = (query < queries)[:, None] & (dims < dim)
    starts = query.to(tl.int64) * (q_tiles.token_bytes // size) + head.to(tl.int64) * (q_tiles.head_bytes // size)
    starts += batch.to(tl.int64) * (q_tiles.batch_bytes // size)
    q = tl.load(q_tiles.base + starts[:, None] + dims, inside, 0.0)

    last = tl.minimum(query + reach, keys - 1)[:, None]
    peak, total, weighted = nothing_seen(ROWS, q.shape[1])
    for key in range(part * span * COLUMNS, tl.minimum((part + 1) * span * COLUMNS, keys), COLUMNS):
        products = matmul(q, load_tile(k_tiles, batch, key, key_head).T)
        columns = tl.arange(0, COLUMNS)[None, :]
        place = batch, head[:, None], query[:, None], key + columns, queries
        tile, factor = logits_of(products, log2_scale, None, bias, place)
        tile = tl.where(columns <= last - key, tile, float("-inf"))
        v = load_tile(v_tiles, batch, key, key_head)
        peak, total, weighted = accumulate(peak, total, weighted, tile, v, factor, UNIT=UNIT)

    heads = key_heads * group
    row, rows = (batch.to(tl.int64) * queries + query) * heads + head, batches * queries * heads
    weighted_ptr, peak_ptr = places(parts_ptr, part * rows + row, parts * rows, dim)
    tl.store(weighted_ptr[:, None] + dims, weighted, inside)
    tl.store(peak_ptr, peak, query < queries)
    tl.store(peak_ptr + 1, total, query < queries)


def packing_pays(queries: int, keys: int) -> bool:
    """Whether other kernels would leave much of a tile of queries empty."""
    return queries <= _MOST_PACKED_QUERIES and worth_splitting(queries, keys)


def fills_the_card(q: Tensor, keys: int) -> bool:
    """Whether splitting the keys gives work to multiprocessors that whole tiles of queries would leave idle."""
    (programs,) = grid_over(q, _MOST_PACKED_QUERIES)
    return programs < gpu_of(q).multiprocessors and worth_splitting(q.shape[1], keys)


@functools.cache
def _tilings(dim: int, dtype: torch.dtype, gpu: Gpu) -> tuple[Tiling, ...]:
    """From the fewest rows to the most."""
    if dtype == torch.float32:
        return (Tiling(16, 32 if dim <= 64 else 16, 4, 1),)
    return tuple(Tiling(rows, 32 if dim > 128 else 64, 4, 3 if gpu.shared_bytes > 2**17 else 2) for rows in (16, 64))


def forward(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty."""
    (batch, queries, heads, dim), (_, keys, key_heads, _) = q.shape, k.shape
    group, gpu, tiles_of, bias = heads // key_heads, gpu_of(q), tiler(q), variant.bias
    rows, columns, warps, stages = choose(_tilings(dim, q.dtype, gpu), best=-1 if queries * group > 16 else 0)
    jobs = batch * key_heads * -(-queries * group // rows)
    parts, span = split_keys(jobs, -(-keys // columns), gpu.multiprocessors * _RESIDENTS, 2)
    q, log2_scale = positive_scale(q, variant.scale)
    sums, unit = empty_parts(q, parts, batch * queries * heads, dim), unit_of(bias)
    reach = keys if variant.right is None else keys - queries
    launch(attention_decode_kernel, (jobs * parts,))(
        *(strided(q, rows), tiles_of(k, columns), tiles_of(v, columns), sums, batch, queries, keys, key_heads, group),
        *(parts, span, reach, log2_scale, bias_of(bias, q, k), unit, columns),
        num_warps=warps,
        num_stages=stages,
    )
    out, lse = empty_outputs(q)
    join(sums, parts, out, lse, unit)
    return out, lse
