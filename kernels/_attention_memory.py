"""Moves tiles of one head's tokens between a [B,S,H,D] tensor and a program.

A tile is clipped at the end of the sequence and of the head dimension, where it reads as zero, and its offsets have
64 bits. From Hopper on, tensor descriptors do all that. Triton can emulate them on older GPUs, but then it neither
vectorises nor pipelines the loads, so there we use pointers. So does float32, whose tiles pass through registers
anyway, and spill them when descriptors feed them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_sequences import Tokens
from kernelgate.kernels._helpers import gpu_of
from kernelgate.kernels._plans import Descriptor

_WRAP, _MOST_ITEMS = tl.constexpr(2**30), 2**31 - 2**16


class Strided(NamedTuple):
    """Triton compiles anew when an integer in a tuple starts or stops being a multiple of 16. These always are."""

    base: Any
    """A tensor on the host, and a pointer on the device."""
    batch_bytes: int
    head_bytes: int
    token_bytes: int
    row_bytes: int
    length_times_16: int
    tokens: tl.constexpr
    padded_dim: tl.constexpr


Tiles: TypeAlias = Any
"""A descriptor or a `Strided`. Quoted in device code, where Triton would take the bare name for a global variable."""


@triton.jit
def addresses(tiles: "Strided", batch: tl.tensor, token: tl.tensor, head: tl.tensor, end: tl.tensor):  # type: ignore[no-untyped-def]
    """A tile's pointers, and which of them lie inside the head dimension and before the token `end`."""
    size: tl.constexpr = tiles.base.dtype.element_ty.primitive_bitwidth // 8
    tokens = tl.arange(0, tiles.tokens)[:, None]
    dims = tl.arange(0, tiles.padded_dim)[None, :]
    start = tl.cast(batch, tl.int64) * tiles.batch_bytes + head.to(tl.int64) * tiles.head_bytes
    start += tl.cast(token, tl.int64) * tiles.token_bytes
    # The same for every tile, so a loop computes them once.
    offsets = tokens.to(tl.int64) * (tiles.token_bytes // size) + dims
    return tiles.base + start // size + offsets, (tokens < end - token) & (dims < tiles.row_bytes // size)


@triton.jit
def _addresses_in(tiles: "Strided", sequence: "tl.tensor | Tokens", token: tl.tensor, head: tl.tensor):  # type: ignore[no-untyped-def]
    if isinstance(sequence, tl.tensor):
        return addresses(tiles, sequence, token, head, tiles.length_times_16 // 16)
    else:
        return addresses(tiles, sequence.batch, sequence.start + token, head, sequence.start + sequence.length)


@triton.jit
def coordinates(  # type: ignore[no-untyped-def]
    tiles: tl.tensor_descriptor, item: tl.tensor, head: tl.tensor, token: tl.tensor, channel: tl.tensor = 0
):
    """Returns a place in a `descriptor`."""
    if len(tiles.block_shape) == 4:
        return item, head, token, channel
    else:
        return _WRAP, item + _WRAP - tiles.shape[3], head, token, channel


@triton.jit
def _coordinates_in(tiles: tl.tensor_descriptor, sequence: "tl.tensor | Tokens", token: tl.tensor, head: tl.tensor):  # type: ignore[no-untyped-def]
    if isinstance(sequence, tl.tensor):
        return coordinates(tiles, sequence, head, token)
    else:
        return coordinates(tiles, sequence.item, head, tiles.shape[-2] - sequence.length + token)


@triton.jit
def load_tile(tiles: "Tiles", sequence: "tl.tensor | Tokens", token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`sequence` is the index of a batch item, or the tokens of a sequence that may be packed."""
    if isinstance(tiles, tl.tensor_descriptor):
        tile = tiles.load(_coordinates_in(tiles, sequence, token, head))
        tile = tile.reshape(tiles.block_shape[-2], tiles.block_shape[-1])
    else:
        pointers, inside = _addresses_in(tiles, sequence, token, head)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    tiles: "Tiles", sequence: "tl.tensor | Tokens", token: tl.tensor, head: tl.tensor, tile: tl.tensor
) -> None:
    if isinstance(tiles, tl.tensor_descriptor):
        tiles.store(_coordinates_in(tiles, sequence, token, head), tile.to(tiles.dtype).reshape(tiles.block_shape))
    else:
        pointers, inside = _addresses_in(tiles, sequence, token, head)
        tl.store(pointers, tile, inside)


def padded_dim(tensor: Tensor) -> int:
    """The width of a tile of this tensor's rows."""
    return padded(tensor.shape[-1])


@functools.cache
def padded(dim: int) -> int:
    return max(32, 1 << (dim - 1).bit_length())


@functools.cache
def _tile_shape(tokens: int, dim: int) -> tuple[tl.constexpr, tl.constexpr]:
    return tl.constexpr(tokens), tl.constexpr(padded(dim))


def strided(tensor: Tensor, tokens: int) -> Strided:
    """Describes an aligned tensor as tiles of so many tokens, to be reached through pointers."""
    (_, length, _, dim), (batch_stride, token_stride, head_stride, _) = tensor.shape, tensor.stride()
    return strided_view(tensor, batch_stride, head_stride, token_stride, length, dim, tokens)


def strided_view(tensor: Tensor, batch: int, head: int, token: int, length: int, dim: int, tokens: int) -> Strided:
    """`strided` for a view of the tensor with these strides of its batch, head and token axes."""
    size, (rows, width) = tensor.element_size(), _tile_shape(tokens, dim)
    return Strided(tensor, batch * size, head * size, token * size, dim * size, 16 * length, rows, width)


def tiler(q: Tensor, packed: bool = False) -> Callable[[Tensor, int], Tiles]:
    """Returns `descriptor` where that is faster for tensors like q, and otherwise `strided`."""
    if q.element_size() > 2 or gpu_of(q).capability < 90:
        return strided
    return functools.partial(descriptor, packed=True) if packed else descriptor


def descriptor(
    tensor: Tensor, tokens: int, width: int = 0, packed: bool = False, swizzle: int | None = None
) -> Descriptor:
    """Describes an aligned 16-bit [B,S,H,D] tensor as [B,H,S,D], in tiles of so many tokens and channels (0: all).

    A packed tensor of T tokens is described as overlapping batch items: item e holds the T tokens before token e. So a
    sequence of L tokens that ends at e is the last L tokens of item e, and the hardware clips a tile at its end.
    Nothing before those L tokens is ever asked for.
    """
    if packed:
        length, _, dim = tensor.shape[-3:]
        return overlapping(tensor, length, (1, 1, 1, tokens, width or padded(dim)), swizzle)
    (batch, length, heads, dim), (batch_step, step, head_step, _) = tensor.shape, tensor.stride()
    block = 1, 1, tokens, width or padded(dim)
    return Descriptor(tensor, (batch, heads, length, dim), (batch_step, head_step, step, 1), block, swizzle)


def overlapping(tensor: Tensor, length: int, block: tuple[int, ...], swizzle: int | None) -> Descriptor:
    """Describes the items of so many tokens that end at each of a tensor's first 2³⁰ tokens.

    The first items start before the tensor, but the hardware wants a descriptor's own address to be valid. So an
    outermost axis steps back instead: 2³⁰ strides of 2³⁴ − s elements overflow 64 bits, and come to 2³⁰ tokens before
    the start.
    """
    shape, steps = tensor.shape, tensor.stride()
    sizes = _MOST_ITEMS, _MOST_ITEMS, shape[-2], length, shape[-1]
    return Descriptor(tensor, sizes, (2**34 - steps[-3], steps[-3], steps[-2], steps[-3], 1), block, swizzle)
