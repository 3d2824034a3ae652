"""What the kernels' domains share."""

from kernelgate import Maybe, OneOf, Size

LENGTH = Size(0, 70_000)
HEAD_DIM = Size(8, 256, step=8, usual=(64, 128) * 3 + (32, 96, 192, 256))
HEADS = {"Hk": Size(1, 32), "group": Size(1, 64)}
SCALE = Maybe(OneOf(0.1, 0.3, 0.02, 1.0, -0.1, 0.0), share=0.3)


def now_and_then(*values):
    return Maybe(OneOf(*values), share=0.1)


def tiles(length):
    return -(-length // 64)


def interpreting(steps):
    """What so many steps of a kernel's programs cost on a CPU, whatever their size. A GPU is never held up by them."""
    return min(4096 * steps, 2**22 + 1)
