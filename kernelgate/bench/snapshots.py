"""A few elements from all over a result: cheap enough to take after every timed call, and to keep."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

ELEMENTS = 2**18
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every bit is set, which is NaN in each floating-point dtype.
_POISON = -1


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


@functools.lru_cache(maxsize=32)
def _positions(count: int, device: torch.device) -> Tensor:
    """One random position in each of `ELEMENTS` equal stretches, so that no stride of the tensor is missed."""
    edges = torch.arange(ELEMENTS + 1) * count // ELEMENTS
    offsets = torch.randint(2**62, (ELEMENTS,), generator=torch.Generator().manual_seed(0)) % edges.diff()
    return (edges[:-1] + offsets).to(device)


def take(tensor: Tensor) -> Tensor:
    """Copies a sample of `tensor`'s elements on the current stream, without waiting for it."""
    bits = _bits(tensor)
    kept = bits.flatten().clone() if bits.numel() <= ELEMENTS else bits.take(_positions(bits.numel(), bits.device))
    return kept.view(tensor.dtype)


def same(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(_bits(first), _bits(second))


def poison(tensor: Tensor) -> None:
    """Fills `tensor` with NaN, so that neither a kept result nor reused memory is right without being written."""
    with torch.inference_mode():
        _bits(tensor).fill_(_POISON)


@dataclass(frozen=True)
class Checked:
    """The snapshot of a result that passed its check."""

    values: Tensor
    rtol: float = 0.0
    atol: float = 0.0
    """How far another call may lie from it, as when it adds with atomics."""
    sampled: bool = False
    """Whether the reference covers only a part of it, and so can't vouch for a call that lies further off."""

    def wrong(self, found: Tensor) -> Tensor:
        """Marks the elements of `found` that are too far from this snapshot."""
        if (found.shape, found.dtype) != (self.values.shape, self.values.dtype):
            return torch.ones_like(found, dtype=torch.bool)
        differs = _bits(found) != _bits(self.values)
        if not found.is_floating_point():
            return differs
        got, want = found.double(), self.values.double()
        near = (got - want).abs() <= self.atol + self.rtol * want.abs().nan_to_num(0, 0, 0)
        return differs & ~near & ~(got.isnan() & want.isnan())

    def accepts(self, found: Tensor) -> bool:
        return same(found, self.values) or not bool(self.wrong(found).any())

    def unwritten(self, found: Tensor) -> bool:
        """Whether any wrong element is poison."""
        return bool((self.wrong(found) & (_bits(found) == _POISON)).any())
