"""Large tests lock a share of the GPU's memory, and are skipped with their size where they don't fit."""

import contextlib
import fcntl
import gc
import math
import os
import tempfile
import time
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest
import torch

from kernelgate.plugin.collection import PLAN, RECORD, Plan
from kernelgate.plugin.context import CONTEXT

_GIB = 2**30
_LARGE = 2**27
_REFERENCE_WORKSPACE = 3 * _GIB
_POLL_SECONDS = 0.02
_LOCK = pytest.StashKey[contextlib.ExitStack]()


def bytes_needed(plan: Plan) -> float:
    """An estimate, or 0 for a test that is small enough to run at any time."""
    if plan.variant is None:
        return 0
    case = plan.variant.case
    traffic = plan.subject.traffic(case) if case.gpu_only or case.many_programs else 0
    if traffic < _LARGE:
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


@contextlib.contextmanager
def _locked(device: torch.device, needed: float) -> Iterator[None]:
    """Large tests share half of the card, since their sizes are estimates. One that needs more runs alone."""
    card = torch.cuda.get_device_properties(device)
    path = Path(tempfile.gettempdir(), f"kernelgate-{os.getuid()}-{card.uuid}.lock")
    with holding(path, math.ceil(needed / _GIB), max(1, card.total_memory // _GIB // 2)):
        torch.cuda.empty_cache()
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def require_memory(device: torch.device, needed: float) -> None:
    free, total = torch.cuda.mem_get_info(device)
    if needed > free:
        pytest.skip(f"needs about {needed / _GIB:.1f} GiB; {free / _GIB:.1f} of the GPU's {total / _GIB:.1f} are free")


@pytest.hookimpl(trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    context = item.config.stash[CONTEXT]
    shares_a_gpu = context.on_gpu and PLAN in item.stash and not item.config.option.benchmark_only
    if shares_a_gpu and (needed := bytes_needed(item.stash[PLAN])):
        item.stash[_LOCK] = contextlib.ExitStack()
        item.stash[_LOCK].enter_context(_locked(context.device, needed))
        try:
            require_memory(context.device, needed)
        except pytest.skip.Exception:
            item.stash[RECORD].skip_cause = "memory"
            raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _LOCK in item.stash and call.excinfo and call.excinfo.tb:
        # The frames of a failure or a skip hold its tensors, which the next test needs the room of.
        traceback.clear_frames(call.excinfo.tb)
        gc.collect()
    if _LOCK in item.stash and call.when == "teardown":
        item.stash[_LOCK].close()
    return report
