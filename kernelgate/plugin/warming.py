"""In a long run on a GPU, the cores that no worker has compile what the workers will need."""

import contextlib
import os
import threading
from pathlib import Path

import pytest
import torch

from kernelgate.checks import Subject, warming
from kernelgate.checks.searching import Target
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import processes, trees
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import PLAN, dtype_name, subjects
from kernelgate.plugin.context import CONTEXT, Context
from kernelgate.plugin.settings import Settings

_LEAST_TESTS = 1000
_MOST_PROCESSES = 10
# With cases of no more traffic than this, a process takes about 2 GiB at most, and all of them a quarter of the card.
_MOST_TRAFFIC = 2**29
_FREE_BYTES_A_PROCESS = 8 * 2**30
_COLLECTED = pytest.StashKey[int]()
_POOL = pytest.StashKey["Pool"]()


class Pool:
    """Processes that load the suite at once, and then take jobs until none is left, or one ends its process.

    Between jobs they leave the card to a test that is short of memory, since an idle process still holds a GiB.
    """

    def __init__(self, count: int, first: Target, timeout: float, presence: Path) -> None:
        self._jobs: list[warming.Job] = []
        self._listed, self._presence, self._cleanup = threading.Event(), presence, contextlib.ExitStack()
        self._claims = self._cleanup.enter_context(processes.scratch())
        for _ in range(count):
            sidecar = self._cleanup.enter_context(contextlib.closing(Sidecar(timeout, log=Path(os.devnull))))
            threading.Thread(target=self._work, args=(sidecar, first), daemon=True).start()

    def give(self, jobs: list[warming.Job]) -> None:
        self._jobs[:] = jobs
        self._listed.set()

    def close(self) -> None:
        self.give([])
        self._cleanup.close()

    def _work(self, sidecar: Sidecar, first: Target) -> None:
        with contextlib.closing(sidecar), contextlib.suppress(Fault, SetupError, IndexError):
            sidecar.call(warming.prepare, first)
            self._listed.wait()
            while True:
                gpu_lock.give_way(self._presence, sidecar.close)
                sidecar.call(warming.warm, self._jobs.pop(0), self._claims)


def when_due(tests: int, workers: int) -> list[int]:
    """The places of the tests, by when they are reached: each worker starts on a stretch of its own."""
    starts = [tests * worker // workers for worker in range(workers)]
    return sorted(range(tests), key=lambda place: place - max(start for start in starts if start <= place))


def _target(context: Context, subject: Subject) -> Target:
    names = subject.spec.name, subject.impl.request, dtype_name(subject.dtype), context.device.type
    return Target(context.suite.location, *names)


def jobs_for(config: pytest.Config, items: list[pytest.Item]) -> list[warming.Job]:
    context, workers = config.stash[CONTEXT], getattr(config, "workerinput", {}).get("workercount", 1)
    due = (items[place] for place in when_due(len(items), workers))
    jobs = []
    for plan in (item.stash[PLAN] for item in due if PLAN in item.stash):
        subject, variant = plan.subject, plan.variant
        if not variant or not subject.impl.own or plan.check == "cuda_graph":
            continue
        if not variant.extra_bytes and gpu_lock.traffic_of(plan) <= _MOST_TRAFFIC:
            jobs.append(warming.Job(_target(context, subject), plan.check, variant.id, subject.first_dtype, plan.seed))
    return jobs


def _is_wanted(config: pytest.Config, tests: int) -> bool:
    """The gate and the audit have other uses for the cores."""
    busy = config.option.benchmark_only or config.option.collectonly or config.pluginmanager.has_plugin(trees.PLUGIN)
    return config.stash[CONTEXT].on_gpu and tests >= _LEAST_TESTS and not busy and not Settings.of(config).case


def _start(config: pytest.Config) -> None:
    """One worker starts the pool for all."""
    context, worker = config.stash[CONTEXT], getattr(config, "workerinput", {})
    if _POOL in config.stash or worker.get("workerid", "gw0") != "gw0":
        return
    spare = len(os.sched_getaffinity(0)) - worker.get("workercount", 1)
    count = min(spare, _MOST_PROCESSES, torch.cuda.mem_get_info(context.device)[0] // _FREE_BYTES_A_PROCESS)
    own = [each for kernel in context.implementations for each in subjects(context, kernel) if each.impl.own]
    if count > 0 and own:
        timeout, presence = Settings.of(config).hang_timeout, gpu_lock.presence_path(context.device)
        config.stash[_POOL] = Pool(count, _target(context, own[0]), timeout, presence)
        config.add_cleanup(config.stash[_POOL].close)


def pytest_itemcollected(item: pytest.Item) -> None:
    """The processes take as long to start as the rest of the collection, so they start before its end."""
    config = item.config
    config.stash[_COLLECTED] = count = config.stash.get(_COLLECTED, 0) + 1
    if count == _LEAST_TESTS and not (config.option.keyword or config.option.markexpr) and _is_wanted(config, count):
        _start(config)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A compiled reference takes longest of all to build, so its tests wait for the end."""
    if _is_wanted(config, len(items)):
        items.sort(key=lambda item: PLAN in item.stash and item.stash[PLAN].check == "loose")


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    if _is_wanted(config, len(session.items)):
        # With every core taken, an operation that is split among threads waits longer for them than it saves.
        torch.set_num_threads(1)
        _start(config)
        if _POOL in config.stash:
            config.stash[_POOL].give(jobs_for(config, session.items))
    elif _POOL in config.stash:
        config.stash[_POOL].close()
