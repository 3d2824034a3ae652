"""Integer and boolean outputs that are decided by comparing real numbers, where rounding may tip the balance."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from torch import Tensor


@dataclass(frozen=True)
class Choice:
    """How an integer or boolean output is decided.

    Args:
        scores: takes the kernel's arguments as the reference does, and returns the numbers that decide the output.
    """

    scores: Callable[..., Tensor]


@dataclass(frozen=True)
class TopK(Choice):
    """The output holds the indices of the best scores, or a boolean mask of them.

    Args:
        scores: returns the numbers that are ranked.
        dim: the axis along which they are ranked. An argmax may drop it.
        largest: whether the best are the largest, or the smallest.
        ordered: whether the best must come first.
        padding: fills a row with too few candidates. A score of −∞, or +∞ without `largest`, is then no candidate.
    """

    _: KW_ONLY
    dim: int = -1
    largest: bool = True
    ordered: bool = True
    padding: int | None = None


@dataclass(frozen=True)
class Threshold(Choice):
    """The output is true, or 1, where `scores` returns more than zero: give it the value less its threshold."""


@dataclass(frozen=True)
class Nearest(Choice):
    """The output is the integer nearest to what `scores` returns, as in quantising."""
