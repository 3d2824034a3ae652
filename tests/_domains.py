"""What the kernels' domains share."""

from dataclasses import dataclass

from kernelgate import Maybe, OneOf, Size

LENGTH = Size(0, 70_000)
HEAD_DIM = Size(8, 256, step=8, usual=(64, 128) * 3 + (32, 96, 192, 256))
HEADS = {"Hk": Size(1, 32), "group": Size(1, 64)}
SCALE = Maybe(OneOf(0.1, 0.3, 0.02, 1.0, -0.1, 0.0), share=0.3)


@dataclass(frozen=True)
class Coarse(Size):
    """A size that is drawn from its whole range, but has only these edges in the list of pairs, to keep that short."""

    paired: tuple[int, ...]

    def edges(self, tile):
        return list(self.paired)

    def is_degenerate(self, value):
        return False


class Apart(OneOf):
    """Choices that lead to another path, or override other parameters, and so stay apart in the list of pairs.

    Only the first `paired` are in that list, and a case with one of them stands for no pair without it.
    """

    def __init__(self, *values, paired):
        super().__init__(*values)
        self._paired = paired

    def edges(self, tile):
        return list(self.values[: self._paired])

    def is_degenerate(self, value):
        return True


def now_and_then(*values):
    return Maybe(OneOf(*values), share=0.1)


def tiles(length):
    return -(-length // 64)


def interpreting(steps):
    """What so many steps of a kernel's programs cost on a CPU, whatever their size. A GPU is never held up by them."""
    return min(4096 * steps, 2**22 + 1)
