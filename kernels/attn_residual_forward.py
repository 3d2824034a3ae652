"""The forward pass of `attn_residual`: a program for each token.

    z_sn = r_n (w_s·v_n)     L_s = ln Σ_n exp z_sn     o_s = Σ_n exp(z_sn − L_s) v_n

It walks along D twice, for the logits and then for the outputs. Where one chunk covers D the compiler merges the two
loads, and the values stay on the chip. Otherwise the second walk finds them in the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import aligned, choose, on_device_of
from kernelgate.kernels.attn_residual_tiles import (
    Config,
    Tiling,
    add_products,
    chunk_columns,
    load_tile,
    normalised_logits,
    on_diagonal,
    tile_rows,
    token_rows,
)


@triton.jit(do_not_specialize=["v_block_stride", "v_token_stride", "blocks", "queries", "vectors"])
def _attend(
    v_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    v_block_stride: tl.int64,
    v_token_stride: tl.int64,
    blocks: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    FOLDS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    token, tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    dim = vectors * VECTOR
    row = tile_rows(SIZE, FOLDS)
    v_rows = v_ptr + (row * v_block_stride + token * v_token_stride) * VECTOR

    products = tl.zeros((SLICES, SIZE, SIZE), tl.float32)
    gram = tl.zeros_like(products)
    for chunk in range(CHUNKS):
        column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
        v = load_tile(v_rows, row < blocks, column, dim)
        products = add_products(products, load_tile(w_ptr + row * dim, row < queries, column, dim), v)
        gram = add_products(gram, v, v)

    index = tl.arange(0, SIZE)
    z, _ = normalised_logits(products, gram, blocks, dim, eps)
    z = tl.where(index[None, :] < blocks, z, -float("inf"))
    peak = tl.max(z, axis=1)
    weight = tl.exp(z - peak[:, None])
    total = tl.sum(weight, axis=1)
    p = on_diagonal((weight / total[:, None]).to(v_ptr.dtype.element_ty), FOLDS, SLICES)

    for chunk in range(CHUNKS):
        column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
        out = tl.dot(p, load_tile(v_rows, row < blocks, column, dim), input_precision="ieee")
        tl.store(out_ptr + (row * tokens + token) * dim + column, out, mask=(row < queries) & (column < dim))
    tl.store(lse_ptr + index * tokens + token, peak + tl.log(total), mask=index < queries)


def _configs(tiling: Tiling, dtype: torch.dtype) -> list[Config]:
    if dtype == torch.float32:
        return [Config(warps=4, width=16)]
    return [tiling.covering(width=64 if tiling.size == 32 else 128, most_warps=8)]


def launch_forward(values: Tensor, queries: Tensor, out: Tensor, lse: Tensor, eps: float) -> None:
    """Fills the contiguous `out` and `lse`. No dimension may be empty."""
    v, w = token_rows(values), aligned(queries.contiguous())
    blocks, tokens, dim = v.shape
    tiling = Tiling.of(v, w)
    sizes = (*tiling.strides(v), blocks, w.shape[0], dim // tiling.vector)
    with on_device_of(v):
        _attend[(tokens,)](v, w, out, lse, *sizes, eps, **tiling.options(choose(_configs(tiling, v.dtype))))
