"""Seeded draws from the spec's domain, crossed with layouts and ways of calling."""

import math

import pytest

from kernelgate.checks import RunContext, Subject, Variant, check, drawn, searching
from kernelgate.draw import stable_seed
from kernelgate.errors import Fault
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET
from kernelgate.search.notation import Calling
from kernelgate.spec import Case
from kernelgate.trial import Trial

DRAWS = 360
"""For each kernel and outside implementation on a GPU."""

_OWN_DRAWS = 324
"""A back end of ours finds a stand-in for every draw that it declines, and so needs less of a margin over 300."""

_OWN_TESTS, _OUTSIDE_TESTS = 3, 6
_OUTSIDE_CPU_DRAWS = 4


def variants(subject: Subject) -> list[Variant]:
    if subject.spec.domain is None:
        return []
    tests = _OWN_TESTS if subject.impl.own else _OUTSIDE_TESTS
    return [Variant(Case(f"draws{number}")) for number in range(tests)]


def _draws(trial: Trial, dtypes: int) -> int:
    """In one test. Someone else's kernel may take one dtype only, and a back end of ours may decline one."""
    if not trial.impl.own:
        return DRAWS // _OUTSIDE_TESTS if trial.device.type == "cuda" else _OUTSIDE_CPU_DRAWS
    if trial.device.type != "cuda":
        return 1
    return math.ceil(_OWN_DRAWS / _OWN_TESTS / (max(1, dtypes - 1) if trial.impl.partial else dtypes))


def draws_of(trial: Trial, context: RunContext) -> list[tuple[int, float]]:
    """The seed and the budget of each draw of one test."""
    budget = GPU_BUDGET if trial.device.type == "cuda" else CPU_BUDGET if trial.impl.own else 4 * CPU_BUDGET
    count = _draws(trial, len(context.suite.rows(trial.spec.name)))
    return [(stable_seed(trial.seed, trial.dtype, number), budget) for number in range(count)]


@check(variants, interface=True)
def search(trial: Trial, _: Case, context: RunContext) -> None:
    if trial.impl.dispatcher and trial.device.type != "cuda":
        pytest.skip("on a CPU it has only back ends that are searched on their own")
    for seed, budget in draws_of(trial, context):
        searching.run_draw(trial, context, seed, budget)


def repeat(trial: Trial, case: Case, way: Calling, context: RunContext) -> None:
    """One draw again, from `--case` and `--calling`."""
    if not drawn.run(trial, case, way, context):
        raise Fault(f"--calling {way}: {way.check} has no such variant for this case and dtype")
