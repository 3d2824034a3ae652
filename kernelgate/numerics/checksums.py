"""Checksums of a tensor's bits, which show whether it has changed without the memory for a copy."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from kernelgate.numerics.compare import bits

_BLOCK_ELEMENTS = 2**22


def of_blocks(tensor: Tensor) -> Tensor:
    """Returns a 64-bit checksum for each block of `tensor`, whose strides may be any.

    Each word is multiplied by a random odd weight, and the products are added modulo 2⁶⁴. A change to one word always
    changes the sum. Any other change leaves it as it was with a chance of at most 2⁻³².
    """
    weights, sums = _weights().to(tensor.device), []
    for block in _blocks(tensor.detach()):
        # In words of 64 bits, two changes of sign would cancel.
        words = (block.resolve_conj()[..., None].view(torch.int32) if block.itemsize > 4 else bits(block)).flatten()
        sums.append((words * weights[: len(words)]).sum())
    return torch.stack(sums)


def start_of_block(tensor: Tensor, number: int) -> tuple[int, ...]:
    """Returns the index in `tensor` of the first element of block `number`."""
    before = sum(block.numel() for block in list(_blocks(tensor))[:number])
    return tuple(int(at) for at in torch.unravel_index(torch.tensor(before), tensor.shape))


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Yields views that cover the tensor, in the order of its indices."""
    if (item := math.prod(tensor.shape[1:])) <= _BLOCK_ELEMENTS:
        yield from tensor.split(_BLOCK_ELEMENTS // item)
    else:
        for part in tensor:
            yield from _blocks(part)


@functools.cache
def _weights() -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (2 * _BLOCK_ELEMENTS,), generator=generator, device="cpu") | 1
