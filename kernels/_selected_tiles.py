"""How the kernels of `selected_attention` walk over one query's blocks.

The heads of a group share their blocks, so they are the rows of a tile, and a program owns one token. It therefore
never loads a key that the token may not see.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, addresses, padded_dim, strided_view
from kernelgate.kernels._attention_tiles import Tiling
from kernelgate.kernels._helpers import cdiv, choose

SIZES = ["total", "heads", "group", "top_k", "block_size"]


@triton.jit
def locate_heads(total: tl.tensor, group: tl.tensor, ROWS: tl.constexpr):  # type: ignore[no-untyped-def]
    """This program's token and key head, and its first query head and the end of their group."""
    parts = tl.cdiv(group, ROWS)
    key_head = tl.program_id(0) // parts // total
    first_head = key_head * group + tl.program_id(0) % parts * ROWS
    return (tl.program_id(0) // parts % total).to(tl.int64), key_head, first_head, (key_head + 1) * group


@triton.jit
def load_rows(tiles: "Strided", outer: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    pointers, inside = addresses(tiles, outer, first, tl.zeros_like(outer), end)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(tiles: "Strided", outer: tl.tensor, first: tl.tensor, end: tl.tensor, tile: tl.tensor) -> None:
    pointers, inside = addresses(tiles, outer, first, tl.zeros_like(outer), end)
    tl.store(pointers, tile, inside)


@triton.jit
def keys_of_step(  # type: ignore[no-untyped-def]
    indices_ptr: tl.tensor,
    step: tl.tensor,
    start: tl.tensor,
    seen: tl.tensor,
    block_size: tl.tensor,
    COLUMNS: tl.constexpr,
):
    """Where a tile's visible keys start and end, among the `seen` tokens from `start` on. A bad index has none."""
    parts = tl.cdiv(block_size, COLUMNS)
    block = tl.load(indices_ptr + step // parts).to(tl.int64)
    end = tl.where(block < 0, 0, tl.minimum((block + 1) * block_size, seen))
    first = tl.minimum(tl.maximum(block, 0) * block_size + step % parts * COLUMNS, end)
    return start + first.to(tl.int32), start + end.to(tl.int32)


def heads_of_a_token(tensor: Tensor, rows: int) -> Strided:
    (_, heads, dim), (token_stride, head_stride, _) = tensor.shape, tensor.stride()
    return strided_view(tensor, token_stride, 0, head_stride, heads, dim, rows)


def tokens_of_a_head(tensor: Tensor, rows: int) -> Strided:
    (tokens, _, dim), (token_stride, head_stride, _) = tensor.shape, tensor.stride()
    return strided_view(tensor, head_stride, 0, token_stride, tokens, dim, rows)


def tiling_for_queries(q: Tensor, backward: bool = False) -> Tiling:
    return choose((_tiling(q.dtype, padded_dim(q), backward),))


@functools.cache
def _tiling(dtype: torch.dtype, dim: int, backward: bool) -> Tiling:
    if dtype == torch.float32:
        return Tiling(16, 32 if dim <= 64 else 16, 4, 1)
    # A warp on its own exchanges no maxima and no weights through shared memory.
    return Tiling(16, 32, 4, 2) if dim == 256 else Tiling(16, 16 if backward and dim == 128 else 32, 1, 3)


def grid_over_queries(q: Tensor, k: Tensor, rows: int) -> tuple[int]:
    total, key_heads, _ = k.shape
    return (total * key_heads * cdiv(q.shape[1] // key_heads, rows),)


def sizes_of(q: Tensor, block_indices: Tensor, block_size: int) -> tuple[int, int, int, int, int]:
    """The values of `SIZES`. A block that holds all tokens needn't be any longer."""
    key_heads, total, top_k = block_indices.shape
    heads = q.shape[1]
    return total, heads, heads // key_heads, top_k, min(block_size, total)
