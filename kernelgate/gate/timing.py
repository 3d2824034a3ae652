"""Compares the time of one call on base and on head: on the device, and until it returns on the host.

`calls` holds each side's `Side.call`, and `estimates` each side's result of `bench.arm`. Base comes first.
"""

import functools
import itertools
import math
import os
import random
from collections.abc import Callable, Sequence

from kernelgate.gate import Settings, interval
from kernelgate.gate.messages import Estimate, Pace

Call = Callable[..., list[float]]

_BLOCK_SECONDS, _MOST_SAMPLES = 0.004, 9
# A call this long spans so much memory and time that neither its addresses nor a switch of process matter.
_LONG_SECONDS = 0.01
_HOST_BLOCK_SECONDS, _HOST_LONG_SECONDS, _LEAST_HOST_SAMPLES, _MOST_HOST_SAMPLES = 0.01, 0.02, 3, 16
# On the host, growth below either of these passes, whatever the threshold.
_LEAST_SECONDS, _LEAST_SHARE_OF_DEVICE_TIME = 8e-6, 0.01


def pace_for(estimates: Sequence[Estimate]) -> Pace:
    seconds = min(estimate.seconds for estimate in estimates)
    samples = min(math.ceil(_BLOCK_SECONDS / seconds), _MOST_SAMPLES)
    return Pace(samples, max(estimate.host_seconds for estimate in estimates), afresh=seconds < _LONG_SECONDS)


def on_device(calls: Sequence[Call], paces: Sequence[Pace], settings: Settings) -> interval.Comparison:
    base, head = (functools.partial(call, "bench:block", pace) for call, pace in zip(calls, paces, strict=True))
    return interval.compare(base, head, settings.threshold, settings.patience, random.Random())


def on_host(
    calls: Sequence[Call], estimates: Sequence[Estimate], settings: Settings, delay: float = 0.0
) -> interval.Comparison:
    """The self-test adds a `delay`, in seconds, to head's calls."""
    device = estimates[0].seconds
    samples = math.ceil(_HOST_BLOCK_SECONDS / (device + estimates[0].host_seconds))
    samples = 1 if device > _HOST_LONG_SECONDS else min(max(samples, _LEAST_HOST_SAMPLES), _MOST_HOST_SAMPLES)

    def block(call: Call, delay: float) -> interval.Block:
        # Cores differ in speed, so both sides use the same one in a round, and another in the next.
        cores = itertools.cycle(sorted(os.sched_getaffinity(0)))
        # The lower quartile, since whatever disturbs a call makes it longer.
        return lambda: [sorted(call("bench:host_block", samples, next(cores), delay))[samples // 4]]

    blocks = block(calls[0], 0.0), block(calls[1], delay)
    least, patience = max(_LEAST_SECONDS, _LEAST_SHARE_OF_DEVICE_TIME * device), settings.patience / 4
    return interval.compare(*blocks, settings.host_threshold, patience, random.Random(), least_seconds=least)
