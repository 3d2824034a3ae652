"""Chooses the tiles, the programs and the size of the buffer of parts for the ragged forward pass."""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import triton.language as tl

from kernelgate.kernels import _attention_ragged_plan as planning
from kernelgate.kernels._helpers import Gpu, cdiv, next_power_of_2

MOST_SHORT_ROWS = 128
"""In a batch that has long sequences. A batch has none unless one may have more than twice as many."""


class Config(NamedTuple):
    tile: tuple[int, int, int]
    """Rows, columns and stages."""
    warps: int
    residents: int
    """Programs on each multiprocessor."""
    span: int = 1700
    """The usual keys in a part of a plan."""
    last_span: int = 256
    """The least to which its last parts taper."""
    registers: int | None = None
    """A cap for each thread, where that lets more programs share a multiprocessor."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """`kind` says how the programs of the short sequences find their items."""

    kind: tl.constexpr
    dims: tuple[int, int, int]
    """The value of DIMS."""
    short: Config
    long: Config | None
    programs: int = field(repr=False)
    capacity: int = field(repr=False)
    """The most queries that the kernels can put in the buffer of parts."""
    records: int = field(repr=False)
    """How many the join looks through."""


def _config(width: int, size: int, dense: bool, gpu: Gpu, rows: int, in_shares: bool = False) -> Config:
    """For tiles of this width and about so many rows, where an element of a key has `size` bytes."""
    roomy = gpu.shared_bytes > 200_000
    # Where channels aren't dense, a tile's swizzle follows its keys, and meets the fault that `_dims` describes. Tiles
    # of 16 rows have no descriptors.
    if size == 4 or not dense:
        return Config((16, 32 if width <= 64 else 16, 1), 4 if width <= 256 else 8, 2)
    if width > 256:
        return Config((16, 32, 3) if roomy else (16, 16, 1), 4, 2, span=384, last_span=384)
    if rows > 64 and width <= 128 and roomy:
        return Config((128, 64, 3), 8, 1)
    if rows > 16 and width == 128 and roomy and in_shares:
        return Config((64, 32, 4), 4, 2)
    if rows > 16:
        tile = 64, 32 if width > 192 else 64, 3 if roomy and width <= 128 else 2
        return Config(tile, 4, 2 if width > 64 else 3, span=3000)
    if size == 1 and width <= 128:
        return Config((16, 32, 3), 1, 8)
    # Fewer shares leave fewer parts to join. With a plan, more programs hide the waits between their items.
    columns = 64 if width <= 64 else 32 if width <= 128 else 16
    if in_shares and roomy:
        return Config((16, 2 * columns, 3), 4, 2)
    return Config((16, columns, 3), 2, 4, 1700 if width <= 128 else 768)


def _dims(dim: int, v_dim: int) -> tuple[int, int, int]:
    # Tiles of 32 channels have a swizzle of their own. Where one takes turns with a wider tile at one address of shared
    # memory, ptxas 12.8 computes its descriptors from registers that were never written.
    least = 32 if max(dim, v_dim) <= 32 else 64
    front = 512 if dim > 256 else 128 if 128 < dim <= 192 else max(least, next_power_of_2(dim))
    return front, 64 if dim > front else 0, max(least, next_power_of_2(v_dim))


@functools.lru_cache(1024)
def schedules(
    q_shape: tuple[int, int, int],
    key_heads: int,
    v_dim: int,
    size: int,
    dense: bool,
    gpu: Gpu,
    batch: int,
    longest: int,
    spans: int,
    invariant: bool,
    narrow: bool,
) -> tuple[Schedule, ...]:
    """Returns those that fit a call, the fastest first.

    A sequence has at most `longest` queries, and sees at most so many `spans` of `LEAST_SPAN` keys. `dense` says
    whether the channels of k and v lie side by side.
    """
    (queries, heads, dim), multiprocessors = q_shape, gpu.multiprocessors
    # In pieces, float32 logits would come from other instructions than those of the backward pass, and round otherwise.
    group, dims = heads // key_heads, _dims(256 if size == 4 and 128 < dim <= 192 else dim, v_dim)
    width = max(dims[0] + dims[1], dims[2])
    # Where bits mustn't depend on the batch, nor may the tiles.
    mixed = invariant or (longest > 1 and longest * group > 2 * MOST_SHORT_ROWS)
    usual_queries = planning.INVARIANT_QUERIES.value if invariant and dim > 64 else 1 if mixed else longest
    rows = min(group * usual_queries, 64)
    short, long = _config(width, size, dense, gpu, rows), None
    if mixed:
        long = Config((64, 32, 3), 4, 4, registers=128) if narrow and dense else _config(width, size, dense, gpu, 128)
    programs, (height, columns, stages) = short.residents * multiprocessors, short.tile

    parts = spans * planning.LEAST_SPAN.value // planning.INVARIANT_SPAN.value if invariant else spans
    parts = min(parts, planning.MOST_PARTS.value)
    if parts < 2 and not mixed:
        # A few tiles of keys leave nothing to split or to load far ahead.
        registers = 168 if height == 64 and width <= 128 else None
        short = short._replace(tile=(height, min(columns, 32), min(stages, 2)), registers=registers)
        programs = (batch + 2) * key_heads * cdiv(longest * group, height)
        return (Schedule(planning.UNSPLIT, dims, short, None, programs, 0, 0),)

    if invariant:
        capacity = min(queries, batch * planning.INVARIANT_QUERIES.value) * parts
    else:
        split_rows = programs * planning.WAVES.value * min(height, longest * group)
        split_rows += long.residents * multiprocessors * long.tile[0] if long else 0
        capacity = min(queries * parts, split_rows // heads)
    capacity = min(capacity, 2**33 // (heads * v_dim)) if parts > 1 else 0
    planned = Schedule(planning.SHORT, dims, short, long, programs, capacity, batch if capacity else 0)
    if mixed or longest * group > height or batch * longest * heads * v_dim >= 2**30:
        return (planned,)
    short = _config(width, size, dense, gpu, rows, in_shares=True)
    shares = short.residents * multiprocessors // key_heads or 1
    capacity = (shares + batch + 2) * longest
    return Schedule(planning.SHARES, dims, short, None, shares * key_heads, capacity, min(batch, shares)), planned
