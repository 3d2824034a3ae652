"""Device time of a call: between two CUDA events, with a cold L2, and with the host's launch work hidden."""

import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

Timed = Callable[[], object]

_FLUSH_BYTES = 2**28
_CYCLES_PER_SECOND = 2e9
_MATMUL_SIDE = 8192
_LARGEST_COPY = 2**32
LEAST_ROUNDS, MOST_ROUNDS = 5, 200


@functools.cache
def _flush_buffer(device: int) -> Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)


class Stopwatch:
    """Times one call, which it first warms up."""

    def __init__(self, call: Timed) -> None:
        self._call = call
        call()
        self.host_seconds = statistics.median(self._host_seconds() for _ in range(3))
        """How long the call takes to return."""

    def _host_seconds(self) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self._call()
        return time.perf_counter() - start

    def sample(self) -> float:
        """Seconds. The device spins until the host has queued the whole call, so no launch gap is counted."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(int(min(2 * self.host_seconds + 2e-4, 0.01) * _CYCLES_PER_SECOND))
        _flush_buffer(torch.cuda.current_device()).zero_()
        start.record()
        self._call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def interleaved(watches: Mapping[str, Stopwatch], seconds_each: float) -> dict[str, list[float]]:
    """One sample of each in every round, in a shuffled order, so that clocks and heat treat all alike."""
    samples: dict[str, list[float]] = {name: [] for name in watches}
    order, shuffler = list(watches), random.Random(0)
    deadline = time.perf_counter() + seconds_each * len(watches)
    for finished in range(MOST_ROUNDS):
        if finished >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(watches[name].sample())
    return samples


def peak_bytes(call: Timed) -> int:
    """The most that the call has allocated at any one time, its results included."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def copy_moving(nbytes: float) -> tuple[Timed, float]:
    """A device-to-device copy, and the factor that scales its time to that of reading and writing `nbytes` in all."""
    size = max(1, min(int(nbytes) // 2, _LARGEST_COPY))
    source = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
    return functools.partial(torch.empty_like(source).copy_, source), max(1.0, nbytes / (2 * size))


@functools.cache
def matmul_rate() -> float:
    """FLOP/s of a large bfloat16 matrix product of random numbers."""
    left, right = torch.randn(2, _MATMUL_SIDE, _MATMUL_SIDE, dtype=torch.bfloat16, device="cuda")
    samples = interleaved({"matmul": Stopwatch(lambda: left @ right)}, seconds_each=0.3)["matmul"]
    return 2 * _MATMUL_SIDE**3 / statistics.median(samples)
