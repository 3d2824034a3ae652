"""What a reference says about one tensor, and the units in which an error is measured."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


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
        return 2.0**-14 if self.dtype == torch.float16 else 2.0**-50


@dataclass(frozen=True)
class Sample:
    """The part of a tensor of `shape` that a reference computed: the kept indices of each sampled dimension."""

    shape: tuple[int, ...]
    indices: Mapping[int, Tensor]

    def take(self, whole: Tensor) -> Tensor:
        for dim, index in self.indices.items():
            whole = whole.index_select(dim, index.to(whole.device))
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
