"""Moves tiles between a [B,S,H,D] tensor and shared memory for the Gluon kernels, under every Triton's names."""

from typing import Any

from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import tma

SWIZZLE = 128
"""In bytes."""
CHANNELS = gl.constexpr(SWIZZLE // 2)
"""A swizzled tile lies in shared memory as strips of so many channels."""


@builtin
def _add(tiles: tma.tensor_descriptor, place: gl.tuple, tile: gl.shared_memory_descriptor, _semantic: Any) -> None:
    coordinates = _semantic._convert_to_ir_values(place, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, tiles.handle, coordinates, tile.handle)


@builtin
def reinterpret(tile: Any, dtype: gl.dtype, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """Public from Triton 3.9 on."""
    return (getattr(tile, "reinterpret", None) or tile._reinterpret)(dtype, shape, layout, _semantic=_semantic)


# Triton 3.6 has older names for two of these, and none for the third.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
add = getattr(tma, "async_atomic_add", _add)


@gluon.constexpr_function
def shape_like(block: Any, tokens: int, channels: int, slots: int = 0) -> list[int]:
    """The shape of a tile that has the rank of a descriptor's `block`, or of so many slots for one."""
    return [slots] * (slots > 0) + [1] * (len(block) - 2) + [tokens, channels]


@gluon.jit
def matrix(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[-2], tile.shape[-1]])


@gluon.jit
def box_of(
    slots: gl.shared_memory_descriptor, boxes: tma.tensor_descriptor, slot: gl.tensor, strip: gl.tensor, run: gl.tensor
) -> gl.shared_memory_descriptor:
    """The place in one of the `slots` for one of the `boxes`, which is a run of a strip's tokens."""
    TOKENS: gl.constexpr = boxes.block_shape[-2]
    RUNS: gl.constexpr = slots.shape[-2] // TOKENS
    STRIPS: gl.constexpr = slots.shape[-1] // CHANNELS
    SHAPE: gl.constexpr = shape_like(boxes.block_shape, TOKENS, CHANNELS, slots.shape[0] * STRIPS * RUNS)
    return reinterpret(slots, slots.dtype, SHAPE, boxes.layout).index((slot * STRIPS + strip) * RUNS + run)


def swizzled_dim(dim: int) -> int:
    """The width of a tile for rows of so many channels."""
    return 64 if dim <= 64 else 128 if dim <= 128 else 256
