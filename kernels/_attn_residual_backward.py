"""The backward pass of `attn_residual`. With g = ∂out, γ = ∂lse and a_sn = g_s·v_n:

    δ_sn = p_sn (γ_s + a_sn − Σ_m p_sm a_sm)     e_sn = δ_sn r_n     c_n = r_n Σ_s e_sn z_sn / D
    ∂v_n = Σ_s (p_sn g_s + e_sn w_s) − c_n v_n   ∂w_s = Σ_tokens Σ_n e_sn v_n

The first kernel is the resident one here, or that of `_attn_residual_groups`. It leaves ∂v, and the small e as [block,
token, query]. The second is the matrix product e·v, split into shares that are then summed in a fixed order.
Σ_m p_sm a_sm equals g·out, but the rounded output is too coarse for it, as it nearly cancels against a_sn.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attn_residual_groups import attn_residual_groups_bwd_kernel, fill_small_groups, grouping
from kernelgate.kernels._attn_residual_tiles import (
    FOLDS,
    SIZE,
    UNSPECIALISED,
    UNSPECIALISED_BACKWARD,
    Config,
    folded_products,
    load_tile,
    normalised_logits,
    on_diagonal,
    scale_for,
    strides_in,
    tile_columns,
    tile_rows,
    token_rows,
    vector_length,
    widest_resident,
)
from kernelgate.kernels._helpers import aligned, cdiv, choose, gpu_of, on_supported_gpu, persistent_programs
from kernelgate.kernels._plans import launch


@triton.jit(do_not_specialize=UNSPECIALISED_BACKWARD)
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
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    dim = vectors * VECTOR
    row, index, column = tile_rows(), tl.arange(0, SIZE).to(tl.int64), tile_columns(SIZE, WIDTH, SLICES)
    query, block = index[:, None], index[None, :]
    w = load_tile(w_ptr + row * dim, row < queries, column, dim)

    for step in range(tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0))):
        token = tl.program_id(0) + step * tl.num_programs(0)
        lse = tl.load(lse_ptr + query * tokens + token, mask=query < queries, other=0.0)
        grad_lse = tl.load(grad_lse_ptr + query * tokens + token, mask=query < queries, other=0.0)
        v = load_tile(v_ptr + (row * v_block_stride + token * v_token_stride) * VECTOR, row < blocks, column, dim)
        w_products = folded_products(w, v)
        g = load_tile(g_ptr + (row * g_query_stride + token * g_token_stride) * VECTOR, row < queries, column, dim)
        g_products = folded_products(g, v)

        z, r = normalised_logits(w_products, folded_products(v, v), blocks, dim, eps)
        p = tl.exp(tl.where(block < blocks, z - lse, -float("inf")))
        a = tl.sum(g_products, axis=0)
        e = p * (a - tl.sum(p * a, axis=1, keep_dims=True) + grad_lse) * r
        c = tl.sum(e * z * r, axis=0, keep_dims=True) / dim
        c = tl.reshape(tl.broadcast_to(c, (FOLDS, SIZE)), (FOLDS * SIZE, 1))

        scale = scale_for(tl.max(tl.abs(e)))
        w_weights = on_diagonal(tl.trans(e / scale).to(v.dtype), SLICES)
        g_weights = on_diagonal(tl.trans(p).to(v.dtype), SLICES)
        dv = tl.dot(g_weights, g, tl.dot(w_weights, w) * scale - c * v.to(tl.float32))
        tl.store(dv_ptr + (row * tokens + token) * dim + column, dv, mask=(row < blocks) & (column < dim))
        tl.store(e_ptr + (block * tokens + token) * SIZE + query, e, mask=block < blocks)


@triton.jit(do_not_specialize=UNSPECIALISED)
def attn_residual_bwd_dq_kernel(
    v_ptr: tl.tensor,
    e_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    tokens: tl.tensor,
    v_block_stride: tl.int64,
    v_token_stride: tl.int64,
    blocks: tl.tensor,
    queries: tl.tensor,
    vectors: tl.tensor,
    DTYPE: tl.constexpr,
    QUERIES: tl.constexpr,
    VECTOR: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    share = tl.program_id(1)
    dim = vectors * VECTOR
    query = tl.arange(0, QUERIES)[:, None]
    column = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    row = tl.arange(0, DEPTH)[:, None]
    v_rows, e_rows = v_ptr + row * v_token_stride * VECTOR, e_ptr + row * QUERIES + tl.arange(0, QUERIES)[None, :]

    dw = tl.zeros((QUERIES, WIDTH), tl.float32)
    for step in tl.range(share, tl.cdiv(tokens, DEPTH) * blocks, tl.num_programs(1), num_stages=STAGES):
        block, first = (step % blocks).to(tl.int64), step // blocks * DEPTH
        real = row < tokens - first
        v = load_tile(v_rows + (block * v_block_stride + first * v_token_stride) * VECTOR, real, column, dim)
        e = tl.trans(tl.load(e_rows + (block * tokens + first) * QUERIES, real, 0.0))
        scale = scale_for(tl.max(tl.abs(e), axis=1, keep_dims=True))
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


def _config(v: Tensor, queries: int, dtype: torch.dtype) -> Config:
    """The products take their operands in the dtype of the gradients, so float32 ones are as exact as they look."""
    blocks, _, dim = v.shape
    if dtype == torch.float32:
        return Config(warps=4, width=16, heights=(16, 16))
    # A resident program's warps cover D with twice their width each, which is wasted on a much smaller D.
    if blocks <= 8 and queries <= 8 and 1024 < dim <= widest_resident(v):
        return Config(warps=4, width=256, residents=2)
    if blocks <= 8 and queries <= 8 and 256 < dim <= 512:
        return Config(warps=2, width=128, stages=3, residents=4)
    if dim <= 256:
        return Config(warps=1, width=64, stages=3, heights=(16, 16))
    if fill_small_groups(blocks, queries):
        return Config(warps=2, width=128, stages=3, heights=(16, 16))
    return Config(warps=2, width=64, stages=4)


def _product_configs(dtype: torch.dtype) -> list[ProductConfig]:
    if dtype == torch.float32:
        return [ProductConfig(depth=32, width=64)]
    return [ProductConfig(depth=64, width=128, programs_per_multiprocessor=2)]


def launch_backward(
    values: Tensor, queries: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """∂values and ∂queries in `dtype`. No dimension may be empty."""
    v, w, g = token_rows(values), aligned(queries.contiguous()), token_rows(grad_out)
    (blocks, tokens, dim), count, vector = v.shape, w.shape[0], vector_length(v)
    sizes = (*strides_in(v, vector), blocks, count, dim // vector)
    product = choose(_product_configs(dtype))
    strips = cdiv(dim, product.width)
    programs = gpu_of(v).multiprocessors * product.programs_per_multiprocessor
    share_count = min(cdiv(tokens, product.depth) * blocks, max(1, programs // strips))
    config = choose([_config(v, count, dtype)])
    group, rows = grouping(blocks, count, config.heights)
    padded_queries = SIZE.value if config.residents else rows[1]

    dv = v.new_empty(*values.shape, dtype=dtype)
    e = lse.new_empty(blocks, tokens, padded_queries)
    shares = lse.new_empty(share_count, *w.shape)
    arguments = v, w, g, lse.contiguous(), grad_lse.contiguous(), dv, e, *strides_in(g, vector), *sizes, tokens, eps
    with on_supported_gpu(v):
        if config.residents:
            start = launch(attn_residual_bwd_dv_kernel, (persistent_programs(v, tokens, config.residents),))
            start(*arguments, vector, **config.options())
        else:
            start = launch(attn_residual_groups_bwd_kernel, (cdiv(tokens, group),))
            start(*arguments, group, rows, vector, STAGES=config.stages, **config.options())
        launch(attn_residual_bwd_dq_kernel, (strips, share_count))(
            *(v, e, shares, tokens, *sizes),
            DTYPE=_OPERANDS[dtype],
            QUERIES=padded_queries,
            VECTOR=vector,
            DEPTH=product.depth,
            WIDTH=product.width,
            STAGES=product.stages,
            num_warps=product.warps,
        )
    return dv, shares.sum(0).to(dtype)
