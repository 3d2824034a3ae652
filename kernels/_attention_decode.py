"""The forward pass for few queries, which is bound by reading the keys, or else by the host.

The rows of a tile are the queries of all heads in a group, so that a key is read once for all of them. Where that
leaves multiprocessors idle, the keys are split over the programs, and `_attention_parts` joins what they leave.

The kernel takes plain pointers and integers. Tensor descriptors are no faster here, and cost the host more.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias, bias_of, unit_of
from kernelgate.kernels._attention_memory import padded
from kernelgate.kernels._attention_parts import (
    Workspaces,
    counted_parts,
    empty_parts,
    join,
    join_if_last,
    places,
    split_keys,
    worth_splitting,
)
from kernelgate.kernels._attention_sequences import grid_over
from kernelgate.kernels._attention_softmax import accumulate, logits_of, lse_of, matmul, nothing_seen, reciprocal
from kernelgate.kernels._attention_tiles import empty_outputs, positive_scale
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import Gpu, choose, gpu_of
from kernelgate.kernels._plans import launch

_MOST_PACKED_QUERIES = 64
_RESIDENTS = 2
"""The programs that share a multiprocessor."""
_JOINS = ("kernel", "last")
"""Who joins the parts: a kernel of its own, or each job's last program. That is slower on the card, but one launch."""
_MOST_FLOATS_TO_JOIN = 2**15
"""For more, one program would take longer than the host does to launch a join."""
_STRIDES = [f"{tensor}_{axis}" for tensor in "qkv" for axis in ("batch", "head", "token")]
_SIZES = ["batches", "queries", "keys", "key_heads", "group", "octets", "parts", "span", "reach"]


@triton.jit
def _stepped(ptr: tl.tensor, index: tl.tensor, stride: tl.tensor) -> tl.tensor:
    """Rounding changes no stride of an aligned tensor, but tells the compiler that it may load vectors."""
    vector: tl.constexpr = 128 // ptr.dtype.element_ty.primitive_bitwidth
    return ptr + index * (stride // vector * vector)


@triton.jit(do_not_specialize=[*_STRIDES, *_SIZES])
def attention_decode_kernel(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    parts_ptr: "tl.tensor | None",
    out_ptr: "tl.tensor | None",
    lse_ptr: "tl.tensor | None",
    q_batch: tl.int64,
    q_head: tl.int64,
    q_token: tl.int64,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_token: tl.int64,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_token: tl.int64,
    batches: tl.int64,
    queries: tl.int32,
    keys: tl.int32,
    key_heads: tl.int32,
    group: tl.int32,
    octets: tl.int32,
    parts: tl.int32,
    span: tl.int32,
    reach: tl.int32,
    log2_scale: tl.tensor,
    bias: "Bias | None",
    UNIT: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Query i sees the keys up to i + reach. SHAPE is a tile's rows, keys and channels.

    It writes parts, or results. Given room for both, it also joins the parts, which takes one query.
    """
    ROWS: tl.constexpr = SHAPE[0]
    COLUMNS: tl.constexpr = SHAPE[1]
    tiles, dim = tl.cdiv(queries * group, ROWS), octets * 8
    # Neighbouring programs take neighbouring heads, as they lie in memory.
    key_head = tl.program_id(0) // tiles % key_heads
    part = tl.program_id(0) // tiles // key_heads % parts
    batch = tl.program_id(0) // tiles // key_heads // parts
    own_tile = tl.program_id(0) % tiles
    packed = own_tile * ROWS + tl.arange(0, ROWS)
    query, head = packed // group, key_head * group + packed % group
    dims = tl.arange(0, SHAPE[2])[None, :]
    inside = (query < queries)[:, None] & (dims < dim)
    q_rows = _stepped(_stepped(_stepped(q_ptr, batch, q_batch), head, q_head), query, q_token)
    q = tl.load(q_rows[:, None] + dims, inside, 0.0)
    tokens = tl.arange(0, COLUMNS)[:, None]
    k_tile = _stepped(_stepped(_stepped(k_ptr, batch, k_batch), key_head, k_head), tokens, k_token) + dims
    v_tile = _stepped(_stepped(_stepped(v_ptr, batch, v_batch), key_head, v_head), tokens, v_token) + dims

    last = tl.minimum(query + reach, keys - 1)[:, None]
    peak, total, weighted = nothing_seen(ROWS, q.shape[1])
    for key in range(part * span * COLUMNS, tl.minimum((part + 1) * span * COLUMNS, keys), COLUMNS):
        given = (tokens < keys - key) & (dims < dim)
        products = matmul(q, tl.load(_stepped(k_tile, key, k_token), given, 0.0).T)
        columns = tl.arange(0, COLUMNS)[None, :]
        place = batch, head[:, None], query[:, None], key + columns, queries
        tile, factor = logits_of(products, log2_scale, None, bias, place)
        tile = tl.where(columns <= last - key, tile, float("-inf"))
        v = tl.load(_stepped(v_tile, key, v_token), given, 0.0)
        peak, total, weighted = accumulate(peak, total, weighted, tile, v, factor, UNIT=UNIT)

    heads = key_heads * group
    row, rows = (batch.to(tl.int64) * queries + query) * heads + head, batches * queries * heads
    if parts_ptr is None:
        tl.store(out_ptr + row[:, None] * dim + dims, weighted * reciprocal(total)[:, None], inside)
        if lse_ptr is not None:
            lse_ptr += (batch.to(tl.int64) * heads + head) * queries + query
            tl.store(lse_ptr, lse_of(peak, total, UNIT), query < queries)
    else:
        weighted_ptr, peak_ptr = places(parts_ptr, part * rows + row, parts * rows, dim)
        tl.store(weighted_ptr[:, None] + dims, weighted, inside)
        tl.store(peak_ptr, peak, query < queries)
        tl.store(peak_ptr + 1, total, query < queries)
        if out_ptr is not None:
            owner, before = batch * key_heads + key_head, own_tile * ROWS
            job, first_row = owner * tiles + own_tile, owner * group + before
            job_rows = tl.minimum(group - before, ROWS)
            join_if_last(parts_ptr, out_ptr, lse_ptr, job, first_row, job_rows, parts, rows, octets, UNIT)


def packing_pays(queries: int, keys: int) -> bool:
    """Whether other kernels would leave much of a tile of queries empty."""
    return queries == 1 or (queries <= _MOST_PACKED_QUERIES and worth_splitting(queries, keys))


def fills_the_card(q: Tensor, keys: int) -> bool:
    """Whether splitting the keys gives work to multiprocessors that whole tiles of queries would leave idle."""
    (programs,) = grid_over(q, _MOST_PACKED_QUERIES)
    return programs < gpu_of(q).multiprocessors and worth_splitting(q.shape[1], keys)


@functools.cache
def _tilings(dim: int, dtype: torch.dtype, gpu: Gpu) -> tuple[tuple[tuple[int, int, int], int], ...]:
    """Each one's shape and stages, from the fewest rows to the most."""
    if dtype == torch.float32:
        return (((16, 32 if dim <= 64 else 16, padded(dim)), 1),)
    stages = 3 if gpu.shared_bytes > 2**17 else 2
    return tuple(((rows, 32 if dim > 128 else 64, padded(dim)), stages) for rows in (16, 64))


def forward(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty."""
    q, log2_scale = positive_scale(q, variant.scale)
    (batch, queries, heads, dim), (_, keys, key_heads, _) = q.shape, k.shape
    (q_batch, q_token, q_head, _), (k_batch, k_token, k_head, _) = q.stride(), k.stride()
    v_batch, v_token, v_head, _ = v.stride()
    out, lse = empty_outputs(q)
    strides = q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token
    sizes, reach = (batch, queries, heads, dim, keys, key_heads), keys if variant.right is None else keys - queries
    fill(q, k, v, out, lse, sizes, strides, reach, log2_scale, bias_of(variant.bias, q, k), None)
    return out, lse


def fill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor | None,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    reach: int,
    log2_scale: float,
    bias: Bias | None,
    workspaces: Workspaces | None,
) -> None:
    """Fills the contiguous out and lse. Only the `strides` say in which order the inputs' axes lie.

    A caller that keeps `workspaces` is spared an allocation and a launch, if it has one query.
    """
    batch, queries, heads, dim, keys, key_heads = sizes
    group, rows, gpu, unit = heads // key_heads, batch * queries * heads, gpu_of(q), unit_of(bias)
    shape, stages = choose(_tilings(dim, q.dtype, gpu), -1 if queries * group > 16 else 0)
    jobs = batch * key_heads * -(-queries * group // shape[0])
    parts, span = split_keys(jobs, -(-keys // shape[1]), gpu.multiprocessors * _RESIDENTS, 2)
    one_may_join = queries == 1 and parts * group * dim <= _MOST_FLOATS_TO_JOIN
    written: tuple[Any, Tensor | None, Tensor | None]
    if parts == 1:
        written = None, out, lse
    elif one_may_join and choose(_JOINS, workspaces is not None) == "last":
        written = counted_parts(q, parts, rows, dim, jobs, {} if workspaces is None else workspaces), out, lse
    else:
        written = empty_parts(q, parts, rows, dim), None, None
    launch(attention_decode_kernel, (jobs * parts,))(
        q, k, v, *written, *strides, batch, queries, keys, key_heads, group, dim // 8, parts, span, reach, log2_scale,
        bias, unit, shape, num_stages=stages,
    )  # fmt: skip
    if written[1] is None:
        join(written[0], parts, out, lse, unit)
