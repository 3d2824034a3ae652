"""In a long run on a GPU, the cores that no worker has compile what the workers will need."""

import contextlib
import os
import pickle
import threading
from pathlib import Path
from typing import Any

import pytest
import torch

from kernelgate import suite
from kernelgate.checks import Subject, warming
from kernelgate.checks.searching import Target
from kernelgate.errors import Fault, SetupError
from kernelgate.isolation import processes, trees
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import PLAN, dtype_name, subjects
from kernelgate.plugin.context import CONTEXT, Context, is_worker
from kernelgate.plugin.settings import Settings

_LEAST_TESTS = 1000
_TESTS_A_CASE = 4
_MOST_PROCESSES = 12
# With cases of no more traffic than this, a process takes about 2 GiB at most, and all of them a third of the card.
_MOST_TRAFFIC = 2**29
_FREE_BYTES_A_PROCESS = 6 * 2**30
# Last and together: each costs a worker seconds of imports, and a compiled reference is the slowest to build.
_LATE = {"opcheck": 1, "torch_compile": 2, "loose": 3}
# These compile nothing that other checks don't.
_NO_JOBS = ("cuda_graph", "opcheck")
_LIST = "kernelgate_jobs"
_LISTER = pytest.StashKey[object]()
_POOL = pytest.StashKey["Pool"]()


class Pool:
    """Processes that load the suite, and then take jobs until none is left, or one ends its process.

    Between jobs they leave the card to a test that is short of memory, since an idle process still holds a GiB.
    """

    def __init__(self, count: int, first: Target, timeout: float, presence: Path) -> None:
        self._jobs: list[warming.Job] = []
        self._listed, self._presence, self._cleanup = threading.Event(), presence, contextlib.ExitStack()
        self._unstarted = []
        self.folder = self._cleanup.enter_context(processes.scratch())
        for _ in range(count):
            sidecar = self._cleanup.enter_context(contextlib.closing(Sidecar(timeout, log=Path(os.devnull))))
            self._unstarted.append(threading.Thread(target=self._work, args=(sidecar, first), daemon=True))

    def start(self) -> None:
        while self._unstarted:
            self._unstarted.pop().start()

    def give(self, jobs: list[warming.Job]) -> None:
        """Starts the processes if need be, or ends them if there is no job."""
        if not jobs:
            return self.close()
        self._jobs[:] = jobs
        self._listed.set()
        self.start()

    def close(self) -> None:
        self._jobs.clear()
        self._listed.set()
        self._cleanup.close()

    def _work(self, sidecar: Sidecar, first: Target) -> None:
        with contextlib.closing(sidecar), contextlib.suppress(Fault, SetupError, IndexError):
            sidecar.call(warming.prepare, first)
            self._listed.wait()
            while True:
                gpu_lock.give_way(self._presence, sidecar.close)
                sidecar.call(warming.warm, self._jobs.pop(0), self.folder)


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
        if not variant or not subject.impl.own or plan.check in _NO_JOBS:
            continue
        if not variant.extra_bytes and gpu_lock.traffic_of(plan) <= _MOST_TRAFFIC:
            jobs.append(warming.Job(_target(context, subject), plan.check, variant.id, subject.first_dtype, plan.seed))
    return jobs


def _is_wanted(config: pytest.Config, tests: int) -> bool:
    """The gate and the audit have other uses for the cores."""
    busy = config.option.benchmark_only or config.option.collectonly or config.pluginmanager.has_plugin(trees.PLUGIN)
    return config.stash[CONTEXT].on_gpu and tests >= _LEAST_TESTS and not busy and not Settings.of(config).case


def _looks_long(config: pytest.Config, own: list[Subject]) -> bool:
    """Before anything has been collected."""
    option, paths = config.option, [(config.invocation_params.dir / arg).resolve() for arg in config.args]
    modules = suite.kernel_files(config.stash[CONTEXT].suite.location.root).values()
    narrowed = option.keyword or option.markexpr or vars(option).get("lf") or Settings.of(config).dtype
    whole = all(any(module.is_relative_to(path) for path in paths) for module in modules)
    cases = sum(len(subject.cases(lambda _: True)) for subject in own)
    return whole and not narrowed and _TESTS_A_CASE * cases >= _LEAST_TESTS


def _make_pool(config: pytest.Config, workers: int) -> None:
    context = config.stash[CONTEXT]
    own = [each for kernel in context.implementations for each in subjects(context, kernel) if each.impl.own]
    if not (own and _is_wanted(config, _LEAST_TESTS)):
        return
    fitting = torch.cuda.mem_get_info(context.device)[0] // _FREE_BYTES_A_PROCESS
    if (count := min(len(os.sched_getaffinity(0)) - workers, _MOST_PROCESSES, fitting)) > 0:
        timeout, presence = Settings.of(config).hang_timeout, gpu_lock.presence_path(context.device)
        pool = config.stash[_POOL] = Pool(count, _target(context, own[0]), timeout, presence)
        config.add_cleanup(pool.close)
        # Its processes take as long to start as the workers do.
        if _looks_long(config, own):
            pool.start()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config: pytest.Config, specs: list[object]) -> None:
    _make_pool(config, len(specs))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    """The controller collects nothing, so its first worker lists the jobs."""
    if _POOL in node.config.stash and _LISTER not in node.config.stash:
        node.config.stash[_LISTER] = node
        node.workerinput[_LIST] = str(node.config.stash[_POOL].folder / "jobs")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_node_collection_finished(node: Any) -> None:
    if _LIST in node.workerinput:
        listed = Path(node.workerinput[_LIST])
        node.config.stash[_POOL].give(pickle.loads(listed.read_bytes()) if listed.exists() else [])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _is_wanted(config, len(items)):
        items.sort(key=lambda item: _LATE.get(item.stash[PLAN].check, 0) if PLAN in item.stash else 0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session: pytest.Session) -> None:
    """Before xdist's, which tells the controller."""
    config = session.config
    if not _is_wanted(config, len(session.items)):
        return
    # With every core taken, an operation that is split among threads waits longer for them than it saves.
    torch.set_num_threads(1)
    if not is_worker(config):
        _make_pool(config, workers=1)
        if _POOL in config.stash:
            config.stash[_POOL].give(jobs_for(config, session.items))
    elif listed := vars(config)["workerinput"].get(_LIST):
        Path(listed).write_bytes(pickle.dumps(jobs_for(config, session.items)))
