"""The one pass of `sol_prepare` over its inputs: the mean of each block of queries and keys, and the sum of its values.

Heads and channels count as one axis of H·D columns, so a program reads long runs of memory whatever D is. Each thread
owns 16 bytes of columns through all the rows of a block: sums across threads would take longer than the loads.
"""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import aligned

BLOCK = 64
"""Tokens in a block."""

_THREADS_PER_WARP = 32


@triton.jit(do_not_specialize=["batch_stride", "token_stride", "head_stride", "tokens", "heads", "vectors", "mean"])
def _summarise(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    batch_stride: tl.int64,
    token_stride: tl.int64,
    head_stride: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    vectors: tl.int32,
    mean: tl.int32,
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

    offset = batch * batch_stride + top * token_stride + column // dim * head_stride
    columns = x_ptr + (offset * VECTOR + column % dim)
    row = tl.arange(0, BLOCK)[:, None]
    tile = tl.load(columns + row * token_stride * VECTOR, mask=(row < length) & inside, other=0.0)
    total = tl.sum(tile.to(tl.float32), axis=0)
    if mean:
        total = tl.div_rn(total, length.to(tl.float32))
    tl.store(out_ptr + summary.to(tl.int64) * heads * dim + column, total, mask=inside)


def _write_summaries(x: Tensor, out: Tensor, mean: bool) -> None:
    batch, blocks, heads, dim = out.shape
    x, vector = aligned(x), 16 // x.element_size()
    strides = [stride // vector for stride in x.stride()[:3]]
    columns = _THREADS_PER_WARP * vector
    _summarise[(batch * blocks * triton.cdiv(heads * dim, columns),)](
        x, out, *strides, x.shape[1], heads, dim // vector, int(mean), vector, BLOCK, columns, num_warps=1
    )


def summarise_blocks(
    q: Tensor, k: Tensor, v: Tensor, kc: Tensor, vc: Tensor, v_stream: torch.cuda.Stream | None = None
) -> Tensor:
    """Fills kc and vc, which are contiguous, and returns the queries' means in float32."""
    q_mean = torch.empty_like(kc, dtype=torch.float32)
    _write_summaries(q, q_mean, mean=True)
    _write_summaries(k, kc, mean=True)
    with contextlib.nullcontext() if v_stream is None else torch.cuda.stream(v_stream):
        _write_summaries(v, vc, mean=False)
    return q_mean
