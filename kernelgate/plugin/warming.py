"""In a long run on a GPU, spare cores compile the tests' kernels ahead of the workers, which then find them on disk.

Each spare process makes a test's calls, but runs no Triton kernel and judges nothing. No other file depends on this.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import pytest
import torch
from filelock import Timeout

from kernelgate.bench import precompile
from kernelgate.checks import Subject, all_checks, search
from kernelgate.isolation import processes, trees
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin import gpu_lock
from kernelgate.plugin.collection import PLAN
from kernelgate.plugin.context import CONTEXT, Context
from kernelgate.plugin.settings import Settings
from kernelgate.runtime import loading
from kernelgate.runtime.loading import Target
from kernelgate.search import running
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial

_LEAST_TESTS = 1000
_MOST_PROCESSES = 12
# A test's estimate includes its reference, which isn't run here. So a process takes about 2 GiB of its 6 at most.
_MOST_BYTES_NEEDED, _FREE_BYTES_A_PROCESS = 5 * 2**30, 6 * 2**30
_LOWEST_PRIORITY = 19
# Last and together: each costs a worker seconds of imports, and a compiled reference is the slowest to build.
_LATE = {"opcheck": 1, "torch_compile": 2, "loose": 3}
# These compile nothing that other checks don't.
_LEFT_OUT = ("cuda_graph", "opcheck")


def _is_wanted(config: pytest.Config, tests: int) -> bool:
    """The benchmarks, the gate and the audit have other uses for the cores."""
    busy = config.option.benchmark_only or config.option.collectonly or config.pluginmanager.has_plugin(trees.PLUGIN)
    own_cases = not (Settings.of(config).case or Settings.of(config).cases)
    return config.stash[CONTEXT].on_gpu and tests >= _LEAST_TESTS and not busy and own_cases


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if _is_wanted(config, len(items)):
        items.sort(key=lambda item: _LATE.get(item.stash[PLAN].check, 0) if PLAN in item.stash else 0)


def pytest_collection_finish(session: pytest.Session) -> None:
    """The first worker starts the pool, since the process that the user started collects no tests."""
    config, context = session.config, session.config.stash[CONTEXT]
    if not _is_wanted(config, len(session.items)):
        return
    # With every core taken, an operation that is split among threads waits longer for them than it saves.
    torch.set_num_threads(1)
    worker = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
    free = torch.cuda.mem_get_info(context.device)[0]
    count = min(len(os.sched_getaffinity(0)) - worker["workercount"], _MOST_PROCESSES, free // _FREE_BYTES_A_PROCESS)
    if worker["workerid"] != "gw0" or count < 1:
        return
    cleanup, give_way = contextlib.ExitStack(), functools.partial(_give_way, context.device)
    config.add_cleanup(cleanup.close)
    claims = cleanup.enter_context(processes.scratch())
    pool = cleanup.enter_context(precompile.CompilerPool(count, free, Settings.of(config).hang_timeout, give_way))
    due = (session.items[place] for place in when_due(len(session.items), worker["workercount"]))
    for plan in (item.stash[PLAN] for item in due if PLAN in item.stash):
        subject, variant = plan.subject, plan.variant
        small = variant and not variant.extra_bytes and gpu_lock.bytes_needed(plan) <= _MOST_BYTES_NEEDED
        if variant and small and subject.impl.own and plan.check not in _LEFT_OUT:
            names = subject.spec.name, subject.impl.request, dtype_name(subject.dtype), context.device.type
            target = Target(context.suite.location, *names)
            pool.compile(0, make_calls, target, subject.first_dtype, plan.check, variant.id, plan.seed, claims)


def when_due(tests: int, workers: int) -> list[int]:
    """Orders the places of so many `tests` by when they are reached: each worker starts on a stretch of its own."""
    starts = [tests * worker // workers for worker in range(workers)]
    return sorted(range(tests), key=lambda place: place - max(start for start in starts if start <= place))


def _give_way(device: torch.device, sidecar: Sidecar) -> None:
    """Ends the sidecar and waits while a test has the card to itself, since even an idle process holds a GiB."""
    lock = gpu_lock.CardLocks.of(device).start
    try:
        lock.acquire(timeout=0.5)
    except Timeout:
        sidecar.close()
        lock.acquire()
    lock.release()


class _UnjudgedTrial(Trial):
    def assess(self, *_: object, **__: object) -> None:
        """Lets the check go on to its next call."""


def _no_reference(_: object) -> NoReturn:
    raise RuntimeError("the calls have been made")


def make_calls(target: Target, first_dtype: bool, check_name: str, variant_id: str, seed: int, claims: Path) -> None:
    """Runs in a sidecar, and compiles the kernels of one test. Those that share `claims` compile each kernel once."""
    os.setpriority(os.PRIO_PROCESS, 0, _LOWEST_PRIORITY)
    suite, impl, dtype = target.suite, target.implementation(), getattr(torch, target.dtype)
    from kernelgate.runtime import launches  # Imports Triton, which had to wait for the choice of device.

    check = next(check for check in all_checks() if check.name == check_name)
    variants = check.variants(Subject(suite.specs[target.kernel], impl, dtype, first_dtype))
    variant = next(variant for variant in variants if variant.id == variant_id)
    device = loading.activate(target.device, target.worker)
    trial = _UnjudgedTrial.of(suite, target.kernel, impl, dtype, device, variant.case.id, seed)
    trial.spec = dataclasses.replace(trial.spec, expected=_no_reference)
    running.HOST.set(running.Host(shrinks=False))
    context = Context(suite, trial.device, Sidecar(0), remote=False)
    steps: list[Callable[[], None]] = [functools.partial(check.run, trial, variant, context)]
    if check.function is search.search:
        # Backwards, to meet a worker that has begun this test halfway.
        steps = search.draws_of(trial, suite, **variant.options)[::-1]
    with launches.tuning_afresh(), launches.compiling_once(claims):
        for step in steps:
            with contextlib.suppress(Exception, pytest.skip.Exception):
                step()
