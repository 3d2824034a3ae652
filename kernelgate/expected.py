"""What a reference says about one tensor, and the units in which an error is measured."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

_ROUNDOFF = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float8_e4m3fn: 2.0**-4, torch.float8_e5m2: 2.0**-3}
_FLOOR = {torch.float16: 2.0**-14, torch.float8_e4m3fn: 2.0**-6, torch.float8_e5m2: 2.0**-14}


def is_float8(dtype: torch.dtype) -> bool:
    """Whether `dtype` is an FP8 one. PyTorch has hardly any operator for these but casts and copies."""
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
    """The part of a large result that a reference computed.

    Args:
        shape: the shape of the whole result.
        indices: the indices that are kept, for each dimension that is sampled.
    """

    shape: tuple[int, ...]
    indices: Mapping[int, Tensor]

    def take(self, whole: Tensor) -> Tensor:
        """Returns this part of the tensor `whole`."""
        for dim, index in self.indices.items():
            whole = whole.index_select(dim, index.to(whole.device))
        return whole


@dataclass(frozen=True)
class Expected:
    """What a reference says of one output or gradient.

    Args:
        value: the true value.
        magnitude: for each element, the root sum of squares of what a correct kernel must round, before it cancels.
        terms: the length of the longest sum behind an element.
        sample: the part of the result that `value` and `magnitude` cover. The rest only has to be free of NaN, and of
            infinities unless the sample holds some too.
        scores: for a choice, the numbers that decide it. By default they come from the choice's function.
        drift: the share of their magnitudes by which all elements may err in one direction, as a truncating sum does.
        kept: for an input that is updated in place, a mask of what must keep its bits. By default, whatever has its
            old value.
        precision: the dtype in whose roundoffs errors are measured, if not the result's own. The spec sets it.
    """

    value: Tensor
    magnitude: Tensor
    terms: int = 1
    sample: Sample | None = None
    _: KW_ONLY
    scores: "Expected | None" = None
    drift: float = 0.0
    kept: Tensor | None = None
    precision: torch.dtype | None = None
