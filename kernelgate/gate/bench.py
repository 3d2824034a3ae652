"""One side of a timing comparison. It runs in that tree's process, and holds one checked benchmark at a time."""

import functools
import os
import time

import torch

from kernelgate.bench import runner
from kernelgate.errors import SetupError
from kernelgate.gate.messages import BenchmarkId, Estimate, Pace
from kernelgate.gate.worker import location

_passes: dict[bool, runner.Entry] = {}
"""By whether it is backward."""
_armed: list[runner.Entry] = []


def clear() -> None:
    _passes.clear()
    _armed.clear()
    runner.clear()


def enter(device: str, target: BenchmarkId, differentiate: bool) -> None:
    """Prepares `target` for timing, backward too if `differentiate`. Raises Fault for a wrong result or time."""
    where, dtype = location(), getattr(torch, target.dtype)
    try:
        # Backward goes first, since its reference serves for forward too.
        for backward in (True, False) if differentiate else (False,):
            job = runner.BenchmarkCase(
                where, target.kernel, target.case, dtype, backward, 0, device, target.pickled_case
            )
            _passes[backward] = runner.check(job, target.impl)
            if device == "cuda":
                _passes[backward].check_reachable()
    except torch.OutOfMemoryError:
        raise SetupError("it doesn't fit in the GPU's memory beside the other side") from None
    torch.cuda.empty_cache()


def arm(backward: bool) -> Estimate:
    """Chooses the pass that the next blocks time."""
    entry = _passes[backward]
    _armed[:] = [entry]
    entry.call.epilogue = None
    estimate = Estimate(entry.first_seconds, entry.watch.host_seconds, entry.peak_bytes())
    # One draw may be more work than the other, so both sides must take them in step.
    entry.call.rewind()
    return estimate


def block(pace: Pace) -> list[float]:
    """Device times, in seconds, of a few calls at this `pace`."""
    (entry,) = _armed
    entry.watch.host_seconds = pace.host_seconds
    entry.call.epilogue = None if pace.spin is None else functools.partial(torch.cuda._sleep, pace.spin)
    if not pace.afresh:
        return [entry.sample() for _ in range(pace.samples)]
    # Where tensors lie changes a kernel's time, and would favour one process for as long as they stayed there.
    entry.call.workload.move()
    samples = [entry.sample() for _ in range(1 + pace.samples)]
    torch.cuda.empty_cache()
    return samples[1:]


def host_block(samples: int, core: int, delay: float = 0.0) -> list[float]:
    """Seconds that calls take to return on that core. `delay` is the self-test's planted slowdown."""
    (entry,) = _armed
    entry.call.epilogue = functools.partial(_busy_wait, delay) if delay else None
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core} & allowed or allowed)
    try:
        # Backward would otherwise run in another thread, on any core, and its time would be mostly that of waking it.
        with torch.autograd.set_multithreading_enabled(False):
            return entry.host_samples(samples)
    finally:
        os.sched_setaffinity(0, allowed)


def _busy_wait(seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass
