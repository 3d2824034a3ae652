"""In a long run on a GPU, the cores that no worker has compile what the workers will need."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

from kernelgate.checks import warming
from kernelgate.checks.searching import Target
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import processes, trees
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import PLAN, dtype_name
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings

_LEAST_TESTS = 1000
_MOST_PROCESSES = 10
# A process takes 2 GiB at most, and all of them a quarter of the card.
_FREE_BYTES_A_PROCESS = 8 * 2**30
_MOST_TRAFFIC = 2**29


def when_due(tests: int, workers: int) -> list[int]:
    """The places of the tests, by when they are reached: each worker starts on a stretch of its own."""
    starts = [tests * worker // workers for worker in range(workers)]
    return sorted(range(tests), key=lambda place: place - max(start for start in starts if start <= place))


def jobs_for(config: pytest.Config, items: list[pytest.Item]) -> list[warming.Job]:
    context, workers = config.stash[CONTEXT], getattr(config, "workerinput", {}).get("workercount", 1)
    due = (items[place] for place in when_due(len(items), workers))
    jobs = []
    for plan in (item.stash[PLAN] for item in due if PLAN in item.stash):
        subject = plan.subject
        if not plan.variant or not subject.impl.own or plan.check == "cuda_graph":
            continue
        if not plan.variant.extra_bytes and gpu_lock.traffic_of(plan) <= _MOST_TRAFFIC:
            names = subject.spec.name, subject.impl.request, dtype_name(subject.dtype), context.device.type
            target = Target(context.suite.location, *names)
            jobs.append(warming.Job(target, plan.check, plan.variant.id, subject.first_dtype, plan.seed))
    return jobs


def _is_wanted(config: pytest.Config, tests: int) -> bool:
    """The gate and the audit have other uses for the cores."""
    busy = config.option.benchmark_only or config.option.collectonly or config.pluginmanager.has_plugin(trees.PLUGIN)
    return config.stash[CONTEXT].on_gpu and tests >= _LEAST_TESTS and not busy and not Settings.of(config).case


def _processes(config: pytest.Config) -> int:
    """One worker starts them for all."""
    context, worker = config.stash[CONTEXT], getattr(config, "workerinput", {})
    if worker.get("workerid", "gw0") != "gw0":
        return 0
    spare = len(os.sched_getaffinity(0)) - worker.get("workercount", 1)
    return min(spare, _MOST_PROCESSES, torch.cuda.mem_get_info(context.device)[0] // _FREE_BYTES_A_PROCESS)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A compiled reference takes longest of all to build, so its tests wait for the end."""
    if _is_wanted(config, len(items)):
        items.sort(key=lambda item: PLAN in item.stash and item.stash[PLAN].check == "loose")


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if not _is_wanted(config, len(session.items)):
        return
    # With every core taken, an operation that is split among threads spends longer waiting for them than it saves.
    torch.set_num_threads(1)
    if (count := _processes(config)) < 1:
        return
    context, jobs = config.stash[CONTEXT], jobs_for(config, session.items)
    presence, claims = gpu_lock.presence_path(context.device), context.cleanup.enter_context(processes.scratch())
    for _ in range(count):
        config.add_cleanup(start(jobs, Settings.of(config).hang_timeout, presence, claims).close)
    config.add_cleanup(jobs.clear)


def start(jobs: list[warming.Job], timeout: float, presence: Path, claims: Path) -> Sidecar:
    """It takes jobs from the list until that is empty, or until one ends its process.

    Between jobs it leaves the card to a test that is short of memory, since an idle process still holds a GiB.
    """
    sidecar = Sidecar(timeout, log=Path(os.devnull))

    def waiting() -> Iterator[warming.Job]:
        with contextlib.suppress(IndexError):
            while True:
                gpu_lock.give_way(presence, sidecar.close)
                yield jobs.pop(0)

    def work() -> None:
        with contextlib.closing(sidecar), contextlib.suppress(Fault, SetupError):
            for job in waiting():
                sidecar.call(warming.warm, job, claims)

    threading.Thread(target=work, daemon=True).start()
    return sidecar
