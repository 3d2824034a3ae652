"""Other people's sliding-window attention, with the signature of ours."""

from torch import Tensor

from kernelgate.spec import Function, Impl

from . import _flash, _flex
from ._common import Window, window_sides


def load_fa2() -> Function:
    attention = _flash.load_fa2()

    def fa2(q: Tensor, k: Tensor, v: Tensor, window: Window = 17, *, scale: float | None = None) -> Tensor:
        return attention(q, k, v, scale=scale, window=window_sides(window, q.shape[1]))

    return fa2


def flex(
    q: Tensor, k: Tensor, v: Tensor, window: Window = 17, *, scale: float | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    left, right = window_sides(window, q.shape[1])
    return _flex.band_attention(q, k, v, -left, right, scale, return_lse=False)


PEERS: list[Impl] = [
    # FlashAttention adds up dq with atomics, in whatever order the blocks finish.
    Impl("fa2", load_fa2, gpu_only=True, repeatable=False, source=_flash.fa2_source),
    Impl("flex", lambda: flex, gpu_only=True, source=_flex.source),
]
