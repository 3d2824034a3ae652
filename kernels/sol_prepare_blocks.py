"""The one pass of `sol_prepare` over its inputs: the mean of each block of queries and keys, and the sum of its values.

Heads and channels count as one axis of H·D columns, so a program reads long runs of memory whatever D is. Each thread
owns 16 bytes of columns through all the rows of a block: sums across threads would take longer than the loads.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import aligned

BLOCK = 64
"""Tokens in a block."""

_THREADS_PER_WARP = 32
_STRIDES = [f"{tensor}_{axis}_stride" for tensor in "qkv" for axis in ("batch", "token", "head")]


@triton.jit
def _own(of_v: tl.tensor, of_q: tl.tensor, of_k: tl.tensor) -> tl.tensor:
    """The one that belongs to this program's input. Values go first, so that what is read next is still cached."""
    return tl.where(tl.program_id(1) == 0, of_v, tl.where(tl.program_id(1) == 1, of_q, of_k))


@triton.jit(do_not_specialize=[*_STRIDES, "tokens", "heads", "vectors"])
def _summarise(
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
    vectors: tl.int32,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Strides and D come in vectors of 16 bytes, which proves to the compiler that rows are aligned."""
    dim = vectors * VECTOR
    blocks, chunks = tl.cdiv(tokens, BLOCK), tl.cdiv(heads * dim, COLUMNS)
    summary = tl.program_id(0) // chunks
    batch, top = summary // blocks, summary % blocks * BLOCK
    column = tl.program_id(0) % chunks * COLUMNS + tl.arange(0, COLUMNS)
    length, inside = tl.minimum(tokens - top, BLOCK), column < heads * dim

    token_stride = tl.cast(_own(v_token_stride, q_token_stride, k_token_stride), tl.int64)
    offset = batch.to(tl.int64) * _own(v_batch_stride, q_batch_stride, k_batch_stride) + top * token_stride
    offset += (column // dim).to(tl.int64) * _own(v_head_stride, q_head_stride, k_head_stride)
    columns = _own(v_ptr, q_ptr, k_ptr) + (offset * VECTOR + column % dim)
    row = tl.arange(0, BLOCK)[:, None]
    tile = tl.load(columns + row * token_stride * VECTOR, mask=(row < length) & inside, other=0.0)
    total = tl.sum(tile.to(tl.float32), axis=0)

    out = summary.to(tl.int64) * heads * dim + column
    mean = tl.div_rn(total, length.to(tl.float32))
    if tl.program_id(1) == 0:
        tl.store(vc_ptr + out, total, mask=inside)
    elif tl.program_id(1) == 1:
        tl.store(q_mean_ptr + out, mean, mask=inside)
    else:
        tl.store(kc_ptr + out, mean, mask=inside)


def summarise_blocks(q: Tensor, k: Tensor, v: Tensor, kc: Tensor, vc: Tensor) -> Tensor:
    """Fills kc and vc, which are contiguous, and returns the queries' means in float32."""
    batch, blocks, heads, dim = kc.shape
    q_mean = torch.empty_like(kc, dtype=torch.float32)
    inputs = [aligned(x) for x in (q, k, v)]
    vector = 16 // q.element_size()
    strides = [stride // vector for x in inputs for stride in x.stride()[:3]]
    columns = _THREADS_PER_WARP * vector
    _summarise[(batch * blocks * triton.cdiv(heads * dim, columns), len(inputs))](
        *inputs, q_mean, kc, vc, *strides, q.shape[1], heads, dim // vector, vector, BLOCK, columns, num_warps=1
    )
    return q_mean
