"""Turns each SPEC into tests, gives a kernel's own tests their `trial`, and selects and orders them all."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pytest

from kernelgate.checks import Check, Subject, Variant, skip_if_waived
from kernelgate.plugin import neighbours
from kernelgate.plugin.context import CONTEXT, Context
from kernelgate.plugin.settings import Settings
from kernelgate.records import Record
from kernelgate.spec import Spec
from kernelgate.suite import implementations
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial


@dataclass(frozen=True, eq=False)
class TrialPlan:
    """What one test runs. A kernel's own test has no variant."""

    subject: Subject
    seed: int
    variant: Variant | None = None
    check: str = ""
    """The generic check's name, which `add_test` fills in."""

    def __repr__(self) -> str:
        return f"TrialPlan({self.subject.spec.name}, {self.subject.impl.name})"

    def id(self, config: pytest.Config) -> str:
        parts = [self.subject.impl.name, dtype_name(self.subject.dtype), self.variant.id if self.variant else ""]
        return "-".join(filter(None, [*parts, f"seed{self.seed}" if Settings.of(config).seeds > 1 else ""]))


PLAN = pytest.StashKey[TrialPlan]()
RECORD = pytest.StashKey[Record]()
TRIAL = pytest.StashKey[Trial]()
WITNESS = "kernelgate_witness"
"""The name of the plugin that the gate adds to its runs."""


def subjects(context: Context, kernel: str) -> Iterator[Subject]:
    for spec in context.specs(kernel):
        for number, dtype in enumerate(context.dtypes(kernel)):
            # Each dtype of a recording has other cases, so none of them stands for the rest.
            first = number == 0 or kernel in context.replays
            yield from (Subject(spec, impl, dtype, first) for impl in context.implementations.get(kernel, []))


def _seeds(config: pytest.Config) -> range:
    settings = Settings.of(config)
    return range(settings.seed, settings.seed + settings.seeds)


def _can_run(subject: Subject, context: Context) -> bool:
    return context.on_gpu or not subject.impl.declared.gpu_only


def pytest_ignore_collect(collection_path: Any, config: pytest.Config) -> bool | None:
    context = config.stash[CONTEXT]
    kernel = context.kernel_of(collection_path)
    return True if kernel and kernel not in context.implementations else None


def spec_under_test(collector: pytest.Collector, name: str) -> Spec | None:
    """The spec, if `name` is the SPEC of a selected kernel's own module."""
    context, kernel = collector.config.stash[CONTEXT], collector.path.stem.removeprefix("test_")
    selected = name == "SPEC" and context.kernel_of(collector.path) == kernel and kernel in context.implementations
    return context.suite.specs[kernel] if selected else None


def pytest_pycollect_makeitem(collector: pytest.Module, name: str) -> list[pytest.Item] | None:
    config, context = collector.config, collector.config.stash[CONTEXT]
    if config.option.benchmark_only or not (spec := spec_under_test(collector, name)):
        return None
    items = []
    for check in context.checks:
        plans = [
            TrialPlan(subject, seed, variant)
            for subject in subjects(context, spec.name)
            if _applies(check, subject, context)
            for variant in check.variants(subject)
            for seed in _seeds(config)
        ]
        items += add_test(collector, check.name, _test_function(check, context), plans, check.needs == "cuda")
    return items


def _applies(check: Check, subject: Subject, context: Context) -> bool:
    if check.needs == "cpu":
        return not context.on_gpu
    return _can_run(subject, context) and (check.interface or not subject.impl.dispatcher)


def _test_function(check: Check, context: Context) -> Callable[..., None]:
    def test(trial: Trial, request: pytest.FixtureRequest) -> None:
        check.run(trial, request.node.stash[PLAN].variant, context)

    return test


def add_test(
    module: pytest.Module, check: str, function: Callable[..., None], plans: list[TrialPlan], needs_gpu: bool = False
) -> list[pytest.Item]:
    """Adds `function` to `module` as test_<check>, and returns one test for each of the `plans`."""
    name = f"test_{check}"
    # The module's own test keeps its name, also when a later release brings a check that is called the same.
    while hasattr(module.obj, name):
        name += "_generic"
    function.__name__ = name
    gpu = [pytest.mark.gpu if neighbours.gpu_mark_is_ours(module.config) else getattr(pytest.mark, neighbours.GPU)]
    parameters = []
    for plan in plans:
        marks = gpu if needs_gpu or (plan.variant and plan.variant.case.gpu_only) else []
        parameters.append(pytest.param(dataclasses.replace(plan, check=check), id=plan.id(module.config), marks=marks))
    if not parameters:
        return []
    setattr(module.obj, name, pytest.mark.parametrize("trial", parameters, indirect=True)(function))
    return module.ihook.pytest_pycollect_makeitem(collector=module, name=name, obj=function)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    config, node = metafunc.config, metafunc.definition
    if "trial" not in metafunc.fixturenames or not (kernel := config.stash[CONTEXT].kernel_of(node.path)):
        return
    if any(mark.args[0] == "trial" for mark in node.iter_markers("parametrize")):
        return
    own_code, dtypes = node.get_closest_marker("own_code"), node.get_closest_marker("dtypes")
    plans = [
        TrialPlan(subject, seed)
        for subject in subjects(config.stash[CONTEXT], kernel)
        if _can_run(subject, config.stash[CONTEXT])
        and (subject.impl.own if own_code else not subject.impl.dispatcher)
        and (dtypes is None or subject.dtype in dtypes.args)
        for seed in _seeds(config)
    ]
    metafunc.parametrize("trial", plans, ids=[plan.id(config) for plan in plans], indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    context = config.stash[CONTEXT]
    mark_is_ours = neighbours.gpu_mark_is_ours(config)
    kept: list[pytest.Item] = []
    dropped: list[pytest.Item] = []
    for item in items:
        kernel = context.kernel_of(item.path)
        if plan := _plan_of(item):
            item.stash[PLAN] = plan
        (kept if _is_wanted(item, kernel) else dropped).append(item)
        if item.get_closest_marker("gpu") and (kernel or (mark_is_ours and neighbours.uses_kernelgate(item.path))):
            item.add_marker(neighbours.GPU)
        if needs_gpu(item) and not context.on_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif kernel and _uses(item, "benchmark") and not config.option.benchmark_only:
            # A timing in passing would mean nothing.
            item.add_marker(pytest.mark.skip(reason="a benchmark: see --benchmark-only"))
    config.hook.pytest_deselected(items=dropped)
    # Tests that compile the same kernels stay together, and so mostly in one worker. Other tests keep their places.
    paths = {path: number for number, path in enumerate(dict.fromkeys(item.path for item in kept))}
    ours = [item for item in kept if context.kernel_of(item.path)]
    ordered = iter(sorted(ours, key=lambda item: (paths[item.path], dtype_order(item))))
    items[:] = [next(ordered) if context.kernel_of(item.path) else item for item in kept]


def _is_wanted(item: pytest.Item, kernel: str | None) -> bool:
    settings, plan = Settings.of(item.config), item.stash.get(PLAN, None)
    given_cases = settings.case or settings.cases
    if (settings.kernel and kernel not in settings.kernel) or (given_cases and not (plan and plan.variant)):
        return False
    if item.config.option.benchmark_only and not _uses(item, "benchmark"):
        return False
    if plan is None:
        # A test that calls no implementation says nothing of --impl, and one with no plan has nothing to call.
        return not (settings.impl or settings.dtype or (kernel and _uses(item, "trial")))
    return not settings.dtype or dtype_name(plan.subject.dtype) in map(dtype_name, settings.dtype)


def _uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


def _plan_of(item: pytest.Item) -> TrialPlan | None:
    plan = item.callspec.params.get("trial") if hasattr(item, "callspec") else None
    return plan if isinstance(plan, TrialPlan) else None


def needs_gpu(item: pytest.Item) -> bool:
    return item.get_closest_marker(neighbours.GPU) is not None


def dtype_order(item: pytest.Item) -> str:
    """The key that sorts the tests of one module by dtype."""
    return dtype_name(plan.subject.dtype) if (plan := _plan_of(item)) else "~"


def checks_without_a_case(context: Context, kernel: str, impl: Implementation) -> list[str]:
    """Names the checks for which the spec gives `impl` no test, except those that concern our own code alone."""
    theirs = [subject for subject in subjects(context, kernel) if subject.impl is impl]
    spec = context.suite.specs[kernel]
    ours = [implementations.public(spec), *(Implementation(each, spec.kernel, own=True) for each in spec.backends)]
    everyone = [dataclasses.replace(subject, impl=each) for subject in theirs for each in (impl, *ours)]
    return [check.name for check in context.checks if not any(list(check.variants(each)) for each in everyone)]


@pytest.fixture
def trial(request: pytest.FixtureRequest) -> Trial:
    """One implementation of the module's kernel in one dtype."""
    item, context = request.node, request.config.stash[CONTEXT]
    if PLAN not in item.stash:
        pytest.fail("`trial` is for tests in tests/test_<kernel>.py or tests/test_<kernel>_*.py", pytrace=False)
    plan, record = item.stash[PLAN], item.stash[RECORD]
    subject = plan.subject
    # A case has the same inputs in every check, dtype and implementation.
    inputs = plan.variant.case.id if plan.variant else record.check
    item.stash[TRIAL] = Trial.of(
        context.suite, subject.spec.name, subject.impl, subject.dtype, context.device, inputs, plan.seed, record
    )
    item.stash[TRIAL].spec = subject.spec
    item.stash[TRIAL].summarises = request.config.pluginmanager.has_plugin(WITNESS)
    skip_if_waived(item.stash[TRIAL], record.check)
    return item.stash[TRIAL]
