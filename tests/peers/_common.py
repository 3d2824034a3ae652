"""What the adapters share: declining a call before it can crash a peer, and naming what stands behind one."""

import torch
from torch import Tensor

from kernelgate.kernels._helpers import aligned

GRID_LIMIT = 65_535
"""The most blocks on the second or third axis of a CUDA grid."""

Window = int | tuple[int, int]


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def require_launchable(q: Tensor, k: Tensor) -> None:
    require(q.numel() > 0 and k.numel() > 0, "takes no empty inputs")
    require(max(q.shape[0], q.shape[2]) <= GRID_LIMIT, "takes at most 65,535 batch items and as many heads")


def require_vector_loads(*tensors: Tensor) -> None:
    """The CUDA peers read 16-bit rows 16 bytes at a time. A misaligned row would end the process's CUDA context."""
    for tensor in tensors:
        require(tensor.dtype in (torch.bfloat16, torch.float16), "takes bfloat16 and float16 only")
        require(aligned(tensor) is tensor, "takes only dense rows that start on 16-byte boundaries")


def with_aligned_gradient(out: Tensor) -> Tensor:
    """Has a misaligned incoming gradient copied, since by then the call can no longer be declined."""
    if out.requires_grad:
        out.register_hook(aligned)
    return out


def window_sides(window: Window, length: int) -> tuple[int, int]:
    """(left, right), cut to the length so that they fit a peer's 32-bit integers."""
    left, right = (window, window) if isinstance(window, int) else window
    if min(left, right) < 0:
        # FlashAttention would read it as "no limit".
        raise ValueError(f"window must not be negative, but is {window}")
    return min(left, length), min(right, length)
