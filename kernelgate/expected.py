"""What a reference says about one tensor, and the units in which an error is measured."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float8_e4m3fn: 2.0**-4, torch.float8_e5m2: 2.0**-3}
_FLOOR = {torch.float16: 2.0**-14, torch.float8_e4m3fn: 2.0**-6, torch.float8_e5m2: 2.0**-14}


def is_float8(dtype: torch.dtype) -> bool:
    """PyTorch has hardly any operator for these but casts and copies."""
    return dtype.is_floating_point and dtype.itemsize == 1


@dataclass(frozen=True)
class Rounding:
    """The rounding that a correct kernel can't avoid when it sums `terms` values and returns `dtype`."""

    dtype: torch.dtype
    terms: int = 1

    @property
    def noise(self) -> float:
        """ε: the relative noise of the float32 sum."""
        return 2.0**-19 * max(1.0, math.sqrt(self.terms / 1024))

    @property
    def unit(self) -> float:
        """u: one roundoff of the result."""
        return max(self.noise, _ROUNDOFF.get(self.dtype, 0.0))

    @property
    def ratio(self) -> float:
        """ρ = ε/u: what a float32 intermediate weighs in roundoffs of the result."""
        return self.noise / self.unit

    @property
    def floor(self) -> float:
        """t: values below this may underflow."""
        return _FLOOR.get(self.dtype, 2.0**-50)


@dataclass(frozen=True)
class Sample:
    """The part of a tensor of `shape` that a reference computed: the kept indices of each sampled dimension."""

    shape: tuple[int, ...]
    indices: Mapping[int, Tensor]

    def take(self, whole: Tensor) -> Tensor:
        for dim, index in self.indices.items():
            whole = whole.index_select(dim, index.to(whole.device, non_blocking=whole.is_cuda))
        return whole


@dataclass(frozen=True)
class Expected:
    """The true value of an output or gradient.

    `magnitude` is the root sum of squares of what a correct kernel must round, before it cancels, and `terms` is the
    length of the longest sum behind an element. With a `sample`, both tensors cover only that part, and the rest of
    the kernel's result only has to be free of NaN, and of infinities unless the sample holds some too.
    """

    value: Tensor
    magnitude: Tensor
    terms: int = 1
    sample: Sample | None = None
    _: KW_ONLY
    scores: "Expected | None" = None
    """For a choice, the numbers by which it is made. By default they come from perturbing the choice's function."""
    drift: float = 0.0
    """The share of their magnitudes by which all elements may err in one direction, as a truncating sum does."""
    kept: Tensor | None = None
    """For an input that is updated in place, a mask of what must keep its bits. By default, what has its old value."""
    precision: torch.dtype | None = None
    """The dtype in whose roundoffs errors are measured, if not the result's own. A trial takes it from the spec."""
