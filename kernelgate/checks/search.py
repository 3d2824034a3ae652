"""Cases from the spec's domain: random draws, and a list that covers every pair of edge values and layouts."""

import dataclasses
import functools
import math
from collections.abc import Callable

import pytest

from kernelgate.checks import RunContext, Subject, Variant, all_checks, check
from kernelgate.draw import stable_seed
from kernelgate.search import pairs
from kernelgate.search.drawing import CPU_BUDGET, GPU_BUDGET
from kernelgate.search.running import Search
from kernelgate.spec import Case
from kernelgate.suite import Suite
from kernelgate.trial import Trial

DRAWS = 360
"""Random draws for each kernel and outside implementation on a GPU."""

_OWN_DRAWS = 324
"""A back end of ours finds a stand-in for every draw that it declines, and so needs less of a margin over 300."""

_OWN_TESTS, _OUTSIDE_TESTS, _PAIR_TESTS = 3, 6, 6
_OUTSIDE_CPU_DRAWS = 4


def variants(subject: Subject) -> list[Variant]:
    if subject.spec.domain is None:
        return []
    found = [Variant(Case(f"draws{number}")) for number in range(_OWN_TESTS if subject.impl.own else _OUTSIDE_TESTS)]
    # Someone else's kernel may take one dtype only.
    if subject.first_dtype or not subject.impl.own:
        # These share a case, and so a seed, from which each of them makes the same list.
        found += [Variant(Case("pairs"), str(part), {"part": part}) for part in range(_PAIR_TESTS)]
    return found


@check(variants, interface=True)
def search(trial: Trial, _: Case, context: RunContext, part: int | None = None) -> None:
    if trial.impl.dispatcher and trial.device.type != "cuda":
        pytest.skip("on a CPU it has only back ends that are searched on their own")
    # The test starts again if it runs out of memory.
    trial.record.draws = 0
    if not (draws := draws_of(trial, context.suite, part)):
        pytest.skip("the domain has so few pairs that the other tests cover them all")
    for run_draw in draws:
        run_draw()


def draws_of(trial: Trial, suite: Suite, part: int | None = None) -> list[Callable[[], None]]:
    """A function that runs each draw of one test: random ones, or that `part` of the list of pairs."""
    runner, on_gpu = Search(trial, suite.location, find_variants), trial.device.type == "cuda"
    budget = GPU_BUDGET if on_gpu else CPU_BUDGET if trial.impl.own else 4 * CPU_BUDGET
    if part is not None:
        rows = pairs.cover(runner.space, on_gpu, "layout" not in trial.waives, trial.seed)
        return [functools.partial(runner.run_fixed, *row, budget) for row in rows[part::_PAIR_TESTS]]
    numbers = range(_random_draws(trial, len(suite.rows(trial.spec.name))))
    return [functools.partial(runner.run_random, stable_seed(trial.seed, trial.dtype, n), budget) for n in numbers]


def _random_draws(trial: Trial, dtypes: int) -> int:
    """The number in one test. Someone else's kernel may take one dtype only, and ours may decline one."""
    if not trial.impl.own:
        return DRAWS // _OUTSIDE_TESTS if trial.device.type == "cuda" else _OUTSIDE_CPU_DRAWS
    if trial.device.type != "cuda":
        return 1
    return math.ceil(_OWN_DRAWS / _OWN_TESTS / (max(1, dtypes - 1) if trial.impl.partial else dtypes))


def find_variants(trial: Trial, name: str, case: Case) -> dict[str, Callable[[Trial], None]]:
    """Gives the search the variants that the check of this `name` would have if `case` were the only probe."""
    found = next(each for each in all_checks() if each.name == name)
    subject = Subject(dataclasses.replace(trial.spec, cases=[case]), trial.impl, trial.dtype, first_dtype=True)
    return {variant.label: functools.partial(found.call, variant=variant) for variant in found.variants(subject)}
