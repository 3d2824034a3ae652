"""The search's draws are seeded and reach odd shapes, and a failure is shrunk to a case that one can paste and run."""

import contextlib
import dataclasses
import random
import re
import shlex
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import Case, Domain, Impl, Maybe, OneOf, Run, SetupError, Several, Size
from kernelgate.checks.search import DRAWS
from kernelgate.search import notation, shrinking
from kernelgate.search.drawing import GPU_BUDGET, Space
from kernelgate.search.limits import limits_of
from kernelgate.suite.implementations import Implementation

from . import _tiny_suite
from .running import run_pytest, saved_run, trial_of


def keys(p):
    return p.get("Sk", p["Sq"])


def group(p):
    return p["H"] // max(p.get("Hk", p["H"]), 1)


def longest(p):
    window = p.get("window", 17)
    return window if isinstance(window, int) else max(window)


# The kernel, the trigger, and the least product of lengths and heads that has it.
TRIGGERS = {
    "decoding": ("attention", lambda p: p["Sq"] == 1 and group(p) > 1 and p.get("Hk", 0) > 1 and keys(p) > 1, 8),
    "16 bits": ("attention", lambda p: p.get("causal") and keys(p) > 2**15, 32_769),
    "a large group": ("attention", lambda p: group(p) > 32, 33),
    "past 65,536": ("attention", lambda p: keys(p) > 2**16, 65_537),
    "one past a tile": ("attention", lambda p: p["Sq"] > 128 and p["Sq"] % 128 == 1, 129),
    "a long window": ("sliding_window", lambda p: 1 < p["N"] <= longest(p), 2),
}


@pytest.mark.parametrize("name", TRIGGERS)
def test_a_run_s_draws_reach_an_odd_shape_and_shrink_it(context, name):
    kernel, trigger, least = TRIGGERS[name]
    space = Space(context.suite.specs[kernel], torch.bfloat16)

    def fails(point):
        params = space.domain.params_at(point)
        return bool(params["B"] and params["H"] and params.get("N", params.get("Sq")) and trigger(params))

    points = (space.draw(random.Random(seed), GPU_BUDGET) for seed in range(DRAWS))
    small = space.domain.params_at(shrinking.shrink(space.domain, next(filter(fails, points)), fails, lambda: True))
    assert trigger(small)
    assert small["B"] * small["H"] * (small.get("N") or small["Sq"] * max(keys(small), 1)) <= 2 * least


def test_an_implementation_is_asked_about_inputs_in_their_own_dtypes(context):
    def merge(partial, query, out, lse, **_):
        raise NotImplementedError if lse.dtype == torch.float32 else AssertionError

    trial = trial_of(context, "attn_residual_merge", "triton")
    trial.impl = Implementation(Impl("choosy", lambda: merge), merge, own=False)
    assert not limits_of(trial).accepts({"T": 2, "D": 8})


def test_every_bundled_kernel_has_a_domain_whose_draws_keep_to_the_budget(context):
    for spec in context.suite.specs.values():
        space = Space(spec, torch.bfloat16)
        points = [space.draw(random.Random(seed), GPU_BUDGET) for seed in range(25)]
        assert all(space.allows(point) and space.cost(point) <= GPU_BUDGET for point in points)
        assert len({repr(point) for point in points}) > 20
        assert points[3] == space.draw(random.Random(3), GPU_BUDGET)


@pytest.mark.parametrize(
    ("batch", "items"),
    [(Size(0, 1), int), (Maybe(Size(0, 1), 1), int), (Several(Size(0, 1), Size(0, 1)), sum)],
    ids=["size", "maybe", "several"],
)
def test_an_empty_batch_holds_the_other_sizes_to_the_budget(context, batch, items):
    domain = Domain(
        {"batch": batch, "N": Size(1, 70_000)},
        params=lambda batch, N: {"B": items(batch), "N": N, "H": 1, "D": 8, "window": 1},
        cost=lambda B, N, **_: B * N * N,
    )
    space = Space(dataclasses.replace(context.suite.specs["sliding_window"], domain=domain), torch.bfloat16)
    points = [space.draw(random.Random(seed), GPU_BUDGET) for seed in range(400)]
    lengths = [point["N"] for point in points if not items(point["batch"])]
    assert GPU_BUDGET / 16 < max(lengths) ** 2 <= GPU_BUDGET


sizes = st.builds(
    lambda least, more, step: Size(least * step, (least + more) * step, step=step),
    st.integers(0, 9),
    st.integers(0, 70_000),
    st.sampled_from([1, 8]),
)
parameters = sizes | st.builds(Maybe, sizes) | st.builds(Several, sizes, st.just(Size(1, 4))) | st.just(OneOf(2, "a"))


@given(parameters, st.integers(0, 2**32))
def test_what_a_parameter_draws_shrinks_and_halves_to_and_its_edges_are_in_its_range(parameter, seed):
    value = parameter.draw(random.Random(seed))
    simpler = list(parameter.simpler(value))
    assert all(each in parameter for each in [value, parameter.halved(value), parameter.nonempty(value), *simpler])
    assert all(each in parameter for each in [parameter.small, *parameter.edges(128), *parameter.edges(32)])
    assert value not in simpler


values = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.just(torch.float16)


@given(st.dictionaries(st.sampled_from(["N", "Hk", "window", "scale"]), values | st.tuples(values, values)))
def test_a_written_case_reads_back(params):
    assert notation.parse(notation.written(params)) == params


@given(st.text() | st.text("N=(),1-.'x *"))
def test_any_text_is_a_case_or_a_clear_error(text):
    with contextlib.suppress(SetupError):
        assert all(name.isidentifier() for name in notation.parse(text))


SEARCHED = _tiny_suite.SPEC.replace("import Case,", "import Domain, Size, Case,").replace(
    "    waives=", '    domain=Domain({"rows": Size(1, 30_000)}),\n    waives='
)
MINE = """
    import os, signal

    def wrong(x):
        return x * (0.5 if len(x) < 1000 else 0.6)

    def crashes(x):
        if len(x) >= 1000:
            os.kill(os.getpid(), signal.SIGSEGV)
        return x / 2
"""


@pytest.fixture
def suite(tmp_path):
    return _tiny_suite.make(tmp_path, {"tests/test_halve.py": SEARCHED, "mine.py": MINE})


def fuzz(suite, *options):
    command = [sys.executable, "-m", "kernelgate", "fuzz", "--dtype=bf16", *options]
    return subprocess.run(command, cwd=suite, capture_output=True, text=True, timeout=400, check=False)


def pasted(text):
    return eval(re.search(r"Case\(.*\)", text)[0], {"Case": Case})


def test_a_fault_that_no_case_shows_is_found_and_its_command_repeats_it(suite):
    _, run = saved_run(suite, "--impl=mine.py:wrong", "-k", "test_strict or test_search", cwd=suite)
    failed = [record for record in run.records if record.outcome == "failed"]
    assert {record.check for record in failed} == {"search"}
    assert 1000 <= pasted(failed[0].message).params["rows"] <= 2000
    alone = run_pytest(*shlex.split(re.search("this case alone: pytest (.*)", failed[0].message)[1]), cwd=suite)
    assert "1 failed" in alone.stdout


def test_the_draws_are_the_same_whatever_the_workers(suite):
    def errors(workers):
        _, run = saved_run(suite, "-k", "test_search", "-n", workers, cwd=suite)
        return {record.test: (record.draws, record.measures) for record in run.records}

    alone = errors(0)
    assert all(draws and measures for draws, measures in alone.values())
    assert alone == errors(2)


FULL_CARD = """
    import torch

    calls = []

    def halve(x):
        calls.append(len(x))
        if 2 <= len(calls) < 2 + {times}:
            raise torch.OutOfMemoryError("the card is full")
        return x / 2
"""


@pytest.mark.parametrize(("times", "draws", "skip_cause"), [(1, 4, ""), (2, 3, "memory")])
def test_on_a_full_card_the_draws_start_again_and_then_leave_out_what_does_not_fit(suite, times, draws, skip_cause):
    _tiny_suite.write(suite, {"full.py": FULL_CARD.format(times=times)})
    _, run = saved_run(suite, "-n0", "--device=cpu", "--impl=full.py:halve", "-k", "bfloat16-draws0", cwd=suite)
    (record,) = run.records
    assert (record.outcome, record.draws, record.skip_cause) == ("passed", draws, skip_cause)
    assert "ran out of GPU memory, and was repeated alone" in record.notes


def test_ones_own_case_gets_the_checks_and_a_misspelt_one_an_error(suite):
    _, run = saved_run(suite, "--case=rows=1234", "--impl=mine.py:wrong", "-k", "strict or layout", cwd=suite)
    assert {record.check for record in run.records if record.outcome == "failed"} == {"strict", "layout"}
    assert "no parameter 'row'" in run_pytest("--case=row=3", cwd=suite).stdout


def test_fuzz_counts_its_draws_and_saves_a_run(suite):
    done = fuzz(suite, "--draws=30", "-n2", "--save-run=run.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "30 draws passed, and 0 failed" in done.stdout
    assert sum(record.draws for record in Run.load(suite / "run.json").records) == 30


def test_fuzz_keeps_its_results_if_it_is_interrupted_while_it_ends_its_processes(suite):
    script = """
import sys
from kernelgate import cli
from kernelgate.search import fuzzing

class Interrupted(fuzzing.Sidecar):
    def close(self):
        super().close()
        raise KeyboardInterrupt

fuzzing.Sidecar = Interrupted
sys.exit(cli.main(["fuzz", "--dtype=bf16", "--draws=3", "-n1", "--save-run=run.json"]))
"""
    subprocess.run([sys.executable, "-c", script], cwd=suite, timeout=400, check=True)
    assert sum(record.draws for record in Run.load(suite / "run.json").records) == 3


def test_fuzz_survives_a_crash_and_shrinks_it(suite):
    done = fuzz(suite, "--impl=mine.py:crashes", "--draws=50", "--max-failures=1", "--seed=1", "-n1")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "Segmentation fault" in done.stdout
    assert 1000 <= pasted(done.stdout).params["rows"] <= 2000


def test_fuzz_refuses_a_spec_without_a_domain(tmp_path):
    done = fuzz(_tiny_suite.make(tmp_path, {}), "--draws=1")
    assert done.returncode == 2
    assert "no domain is declared for halve" in done.stderr
