"""Forces each launch configuration in turn, whichever would have won."""

import contextlib

import pytest
from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.errors import OutOfResources

from kernelgate.checks import Subject, Variant, check, each_probe
from kernelgate.errors import Unsupported
from kernelgate.interpreter.shadow import POISON
from kernelgate.runtime import launches, memory
from kernelgate.spec import Case
from kernelgate.suite.overrides import Gpu
from kernelgate.trial import Trial, explaining

_EMULATED = (Gpu(capability=90, multiprocessors=3), Gpu(capability=80, multiprocessors=3))


def _variants(subject: Subject) -> list[Variant]:
    if not subject.impl.own:
        return each_probe(subject)
    # Our tables depend on the shape, so every small case is asked which configurations it would reach.
    cases = subject.cases(lambda case: case.small)
    cases.sort(key=lambda case: (not case.probe, not case.ordinary))
    return [Variant(Case("all"), options={"cases": cases})]


@check(_variants)
def configurations(trial: Trial, probe: Case, cases: list[Case] | None = None) -> None:
    """Judges each configuration that `cases` reach, or for an outside kernel each that its `probe` reaches."""
    covered: set[launches.Pick] = set()
    emulate = trial.impl.own and trial.device.type == "cpu"
    for gpu in _EMULATED if emulate else [None]:
        for case in [probe] if cases is None else cases:
            config_index, configs = 0, 1
            while config_index < configs:
                picks = _try(trial, case, config_index, gpu, covered)
                covered.update(picks)
                config_index, configs = config_index + 1, max([configs, *(count for _, count, _ in picks)])
    if not covered:
        pytest.skip("it has no launch configurations: it calls neither `choose` nor `triton.autotune`")


def _try(
    trial: Trial, case: Case, config_index: int, gpu: Gpu | None, covered: set[launches.Pick]
) -> list[launches.Pick]:
    """Checks the case with candidate number `config_index`, unless that reaches nothing new."""
    args = trial.inputs(**case.params)
    if trial.impl.own:
        with (
            launches.forcing(config_index, gpu) as picks,
            launches.not_running(trial.device),
            contextlib.suppress(Unsupported),
        ):
            trial.attempt(args, trial.gradients)
        if covered.issuperset(picks):
            return picks
    # The tuner passes over a configuration that doesn't fit the GPU. Our tables have no tuner behind them.
    unfit = () if trial.impl.own else (OutOfResources, CompileTimeAssertionFailure)
    blank = POISON if trial.may_load_unwritten else None
    with launches.forcing(config_index, gpu) as picks, contextlib.suppress(*unfit), memory.watched(trial, blank):
        where = f"on {case.id}" + (f" for sm_{gpu.capability}" if gpu else "")
        with explaining(lambda: f"{where}, with the configuration {' and '.join(dict.fromkeys(p[2] for p in picks))}"):
            trial.verify(args, case.ordinary, case.float64)
    return picks
