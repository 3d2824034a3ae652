"""Device time of a call: between two CUDA events, with a cold L2, and with the host's launch work hidden."""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from unittest import mock

import torch
from torch import Tensor

Timed = Callable[[], object]

_FLUSH_BYTES = 2**28
_CYCLES_PER_SECOND = 2e9
_MATMUL_SIDE = 8192
_LARGEST_COPY = 2**32
_HOST_SAMPLES, _HOST_SECONDS = 7, 0.05
LEAST_ROUNDS, MOST_ROUNDS = 5, 50


@functools.cache
def _flush_buffer(device: int) -> Tensor:
    return torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)


class Staged:
    """A call with untimed work around it, which subclasses supply."""

    def __init__(self, call: Timed) -> None:
        self._call = call

    def prepare(self) -> None:
        """Comes first, and may wait for the device."""

    def load(self) -> None:
        """Queues what must happen at the last moment before the call."""

    def __call__(self) -> object:
        return self._call()

    def snapshot(self) -> None:
        """Queues what must happen at the first moment after the call."""


def synchronize() -> None:
    """Waits for every stream."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def host_sample(call: Staged) -> float:
    """Seconds that the call takes to return, with the device idle."""
    call.prepare()
    call.load()
    synchronize()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


class Stopwatch:
    """Times one call. A plain function is warmed up first, and a staged call must be warm."""

    def __init__(self, call: Timed) -> None:
        if not isinstance(call, Staged):
            call()
            call = Staged(call)
        self._call = call
        samples: list[float] = []
        walls: list[float] = []
        deadline = time.perf_counter() + _HOST_SECONDS
        while not samples or (len(samples) < _HOST_SAMPLES and time.perf_counter() < deadline):
            samples.append(host_sample(call))
            returned = time.perf_counter()
            synchronize()
            walls.append(samples[-1] + time.perf_counter() - returned)
        self.wall_seconds = statistics.median(walls)
        """How long it takes until the device is done too."""
        self.host_seconds = statistics.median(samples)
        """How long the call takes to return."""
        self.ever_hid_host = False
        """Whether in any sample the device was still spinning when the call returned."""

    def sample(self) -> float:
        """Times one call in seconds. The device spins until the host has queued all of it, so no gap is counted."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._call.prepare()
        spin(min(2 * self.host_seconds + 4e-4, 0.01))
        self._call.load()
        _flush_buffer(torch.cuda.current_device()).zero_()
        start.record()
        self._call()
        end.record()
        self.ever_hid_host = self.ever_hid_host or not start.query()
        self._call.snapshot()
        end.synchronize()
        return start.elapsed_time(end) / 1e3


def spin(seconds: float) -> None:
    """Holds up the current stream for at least about that long."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))


@contextlib.contextmanager
def delaying_other_streams(seconds: float) -> Iterator[None]:
    """Holds up each other stream when it is first used, so that work which isn't joined is sure to be late.

    It sees those that Python switches to with `torch.cuda.stream`, or tells to wait.
    """
    if not torch.cuda.is_initialized():
        yield
        return
    switch, wait, seen = torch.cuda.set_stream, torch.cuda.Event.wait, {torch.cuda.current_stream().stream_id}

    def delay(stream: torch.cuda.Stream) -> None:
        if stream.stream_id in seen or torch.cuda.is_current_stream_capturing():
            return
        seen.add(stream.stream_id)
        current = torch.cuda.current_stream()
        switch(stream)
        spin(seconds)
        switch(current)

    def delay_and_switch(stream: torch.cuda.Stream) -> None:
        if stream is not None:
            delay(stream)
        switch(stream)

    def wait_and_delay(event: torch.cuda.Event, stream: torch.cuda.Stream | None = None) -> None:
        wait(event, stream)
        delay(torch.cuda.current_stream() if stream is None else stream)

    # A kernel's first launch may wait for the whole device.
    spin(0)
    with (
        mock.patch.object(torch.cuda, "set_stream", delay_and_switch),
        mock.patch.object(torch.cuda.Event, "wait", wait_and_delay),
    ):
        yield


def interleaved(samplers: Mapping[str, Callable[[], float]], seconds_each: float) -> dict[str, list[float]]:
    """Calls the `samplers` in shuffled rounds for about `seconds_each`, so that clocks and heat treat all alike."""
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    order, shuffler = list(samplers), random.Random(0)
    deadline = time.perf_counter() + seconds_each * len(samplers)
    for finished in range(MOST_ROUNDS):
        if finished >= LEAST_ROUNDS and time.perf_counter() > deadline:
            break
        shuffler.shuffle(order)
        for name in order:
            samples[name].append(samplers[name]())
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
    samples = interleaved({"matmul": Stopwatch(lambda: left @ right).sample}, seconds_each=0.3)["matmul"]
    return 2 * _MATMUL_SIDE**3 / statistics.median(samples)
