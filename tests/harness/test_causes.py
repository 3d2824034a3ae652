"""Failures by cause, the checks that never ran, and the naming of earlier tests."""

import argparse
import dataclasses
import re
import traceback

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.plugin import collection, frames, replay
from kernelgate.records import HUGE, HeatMap, Measure, Run
from kernelgate.report import causes, gaps, page, terminal, text
from kernelgate.suite import implementations

from ._saved_runs import record


def failed(check="strict", **fields):
    return record(check, outcome="failed", **fields)


@pytest.mark.parametrize(
    ("measures", "cell", "cause"),
    [
        ([Measure("out", "max", 1, 4), Measure("dq", "rms", 0.63, 0.56)], 0.5, f"dq is {causes.IMPRECISE}"),
        ([Measure("dq", "rms", 0.63, 0.56), Measure("dk", "max", 90, 4)], 0.5, "dk is wrong"),
        ([Measure("dq", "rms", 0.63, 0.56)], HUGE, "dq is wrong"),
        ([Measure("dq", "loose", 1.1, 1)], 1.1, "dq is wrong"),
    ],
)
def test_imprecise_is_told_from_wrong(measures, cell, cause):
    heat_map = HeatMap("dq", ["row", ""], [[0], [0]], [1, 1], [[cell]])
    assert causes.cause_of(failed(measures=measures, heat_maps=[heat_map])) == cause


def test_messages_that_differ_only_in_their_case_share_a_cause():
    messages = [
        "the call changed x: 3 of 1,024 elements, first at [row=7]",
        "a drawn case fails:\n    Case('R2', {'rows': 2}),\nwith x transposed:\nthe call changed x: 1 of 2 elements",
        "out has shape (3, 4), but should have (4, 3)",
        "out has shape (1, 65), but should have (65, 1)",
        "the call changed w: 3 of 1,024 elements, first at [row=7]",
    ]
    assert [len(group.records) for group in causes.groups(failed(message=each) for each in messages)] == [2, 2, 1]


def test_the_page_shows_the_smallest_of_a_cause_first_and_keeps_the_others():
    sizes = {"large": 900, "unknown": 0, "small": 33}
    records = [failed(variant=name, elements=size, cause="KeyError at a.py:3") for name, size in sizes.items()]
    shown = page.html({"run": Run({}, records)}).partition("Failures by cause")[2]
    assert shown.count("KeyError at a.py:3") == 1
    assert re.findall(r"bfloat16-(\w+)\]", shown) == ["small", "large", "unknown"]


def test_a_traceback_that_arrives_as_text_loses_our_frames_too():
    try:
        causes.from_message(None)
    except AttributeError:
        whole = traceback.format_exc()
    assert "causes.py" in whole
    assert re.findall(r'(\w+\.py)"', frames.trimmed(whole)) == ["test_causes.py"]


@given(st.lists(st.sampled_from(["::", "error", "\n", "\r", " ", "\t", "##[", "\x1b", "\udcff", "\x85", "é"])))
def test_no_text_can_act_on_a_log(parts):
    shown = text.plain("".join(parts))
    assert shown.encode().decode() == shown
    assert not any(line.strip().startswith("::") for line in shown.splitlines())
    assert not re.search(r"##\[|\x1b|\r", shown)
    assert shown.count("error") == parts.count("error")


def test_a_check_never_ran_only_if_none_of_its_tests_did():
    no_gpu = {"outcome": "skipped", "skip_cause": "no GPU"}
    records = [
        *(record("strict", **fields) for fields in ({}, no_gpu, {"outcome": "unsupported"})),
        *(record("cuda_graph", kernel=kernel, **no_gpu) for kernel in ("norm", "scan")),
        record("same_bits", **no_gpu),
        record("same_bits", kernel="scan"),
        record("layout", outcome="unsupported"),
    ]
    assert gaps.never_ran(Run({}, records, no_case={"norm (triton)": ["refusal"]})) == [
        "never ran, for want of a GPU: cuda_graph, same_bits on norm",
        "never ran on norm (triton): layout (declined); refusal (no case for it)",
    ]


def test_an_outside_function_is_told_of_checks_without_a_case_but_not_of_those_for_own_code(context):
    spec = dataclasses.replace(context.suite.specs["sliding_window"], invalid=())
    impl = implementations.load(spec, "tests.harness.plain:sliding_window")
    suite = dataclasses.replace(context.suite, specs={spec.name: spec})
    run = dataclasses.replace(context, suite=suite, implementations={spec.name: [impl]})
    named = set(collection.checks_without_a_case(run, spec.name, impl))
    assert "refusal" in named
    assert not named & {"strict", "opcheck", "compiles", "gradient_contract"}


def test_the_summary_counts_the_draws_of_each_implementation():
    records = [record("search", draws=120), record("search", draws=200), record("search", impl="fa2", draws=7)]
    assert "draws of the search: norm (fa2) 7, norm (triton) 320" in terminal.summary(Run({}, records))


@pytest.mark.parametrize("given_", ["", "abc", "abcdef-", "abcdef,", "abcdef-abcdef-abcdef", "ABCDEF"])
def test_a_mangled_list_of_earlier_tests_is_refused(given_):
    with pytest.raises(argparse.ArgumentTypeError):
        replay.checked(given_)
