"""Large tests take turns on a GPU, and are skipped with their size where they don't fit."""

import contextlib
import fcntl
import gc
import os
import tempfile
import traceback
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest
import torch

from kernelgate.plugin.collection import PLAN, Plan
from kernelgate.plugin.context import CONTEXT

_GIB = 2**30
_LARGE = 2**27
_REFERENCE_WORKSPACE = 3 * _GIB
_TURN = pytest.StashKey[contextlib.ExitStack]()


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
def _turn(device: torch.device) -> Iterator[None]:
    """The lock is the machine's own, as the GPU is, and is freed even if its holder crashes."""
    name = f"kernelgate-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
    with Path(tempfile.gettempdir(), name).open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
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
        item.stash[_TURN] = contextlib.ExitStack()
        item.stash[_TURN].enter_context(_turn(context.device))
        require_memory(context.device, needed)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _TURN in item.stash and call.excinfo and call.excinfo.tb:
        # The frames of a failure or a skip hold its tensors, which the next turn needs the room of.
        traceback.clear_frames(call.excinfo.tb)
        gc.collect()
    if _TURN in item.stash and call.when == "teardown":
        item.stash[_TURN].close()
    return report
