"""A heat map as a picture with labelled axes."""

import base64
import bisect
import math
import struct
import zlib
from dataclasses import dataclass

from kernelgate.records import HUGE, HeatMap

LEVELS = (
    (0.125, "≤ ⅛", "#f4f7fa"),
    (0.25, "≤ ¼", "#dbe7f1"),
    (0.5, "≤ ½", "#b4cfe4"),
    (1.0, "≤ 1", "#7fa9cd"),
    (4.0, "> 1", "#fdae61"),
    (16.0, "> 4", "#f0702f"),
    (64.0, "> 16", "#cf2222"),
    (HUGE / 2, "> 64", "#7a0616"),
    (math.inf, "NaN or ∞", "#a020c8"),
)
"""The upper bound, as a share of the limit, the label and the colour. Cool colours are within the limit."""

_LONGEST_SIDE = 216
_LARGEST_CELL = 32
_TICK_SPACING = 36
# Pooling leaves more cells than this, so gaps among fewer come from sampling.
_NEVER_POOLED = 32


@dataclass(frozen=True)
class Axis:
    label: str
    pixels: int
    ticks: list[tuple[int, int]]
    """Each as pixels from the start, and the index that begins there."""


@dataclass(frozen=True)
class Picture:
    output: str
    worst: str
    rows: Axis
    columns: Axis
    source: str
    """A data URL with one pixel a cell, which keeps a page with hundreds of failures small."""


def picture_of(heat_map: HeatMap) -> Picture:
    rows, columns = map(_axis, heat_map.axes, heat_map.starts, heat_map.sizes)
    bounds = [bound for bound, _, _ in LEVELS]
    levels = [bytes(bisect.bisect_left(bounds, cell) for cell in row) for row in heat_map.cells]
    return Picture(
        heat_map.output,
        heat_map.worst,
        rows,
        columns,
        f"data:image/png;base64,{base64.b64encode(_png(levels)).decode()}",
    )


def _axis(name: str, starts: list[int], size: int) -> Axis:
    cell = min(_LARGEST_CELL, max(1, _LONGEST_SIDE // len(starts)))
    # A power of two, so that ticks fall on the edges of tiles.
    every = 2 ** math.ceil(math.log2(_TICK_SPACING / cell)) if cell < _LARGEST_CELL else 1
    block = starts[1] if len(starts) > _NEVER_POOLED else 1
    whole = block > 0 and starts == list(range(0, size, block)[: len(starts) + 1])
    extent = f"{size}" + (", sampled" if not whole else f", {block} a cell" if block > 1 else "")
    ticks = [(number * cell, start) for number, start in enumerate(starts) if number % every == 0]
    return Axis(f"{name} ({extent})" if name else "", cell * len(starts), ticks if name else [])


def _png(rows: list[bytes]) -> bytes:
    """Each byte is an index into `LEVELS`."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": b"".join(bytes.fromhex(colour[1:]) for _, _, colour in LEVELS),
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
