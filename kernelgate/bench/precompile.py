"""Fills the compilers' caches on disk from many processes at once, so that the one that times finds all compiled."""

import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kernelgate.bench.runner import BenchmarkCase
from kernelgate.errors import Fault, SetupError, Unsupported
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.numerics import calling

_BYTES_A_PROCESS = 2**30
_MOST_PROCESSES = 32


@dataclass(frozen=True)
class Job:
    case: BenchmarkCase
    impl: str
    nbytes: float
    """An estimate of the GPU memory that it needs."""


def call_once(job: Job) -> None:
    """Runs in a sidecar."""
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    try:
        _call(job)
    finally:
        torch.compiler.reset()
        torch.cuda.empty_cache()


def _call(job: Job) -> None:
    trial = job.case.trial(job.impl)
    from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

    # Every configuration is compiled, but none is chosen: on a busy GPU the choice would be poor, and might be stored.
    with launches.tuning_afresh(), contextlib.suppress(Unsupported, torch.OutOfMemoryError):
        args = trial.inputs(**job.case.case().params)
        if job.case.backward:
            args = calling.with_leaves(trial.spec, args)
        outputs = trial.forward(args)
        if job.case.backward:
            trial.backward(args, outputs, trial.gradients(outputs), retain=True)


class _Queue:
    """Hands out the first job that fits beside those that are running. One that fits nowhere runs alone."""

    def __init__(self, jobs: Sequence[Job], room: float) -> None:
        self._waiting, self._room = list(jobs), room
        self._running: list[Job] = []
        self._changed = threading.Condition()
        self.finished = 0

    def take(self) -> Job | None:
        with self._changed:
            while self._waiting:
                free = self._room - sum(job.nbytes for job in self._running)
                if job := next((job for job in self._waiting if job.nbytes <= free or not self._running), None):
                    self._waiting.remove(job)
                    self._running.append(job)
                    return job
                self._changed.wait()
            return None

    def finish(self, job: Job) -> None:
        with self._changed:
            self._running.remove(job)
            self.finished += 1
            self._changed.notify_all()

    def cancel(self) -> None:
        with self._changed:
            self._waiting.clear()
            self._changed.notify_all()


def process_count(jobs: int, free_bytes: int) -> int:
    """Their CUDA contexts get at most a quarter of the memory."""
    return min(jobs, len(os.sched_getaffinity(0)), _MOST_PROCESSES, free_bytes // 4 // _BYTES_A_PROCESS)


def run(
    jobs: Sequence[Job],
    processes: int,
    free_bytes: int,
    timeout: float,
    progress: Callable[[int], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Returns when every process has ended. `progress` gets the number of finished jobs, about once a second."""
    queue = _Queue(jobs, free_bytes - processes * _BYTES_A_PROCESS)
    sidecars = [Sidecar(timeout) for _ in range(processes)]

    def work(sidecar: Sidecar) -> None:
        while job := queue.take():
            try:
                sidecar.call(call_once, job)
            except (Fault, SetupError):
                # The benchmark itself will meet this error, and report it. It may have ended the CUDA context.
                sidecar.close()
            finally:
                queue.finish(job)
        sidecar.close()

    pool = concurrent.futures.ThreadPoolExecutor(processes)
    try:
        futures = [pool.submit(work, sidecar) for sidecar in sidecars]
        meanwhile()
        while concurrent.futures.wait(futures, timeout=1).not_done:
            progress(queue.finished)
        for future in futures:
            future.result()
    finally:
        # After an interrupt, the threads end when their sidecars are closed.
        queue.cancel()
        pool.shutdown(wait=False)
        for sidecar in sidecars:
            sidecar.close()
