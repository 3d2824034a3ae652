"""A few figures by which two runs can tell whether they had the same reference, even if the kernel makes no error."""

import math

import torch

from kernelgate.expected import Expected, Rounding
from kernelgate.numerics import judging


def of(expected: Expected, stored: torch.dtype) -> dict[str, float]:
    """Returns the figures of the reference's answer `expected`, for a result that is `stored` in that dtype.

    `size` and `pattern` follow the values. `mean roundoff` and `typical roundoff` are shares of the values.
    """
    expected = judging.as_real(expected)
    value = expected.value.detach().double().flatten().nan_to_num(0, 0, 0)
    if not (norm := float(value.norm())) or not math.isfinite(norm):
        return {}
    weights = torch.arange(len(value), dtype=value.dtype, device=value.device).cos_()
    figures = {"size": float(value.abs().mean()), "pattern": float(value @ weights) / norm}
    if stored.is_floating_point:
        rounding = Rounding(expected.precision or stored, expected.terms)
        magnitude = expected.magnitude.detach().to(value).expand(expected.value.shape).flatten().nan_to_num(0, 0, 0)
        scale, own = magnitude.abs() + rounding.floor, value.abs() + rounding.floor
        figures["mean roundoff"] = rounding.unit * float(scale.mean() / own.mean())
        figures["typical roundoff"] = rounding.unit * float((scale / own).log().mean().exp())
    return {name: figure for name, figure in figures.items() if math.isfinite(figure)}
