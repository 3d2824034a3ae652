"""Head may ask more of a kernel than base does, but not less."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.gate import outcomes, weakening, worker
from kernelgate.gate.messages import Inventory
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.isolation import trees
from kernelgate.records import Measure, Record, Run
from kernelgate.spec import Batch, Case, Input, Spec
from kernelgate.suite.tolerances import Row

LIMITS = {"rms": 0.6, "max": 4.0, "bias": 0.1, "atol": 0.08, "rtol": 0.08}


def rows(limits=None, **overrides):
    return {"bfloat16": Row(LIMITS | (limits or {}), overrides)}


def brief(findings):
    return [(finding.status, finding.subject, finding.summary) for finding in findings]


@pytest.mark.parametrize(
    ("base", "head", "expected"),
    [
        (rows(), rows() | {"float16": Row(LIMITS, {})}, []),
        (rows(), rows(dq={"max": 4.0}), []),
        (rows(), {}, [("failed", "[k.bfloat16]", "the row was removed")]),
        (rows({"atol": 0.01}), rows(), [("failed", "[k.bfloat16]", "loose.atol was loosened from 0.01 to 0.08")]),
        (rows(dq={"max": 2.0}), rows(), [("failed", "[k.bfloat16.dq]", "strict.max was loosened from 2 to 4")]),
        (rows(dq={"max": 8.0}), rows(), [("note", "[k.bfloat16.dq]", "strict.max was tightened from 8 to 4")]),
        (
            rows(),
            rows({"max": 3.0}, dq={"max": 5.0}),
            [
                ("note", "[k.bfloat16]", "strict.max was tightened from 4 to 3"),
                ("failed", "[k.bfloat16.dq]", "strict.max was loosened from 4 to 5"),
            ],
        ),
    ],
)
def test_limits_are_compared_as_each_output_gets_them(base, head, expected):
    assert brief(weakening.in_rows("k", base, head, {"out", "dq"})) == expected


some_limits = st.dictionaries(st.sampled_from(["rms", "max"]), st.sampled_from([0.5, 1.0, 4.0]))
some_rows = st.builds(
    lambda limits, overrides: rows(limits, **overrides),
    some_limits,
    st.dictionaries(st.sampled_from(["out", "dq"]), some_limits),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(some_rows, some_rows)
def test_a_table_fails_exactly_if_some_output_gets_a_looser_limit(base, head):
    pairs = [[side["bfloat16"].for_output(name) for side in (base, head)] for name in ("out", "dq", "other")]
    looser = any(after[key] > before[key] for before, after in pairs for key in LIMITS)
    assert any(finding.status == "failed" for finding in weakening.in_rows("k", base, head, {"out", "dq"})) == looser


CASE = Case("c", {"n": 65}, probe=True, loose=True)


@pytest.fixture(autouse=True)
def _in_a_tree(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "current", lambda: trees.Tree(tmp_path, tmp_path, tmp_path))


def inventory(case=CASE, make_inputs=lambda draw, n, std=1: {"x": draw.normal(n)}):
    spec = Spec(kernel=abs, inputs=[], outputs=[], make_inputs=make_inputs, cases=[case], reference=abs)
    dtypes = ["bfloat16", "float16"]
    return Inventory({case.id: worker.coverage_of(spec, case, dtypes, dtypes)})


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"id": "renamed"}, "removed"),
        ({"params": {"n": 64}}, "n from 65 to 64"),
        ({"params": {"n": 65, "std": 0}}, "std from 1 to 0"),
        ({"probe": False}, "no longer a probe"),
        ({"loose": False}, "no longer given the loose check"),
        ({"ordinary": False}, "no longer held to rms and bias"),
        ({"gpu_only": True}, "no longer run on a CPU"),
        ({"many_programs": True}, "no longer given the strict check"),
        ({"dtypes": ("torch.bfloat16",)}, "no longer run in float16"),
    ],
)
def test_a_case_that_tests_less_under_the_same_id_fails(edit, words):
    (finding,) = weakening.in_spec("k", inventory(), inventory(replace(CASE, **edit)))
    assert (finding.status, finding.subject) == ("failed", "case c")
    assert words in finding.summary


def test_a_case_may_test_more():
    weaker = replace(CASE, probe=False, ordinary=False, gpu_only=True, dtypes=("torch.float16",))
    assert not list(weakening.in_spec("k", inventory(weaker), inventory()))


def test_make_inputs_may_add_an_argument_but_not_shrink_one():
    wider = inventory(make_inputs=lambda draw, n: {"x": draw.normal(n), "bias": draw.normal(1)})
    assert not list(weakening.in_spec("k", inventory(), wider))
    (finding,) = weakening.in_spec("k", inventory(), inventory(make_inputs=lambda draw, n: {"x": draw.normal(2)}))
    assert "x from (65,) to (2,)" in finding.summary


def declaring(layout=None, unused=None, invariant=False, **fields):
    def kernel(x, deterministic=False):
        return x

    fields["inputs"] = [Input("x", ("item",), layout=layout, unused=unused)]
    fields["batch"] = Batch("item", invariant=invariant)
    spec = Spec(kernel=kernel, outputs=[], make_inputs=dict, cases=[], reference=kernel, **fields)
    return Inventory({}, contract=worker.contract_of(spec))


@pytest.mark.parametrize(
    ("field", "strongest_first"),
    [
        ("layout", [None, "dense_rows", "contiguous"]),
        ("unused", ["anything", None, "finite"]),
        ("invariant", [True, "deterministic", False]),
        ("takes_any_layout", [True, False]),
    ],
)
def test_a_declaration_may_ask_more_but_not_less(field, strongest_first):
    for strong, weak in itertools.pairwise(declaring(**{field: value}) for value in strongest_first):
        assert [finding.status for finding in weakening.in_spec("k", strong, weak)] == ["failed"]
        assert not list(weakening.in_spec("k", weak, strong))


def record(outcome="passed", message="", test="t", **errors):
    measures = [Measure(output, "rms", value, 0.6) for output, value in errors.items()]
    return Record(test, "k", "strict", "triton", "bfloat16", outcome=outcome, message=message, measures=measures)


WAITING = replace(record("skipped", "needs a GPU"), skip_cause="no GPU")
CROWDED = replace(record("skipped", "no room"), skip_cause="memory")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (record(), record(), None),
        (record(), record("failed"), None),
        (WAITING, WAITING, None),
        (WAITING, record(), None),
        (record("skipped", "no options"), None, None),
        (record("failed", out=9), record(out=0.3), None),
        (record(), None, ("failed", "removed")),
        (WAITING, None, ("failed", "removed")),
        (record(), WAITING, ("failed", "newly skipped: needs a GPU")),
        (WAITING, record("skipped", "flaky"), ("failed", "newly skipped: flaky")),
        (record("failed"), record("skipped", "expected to fail"), ("failed", "newly skipped: expected to fail")),
        (record(), record("unsupported", "D=256"), ("failed", "newly skipped: D=256")),
        (record(), CROWDED, ("not judged", "newly skipped: no room")),
        (WAITING, replace(WAITING, message="in other words"), None),
        (record(), record("skipped", "needs about a week"), ("failed", "newly skipped: needs about a week")),
        (record(), replace(record(), notes=["repeatability"]), ("failed", "newly waived: repeatability")),
        (record(out=0.3, dq=0.3), record(out=0.3), ("failed", "no longer compared: dq")),
    ],
)
def test_a_test_that_no_longer_does_its_work_counts_as_removed(before, after, expected):
    findings = weakening.in_tests("k", [before], [after] if after else [])
    assert [(finding.status, finding.summary) for finding in findings] == ([expected] if expected else [])


def test_errors_that_grow_within_their_limits_are_reported_and_noise_is_not():
    base = [record(out=0.3, dq=0.3, dk=0.001)]
    head = [record(out=0.45, dq=0.31, dk=0.004), record(test="a new and harder case", dq=0.59)]
    assert brief(outcomes.error_growth("k", base, head)) == [
        ("note", "bfloat16 out rms", "grew from 0.3 to 0.45, 75% of the limit (strict, triton)")
    ]


@pytest.mark.parametrize(
    ("checked", "statuses"),
    [
        (PytestRun(Run({}, [record(), WAITING])), ["passed", "not measured"]),
        (PytestRun(Run({}, [record(), record("failed")], 1)), ["failed"]),
        (PytestRun(Run({}, [WAITING])), ["failed", "not measured"]),
        (PytestRun(Run({}, [record()], 1), "ERROR collecting"), ["failed"]),
        (PytestRun(Run({}, []), "killed"), ["not judged"]),
    ],
)
def test_only_a_whole_run_with_a_passing_test_passes(checked, statuses):
    assert [finding.status for finding in outcomes.of_kernel("k", "checks", checked, [], picked=True)] == statuses
