"""What a reference says about one tensor, and the units in which an error is measured."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor

Format = torch.dtype | Literal["tf32"]
"""A floating-point format: a dtype, or what tensor cores make of float32."""

_Format = TypeVar("_Format", bound=Format)

Coordinates = Mapping[str, Mapping[str, Tensor]]
"""By the name of an axis, what each index along it stands for, as in {"token": {"sequence": …, "position": …}}."""

_ROUNDOFF: dict[Format, float] = {
    torch.bfloat16: 2.0**-8,
    torch.float16: 2.0**-11,
    torch.complex32: 2.0**-11,
    # It has float16's digits, but is cut off instead of rounded.
    "tf32": 2.0**-10,
    torch.float8_e4m3fn: 2.0**-4,
    torch.float8_e5m2: 2.0**-3,
}
_FLOOR: dict[Format, float] = {
    torch.float16: 2.0**-14,
    torch.complex32: 2.0**-14,
    torch.float8_e4m3fn: 2.0**-6,
    torch.float8_e5m2: 2.0**-14,
}


def is_inexact(dtype: torch.dtype) -> bool:
    """Whether `dtype` is a floating-point or complex one."""
    return dtype.is_floating_point or dtype.is_complex


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of a complex `dtype`'s parts, and any other as it is."""
    return dtype.to_real() if dtype.is_complex else dtype


def widest(dtype: torch.dtype) -> torch.dtype:
    """Returns float64 for a floating-point `dtype`, complex128 for a complex one, and any other as it is."""
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def coarsest(formats: Iterable[_Format]) -> _Format:
    """Returns that of `formats` which has the largest roundoff."""
    return max(formats, key=lambda each: Rounding(each).unit)


def is_float8(dtype: torch.dtype) -> bool:
    """Whether `dtype` is an FP8 one. PyTorch has hardly any operator for these but casts and copies."""
    return dtype.is_floating_point and dtype.itemsize == 1


@dataclass(frozen=True)
class Rounding(Generic[_Format]):
    """The rounding that a correct kernel can't avoid when it sums `terms` values and returns `dtype`."""

    dtype: _Format
    terms: int = 1

    @property
    def noise(self) -> float:
        """ε: the relative noise of the float32 sum, or of a float64 result's own."""
        return (2.0**-48 if self.dtype in (torch.float64, torch.complex128) else 2.0**-19) * max(
            1.0, math.sqrt(self.terms / 1024)
        )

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
        floor: a magnitude that is added to that of every element, masked ones too.
        coordinates: returns what the indices stand for, for messages. The spec sets it.
    """

    value: Tensor
    magnitude: Tensor
    terms: int = 1
    sample: Sample | None = None
    _: KW_ONLY
    scores: "Expected | None" = None
    drift: float = 0.0
    kept: Tensor | None = None
    precision: Format | None = None
    floor: float = 0.0
    coordinates: Callable[[], Coordinates] | None = None
