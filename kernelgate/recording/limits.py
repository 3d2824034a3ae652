"""What a recording may hold, and what replaying one may allocate. Sizes are in bytes."""

import math

LARGEST_FILE = 128 * 2**20
LARGEST_INDEX = 32 * 2**20
LONGEST_TEXT = 1000

EXACT_KINDS, EXACT_BYTES = 4096, 8 * 2**20
"""Up to these, a process keeps every kind. From then on, it keeps only the first in each `band`."""
MOST_KINDS, MOST_BYTES = 16_384, 24 * 2**20
"""The bytes are those of the kinds' descriptions, lengths, tables and masks."""
MOST_SAMPLES, MOST_SAMPLE_BYTES = 32, 64 * 2**20

MOST_RUNS = 2**21
"""Of equal elements, in one table or mask."""
MOST_INTEGERS = 2**26
"""In the tables of one call."""
LARGEST_CALL = 8 * 2**30
"""All that the tensors of one replayed call reach over, or would take without their broadcasts."""

ALIGNMENT = 16
MASK_CODES = ZERO, DRAWN, LOWEST, MINUS_INFINITY = range(4)
"""Of a floating-point mask or bias, we keep only which of these each element is."""


def band(family: str, size: int) -> tuple[str, int]:
    """Returns what the kinds of one `family` share if their `size` differs by less than about 9%."""
    return family, round(8 * math.log2(size + 1))
