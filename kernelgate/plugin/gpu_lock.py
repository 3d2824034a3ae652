"""Large tests lock a share of the GPU's memory, and are skipped with their size where they don't fit.

A skip because another process holds the memory fails the run, so what our own workers hold must never cause one.
"""

import contextlib
import fcntl
import functools
import gc
import math
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TextIO

import pytest
import torch

from kernelgate.plugin import watchdog
from kernelgate.plugin.collection import PLAN, RECORD, TRIAL, Plan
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
_PRESENCE = pytest.StashKey["Presence"]()
_REPEATED = pytest.StashKey[bool]()
_LOCK = pytest.StashKey[contextlib.ExitStack]()


def traffic_of(plan: Plan) -> float:
    """The bytes that a call reads and writes, or 0 unless its case says that it is large."""
    case = plan.variant.case if plan.variant else None
    return plan.subject.traffic(case) if case and (case.gpu_only or case.many_programs) else 0


def bytes_needed(plan: Plan) -> float:
    """An estimate, or 0 for a test that is small enough to run at any time."""
    if plan.variant is None:
        return 0
    if (traffic := traffic_of(plan)) < _LARGE:
        return plan.variant.extra_bytes
    # Inputs and results, float32 copies for the reference, and as much again for gradients.
    return traffic * (4 if plan.subject.spec.differentiable else 2) + _REFERENCE_WORKSPACE


@contextlib.contextmanager
def holding(path: Path, wanted: int, capacity: int) -> Iterator[None]:
    """Holds `wanted` of the `capacity` units that all processes share, or all of them. A crash frees them too.

    Each unit is a locked byte of the file. The byte after them is the queue, so that nobody is overtaken for ever.
    """
    wanted = min(wanted, capacity)
    with path.open("a") as file:

        def take(start: int) -> bool:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB, wanted, start)
                return True
            return False

        fcntl.lockf(file, fcntl.LOCK_EX, 1, capacity)
        while not any(take(start) for start in range(capacity - wanted + 1)):
            time.sleep(_POLL_SECONDS)
        fcntl.lockf(file, fcntl.LOCK_UN, 1, capacity)
        yield


def _path(device: torch.device, kind: str) -> Path:
    uuid = torch.cuda.get_device_properties(device).uuid
    return Path(tempfile.gettempdir(), f"kernelgate-{os.getuid()}-{uuid}.{kind}")


@contextlib.contextmanager
def _locked(device: torch.device, needed: float) -> Iterator[None]:
    """Large tests share half of the card, since their sizes are estimates. One that needs more runs alone."""
    total = torch.cuda.get_device_properties(device).total_memory
    with holding(_path(device, "lock"), math.ceil(needed / _GIB), max(1, total // _GIB // 2)):
        yield


class Presence:
    """Every test that uses a card holds this in common, so that one of them can have the card to itself.

    Byte 0 of the file is held while a test runs. Byte 1 is the door, which keeps new tests out. A second file tells
    `give_way` that the door is shut: its `flock`, unlike these locks, also works between the threads of a process.
    """

    def __init__(self, path: Path) -> None:
        self._file, self._sign = path.open("a+"), _sign(path)
        fcntl.lockf(self._file, fcntl.LOCK_SH, 2, 0)
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 1)

    def wait_until_alone(self, seconds: float) -> None:
        """Lets the tests that are running end, for at most this long, and starts no other until `close`."""
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 0)
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, 1)
        fcntl.flock(self._sign, fcntl.LOCK_EX)

        def alone() -> bool:
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 0)
                return True
            return False

        _wait_for(alone, seconds)

    def close(self) -> None:
        # A forked child would keep the lock, were the file only closed.
        fcntl.flock(self._sign, fcntl.LOCK_UN)
        self._sign.close()
        self._file.close()


def presence_path(device: torch.device) -> Path:
    return _path(device, "presence")


def _sign(presence: Path) -> TextIO:
    return presence.with_suffix(".alone").open("a+")


def give_way(presence: Path, free_memory: Callable[[], None]) -> None:
    """For a user of the card that is no test: if a test wants to be alone, frees the memory and waits for its end."""
    with _sign(presence) as sign:
        try:
            fcntl.flock(sign, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            free_memory()
            fcntl.flock(sign, fcntl.LOCK_SH)
        fcntl.flock(sign, fcntl.LOCK_UN)


def _wait_for(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return met


def require_memory(device: torch.device, needed: float) -> None:
    free, total = torch.cuda.mem_get_info(device)
    if needed > free:
        pytest.skip(f"needs about {needed / _GIB:.1f} GiB; {free / _GIB:.1f} of the GPU's {total / _GIB:.1f} are free")


def shortage(
    device: torch.device, needed: float, processes: int, quieten: Callable[[], None], patience: float
) -> SkipCause:
    """Why `needed` bytes can't be had, if they can't, on a card that so many of our `processes` use."""

    def fits() -> bool:
        return needed <= torch.cuda.mem_get_info(device)[0]

    if fits():
        return ""
    if needed > torch.cuda.mem_get_info(device)[1] - processes * _IDLE_PROCESS:
        return "memory"
    # What our other tests hold is no reason to fail, so they must end before the card is judged.
    quieten()
    return "" if _wait_for(fits, patience) else "memory held"


def _processes(config: pytest.Config) -> int:
    """On one card. The process that starts the workers has a context too."""
    workers = getattr(config, "workerinput", {}).get("workercount", 0)
    return math.ceil(workers / torch.cuda.device_count()) + 1


def cache_of_a_running_test(config: pytest.Config) -> float:
    """The bytes that it may keep for later: allocating them anew is slow. All together keep a third of the card."""
    device = config.stash[CONTEXT].device
    if device.type != "cuda":
        return 0
    return torch.cuda.get_device_properties(device).total_memory / 3 / _processes(config)


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    config, device = item.config, item.config.stash[CONTEXT].device
    if device.type != "cuda" or RECORD not in item.stash or config.option.benchmark_only:
        return
    needed = bytes_needed(item.stash[PLAN]) if PLAN in item.stash else 0
    stack = item.stash[_LOCK] = contextlib.ExitStack()
    with watchdog.paused(item):
        if needed:
            torch.cuda.empty_cache()
            stack.enter_context(_locked(device, needed))
        presence = stack.enter_context(contextlib.closing(Presence(presence_path(device))))
        item.stash[_PRESENCE] = presence
        stack.callback(_give_memory_back, device, 0 if needed else _KEPT_CACHE)
        if not needed:
            return
        quieten = functools.partial(presence.wait_until_alone, Settings.of(config).hang_timeout)
        cause = shortage(device, needed, _processes(config), quieten, config.stash.get(_PATIENCE, _PATIENCE_SECONDS))
    if cause == "memory held":
        # The run has failed, and needn't wait as long for each further test.
        config.stash[_PATIENCE] = 1.0
    try:
        if cause:
            require_memory(device, needed)
    except pytest.skip.Exception as skip:
        item.stash[RECORD].skip_cause = cause
        pytest.skip(f"{skip}, since another process holds the rest" if cause == "memory held" else str(skip))


def make_room(item: pytest.Item) -> None:
    """Gives a running test the card to itself."""
    if _PRESENCE in item.stash:
        with watchdog.paused(item):
            item.stash[_PRESENCE].wait_until_alone(Settings.of(item.config).hang_timeout)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    """Sizes are estimates, so a test that finds the card full starts over, once, with the card to itself."""
    item = pyfuncitem
    if TRIAL not in item.stash or _REPEATED in item.stash or item.config.option.benchmark_only:
        return (yield)
    try:
        return (yield)
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
    item.stash[_REPEATED] = True
    # The test that filled the card may be about to run out too.
    gc.collect()
    torch.cuda.empty_cache()
    make_room(item)
    item.stash[TRIAL].start_over()
    item.stash[RECORD].note("ran out of GPU memory, and was repeated alone")
    item.runtest()
    return True


def _give_memory_back(device: torch.device, kept: float) -> None:
    if torch.cuda.memory_reserved(device) > kept:
        torch.cuda.empty_cache()


def release(item: pytest.Item) -> None:
    if _LOCK in item.stash:
        item.stash[_LOCK].close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _LOCK in item.stash and call.excinfo and call.excinfo.tb and not item.config.option.usepdb:
        # The frames of a failure or a skip hold its tensors, which the next test needs the room of.
        traceback.clear_frames(call.excinfo.tb)
        if torch.cuda.memory_allocated() > _KEPT_CACHE:
            gc.collect()
    if call.when == "teardown":
        release(item)
    return report
