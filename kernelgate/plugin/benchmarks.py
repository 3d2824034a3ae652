"""`--benchmark-only`: a test for each case, pass and implementation, which hands device times to pytest-benchmark."""

import concurrent.futures
import contextlib
import dataclasses
import math
import os
import pickle
import time
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from kernelgate.bench import precompile, runner
from kernelgate.bench.runner import BenchmarkCase, Result
from kernelgate.checks import Subject, Variant
from kernelgate.errors import Fault, Unsupported
from kernelgate.isolation.pipes import Died
from kernelgate.isolation.sidecar import Sidecar
from kernelgate.plugin.collection import PLAN, RECORD, TrialPlan, add_test, spec_under_test
from kernelgate.plugin.context import CONTEXT
from kernelgate.plugin.settings import Settings
from kernelgate.records import Record
from kernelgate.spec import Case, Spec
from kernelgate.suite import implementations
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import dtype_name


class _Clock:
    """pytest-benchmark reads a clock around a function. This one moves only when a measured sample is played back."""

    def __init__(self) -> None:
        self._now = 0.0

    def device_time(self) -> float:
        return self._now

    def advance(self, samples: Iterator[float]) -> None:
        self._now += next(samples)


class _Progress:
    """A line now and then, since pytest's own shows nothing while a case is compiled or timed."""

    def __init__(self, config: pytest.Config) -> None:
        self._terminal = config.pluginmanager.get_plugin("terminalreporter")
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._started, self._last = time.monotonic(), -math.inf

    def say(self, text: str, always: bool = False) -> None:
        now = time.monotonic()
        if self._terminal and (always or now - self._last >= _PROGRESS_SECONDS):
            self._last = now
            with self._capture.global_and_fixture_disabled() if self._capture else contextlib.nullcontext():
                self._terminal.write(f"\n[{now - self._started:4.0f} s] {text} ", flush=True)


_PROGRESS_SECONDS = 10
# Inputs, their float32 draws, results and gradients.
_MEMORY_PER_TRAFFIC = 4
_CLOCK = _Clock()
_PROGRESS = pytest.StashKey[_Progress]()
_RESULTS = pytest.StashKey[dict[tuple[BenchmarkCase, str], Result]]()


def _implementations(config: pytest.Config, spec: Spec, case: Case, backward: bool) -> list[Implementation]:
    """The implementations to time on `case`. Our back ends share one backward pass, which is timed once."""
    ours = implementations.public(spec)
    others = [impl for impl in config.stash[CONTEXT].implementations[spec.name] if not impl.public]
    if not Settings.of(config).impl:
        others.append(runner.compiled_rival(spec))
        others = [impl for impl in others if impl.own or case.rivals is None or impl.name in case.rivals]
    return [ours, *(impl for impl in others if not (backward and impl.own))]


def pytest_pycollect_makeitem(collector: pytest.Module, name: str) -> list[pytest.Item] | None:
    config = collector.config
    if not config.option.benchmark_only or not (declared := spec_under_test(collector, name)):
        return None
    dtypes = config.stash[CONTEXT].dtypes(declared.name)
    named = [getattr(torch, dtype_name(name)) for name in Settings.of(config).dtype]
    plans = [
        TrialPlan(Subject(spec, impl, dtype, dtype == dtypes[0]), Settings.of(config).seed, Variant(case, direction))
        for spec in config.stash[CONTEXT].specs(declared.name)
        for case in spec.benchmarks
        for dtype in case.dtypes or dict.fromkeys(named) or dtypes[:1]
        if dtype in dtypes
        for direction in (["forward", "backward"] if spec.differentiable else ["forward"])
        for impl in _implementations(config, spec, case, direction == "backward")
    ]

    @pytest.mark.benchmark(timer=_CLOCK.device_time)
    def test(trial: object, benchmark: Any, request: pytest.FixtureRequest) -> None:
        _report(request.node, benchmark)

    return add_test(collector, "benchmark", test, plans)


def _benchmark_case(item: pytest.Item) -> BenchmarkCase:
    plan, where = item.stash[PLAN], item.config.stash[CONTEXT].suite.location
    assert plan.variant is not None
    subject, case, backward = plan.subject, plan.variant.case, plan.variant.label == "backward"
    settings = Settings.of(item.config)
    pickled = pickle.dumps(case) if settings.case or settings.cases else b""
    return BenchmarkCase(where, subject.spec.name, case.id, subject.dtype, backward, plan.seed, pickled_case=pickled)


def _is_benchmark(item: pytest.Item) -> bool:
    return PLAN in item.stash and item.stash[PLAN].check == "benchmark"


def _impl(item: pytest.Item) -> Implementation:
    return item.stash[PLAN].subject.impl


def awaits_tuning(item: pytest.Item) -> bool:
    """Whether this benchmark is left out for lack of --tune-peers. A peer that --impl names is always timed."""
    settings = Settings.of(item.config)
    return _is_benchmark(item) and runner.tunes_slowly(_impl(item)) and not (settings.tune_peers or settings.impl)


def _to_time(session: pytest.Session) -> list[pytest.Item]:
    items = [item for item in session.items if _is_benchmark(item) and not awaits_tuning(item)]
    return [item for item in items if not runner.waiver(item.stash[PLAN].subject.spec, _impl(item))]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> None:
    config = session.config
    if not config.option.benchmark_only or config.option.collectonly:
        return
    config.stash[_PROGRESS] = _Progress(config)
    if not session.testsfailed and config.stash[CONTEXT].on_gpu and not Settings.of(config).no_precompile:
        _precompile(session)


def _precompile(session: pytest.Session) -> None:
    """Compiles the benchmarks on all cores, but not peers that tune slowly, which need the GPU to themselves."""
    config, context, progress = session.config, session.config.stash[CONTEXT], session.config.stash[_PROGRESS]
    items = [item for item in _to_time(session) if not runner.tunes_slowly(_impl(item))]
    free = torch.cuda.mem_get_info(context.device)[0]
    if (processes := precompile.process_count(min(len(items), len(os.sched_getaffinity(0))), free)) < 2:
        return
    progress.say(f"compiling {len(items)} benchmarks in {processes} processes", always=True)
    with precompile.CompilerPool(processes, free, Settings.of(config).hang_timeout) as pool:
        pending = set()
        # Peers go first: the longest compilations are theirs.
        for item in sorted(items, key=lambda item: _impl(item).own):
            subject, variant = item.stash[PLAN].subject, item.stash[PLAN].variant
            nbytes = _MEMORY_PER_TRAFFIC * subject.traffic(variant.case) if variant else 0
            pending.add(pool.compile(nbytes, runner.compile_only, _benchmark_case(item), subject.impl.request))
        while pending := concurrent.futures.wait(pending, timeout=1).not_done:
            progress.say(f"compiled {len(items) - len(pending)} of {len(items)} benchmarks")
    progress.say("all are compiled, and the timing starts", always=True)


def _report(item: pytest.Item, benchmark: Any) -> None:
    case, impl, record = _benchmark_case(item), _impl(item), item.stash[RECORD]
    if awaits_tuning(item):
        pytest.skip(f"{impl.name} tunes slowly for each shape, and is timed only with --tune-peers")
    results = item.config.stash.setdefault(_RESULTS, {})
    if (case, impl.request) not in results:
        items = _to_time(item.session)
        progress = f"timed {len(results)} of {len(items)} benchmarks; next is {case.kernel} {record.variant}"
        item.config.stash[_PROGRESS].say(progress)
        names = [_impl(other).request for other in items if _benchmark_case(other) == case]
        sidecar, seconds = item.config.stash[CONTEXT].sidecar, float(item.config.option.benchmark_max_time)
        results.update({(case, name): each for name, each in _check_and_time(sidecar, case, names, seconds).items()})
    found, samples = results[case, impl.request]
    record.measures, record.notes, record.heat_maps = found.measures, found.notes, found.heat_maps
    if found.outcome == "unsupported":
        raise Unsupported(found.message)
    # A peer that is wrong is no fault of the code under test.
    if found.outcome == "failed" and (impl.own or Settings.of(item.config).impl):
        raise Fault(found.message)
    if found.timing is None:
        pytest.skip(f"{impl.name}: {' '.join(found.message.splitlines()[:2])}")
    record.timing = found.timing
    benchmark.group = f"{case.kernel} {record.dtype} {record.variant}"
    benchmark.extra_info.update(kernel=record.kernel, impl=record.impl, dtype=record.dtype, notes=record.notes)
    benchmark.extra_info.update(dataclasses.asdict(found.timing))
    benchmark.pedantic(_CLOCK.advance, args=(iter(samples),), rounds=len(samples))


def _check_and_time(sidecar: Sidecar, case: BenchmarkCase, names: list[str], seconds: float) -> dict[str, Result]:
    """Checks each in the sidecar, then times those that are right. If one wrecks the sidecar, the rest start again."""
    results: dict[str, Result] = {}
    for name in names:
        try:
            results[name] = sidecar.call(runner.enter, case, name, Record("", case.kernel, "benchmark")), []
        except Fault as fault:
            sidecar.close()
            rest = _check_and_time(sidecar, case, [other for other in names if other != name], seconds)
            return rest | {name: _failure(fault)}
    fit = [name for name, (record, _) in results.items() if record.outcome == "passed"]
    try:
        return results | sidecar.call(runner.time_together, case, fit, seconds) if fit else results
    except Fault as fault:
        sidecar.close()
        return results | dict.fromkeys(fit, _failure(fault))


def _failure(fault: Fault) -> Result:
    """The result of a benchmark that raised `fault`. The error comes first, since a skip shows only two lines."""
    lines = str(fault).strip().splitlines()
    message = str(fault) if isinstance(fault, Died) else "\n".join(["not timed, since it raised", lines[-1], *lines])
    return Record("", "", "benchmark", outcome="failed", message=message), []
