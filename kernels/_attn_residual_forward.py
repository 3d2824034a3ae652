"""The forward pass of `attn_residual`.

    z_sn = r_n (w_s·v_n)     L_s = ln Σ_n exp z_sn     o_s = Σ_n exp(z_sn − L_s) v_n

A program walks along a token's D twice, for the logits and then for the outputs, and the second walk finds the values
in the cache. Where one chunk covers D the program can be RESIDENT instead: the compiler merges the two loads, the
queries stay on the chip too, and it goes through many tokens, loading the next while it works on one.

Its tiles have 8 rows, and twice as many would halve its speed. So it takes a NINTH source apart: models have eight
blocks and the embedding. With a tenth, the registers overflow.
"""

import functools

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
from kernelgate.kernels._helpers import aligned, choose, on_supported_gpu
from kernelgate.kernels._plans import launch


@triton.jit
def _ninth_logits(w: tl.tensor, v: tl.tensor, dim: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """z of that source, which comes as [slice, fold, column]."""
    FOLDS: tl.constexpr = v.shape[1]
    fold = tl.arange(0, FOLDS)
    products = tl.reshape(tl.dot(w, tl.permute(v, (0, 2, 1))), (v.shape[0], FOLDS, w.shape[1] // FOLDS, FOLDS))
    logits = tl.sum(tl.sum(tl.sum(tl.where(fold[:, None, None] == fold, products, 0.0), 3), 1), 0)
    return logits * tl.rsqrt(tl.sum(v.to(tl.float32) * v) / dim + eps)


@triton.jit(do_not_specialize=["v_block_stride", "v_token_stride", "blocks", "queries", "vectors", "tokens"])
def attn_residual_fwd_kernel(
    v_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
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
    NINTH: tl.constexpr = False,
) -> None:
    dim = vectors * VECTOR
    row, index = tile_rows(SIZE, FOLDS), tl.arange(0, SIZE)
    w_rows = w_ptr + row * dim
    if RESIDENT:
        w_kept = load_tile(w_rows, row < queries, chunk_columns(0, SIZE, FOLDS, WIDTH, SLICES), dim)
    if NINTH:
        # The result of a product stays in registers, which leaves its shared memory to the ninth source.
        zeros = tl.zeros_like(w_kept)
        w_kept = tl.dot(tl.zeros((SLICES, FOLDS * SIZE, FOLDS * SIZE), zeros.dtype), zeros, w_kept.to(tl.float32))
        w_kept = w_kept.to(zeros.dtype)
    # A loop of one step is compiled away, and with it the registers that it would hold.
    steps = tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0)) if RESIDENT else 1
    chunks = 1 if RESIDENT else tl.cdiv(dim, SLICES * FOLDS * WIDTH)

    for step in range(steps):
        token = (tl.program_id(0) + step * tl.num_programs(0)).to(tl.int64)
        v_rows = v_ptr + (row * v_block_stride + token * v_token_stride) * VECTOR
        products = tl.zeros((SLICES, SIZE, SIZE), tl.float32)
        gram = tl.zeros_like(products)
        for chunk in range(chunks):
            column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
            v = load_tile(v_rows, row < blocks, column, dim)
            w = w_kept if RESIDENT else load_tile(w_rows, row < queries, column, dim)
            products, gram = add_products(products, w, v), add_products(gram, v, v)

        z = normalised_logits(products, gram, blocks, dim, eps)[0]
        z = tl.where(index[None, :] < blocks, z, -float("inf"))
        peak = tl.max(z, axis=1)
        if NINTH:
            ninth_row = v_ptr + (SIZE * v_block_stride + token * v_token_stride) * VECTOR
            ninth = load_tile(ninth_row, True, chunk_columns(0, 1, FOLDS, WIDTH, SLICES), dim)
            z_ninth = _ninth_logits(w_kept, ninth, dim, eps)
            peak = tl.maximum(peak, z_ninth)
        weight = tl.exp(z - peak[:, None])
        total = tl.sum(weight, axis=1)
        if NINTH:
            weight_ninth = tl.exp(z_ninth - peak)
            total += weight_ninth
        p = on_diagonal((weight / total[:, None]).to(v_ptr.dtype.element_ty), FOLDS, SLICES)

        for chunk in range(chunks):
            column = chunk_columns(chunk, SIZE, FOLDS, WIDTH, SLICES)
            out = tl.dot(p, load_tile(v_rows, row < blocks, column, dim), input_precision="ieee")
            if NINTH:
                out += tl.reshape((weight_ninth / total)[:, None] * ninth[:, :, None, :], out.shape)
            tl.store(out_ptr + (row * tokens + token) * dim + column, out, mask=(row < queries) & (column < dim))
        tl.store(lse_ptr + index.to(tl.int64) * tokens + token, peak + tl.log(total), mask=index < queries)


@functools.cache
def _configs(tiling: Tiling, dtype: torch.dtype) -> list[Config]:
    if dtype == torch.float32:
        return [Config(warps=4, width=16)]
    if tiling.size > 8:
        return [Config(warps=4, width=64, stages=3)]
    if tiling.dim > (2048 if tiling.fits_widest_resident else 1024):
        return [Config(warps=4, width=128, stages=3)]
    # A resident program's warps cover D with twice their width each.
    if tiling.dim > 1024:
        return [Config(warps=4, width=256, stages=3, residents=2)]
    if tiling.dim > 512:
        return [Config(warps=4, width=128, stages=3, residents=3, registers=168)]
    return [Config(warps=2, width=128, stages=3, residents=6, registers=168)]


def launch_forward(values: Tensor, queries: Tensor, out: Tensor, lse: Tensor, eps: float) -> None:
    """Fills the contiguous `out` and `lse`. No dimension may be empty."""
    v, w = token_rows(values), aligned(queries.contiguous())
    blocks, tokens, dim = v.shape
    tiling = Tiling.of(v, w)
    ninth = blocks == 9 and w.shape[0] <= 8 and _configs(tiling._replace(size=8), v.dtype)[0].residents > 0
    tiling = tiling._replace(size=8) if ninth else tiling
    config = choose(_configs(tiling, v.dtype))
    sizes = (*tiling.strides(v), blocks, w.shape[0], dim // tiling.vector, tokens)
    with on_supported_gpu(v):
        launch(attn_residual_fwd_kernel, (config.programs(v),))(
            v, w, out, lse, *sizes, eps, NINTH=ninth, **tiling.options(config)
        )
