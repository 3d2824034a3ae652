"""The one pass of `sol_prepare` over its inputs: the mean of each block of queries and keys, and the sum of its values.

Heads and channels count as one axis of H·D columns, so a program reads long runs of memory whatever D is. Each thread
owns 16 bytes of columns through all the rows of a block: sums across threads would take longer than the loads.
"""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import alongside, cdiv, choose, persistent_programs
from kernelgate.kernels._plans import launch

BLOCK = 64
"""Tokens in a block."""

_THREADS_PER_WARP = 32
_STRIDES = [f"{tensor}_{axis}_stride" for tensor in "qkv" for axis in ("batch", "token", "head")]
# Values go first, so that what is read next is still cached.
_V, _Q, _K = map(tl.constexpr, range(3))
# A second stream costs host time. Below this size of one input, the device would wait for the host.
_OVERLAP_BYTES = 2**31
# Without a number, ptxas takes 63 registers and keeps few loads in flight. Twelve such programs fill a multiprocessor.
_OPTIONS = {"num_warps": 1, "maxnreg": 168}
# Enough programs on a multiprocessor to keep the memory busy, and few enough to leave registers for other kernels.
_RESIDENTS = 8


@triton.jit
def _own(source: tl.tensor, of_v: tl.tensor, of_q: tl.tensor, of_k: tl.tensor) -> tl.tensor:
    return tl.where(source == _V, of_v, tl.where(source == _Q, of_q, of_k))


@triton.jit(do_not_specialize=[*_STRIDES, "first_source", "items", "tokens", "heads", "vectors"])
def sol_prepare_summaries_kernel(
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
    first_source: tl.int32,
    items: tl.int32,
    tokens: tl.int32,
    heads: tl.int32,
    vectors: tl.int32,
    VECTOR: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    MEAN_VALUES: tl.constexpr,
) -> None:
    """Strides and D come in vectors of 16 bytes, which proves to the compiler that rows are aligned."""
    source, dim = first_source + tl.program_id(1), vectors * VECTOR
    blocks, chunks = tl.cdiv(tokens, BLOCK), tl.cdiv(heads * dim, COLUMNS)
    batch_stride = _own(source, v_batch_stride, q_batch_stride, k_batch_stride)
    token_stride = _own(source, v_token_stride, q_token_stride, k_token_stride)
    head_stride = _own(source, v_head_stride, q_head_stride, k_head_stride)
    for item in range(tl.program_id(0), items, tl.num_programs(0)):
        summary = item // chunks
        batch, top = summary // blocks, summary % blocks * BLOCK
        column = item % chunks * COLUMNS + tl.arange(0, COLUMNS)
        length, inside = tl.minimum(tokens - top, BLOCK), column < heads * dim

        offset = batch * batch_stride + top * token_stride + column // dim * head_stride
        columns = _own(source, v_ptr, q_ptr, k_ptr) + (offset * VECTOR + column % dim)
        row = tl.arange(0, BLOCK)[:, None]
        tile = tl.load(columns + row * token_stride * VECTOR, mask=(row < length) & inside, other=0.0)
        total = tl.sum(tile.to(tl.float32), axis=0)

        out = summary.to(tl.int64) * heads * dim + column
        mean = tl.div_rn(total, length.to(tl.float32))
        if source == _V:
            tl.store(vc_ptr + out, mean if MEAN_VALUES else total, mask=inside)
        elif source == _Q:
            tl.store(q_mean_ptr + out, mean, mask=inside)
        else:
            tl.store(kc_ptr + out, mean, mask=inside)


def _launch(
    tensors: Sequence[Tensor], mean_values: bool, first_source: tl.constexpr, sources: int, residents: int = 0
) -> None:
    """`tensors` are the kernel's first six arguments. Without `residents`, each item has a program of its own."""
    q, k, v = tensors[:3]
    batch, tokens, heads, dim = q.shape
    vector = 16 // q.element_size()
    strides = [stride // vector for stride in (*q.stride()[:3], *k.stride()[:3], *v.stride()[:3])]
    columns = _THREADS_PER_WARP * vector
    items = batch * cdiv(tokens, BLOCK) * cdiv(heads * dim, columns)
    sizes = (first_source.value, items, tokens, heads, dim // vector)
    launch(sol_prepare_summaries_kernel, (persistent_programs(q, items, residents), sources))(
        *tensors, *strides, *sizes, vector, BLOCK, columns, mean_values, **_OPTIONS
    )


def summarise_blocks(
    q: Tensor, k: Tensor, v: Tensor, kc: Tensor, vc: Tensor, mean_values: bool, then: Callable[[Tensor], None]
) -> None:
    """Fills the contiguous kc and vc from aligned inputs, and calls `then` with the queries' means in float32.

    `then` may read kc but not vc: a large v is read alongside the kernels that it launches.
    """
    q_mean = torch.empty_like(kc, dtype=torch.float32)
    tensors = q, k, v, q_mean, kc, vc
    if choose(["in turn", "alongside"], best=v.nbytes >= _OVERLAP_BYTES) == "in turn":
        _launch(tensors, mean_values, _V, sources=3)
        then(q_mean)
        return
    _launch(tensors, mean_values, _Q, sources=2)
    with alongside(v, lambda: _launch(tensors, mean_values, _V, sources=1, residents=_RESIDENTS)):
        then(q_mean)
