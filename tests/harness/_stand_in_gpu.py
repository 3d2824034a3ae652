"""Importing this puts clocks and streams of its own in place of the GPU's, under the real stopwatch.

Device time is what kernels `spend`, with 1% of noise, and host time is what they `linger`. Only a process of a test's
own may import it.
"""

import random
import types

import torch

from kernelgate.bench import timing
from kernelgate.gate import bench
from kernelgate.runtime import devices

COPY_RATE, MATMUL_RATE = 4e12, 8e14

clock = types.SimpleNamespace(device=0.0, host=0.0, address=None, waited=False)
noise = random.Random(0)
unjoined = []
"""Work on another stream, which is done when the device is next waited for."""
at_spin = []
"""Work on another stream, which runs while the stopwatch spins."""


def spend(seconds, x=None):
    """The first call on new memory is slow."""
    if x is not None and x.data_ptr() != clock.address:
        clock.address, seconds = x.data_ptr(), seconds * 3
    clock.device += seconds * noise.gauss(1, 0.01)


def linger(seconds):
    clock.host += seconds * noise.gauss(1, 0.01)


def perf_counter():
    clock.host += 1e-6
    return clock.host


def synchronize():
    while unjoined:
        unjoined.pop()()


def spin(seconds):
    clock.waited = False
    for work in at_spin:
        work()


class Event:
    def __init__(self, enable_timing):
        pass

    def record(self):
        self.seconds = clock.device

    def synchronize(self):
        pass

    def query(self):
        return clock.waited

    def elapsed_time(self, end):
        return (end.seconds - self.seconds + 2e-6) * 1e3


_activate = devices.activate
devices.activate = lambda kind, worker=0: _activate("cpu")
timing.time = bench.time = types.SimpleNamespace(perf_counter=perf_counter)
timing.synchronize, timing.spin = synchronize, spin
timing._flush_buffer = lambda device: torch.empty(0)
timing.copy_moving = lambda nbytes: (lambda: spend(nbytes / COPY_RATE), 1.0)
timing.matmul_rate = lambda: MATMUL_RATE
timing.peak_bytes = lambda call: sum(tensor.untyped_storage().nbytes() for tensor in call().values())
torch.cuda.Event, torch.cuda.current_device = Event, lambda: 0
torch.cuda._sleep = lambda cycles: spend(1e-6 + cycles / 1.98e9)
