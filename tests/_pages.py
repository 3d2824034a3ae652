"""A paged cache as a server leaves it: shuffled and shared pages, and rubbish wherever no query may look."""

import math

import torch

from ._sequences import INT32_MAX, band_of

FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# FP8 pages that have a scale hold their values times about this.
_STORED = 32


class Cache:
    """Which pages and slots hold the keys of sequences of these (queries, keys) `lengths`.

    Args:
        P: the slots of a page.
        columns: the table's width.
        shared: how many of their first pages all sequences have in common.
        spare: how many more pages the pool has.
        stale: if given, unused slots hold values times this, and unused entries some page's number. Otherwise the slots
            hold NaN, and the entries may lie far outside the pool.
        mask: `causal` and `window`. The pages left of every window are freed.
    """

    def __init__(self, draw, lengths, *, P, columns, shared, spare, stale, mask):
        self._draw, self._stale = draw, stale
        firsts = {pair: band_of(*pair, mask).first_key(0) // P for pair in set(lengths)}
        spans = [(firsts[pair], pair[1] if pair[0] else 0, -(-pair[1] // P)) for pair in lengths]
        first, seen, pages = torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1, 3, 1).unbind(1)
        # The pages in the order of the table, before they are shuffled. Sharing leaves the pool's size as it is.
        owned, column = int(pages.sum()), torch.arange(columns, device="cpu")
        order = (pages.cumsum(0) - pages + column).where(column >= shared, owned + column)
        filled = (seen - column * P).clamp(0, P).where(column >= first, 0)
        used = filled > 0
        self.shape = owned + shared + spare, P
        self._slots = torch.zeros(owned + shared, dtype=torch.int64, device="cpu")
        self._slots.scatter_reduce_(0, order[used], filled[used], "amax")

        numbers = draw.permutation(self.shape[0])
        if used.any():
            # The pool's last page has the greatest offset, so it is always in use.
            numbers = (numbers - numbers[int(order[used][-1])] - 1) % len(numbers)
        self._numbers = numbers[: len(self._slots)]
        table = self._rubbish(numbers, used.shape)
        table[used] = numbers[order[used]]
        self.table = table.int()

    def _rubbish(self, numbers, shape):
        spare = numbers[len(self._slots) :][:4]
        outside = numbers.new_tensor([-1, len(numbers), INT32_MAX, -INT32_MAX - 1])
        choices = numbers if self._stale and len(numbers) else torch.cat([outside, spare])
        return choices[self._draw.integers(*shape, high=len(choices))]

    def pool(self, heads, dim, dtype, mean, scaled):
        """[N,P,heads,dim] of normal values around `mean`. A `scaled` pool holds them times `_STORED`."""
        draw, factor = self._draw, _STORED if scaled else 1
        shape = *self.shape, heads, dim
        if draw.device.type == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        values = draw.normal(len(self._slots), *shape[1:], mean=mean * factor, std=factor)
        unused = torch.arange(shape[1], device="cpu") >= self._slots[:, None]
        values *= torch.where(unused, self._stale or math.nan, 1.0).to(values)[..., None, None]
        pool = draw.full(*shape, value=self._stale or math.nan, dtype=dtype)
        limits = torch.finfo(dtype)
        pool[self._numbers] = values.clamp_(limits.min, limits.max).to(dtype)
        return pool


def draw_scale(draw, kind, heads):
    """For FP8 pages: "one" for the whole pool, or one for each of the "heads". None is a power of 2."""
    shape = {"one": (), "heads": (heads,)}[kind]
    return (draw.uniform(*shape, bound=0.5, dtype=torch.float32) + 1) / _STORED


def arranged(k, v, memory):
    """The same pools, laid out in one of the ways that servers have."""
    if memory == "heads":
        # Heads lie outside slots.
        return [pool.transpose(1, 2).contiguous().transpose(1, 2) for pool in (k, v)]
    if memory == "paired":
        # Each page's values follow its keys.
        sizes = [math.prod(pool.shape[1:]) for pool in (k, v)]
        parts = torch.cat([k.flatten(1), v.flatten(1)], 1).split(sizes, 1)
        return [part.view(pool.shape) for part, pool in zip(parts, (k, v), strict=True)]
    if memory not in (None, "view"):
        raise ValueError(f'memory must be "heads", "paired" or "view", not {memory!r}')
    return k, v
