"""The backward pass of `attn_residual`. With g = ∂out, γ = ∂lse and a_sn = g_s·v_n:

    δ_sn = p_sn (γ_s + a_sn − Σ_m p_sm a_sm)     e_sn = δ_sn r_n     c_n = r_n Σ_s e_sn z_sn / D
    ∂v_n = Σ_s (p_sn g_s + e_sn w_s) − c_n v_n   ∂w_s = Σ_tokens Σ_n e_sn v_n

The first kernel walks along a token's D twice or is RESIDENT, as in the forward pass, and leaves ∂v and the small e.
The second is the matrix product e·v, split along the tokens into shares that are then summed in a fixed order.
Σ_m p_sm a_sm equals g·out, but the rounded output is too coarse for it, as it nearly cancels against a_sn.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attn_residual_tiles import (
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
from kernelgate.kernels._helpers import aligned, cdiv, choose, gpu_of, on_supported_gpu
from kernelgate.kernels._plans import launch

_SIZES = ["v_block_stride", "v_token_stride", "blocks", "queries", "vectors", "tokens"]


@triton.jit
def _scale_for(largest: tl.tensor) -> tl.tensor:
    """e can lie far outside float16's range where the gradients don't. Divided by this, it reaches 2¹⁴ at most."""
    return tl.maximum(largest * 2.0**-14, 2.0**-120)


@triton.jit(do_not_specialize=[*_SIZES, "g_query_stride", "g_token_stride", "lse_ptr", "grad_lse_ptr"])
def attn_residual_bwd_dv_kernel(
    v_ptr: tl.tensor,
    w_ptr: tl.tensor,
    g_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    dv_ptr: tl.tensor,
    e_ptr: tl.tensor,
    g_query_stride: tl.int64,
    g_token_stride: tl.int64,
    v_block_stride: tl.int64,
    v_token_stride: tl.int64,
    blocks: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    FOLDS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    RESIDENT: tl.constexpr,
) -> None:
    dim = vectors * VECTOR
    row, index = tile_rows(SIZE, FOLDS), tl.arange(0, SIZE).to(tl.int64)
    query, block = index[:, None], index[None, :]
    w_rows = w_ptr + row * dim
    w_kept = load_tile(w_rows, row < queries, chunk_columns(0, SIZE, FOLDS, WIDTH, SLICES), dim) if RESIDENT else None
    steps = tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0)) if RESIDENT else 1
    chunks = 1 if RESIDENT else tl.cdiv(dim, SLICES * FOLDS * WIDTH)
    # The products take their operands in the dtype of the gradients, so float32 ones are as exact as they look.
    dtype = dv_ptr.dtype.element_ty

    for step in range(steps):
        token = tl.program_id(0) + step * tl.num_programs(0)
        v_rows = v_ptr + (row * v_block_stride + token * v_token_stride) * VECTOR
        g_rows = g_ptr + (row * g_query_stride + token * g_token_stride) * VECTOR
        lse = tl.load(lse_ptr + query * tokens + token, mask=query < queries, other=0.0)
        grad_lse = tl.load(grad_lse_ptr + query * tokens + token, mask=query < queries, other=0.0)
        w_products = tl.zeros((SLICES, SIZE, SIZE), tl.float32)
        g_products = tl.zeros_like(w_products)
        gram = tl.zeros_like(w_products)
        for chunk in range(chunks):
            column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
            v = load_tile(v_rows, row < blocks, column, dim)
            w = w_kept if RESIDENT else load_tile(w_rows, row < queries, column, dim)
            w_products = add_products(w_products, w, v)
            g_products = add_products(g_products, load_tile(g_rows, row < queries, column, dim), v)
            gram = add_products(gram, v, v)

        z, r = normalised_logits(w_products, gram, blocks, dim, eps)
        p = tl.exp(tl.where(block < blocks, z - lse, -float("inf")))
        a = tl.sum(g_products, axis=0)
        e = p * (a - tl.sum(p * a, axis=1, keep_dims=True) + grad_lse) * r
        c = tl.sum(e * z * r, axis=0, keep_dims=True) / dim
        c = tl.reshape(tl.broadcast_to(c, (FOLDS, SIZE)), (FOLDS * SIZE, 1))

        scale = _scale_for(tl.max(tl.abs(e)))
        w_weights = on_diagonal(tl.trans(e / scale).to(dtype), FOLDS, SLICES)
        g_weights = on_diagonal(tl.trans(p).to(dtype), FOLDS, SLICES)
        for chunk in range(chunks):
            column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
            v = load_tile(v_rows, row < blocks, column, dim).to(tl.float32)
            w = w_kept if RESIDENT else load_tile(w_rows, row < queries, column, dim)
            g = load_tile(g_rows, row < queries, column, dim)
            dv = tl.dot(w_weights, tl.cast(w, dtype), input_precision="ieee") * scale - c * v
            dv = tl.dot(g_weights, tl.cast(g, dtype), dv, input_precision="ieee")
            tl.store(dv_ptr + (row * tokens + token) * dim + column, dv, mask=(row < blocks) & (column < dim))
        tl.store(e_ptr + (query * tokens + token) * SIZE + block, e, mask=query < queries)


@triton.jit(do_not_specialize=_SIZES)
def attn_residual_bwd_dq_kernel(
    v_ptr: tl.tensor,
    e_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    tokens: tl.int64,
    v_block_stride: tl.int64,
    v_token_stride: tl.int64,
    blocks: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    DTYPE: tl.constexpr,
    SIZE: tl.constexpr,
    VECTOR: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    share = tl.program_id(1)
    dim = vectors * VECTOR
    query = tl.arange(0, SIZE)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    pairs = tokens * SIZE

    dw = tl.zeros((SIZE, WIDTH), tl.float32)
    for start in tl.range(share * DEPTH, pairs, tl.num_programs(1) * DEPTH, num_stages=STAGES):
        # Each row of the tile of values is a pair of a token and a block.
        row = tl.arange(0, DEPTH).to(tl.int64)
        token, block = start // SIZE + row[:, None] // SIZE, row[:, None] % SIZE
        v_rows = v_ptr + (block * v_block_stride + token * v_token_stride) * VECTOR
        v = load_tile(v_rows, (block < blocks) & (token < tokens), column, dim)
        e = load_tile(e_ptr + query * pairs, query < queries, start + row[None, :], pairs)
        scale = _scale_for(tl.max(tl.abs(e), axis=1, keep_dims=True))
        dw += tl.dot((e / scale).to(DTYPE), v.to(DTYPE), input_precision="ieee") * scale
    tl.store(shares_ptr + (share * queries + query) * dim + column, dw, mask=(query < queries) & (column < dim))


@dataclass(frozen=True)
class ProductConfig:
    depth: int
    width: int
    warps: int = 4
    stages: int = 3
    programs_per_multiprocessor: int = 4


_OPERANDS = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def _walk_configs(tiling: Tiling, dtype: torch.dtype) -> list[Config]:
    if dtype == torch.float32:
        return [Config(warps=4, width=16)]
    if tiling.size > 8:
        return [Config(warps=4, width=1024 // tiling.size, stages=3)]
    # A resident program's warps cover D with twice their width each, which is wasted on a much smaller D.
    if 1024 < tiling.dim <= 2048 and tiling.fits_widest_resident:
        return [Config(warps=4, width=256, residents=2)]
    if 256 < tiling.dim <= 512:
        return [Config(warps=2, width=128, stages=3, residents=4)]
    return [Config(warps=1, width=64) if tiling.dim < 1024 else Config(warps=2, width=128)]


def _product_configs(dtype: torch.dtype) -> list[ProductConfig]:
    if dtype == torch.float32:
        return [ProductConfig(depth=32, width=64)]
    return [ProductConfig(depth=64, width=128, programs_per_multiprocessor=2)]


def launch_backward(
    values: Tensor, queries: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """∂values and ∂queries in `dtype`. No dimension may be empty."""
    v, w, g = token_rows(values), aligned(queries.contiguous()), token_rows(grad_out)
    blocks, tokens, dim = v.shape
    tiling = Tiling.of(v, w)
    sizes = (*tiling.strides(v), blocks, w.shape[0], dim // tiling.vector)
    product = choose(_product_configs(dtype))
    strips = cdiv(dim, product.width)
    programs = gpu_of(v).multiprocessors * product.programs_per_multiprocessor
    share_count = min(cdiv(tokens * tiling.size, product.depth), max(1, programs // strips))
    walk = choose(_walk_configs(tiling, dtype))

    dv = v.new_empty(*values.shape, dtype=dtype)
    e = lse.new_empty(w.shape[0], tokens, tiling.size)
    shares = lse.new_empty(share_count, *w.shape)
    with on_supported_gpu(v):
        launch(attn_residual_bwd_dv_kernel, (walk.programs(v),))(
            *(v, w, g, lse.contiguous(), grad_lse.contiguous(), dv, e, *tiling.strides(g), *sizes, tokens, eps),
            **tiling.options(walk),
        )
        launch(attn_residual_bwd_dq_kernel, (strips, share_count))(
            *(v, e, shares, tokens, *sizes),
            DTYPE=_OPERANDS[dtype],
            SIZE=tiling.size,
            VECTOR=tiling.vector,
            DEPTH=product.depth,
            WIDTH=product.width,
            STAGES=product.stages,
            num_warps=product.warps,
        )
    return dv, shares.sum(0).to(dtype)
