"""Compares how long a call takes to return on base and on head."""

import itertools
import math
import os
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelgate.gate import interval
from kernelgate.gate.findings import Finding, Status
from kernelgate.gate.messages import Estimate
from kernelgate.gate.settings import Settings

Call = Callable[..., list[float]]
"""As `Side.call`."""

LEAST_SECONDS, LEAST_SHARE_OF_DEVICE_TIME = 8e-6, 0.01
"""Growth below either of these passes, whatever the threshold."""

_BLOCK_SECONDS, _LEAST_SAMPLES, _MOST_SAMPLES = 0.01, 3, 16
_LONG_SECONDS = 0.02
_SHARE_OF_PATIENCE = 0.25
# No two processes that run the same code differ by this much.
_BEYOND_BIAS = 0.3


def compare(
    base: Call,
    head: Call,
    estimates: Sequence[Estimate],
    settings: Settings,
    shuffler: random.Random,
    delay: float = 0.0,
) -> interval.Comparison:
    """`estimates` are base's, then head's. `delay` is planted in head."""
    device = estimates[0].seconds
    samples = math.ceil(_BLOCK_SECONDS / (device + estimates[0].host_seconds))
    samples = 1 if device > _LONG_SECONDS else min(max(samples, _LEAST_SAMPLES), _MOST_SAMPLES)
    blocks = _block(base, samples, 0.0), _block(head, samples, delay)
    least = max(LEAST_SECONDS, LEAST_SHARE_OF_DEVICE_TIME * device)
    patience = settings.patience * _SHARE_OF_PATIENCE
    return interval.compare(*blocks, settings.host_threshold, patience, shuffler, least_seconds=least)


def _block(call: Call, samples: int, delay: float) -> interval.Block:
    """Cores differ in speed, so in each round both sides use the same one, and in the next round another."""
    cores = itertools.cycle(sorted(os.sched_getaffinity(0)))

    def lower_quartile() -> list[float]:
        # Whatever disturbs a call makes it longer.
        return [sorted(call("bench:host_block", samples, next(cores), delay))[samples // 4]]

    return lower_quartile


def may_be_bias(comparison: interval.Comparison) -> bool:
    """Whether it looks slower, but by so little that the luck of these two processes could be the cause."""
    return comparison.threshold < comparison.change < comparison.threshold + _BEYOND_BIAS


def finding(kernel: str, subject: str, comparison: interval.Comparison) -> Finding:
    threshold = f"{comparison.threshold * 100:.3g}%"
    base, head = statistics.median(comparison.base), statistics.median(comparison.head)
    low, high = comparison.interval
    figures = {"low": low, "high": high, "change": comparison.change, "base": base, "head": head}
    found = Finding("passed", kernel, "host time", comparison.described("µs"), subject, figures=figures)
    if comparison.outcome == "within":
        return found
    if comparison.outcome == "slower":
        return replace(found, status="failed", summary=f"slower on the host by more than {threshold}: {found.summary}")
    # A busy host must not block a change that shows no sign of being slower.
    status: Status = "not judged" if comparison.change > comparison.threshold else "not measured"
    return replace(found, status=status, summary=f"too noisy, or too near {threshold}, to tell: {found.summary}")
