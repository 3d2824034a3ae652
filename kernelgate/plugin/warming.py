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
from kernelgate.isolation import trees
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import PLAN, dtype_name
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings

_LEAST_TESTS = 1000
_MOST_PROCESSES = 10
# A process takes 2 GiB at most, and all of them a quarter of the card.
_FREE_BYTES_A_PROCESS = 8 * 2**30
_SLOWEST = ("strict", "search", "loose", "torch_compile", "configurations")


def when_due(tests: int, workers: int) -> list[int]:
    """The places of the tests, by when they are reached: each worker starts on a stretch of its own."""
    starts = [tests * worker // workers for worker in range(workers)]
    return sorted(range(tests), key=lambda place: place - max(start for start in starts if start <= place))


def jobs_for(config: pytest.Config, items: list[pytest.Item]) -> list[warming.Job]:
    """The slowest checks in the workers' order, and then the others from the end, to meet the workers halfway."""
    context, workers = config.stash[CONTEXT], getattr(config, "workerinput", {}).get("workercount", 1)
    due = (items[place] for place in when_due(len(items), workers))
    jobs = []
    for plan in (item.stash[PLAN] for item in due if PLAN in item.stash):
        subject = plan.subject
        if plan.variant and subject.impl.own and not gpu_lock.bytes_needed(plan) and plan.check != "cuda_graph":
            names = subject.spec.name, subject.impl.request, dtype_name(subject.dtype), context.device.type
            target = Target(context.suite.location, *names)
            jobs.append(warming.Job(target, plan.check, plan.variant.id, subject.first_dtype, plan.seed))
    return [job for job in jobs if job.check in _SLOWEST] + [job for job in jobs[::-1] if job.check not in _SLOWEST]


def _processes(config: pytest.Config) -> int:
    """One worker starts them for all. The gate and the audit have other uses for the cores."""
    context, worker = config.stash[CONTEXT], getattr(config, "workerinput", {})
    busy = config.option.benchmark_only or config.option.collectonly or config.pluginmanager.has_plugin(trees.PLUGIN)
    if not context.on_gpu or busy or Settings.of(config).case or worker.get("workerid", "gw0") != "gw0":
        return 0
    spare = len(os.sched_getaffinity(0)) - worker.get("workercount", 1)
    return min(spare, _MOST_PROCESSES, torch.cuda.mem_get_info(context.device)[0] // _FREE_BYTES_A_PROCESS)


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if len(session.items) < _LEAST_TESTS or (count := _processes(config)) < 1:
        return
    jobs = jobs_for(config, session.items)
    presence = gpu_lock.presence_path(config.stash[CONTEXT].device)
    for _ in range(count):
        config.add_cleanup(start(jobs, Settings.of(config).hang_timeout, presence).close)
    config.add_cleanup(jobs.clear)


def start(jobs: list[warming.Job], timeout: float, presence: Path) -> Sidecar:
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
                sidecar.call(warming.warm, job)

    threading.Thread(target=work, daemon=True).start()
    return sidecar
