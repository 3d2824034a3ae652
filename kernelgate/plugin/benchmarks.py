"""`--benchmark-only`: a test for each case, pass and implementation, which hands device times to pytest-benchmark."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from kernelgate.bench import runner
from kernelgate.bench.runner import Contest
from kernelgate.checks import Subject, Variant
from kernelgate.errors import Fault, Unsupported
from kernelgate.isolation.sidecar import Died
from kernelgate.plugin.collection import PLAN, RECORD, Plan, add_test, dtype_name, spec_under_test
from kernelgate.plugin.context import CONTEXT, Context
from kernelgate.records import Record
from kernelgate.spec import Case, Spec
from kernelgate.suite import implementations
from kernelgate.suite.implementations import Implementation


class _Clock:
    """pytest-benchmark reads a clock around a function. This one moves only when a measured sample is played back."""

    def __init__(self) -> None:
        self._now = 0.0

    def device_time(self) -> float:
        return self._now

    def advance(self, samples: Iterator[float]) -> None:
        self._now += next(samples)


@dataclass
class _Result:
    record: Record
    samples: list[float] = dataclasses.field(default_factory=list)


_CLOCK = _Clock()
_RESULTS = pytest.StashKey[dict[tuple[Contest, str], _Result]]()


def _field(config: pytest.Config, spec: Spec, case: Case, backward: bool) -> list[Implementation]:
    """Who is timed on a case. Our back ends share one backward pass, which is timed once."""
    ours = implementations.public(spec)
    others = [impl for impl in config.stash[CONTEXT].implementations[spec.name] if not impl.public]
    if not config.option.impl:
        others.append(runner.compiled_rival(spec))
        others = [impl for impl in others if impl.own or case.rivals is None or impl.name in case.rivals]
    return [ours, *(impl for impl in others if not (backward and impl.own))]


def pytest_pycollect_makeitem(collector: pytest.Module, name: str) -> list[pytest.Item] | None:
    config = collector.config
    if not config.option.benchmark_only or not (spec := spec_under_test(collector, name)):
        return None
    dtypes = config.stash[CONTEXT].dtypes(spec.name)
    plans = [
        Plan(Subject(spec, impl, dtype, dtype == dtypes[0]), config.option.seed, Variant(case, direction))
        for case in spec.benchmarks
        for dtype in case.dtypes or dtypes[:1]
        if dtype in dtypes
        for direction in ["forward", "backward"][: 1 + spec.differentiable]
        for impl in _field(config, spec, case, direction == "backward")
    ]

    @pytest.mark.benchmark(timer=_CLOCK.device_time)
    def test(trial: object, benchmark: Any, request: pytest.FixtureRequest) -> None:
        _report(request.node, benchmark)

    return add_test(collector, "benchmark", test, plans)


def _contest(item: pytest.Item) -> Contest:
    plan, where = item.stash[PLAN], item.config.stash[CONTEXT].suite.location
    assert plan.variant is not None
    backward = plan.variant.label == "backward"
    return Contest(where, plan.subject.spec.name, plan.variant.case.id, plan.subject.dtype, backward, plan.seed)


def _report(item: pytest.Item, benchmark: Any) -> None:
    contest, impl, record = _contest(item), item.stash[PLAN].subject.impl, item.stash[RECORD]
    results = item.config.stash.setdefault(_RESULTS, {})
    if (contest, impl.request) not in results:
        rivals = [other for other in item.session.items if getattr(other, "originalname", "") == "test_benchmark"]
        names = [other.stash[PLAN].subject.impl.request for other in rivals if _contest(other) == contest]
        seconds = float(item.config.option.benchmark_max_time)
        for name, result in _hold(item.config.stash[CONTEXT], contest, names, seconds).items():
            results[contest, name] = result
    found, samples = results[contest, impl.request].record, results[contest, impl.request].samples
    record.measures, record.notes, record.heat_maps = found.measures, found.notes, found.heat_maps
    if found.outcome == "unsupported":
        raise Unsupported(found.message)
    # A peer that is wrong is no fault of the code under test.
    if found.outcome == "failed" and (impl.own or item.config.option.impl):
        raise Fault(found.message)
    if found.timing is None:
        pytest.skip(f"{impl.name}: {' '.join(found.message.splitlines()[:2])}")
    record.timing = found.timing
    benchmark.group = f"{contest.kernel} {record.dtype} {record.variant}"
    benchmark.extra_info.update(kernel=record.kernel, impl=record.impl, dtype=record.dtype, notes=record.notes)
    benchmark.extra_info.update(dataclasses.asdict(found.timing))
    benchmark.pedantic(_CLOCK.advance, args=(iter(samples),), rounds=len(samples))


def _hold(context: Context, contest: Contest, names: list[str], seconds_each: float) -> dict[str, _Result]:
    """Checks each in the sidecar, then times those that are right. If one wrecks the sidecar, the rest start again."""

    def blank(name: str) -> Record:
        return Record("", contest.kernel, "benchmark", name, dtype_name(contest.dtype))

    def failed(name: str, fault: Fault) -> _Result:
        return _Result(dataclasses.replace(blank(name), outcome="failed", message=_gist(fault)))

    results = {}
    for name in names:
        try:
            results[name] = _Result(context.sidecar.call(runner.enter, contest, name, blank(name)))
        except Fault as fault:
            context.sidecar.close()
            rest = _hold(context, contest, [other for other in names if other != name], seconds_each)
            return {**rest, name: failed(name, fault)}
    if fit := [name for name in names if results[name].record.outcome == "passed"]:
        try:
            for name, (figures, samples) in context.sidecar.call(runner.race, contest, fit, seconds_each).items():
                results[name].record.timing, results[name].samples = figures, samples
        except Fault as fault:
            context.sidecar.close()
            results |= {name: failed(name, fault) for name in fit}
    return results


def _gist(fault: Fault) -> str:
    """Starts with the error itself, since a skip shows only the first lines."""
    lines = str(fault).strip().splitlines()
    return str(fault) if isinstance(fault, Died) else "\n".join(["not timed, since it raised", lines[-1], *lines])
