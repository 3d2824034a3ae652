"""Fills the compilers' caches on disk from many processes at once, so that another process finds its kernels there."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch

from kernelgate.errors import Fault, SetupError
from kernelgate.isolation.pool import Pool
from kernelgate.isolation.sidecar import Sidecar

_BYTES_A_PROCESS = 2**30
_MOST_PROCESSES = 32


def process_count(cores: int, free_bytes: int) -> int:
    """How many compiling processes fit on so many `cores`, if their CUDA contexts get a quarter of `free_bytes`."""
    return min(cores, _MOST_PROCESSES, free_bytes // 4 // _BYTES_A_PROCESS)


class CompilerPool(Pool[Sidecar]):
    """Runs functions only for what they compile. Their results and errors are dropped.

    Args:
        processes: How many sidecars to run.
        free_bytes: The GPU memory that they may use together, including their CUDA contexts.
        timeout: The seconds after which a function counts as hung.
        before_each: Called with a sidecar before it gets a function. It may close the sidecar, and wait.
    """

    def __init__(
        self, processes: int, free_bytes: float, timeout: float, before_each: Callable[[Sidecar], None] = lambda _: None
    ) -> None:
        super().__init__(Sidecar(timeout, quiet=True) for _ in range(processes))
        self._room, self._used = int(free_bytes) - processes * _BYTES_A_PROCESS, 0
        self._before_each, self._freed = before_each, threading.Condition()

    def compile(self, nbytes: float, function: Callable[..., None], *args: Any) -> Future[None]:
        """Queues `function(*args)`, which waits for `nbytes` of GPU memory. One that fits nowhere runs alone."""
        return self.submit(self._run, int(nbytes), function, args)

    def _run(self, sidecar: Sidecar, nbytes: int, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._before_each(sidecar)
        with self._freed:
            self._freed.wait_for(lambda: not self._used or self._used + nbytes <= self._room)
            self._used += nbytes
        try:
            sidecar.call(_call, function, args)
        except (Fault, SetupError):
            # The process has died or lost its CUDA context. The next call starts another.
            sidecar.close()
        finally:
            with self._freed:
                self._used -= nbytes
                self._freed.notify_all()


def _call(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    """Runs in a sidecar. The process that needs the kernels will meet any error again, and report it."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    with contextlib.suppress(Exception):
        function(*args)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
