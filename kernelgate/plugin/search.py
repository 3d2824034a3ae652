"""Connects the search to pytest, and runs the user's own cases: `--case` and `--calling`."""

import dataclasses

import pytest

from kernelgate.checks import Check, Subject, Variant
from kernelgate.checks.search import find_variants
from kernelgate.errors import Fault, SetupError, suggest
from kernelgate.numerics import calling
from kernelgate.plugin import Wrapper, crash_recovery, gpu_lock, recording
from kernelgate.plugin.collection import PLAN
from kernelgate.plugin.context import CONTEXT, Context, as_usage_error
from kernelgate.plugin.settings import Settings
from kernelgate.search import modes, notation, running
from kernelgate.search.drawing import CPU_BUDGET
from kernelgate.search.notation import CallingMode
from kernelgate.spec import Case, Spec
from kernelgate.trial import Trial

# These checks are about the spec's own cases, which `--case` replaces.
_NOT_OF_ONE_CASE = ("options_varied", "compiles")


def pytest_configure(config: pytest.Config) -> None:
    context, settings = config.stash[CONTEXT], Settings.of(config)
    specs = context.suite.specs
    with as_usage_error():
        if settings.case:
            if len(specs) != 1:
                raise SetupError("--case needs exactly one --kernel, to say whose parameters it gives")
            specs.update({name: _with_cases(context, spec, settings.case) for name, spec in specs.items()})
            context.checks = [check for check in context.checks if check.name not in _NOT_OF_ONE_CASE]
        if settings.calling:
            if not settings.case or config.option.benchmark_only:
                raise SetupError("--calling says how to check a --case, and needs one")
            context.checks = [_check_calling_as(CallingMode.parse(settings.calling))]


def _with_cases(context: Context, spec: Spec, texts: list[str]) -> Spec:
    """Returns the spec with the user's cases, and without its domain, so that none stands in for a declined one."""
    cases = {case.id: case for case in (_case(context, spec, text) for text in texts)}
    return dataclasses.replace(spec, cases=list(cases.values()), benchmarks=list(cases.values()), domain=None)


def _case(context: Context, spec: Spec, text: str) -> Case:
    params = notation.parse(text)
    notation.check_names(spec, params)
    subject = Subject(spec, context.implementations[spec.name][0], context.dtypes(spec.name)[0], first_dtype=True)
    try:
        case = notation.case_of(spec, params)
        sizes = [tensor.numel() for tensor in calling.tensors(subject.meta_inputs(case)).values()]
    except Exception as error:
        raise SetupError(f"--case {text!r}: making its inputs raised {type(error).__name__}: {error}") from None
    large = context.on_gpu and max(sizes, default=0) > 16 * CPU_BUDGET
    # An empty tensor has no layout, and no element to spoil.
    return dataclasses.replace(case, gpu_only=large, probe=all(sizes))


def _check_calling_as(mode: CallingMode) -> Check:
    """Returns a check that runs each case in this calling `mode` alone, as the search did."""
    if mode.check not in modes.WEIGHTS:
        valid = suggest(mode.check, modes.WEIGHTS)
        raise SetupError(f"--calling {mode}: the search has no calling mode '{mode.check}'; {valid}")

    def search(trial: Trial, case: Case) -> None:
        if not modes.run(trial, case, mode, find_variants):
            raise Fault(f"--calling {mode}: {mode.check} has no such variant for this case and dtype")

    return Check(search, lambda subject: map(Variant, subject.spec.cases), needs=None, interface=True)


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Wrapper[object]:
    """Tells the search how to report to this test."""
    item = pyfuncitem

    def command(dtype: str, case: str, mode: str) -> str:
        subject = item.stash[PLAN].subject
        selection = {"kernel": subject.spec.name, "impl": subject.impl.request, "dtype": dtype}
        return recording.command(item, **selection, case=case, calling=mode)

    if PLAN not in item.stash:
        return (yield)
    host = running.Host(
        announce=lambda _, description: crash_recovery.announce(item, description),
        command=command,
        # The audit only asks whether a mutant fails.
        shrinks=not item.config.pluginmanager.has_plugin("kernelgate.audit.server"),
        retries_out_of_memory=gpu_lock.REPEATED not in item.stash,
    )
    token = running.HOST.set(host)
    try:
        return (yield)
    finally:
        running.HOST.reset(token)
