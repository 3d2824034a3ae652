"""The one pass of `sol_prepare` over its inputs: the mean of each block of queries and keys, and the sum of its values.

Heads and channels count as one axis of H·D columns, so a program reads long runs of memory whatever D is.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import aligned

BLOCK = 64
"""Tokens in a block."""

_COLUMNS, _ROWS, _WARPS = 256, 64, 4


@triton.jit
def _summarise(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch_stride: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    MEAN: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    blocks, chunks = tl.cdiv(tokens, BLOCK), tl.cdiv(heads * DIM, COLUMNS)
    summary = (tl.program_id(0) // chunks).to(tl.int64)
    column = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)
    top = summary % blocks * BLOCK
    length = tl.minimum(tokens - top, BLOCK).to(tl.int32)
    inside = column < heads * DIM

    # Strides come in units of 16 bytes, which proves to the compiler that rows are aligned.
    VECTOR: tl.constexpr = 128 // x_ptr.dtype.element_ty.primitive_bitwidth
    vectors = summary // blocks * batch_stride + top * token_stride + (column // DIM).to(tl.int64) * head_stride
    x_columns = x_ptr + (vectors * VECTOR + column % DIM)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.static_range(0, BLOCK, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        x_tile = x_columns[None, :] + row.to(tl.int64) * token_stride * VECTOR
        sums += tl.load(x_tile, mask=(row < length) & inside[None, :], other=0.0).to(tl.float32)
    total = tl.sum(sums, axis=0)
    if MEAN:
        total = tl.div_rn(total, length.to(tl.float32))
    tl.store(out_ptr + summary * heads * DIM + column, total, mask=inside)


_STRIDES = [f"{tensor}_{axis}_stride" for tensor in "qkv" for axis in ("batch", "token", "head")]


@triton.jit(do_not_specialize=[*_STRIDES, "tokens", "heads"])
def _summarise_all(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    v_ptr: tl.tensor,
    q_mean_ptr: tl.tensor,
    kc_ptr: tl.tensor,
    vc_ptr: tl.tensor,
    q_batch_stride: tl.int64,
    q_token_stride: tl.int64,
    q_head_stride: tl.int64,
    k_batch_stride: tl.int64,
    k_token_stride: tl.int64,
    k_head_stride: tl.int64,
    v_batch_stride: tl.int64,
    v_token_stride: tl.int64,
    v_head_stride: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    # Values go first, so that the summaries which the next kernels read are the last to enter the cache.
    if tl.program_id(1) == 0:
        _summarise(
            v_ptr,
            vc_ptr,
            v_batch_stride,
            v_token_stride,
            v_head_stride,
            tokens,
            heads,
            False,
            DIM,
            BLOCK,
            ROWS,
            COLUMNS,
        )
    elif tl.program_id(1) == 1:
        _summarise(
            q_ptr,
            q_mean_ptr,
            q_batch_stride,
            q_token_stride,
            q_head_stride,
            tokens,
            heads,
            True,
            DIM,
            BLOCK,
            ROWS,
            COLUMNS,
        )
    else:
        _summarise(
            k_ptr, kc_ptr, k_batch_stride, k_token_stride, k_head_stride, tokens, heads, True, DIM, BLOCK, ROWS, COLUMNS
        )


def summarise_blocks(q: Tensor, k: Tensor, v: Tensor, kc: Tensor, vc: Tensor) -> Tensor:
    """Fills kc and vc, which are contiguous, and returns the queries' means in float32."""
    batch, blocks, heads, dim = kc.shape
    q_mean = torch.empty_like(kc, dtype=torch.float32)
    inputs = [aligned(x) for x in (q, k, v)]
    strides = [stride * q.element_size() // 16 for x in inputs for stride in x.stride()[:3]]
    _summarise_all[(batch * blocks * triton.cdiv(heads * dim, _COLUMNS), len(inputs))](
        *inputs, q_mean, kc, vc, *strides, q.shape[1], heads, dim, BLOCK, _ROWS, _COLUMNS, num_warps=_WARPS
    )
    return q_mean
