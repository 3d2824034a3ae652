"""The kernels of `attn_residual` for any N, S and D, by the formulas of its forward and backward passes.

A program takes a *group* of as many tokens as fit in its tiles, since a padded row costs as much time as a real
one. It walks along D for the small matrices, and back again for the results, through what the cache still holds.

A small matrix has a row for each token and query, and a column for each token and block. It is zero where the two
tokens differ. But 0·NaN would carry a NaN from one token into another. So the second walk leaves out each row that
isn't finite, whose token's results the small matrices have made NaN already.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl

from kernelgate.kernels._attn_residual_tiles import (
    UNSPECIALISED,
    UNSPECIALISED_BACKWARD,
    for_slices,
    load_tile,
    normalised_logits,
    products_of,
    scale_for,
)
from kernelgate.kernels._reductions import sum_of_products


class Rows(NamedTuple):
    """Of a group's tile: the token of each row, its block or query, and whether it exists."""

    token: tl.tensor
    index: tl.tensor
    real: tl.tensor


@triton.jit
def _rows(group: tl.tensor, tokens: tl.tensor, count: tl.tensor, ROWS: tl.constexpr) -> Rows:
    """For a group of so many tokens, each with `count` rows."""
    row = tl.arange(0, ROWS)
    token = tl.program_id(0).to(tl.int64) * group + row // count
    return Rows(token, (row % count).to(tl.int64), (row < group * count) & (token < tokens))


@triton.jit
def _columns(chunk: tl.tensor, WIDTH: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    return (chunk * SLICES + tl.arange(0, SLICES)[:, None, None]) * WIDTH + tl.arange(0, WIDTH)[None, None, :]


@triton.jit
def _sums_over_channels(  # type: ignore[no-untyped-def]
    v: tl.tuple, w: tl.tuple, g: tl.tuple | None, dim: tl.tensor, WIDTH: tl.constexpr, SLICES: tl.constexpr
):
    """The first walk. Each argument has its rows' pointers and mask. Returns each slice's w·vᵀ, v·vᵀ and g·vᵀ.

    A tensor core truncates as it accumulates, which over thousands of channels would bias the float32 lse. So the
    running totals stay outside it: they are subtracted, since the compiler would move a sum into the product.
    """
    w_products = tl.zeros((SLICES, w[1].shape[0], v[1].shape[0]), tl.float32)
    gram = tl.zeros((SLICES, v[1].shape[0], v[1].shape[0]), tl.float32)
    g_products = 0.0 if g is None else tl.zeros((SLICES, g[1].shape[0], v[1].shape[0]), tl.float32)
    for chunk in range(tl.cdiv(dim, SLICES * WIDTH)):
        column = _columns(chunk, WIDTH, SLICES)
        values = load_tile(v[0], v[1], column, dim)
        w_products -= products_of(load_tile(w[0], w[1], column, dim), values)
        gram -= products_of(values, values)
        if g is not None:
            g_products -= products_of(load_tile(g[0], g[1], column, dim), values)
    return -w_products, -gram, -g_products


@triton.jit
def _pick_rows(matrix: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.gather(matrix, tl.broadcast_to(rows.to(tl.int32), (ROWS, matrix.shape[1])), 0)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "group"])
def attn_residual_groups_fwd_kernel(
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
    group: tl.tensor,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    """ROWS has the heights of the tiles of v, w and out."""
    dim, query = vectors * VECTOR, tl.arange(0, ROWS[1])[:, None]
    block, result = _rows(group, tokens, blocks, ROWS[0]), _rows(group, tokens, queries, ROWS[2])
    v_rows = v_ptr + (block.index * v_block_stride + block.token * v_token_stride)[:, None] * VECTOR
    v, w = (v_rows, block.real[:, None]), (w_ptr + query * dim, query < queries)
    products, gram, _ = _sums_over_channels(v, w, None, dim, WIDTH, SLICES)

    z = normalised_logits(products, gram, group * blocks, dim, eps)[0]
    finite = block.real & (tl.max((z == z).to(tl.int32), 0) > 0)
    own = result.token[:, None] == block.token[None, :]
    z = tl.where(own, _pick_rows(z, result.index[:, None], ROWS[2]), -float("inf"))
    peak = tl.max(z, 1)
    weight = tl.exp(z - peak[:, None])
    total = tl.sum(weight, 1)
    place = result.index * tokens + result.token
    tl.store(lse_ptr + place, peak + tl.log(total), result.real)

    p = for_slices((weight / total[:, None]).to(v_ptr.dtype.element_ty), SLICES)
    chunks = tl.cdiv(dim, SLICES * WIDTH)
    for step in range(chunks):
        column = _columns(chunks - 1 - step, WIDTH, SLICES)
        out = tl.dot(p, load_tile(v_rows, finite[:, None], column, dim), input_precision="ieee")
        inside = result.real[:, None] & (column < dim)
        tl.store(out_ptr + place[:, None] * dim + column, out, inside, eviction_policy="evict_first")


@triton.jit(do_not_specialize=[*UNSPECIALISED_BACKWARD, "group"])
def attn_residual_groups_bwd_kernel(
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
    group: tl.tensor,
    ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """ROWS has the heights of the tiles of v, w and g."""
    dim, query = vectors * VECTOR, tl.arange(0, ROWS[1])[:, None]
    dtype = dv_ptr.dtype.element_ty
    block, result = _rows(group, tokens, blocks, ROWS[0]), _rows(group, tokens, queries, ROWS[2])
    v_rows = v_ptr + (block.index * v_block_stride + block.token * v_token_stride)[:, None] * VECTOR
    g_rows = g_ptr + (result.index * g_query_stride + result.token * g_token_stride)[:, None] * VECTOR
    v, w, g = (v_rows, block.real[:, None]), (w_ptr + query * dim, query < queries), (g_rows, result.real[:, None])
    lse = tl.load(lse_ptr + result.index * tokens + result.token, result.real, 0.0)[:, None]
    grad_lse = tl.load(grad_lse_ptr + result.index * tokens + result.token, result.real, 0.0)[:, None]
    w_products, gram, g_products = _sums_over_channels(v, w, g, dim, WIDTH, SLICES)

    z, r = normalised_logits(w_products, gram, group * blocks, dim, eps)
    own = (result.token[:, None] == block.token[None, :]) & result.real[:, None]
    p = tl.where(own, tl.exp(_pick_rows(z, result.index[:, None], ROWS[2]) - lse), 0.0)
    a = tl.where(own, tl.sum(g_products, 0), 0.0)
    mean = sum_of_products(p, a, 1)
    finite = result.real[:, None] & (tl.abs(mean) < float("inf"))
    # From here on, e has a row for each query again.
    e_rows = tl.minimum((tl.arange(0, ROWS[0]) // blocks)[None, :] * queries + query, ROWS[2] - 1)
    e = tl.where(query < queries, _pick_rows(p * (a - mean + grad_lse), e_rows, ROWS[1]) * r, 0.0)
    c = sum_of_products(e * z, r, 0).T / dim
    place = block.index * tokens + block.token
    tl.store(e_ptr + place[None, :] * ROWS[1] + query, e, block.real[None, :])

    scale = scale_for(tl.max(tl.abs(e), 0))[:, None]
    w_weights = for_slices((tl.trans(e) / scale).to(dtype), SLICES)
    g_weights = for_slices(tl.trans(p).to(dtype), SLICES)
    chunks = tl.cdiv(dim, SLICES * WIDTH)
    # Left to itself, the compiler would load ahead only what goes into a product.
    for step in tl.range(chunks, num_stages=STAGES):
        column = _columns(chunks - 1 - step, WIDTH, SLICES)
        dv = tl.dot(w_weights, load_tile(w[0], w[1], column, dim).to(dtype), input_precision="ieee") * scale
        dv -= c * load_tile(v[0], v[1], column, dim).to(tl.float32)
        dv = tl.dot(g_weights, load_tile(g_rows, finite, column, dim).to(dtype), dv, input_precision="ieee")
        inside = block.real[:, None] & (column < dim)
        tl.store(dv_ptr + place[:, None] * dim + column, dv, inside, eviction_policy="evict_first")


def fill_small_groups(blocks: int, queries: int) -> bool:
    """Whether two tokens nearly fill tiles of 16 rows. Less is then read between a value's two walks."""
    return 7 <= blocks <= 8 and 7 <= queries <= 8


@functools.cache
def grouping(blocks: int, queries: int, heights: tuple[int, int]) -> tuple[int, tuple[int, ...]]:
    """Returns the tokens in a group, and the value of ROWS."""
    group = max(1, min(heights[0] // blocks, heights[1] // queries))
    return group, tuple(max(16, triton.next_power_of_2(rows)) for rows in (group * blocks, queries, group * queries))
