"""The forward pass of `attn_residual`.

    z_sn = r_n (w_s·v_n)     L_s = ln Σ_n exp z_sn     o_s = Σ_n exp(z_sn − L_s) v_n

This is the resident kernel, which loads the next token while it works on one. Its tiles have 8 rows, and twice as many
would halve its speed. So it takes a NINTH source apart: models have eight blocks and the embedding. With a tenth, the
registers overflow.
"""

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attn_residual_groups import attn_residual_groups_fwd_kernel, fill_small_groups, grouping
from kernelgate.kernels._attn_residual_tiles import (
    FOLDS,
    SIZE,
    UNSPECIALISED,
    Config,
    folded_products,
    load_tile,
    normalised_logits,
    on_diagonal,
    products_of,
    strides_in,
    tile_columns,
    tile_rows,
    token_rows,
    vector_length,
    widest_resident,
)
from kernelgate.kernels._helpers import aligned, cdiv, choose, on_supported_gpu, persistent_programs
from kernelgate.kernels._plans import launch


@triton.jit
def _ninth_logits(w: tl.tensor, v: tl.tensor, dim: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """z of that source, which comes as [slice, fold, column]."""
    fold = tl.arange(0, FOLDS)
    products = tl.reshape(products_of(w, v), (v.shape[0], FOLDS, SIZE, FOLDS))
    logits = tl.sum(tl.sum(tl.sum(tl.where(fold[:, None, None] == fold, products, 0.0), 3), 1), 0)
    return logits * tl.rsqrt(tl.sum(v.to(tl.float32) * v) / dim + eps)


@triton.jit(do_not_specialize=UNSPECIALISED)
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
    NINTH: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    dim = vectors * VECTOR
    row, index, column = tile_rows(), tl.arange(0, SIZE), tile_columns(SIZE, WIDTH, SLICES)
    w = load_tile(w_ptr + row * dim, row < queries, column, dim)
    if NINTH:
        # The result of a product stays in registers, which leaves its shared memory to the ninth source.
        zeros = tl.zeros_like(w)
        w = tl.dot(tl.zeros((SLICES, FOLDS * SIZE, FOLDS * SIZE), zeros.dtype), zeros, w.to(tl.float32)).to(zeros.dtype)

    for step in range(tl.cdiv(tokens - tl.program_id(0), tl.num_programs(0))):
        token = (tl.program_id(0) + step * tl.num_programs(0)).to(tl.int64)
        v = load_tile(v_ptr + (row * v_block_stride + token * v_token_stride) * VECTOR, row < blocks, column, dim)
        z = normalised_logits(folded_products(w, v), folded_products(v, v), blocks, dim, eps)[0]
        z = tl.where(index[None, :] < blocks, z, -float("inf"))
        peak = tl.max(z, axis=1)
        if NINTH:
            ninth_row = v_ptr + (SIZE * v_block_stride + token * v_token_stride) * VECTOR
            ninth = load_tile(ninth_row, True, tile_columns(1, WIDTH, SLICES), dim)
            z_ninth = _ninth_logits(w, ninth, dim, eps)
            peak = tl.maximum(peak, z_ninth)
        weight = tl.exp(z - peak[:, None])
        total = tl.sum(weight, axis=1)
        if NINTH:
            weight_ninth = tl.exp(z_ninth - peak)
            total += weight_ninth
        out = tl.dot(on_diagonal((weight / total[:, None]).to(v.dtype), SLICES), v)
        if NINTH:
            out += tl.reshape((weight_ninth / total)[:, None] * ninth[:, :, None, :], out.shape)
        tl.store(out_ptr + (row * tokens + token) * dim + column, out, mask=(row < queries) & (column < dim))
        tl.store(lse_ptr + index.to(tl.int64) * tokens + token, peak + tl.log(total), mask=index < queries)


def _config(v: Tensor, queries: int) -> Config:
    blocks, _, dim = v.shape
    if v.element_size() == 4:
        return Config(warps=4, width=16, heights=(16, 16))
    if blocks > 9 or queries > 8 or dim > widest_resident(v):
        if fill_small_groups(blocks, queries):
            return Config(warps=4, width=128, stages=4, heights=(16, 16))
        return Config(warps=4, width=128 if dim > 4096 and widest_resident(v) > 1024 else 64, stages=3)
    # A resident program's warps cover D with twice their width each.
    if dim > 1024:
        return Config(warps=4, width=256, stages=3, residents=2)
    if dim > 512:
        return Config(warps=4, width=128, stages=3, residents=3, registers=168)
    return Config(warps=2, width=128, stages=3, residents=6, registers=168)


def launch_forward(values: Tensor, queries: Tensor, out: Tensor, lse: Tensor, eps: float) -> None:
    """Fills the contiguous `out` and `lse`. No dimension may be empty."""
    v, w = token_rows(values), aligned(queries.contiguous())
    (blocks, tokens, dim), count, vector = v.shape, w.shape[0], vector_length(v)
    config = choose([_config(v, count)])
    arguments = v, w, out, lse, *strides_in(v, vector), blocks, count, dim // vector, tokens, eps
    with on_supported_gpu(v):
        if config.residents:
            start = launch(attn_residual_fwd_kernel, (persistent_programs(v, tokens, config.residents),))
            start(*arguments, blocks == 9, vector, **config.options())
        else:
            group, rows = grouping(blocks, count, config.heights)
            start = launch(attn_residual_groups_fwd_kernel, (cdiv(tokens, group),))
            start(*arguments, group, rows, vector, **config.options())
