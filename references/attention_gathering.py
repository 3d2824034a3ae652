"""The softmax of queries that see few of many keys: each gets a copy of its own, and no hidden score is computed."""

from collections.abc import Iterator

import torch
from torch import Tensor

from kernelgate.references import attention_band
from kernelgate.references.attention_band import Band, Block

_BLOCK_ELEMENTS = 2**24
# A block of gathered keys makes more passes than one of scores, and its many small products are slow.
_DENSE_BLOCKS_A_GATHERED_ONE = 2


class _Gathered(Block):
    """Each query's group of rows is a slice of its own."""

    keys: tuple[Tensor, Tensor]

    def add_to_keys(self, total: Tensor, part: Tensor) -> None:
        """In float64, since a key's terms are added one by one, and on a GPU in any order."""
        slices, keys = self.keys
        sums = total.new_zeros(total.shape, dtype=torch.float64)
        sums.flatten(-3, -2).index_add_(-2, (slices * total.shape[-2] + keys).flatten(), part.double().flatten(-3, -2))
        total.add_(sums)


def _elements_a_query(q: Tensor, positions: Tensor, band: Band) -> int:
    """Each head of its group has a part of every key's gradient."""
    return max(1, band.slots) * (q.shape[1] // len(positions)) * q.shape[2]


def gathered_blocks(q: Tensor, k: Tensor, positions: Tensor, band: Band, scale: float) -> Iterator[Block]:
    """As `attention_band.blocks`."""
    count, length, device = len(positions), k.shape[1], q.device
    group, step = q.shape[1] // count, max(1, _BLOCK_ELEMENTS // _elements_a_query(q, positions, band))
    positions = positions.to(device, non_blocking=True)
    for start in range(0, len(q) * count, step):
        numbers = torch.arange(start, min(start + step, len(q) * count), device=device)[:, None]
        slices, queries = numbers // count, numbers % count
        keys = band.keys_of(slices[:, 0], positions[queries[:, 0]])
        visible = (keys >= 0) & (keys < length)
        # An empty slot adds zero to some key. Were it always the same one, those additions would have to queue.
        keys = keys.where(visible, queries % length)
        rows = queries * group + torch.arange(group, device=device)
        yield _Gathered.of(q, k, (slices, rows), (slices, keys), visible[:, None].expand(-1, group, -1), scale)


def fastest_blocks(q: Tensor, k: Tensor, positions: Tensor, band: Band, scale: float) -> Iterator[Block]:
    gathered = -(-len(q) * len(positions) * _elements_a_query(q, positions, band) // _BLOCK_ELEMENTS)
    dense = list(attention_band.tiles(q, k, positions, band))
    if _DENSE_BLOCKS_A_GATHERED_ONE * gathered < len(dense):
        return gathered_blocks(q, k, positions, band, scale)
    return attention_band.blocks(q, k, positions, band, scale, dense)
