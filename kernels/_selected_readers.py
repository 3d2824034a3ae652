"""Turns each query's list of blocks into each block's list of queries, in a fixed order, on the device."""

from typing import NamedTuple

import torch
from torch import Tensor


class Readers(NamedTuple):
    """The keys are cut into tiles that each lie within one block. Spare tiles at the end are empty."""

    tile_starts: Tensor
    """[tiles + 1]: each tile ends where the next starts, if not before."""
    bounds: Tensor
    """[Hk, tiles, 2]: where in `queries` the readers of a tile's block start and end."""
    queries: Tensor


def readers_of(block_indices: Tensor, ranges: Tensor, sequences: int, block_size: int, tile_keys: int) -> Readers:
    """`ranges` is from `token_ranges`. A block is known by its key head and its first token."""
    key_heads, total, top_k = block_indices.shape
    start, seen = ranges.long().unbind(1)
    heads = total * torch.arange(key_heads, device=ranges.device)[:, None]

    offsets = block_indices.long() * block_size
    visible = (offsets >= 0) & (offsets < seen[:, None])
    blocks, order = (offsets + (heads + start)[:, :, None]).where(visible, -1).flatten().sort(stable=True)

    within_block = (seen - 1) % block_size
    started = ((seen > 0) & (within_block % tile_keys == 0)).cumsum(0)
    tiles = min(total, total // tile_keys + total // block_size + sequences)
    tile_starts = torch.searchsorted(started, torch.arange(1, tiles + 2, device=ranges.device))
    firsts = tile_starts[:-1].clamp(max=total - 1)
    own = heads + firsts - within_block[firsts]
    bounds = torch.searchsorted(blocks, torch.stack([own, own + 1], dim=2))
    return Readers(tile_starts.int(), bounds, (order // top_k % total).int())
