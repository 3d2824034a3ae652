"""Turns the results of a reference under noise into magnitudes."""

import math

import torch
from torch import Tensor

from kernelgate.numerics.compare import block_of

FIRST_ORDER_DRAWS = 16
"""So many draws have their noise scaled down, and their deviations scaled up. That gives the first-order effect, in
which no comparison tips. Later draws have it in full, for kernels whose own rounding tips one."""


class Spread:
    """How far a result has moved from its true `value` in the draws so far."""

    def __init__(self, value: Tensor) -> None:
        self.value, self.typical, self._draws = value, _typical(value), 0
        self._squares: Tensor | None = None
        self._smooth: Tensor | None = None
        """The largest deviation that the first-order draws account for."""
        self._jumps: Tensor | None = None
        """The largest deviation beyond that."""
        self._slopes: list[float] = []
        """For each draw, by what share the result as a whole has grown."""

    @property
    def unmoved(self) -> Tensor | bool:
        """Where no noise has reached the result."""
        return True if self._squares is None else self._squares == 0

    def add(self, moved: Tensor, scale: float) -> None:
        """Takes in the result `moved` of a draw whose noise was multiplied by `scale`."""
        if self._squares is None:
            self._squares = torch.zeros(self.value.shape, dtype=torch.float64, device=self.value.device)
            self._mean = float(self.value.abs().nan_to_num_(0, 0).mean().nan_to_num_()) + 1e-300
        if scale == 1 and self._draws >= FIRST_ORDER_DRAWS:
            self._smooth = 5 * (self._squares / self._draws).sqrt() if self._smooth is None else self._smooth
            jumps = (moved - self.value).abs().nan_to_num_(0, 0)
            jumps *= jumps > self._smooth
            self._jumps = jumps if self._jumps is None else self._jumps.maximum(jumps)
        along, whole = torch.zeros(2, dtype=torch.float64, device=self.value.device)
        blocks = (x.flatten().split(block_of(x)) for x in (self.value, moved, self._squares))
        for value, other, squares in zip(*blocks, strict=True):
            size = value.abs().nan_to_num_(0, 0).add_(self._mean)
            shares = (other - value).nan_to_num_(0, 0, 0).div_(size)
            if scale < 1:
                # What would be many times the value is a jump, as at a tie, and didn't shrink with the noise.
                shares = shares.where(shares.abs() > 16 * scale, shares / scale)
            # What has cancelled would swamp the rest.
            weights = (value / size).nan_to_num_(0, 0, 0).mul_(shares.abs() < 1 / 4)
            along, whole = along + torch.vdot(weights, shares).real, whole + torch.vdot(weights, weights).real
            squares += shares.abs().mul_(size).square_()
        self._slopes.append(float(along / whole) if whole else 0.0)
        self._draws += 1

    def magnitude(self, unit: float) -> tuple[Tensor, float]:
        """Returns the magnitudes for roundoffs of `unit`, and the drift."""
        own, enough = self.value.abs(), self._draws >= FIRST_ORDER_DRAWS
        if self._squares is None or not own.numel():
            return own, 0.0
        spread = (self._squares / self._draws).sqrt_()
        # The draws may all be small by chance. The rest of the row shows that.
        spread.clamp_(min=(spread * (2 if enough else 4)).clamp_(max=spread.mean(-1, keepdim=True) / 2))
        if self._jumps is not None:
            # However seldom a comparison tips, it may do so in the kernel, and move many elements at once.
            spread.clamp_(min=self._jumps / 1.5)
        zeros = (own == 0) & (spread == 0)
        if enough and 0 < 16 * zeros.count_nonzero() <= zeros.numel():
            # A few zeros are no mask but an edge, such as a recurrence's first step, where another formula cancels.
            spread.masked_fill_(zeros, spread.median())
        magnitude = spread.div_(unit).hypot_(own).clamp_(max=1e300)
        if (count := int(own.count_nonzero())) < 16:
            return magnitude, 0.0
        # A rounded factor that many elements share moves them all one way.
        slope = math.hypot(*self._slopes) / math.sqrt(self._draws) * (1.25 if enough else 0.5)
        return magnitude, min(unit, slope * float(own.div_(magnitude).nan_to_num_(0).norm()) / math.sqrt(count))


def _typical(value: Tensor) -> float:
    """Returns about the size of a middling element of `value`. Far larger ones, such as masked logits, don't count."""
    flat = (torch.view_as_real(value) if value.is_complex() else value).flatten()
    exponents = ((x.view(torch.int64) >> 52).bitwise_and_(2047) for x in flat.split(block_of(flat)))
    counts = torch.stack([torch.bincount(x, minlength=2048) for x in exponents]).sum(0).tolist()
    below: dict[int, int] = {}
    total = last = 0
    # Without zeros, infinities and NaN, and up to the first gap of five binades.
    for exponent in (each for each in range(1, 2044) if counts[each]):
        if total >= 4 and exponent - last > 5:
            break
        below[exponent], last = (total := total + counts[exponent]), exponent
    # Three times the lower quartile.
    return next((2.0 ** (exponent - 1021) for exponent, count in below.items() if 4 * count >= total), 0.0)
