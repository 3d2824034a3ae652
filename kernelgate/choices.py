"""Integer and boolean outputs that are decided by comparing real numbers, where rounding may tip the balance."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from torch import Tensor


@dataclass(frozen=True)
class Choice:
    scores: Callable[..., Tensor]
    """Takes the kernel's arguments as the reference does, and returns the numbers by which the output is decided."""


@dataclass(frozen=True)
class TopK(Choice):
    """The indices of the best scores along `dim`, or a boolean mask of them. An argmax may drop that axis."""

    _: KW_ONLY
    dim: int = -1
    largest: bool = True
    ordered: bool = True
    """The best comes first."""
    padding: int | None = None
    """Fills up a row with too few candidates. A score of −∞, or +∞ without `largest`, is then no candidate."""


@dataclass(frozen=True)
class Threshold(Choice):
    """True, or 1, where the score is above zero: give the value less its threshold."""


@dataclass(frozen=True)
class Nearest(Choice):
    """The integer nearest to the score, as in quantising."""
