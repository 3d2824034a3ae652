"""Starts Triton kernels."""

import threading
from collections.abc import Callable
from typing import Any

import torch


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def launch(kernel: Any, grid: tuple[int, ...]) -> Callable[..., None]:
    """`kernel[grid]`, on a thread that may have no CUDA context yet."""
    if not _thread.has_context and torch.cuda.is_initialized():
        torch.cuda.set_device(torch.cuda.current_device())
        _thread.has_context = True
    return kernel[grid]
