"""Shares a GPU's memory among the processes of a run, and skips a test with its size where it doesn't fit.

Large tests take turns, while smaller ones keep running. A test that is short of memory gets the card to itself. A skip
because another process holds the memory fails the run, so what our own workers hold must never cause one.
"""

import contextlib
import gc
import math
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
from filelock import FileLock, Timeout

from kernelgate.plugin import Wrapper, watchdog
from kernelgate.plugin.collection import PLAN, RECORD, TRIAL, TrialPlan
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings
from kernelgate.records import SkipCause

_GIB = 2**30
_LARGE = 2**27
_REFERENCE_WORKSPACE = 3 * _GIB
_KEPT_CACHE = _GIB // 4
_IDLE_PROCESS = 1.5 * _GIB
"""The most that one of our processes holds between tests: its context, its libraries and the cache that it keeps."""
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 30.0
_PATIENCE = pytest.StashKey[float]()
_LOCKS = pytest.StashKey["CardLocks"]()
REPEATED = pytest.StashKey[bool]()
"""Set on a test that has run out of memory once, and is being repeated."""


class CardLocks:
    """One test's locks, in a `folder` that all processes on the card share. A crash releases them too."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._own_path = folder, folder / f"running-{os.getpid()}"
        self._large, self._running = FileLock(folder / "large"), FileLock(self._own_path)
        self.start = FileLock(folder / "start")
        """Every test takes this for a moment to start. One that has the card to itself keeps it."""

    @classmethod
    def of(cls, device: torch.device) -> "CardLocks":
        uuid = torch.cuda.get_device_properties(device).uuid
        folder = Path(tempfile.gettempdir(), f"kernelgate-{os.getuid()}-{uuid}")
        folder.mkdir(exist_ok=True)
        return cls(folder)

    def acquire(self, large: bool) -> None:
        """Waits until no test has the card to itself and, if this one is `large`, until no other large one runs."""
        if large:
            self._large.acquire(poll_interval=_POLL_SECONDS)
        with self.start.acquire(poll_interval=_POLL_SECONDS):
            self._running.acquire()

    def wait_until_alone(self, seconds: float) -> None:
        """Lets no other test start until `release`, and waits at most `seconds` for those that are running."""
        self._running.release()
        self.start.acquire(poll_interval=_POLL_SECONDS)
        deadline = time.monotonic() + seconds
        for path in self._folder.glob("running-*"):
            with contextlib.suppress(Timeout), FileLock(path, timeout=max(0, deadline - time.monotonic())):
                pass

    def release(self) -> None:
        for lock in (self._running, self.start, self._large):
            lock.release(force=True)
        self._own_path.unlink(missing_ok=True)


def bytes_needed(plan: TrialPlan) -> float:
    """Estimates a test's GPU memory. It is 0 for one that is small enough to run at any time."""
    if plan.variant is None:
        return 0
    case = plan.variant.case
    if not (case.gpu_only or case.many_programs) or (traffic := plan.subject.traffic(case)) < _LARGE:
        return plan.variant.extra_bytes
    # Inputs and results, float32 copies for the reference, and as much again for gradients.
    return traffic * (4 if plan.subject.spec.differentiable else 2) + _REFERENCE_WORKSPACE


def shortage(
    device: torch.device, needed: float, processes: int, wait_until_alone: Callable[[], None], patience: float
) -> SkipCause:
    """Returns why a test can't have the `needed` bytes, or "" if it can.

    The card serves so many of our `processes`. If the memory is in use, this calls `wait_until_alone`, and then gives
    the memory `patience` seconds to become free.
    """
    free, total = torch.cuda.mem_get_info(device)
    if needed <= free:
        return ""
    if needed > total - processes * _IDLE_PROCESS:
        return "memory"
    wait_until_alone()
    deadline = time.monotonic() + patience
    while needed > torch.cuda.mem_get_info(device)[0]:
        if time.monotonic() > deadline:
            return "memory held"
        time.sleep(_POLL_SECONDS)
    return ""


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    config, device = item.config, item.config.stash[CONTEXT].device
    if device.type != "cuda" or RECORD not in item.stash or config.option.benchmark_only:
        return
    locks = item.stash[_LOCKS] = CardLocks.of(device)
    # The process that starts the workers has a context too.
    processes = math.ceil(getattr(config, "workerinput", {}).get("workercount", 0) / torch.cuda.device_count()) + 1
    if needed := bytes_needed(item.stash[PLAN]) if PLAN in item.stash else 0:
        torch.cuda.empty_cache()
    with watchdog.paused(item):
        # Sizes are estimates, so the tests that don't take turns get only half of the card among them.
        locks.acquire(large=needed > torch.cuda.get_device_properties(device).total_memory / 2 / processes)
        patience = config.stash.get(_PATIENCE, _PATIENCE_SECONDS)
        cause = shortage(device, needed, processes, lambda: _wait_until_alone(item), patience) if needed else ""
    if cause:
        item.stash[RECORD].skip_cause = cause
        free, total = torch.cuda.mem_get_info(device)
        reason = f"needs about {needed / _GIB:.1f} GiB; {free / _GIB:.1f} of the GPU's {total / _GIB:.1f} are free"
        if cause == "memory held":
            # The run has failed, and needn't wait as long for each further test.
            config.stash[_PATIENCE] = 1.0
            reason += ", since another process holds the rest"
        pytest.skip(reason)


def _wait_until_alone(item: pytest.Item) -> None:
    if _LOCKS in item.stash:
        item.stash[_LOCKS].wait_until_alone(Settings.of(item.config).hang_timeout)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Wrapper[object]:
    """Repeats a test that runs out of memory, once, with the card to itself."""
    item = pyfuncitem
    if TRIAL not in item.stash or REPEATED in item.stash or item.config.option.benchmark_only:
        return (yield)
    try:
        return (yield)
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
    item.stash[REPEATED] = True
    # The test that filled the card may be about to run out too.
    gc.collect()
    torch.cuda.empty_cache()
    with watchdog.paused(item):
        _wait_until_alone(item)
    item.stash[TRIAL].start_over()
    item.stash[RECORD].note("ran out of GPU memory, and was repeated alone")
    item.runtest()
    return True


def release(item: pytest.Item) -> None:
    """Gives back the GPU memory that this process has cached, and then the locks of `item`."""
    if _LOCKS in item.stash:
        if torch.cuda.memory_reserved() > _KEPT_CACHE:
            torch.cuda.empty_cache()
        item.stash[_LOCKS].release()
        del item.stash[_LOCKS]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Wrapper[pytest.TestReport]:
    report = yield
    if _LOCKS in item.stash and call.excinfo and call.excinfo.tb and not item.config.option.usepdb:
        # The frames of a failure or a skip hold its tensors, and the next test needs that memory.
        traceback.clear_frames(call.excinfo.tb)
        if torch.cuda.memory_allocated() > _KEPT_CACHE:
            gc.collect()
    if call.when == "teardown":
        release(item)
    return report
