import dataclasses
import json
import math
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import records
from kernelgate.errors import SetupError
from kernelgate.records import HeatMap, Measure, Record, Run, Timing
from kernelgate.report import page, terminal
from kernelgate.suite import tolerances

TIMING = Timing("N8", "forward", 2e-3, 5e-5, 2**20, flops=1e12, bytes=3e9, copy_seconds=1e-3, matmul_rate=8e14)


def test_a_saved_run_opens_whole(tmp_path):
    record = Record(
        "t", "attention", "strict", "triton", "float16", measures=[Measure("out", "max", 1, 4)], timing=TIMING
    )
    record.heat_maps.append(HeatMap("out", ["query", "dim"], [[0], [0]], [1, 1], [[0.25]]))
    run = Run({"device": "CPU"}, [record], 1, ["nothing"])
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "kernelgate-run", "version": 1, "records": [', "not a whole run"),
        ("[]", "not a whole run"),
        (json.dumps({"format": "kernelgate-run", "version": 3}), "format version 3"),
    ],
)
def test_another_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        Run.load(tmp_path / "run.json")


@pytest.mark.parametrize(
    ("stored", "cause"),
    [({"message": "needs about 9.0 GiB"}, "memory"), ({"message": "it has none"}, ""), ({"skip_cause": "newer"}, "")],
)
def test_the_cause_of_a_skip_is_derived_for_version_1_and_dropped_if_unknown(stored, cause):
    data = {"test": "t", "kernel": "k", "check": "c", "outcome": "skipped", "a later field": 1}
    assert Record.from_dict(data | stored).skip_cause == cause


def test_a_record_keeps_the_worst_measure_of_each_output_and_metric():
    record = Record("t", "attention", "strict")
    for output, value in [("out", 1), ("out", 3), ("out", 2), ("lse", 1)]:
        record.add(Measure(output, "max", value, 4))
    assert {(measure.output, measure.value) for measure in record.measures} == {("out", 3), ("lse", 1)}


def test_the_speed_table_holds_a_kernel_to_the_ceiling_that_binds_it():
    lines = terminal.summary(Run({}, [Record("t", "attention", "benchmark", "triton", "bfloat16", timing=TIMING)]))
    assert lines[1].split()[5:] == ["2.0000", "500", "TFLOP/s", "62%", "of", "matmul", "1.0", "50"]


FULL = Run(
    {"device": "CPU"},
    [
        Record("t", "norm", "strict", "triton", "float16", "R1", outcome="failed",
               measures=[Measure("out", "max", 9, 4)],
               heat_maps=[HeatMap("out", ["row", ""], [[0, 1], [0]], [2, 1], [[0.25], [3.0]])]),
        Record("u", "norm", "benchmark", "triton", "float16", "N8-forward", timing=TIMING),
        Record("v", "norm", "layout", "triton", "float16", "R1", outcome="skipped", skip_cause="no GPU"),
    ],
    no_case={"norm (mine)": ["refusal"]},
)  # fmt: skip
ODD_VALUES = [None, True, 0, -1, 10**400, math.nan, math.inf, "", "\udcff", [], [None], [[]], {}, {"a": None}]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.sampled_from(ODD_VALUES))
def test_a_run_with_any_value_out_of_place_is_refused_or_can_be_reported(tmp_path_factory, number, odd):
    path = tmp_path_factory.getbasetemp() / "odd.json"
    data = {"format": "kernelgate-run", "version": 2, **dataclasses.asdict(FULL)}
    container, key = list(places(data))[number % len(list(places(data)))]
    container[key] = odd
    path.write_text(json.dumps(data))
    try:
        run = Run.load(path)
    except SetupError:
        return
    assert "\n".join([page.html({"odd": run}), *terminal.summary(run)]).encode()


@pytest.mark.parametrize("text", ["null", "[" * 10**5, '{"format": "kernelgate-run", "version": true, "records": []}'])
def test_json_of_another_shape_is_refused(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SetupError, match="not a whole run"):
        Run.load(tmp_path / "run.json")


def test_a_file_beyond_the_stated_size_is_refused_unread(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(records.LARGEST_RUN + 1)
    with pytest.raises(SetupError, match="larger than 256 MiB"):
        Run.load(tmp_path / "large")
    with pytest.raises(SetupError, match="larger than 1 MiB"):
        tolerances.load(Path("/dev/zero"))


@pytest.mark.parametrize(
    "text",
    ["null", "a = " + "[" * 9999, "a = " + "{b = " * 9999, "a" + ".a" * 10**5 + " = 1", "version = 1" + "0" * 9999,
     "version = 0x" + "f" * 9999, '["a\\nb"]', "[k.bf16]\nstrict.max = 1" + "0" * 400, "k = '" + "x" * 9999 + "'"],
    ids=range(9),
)  # fmt: skip
def test_a_table_of_another_shape_gets_one_short_line(text):
    with pytest.raises(SetupError, match=r"\A.{1,250}\Z"):
        tolerances.parse(text)


@pytest.mark.parametrize(
    ("target", "complaint"),
    [
        ("results", "is a folder"),
        ("notes.json", "is not a saved run"),
        ("link.json", "is not a saved run"),
        ("pipe", "is not a saved run"),
        ("notes.json/run.json", "Not a directory"),
    ],
)
def test_a_run_replaces_no_file_of_another_kind(tmp_path, target, complaint):
    (tmp_path / "results").mkdir()
    (tmp_path / "notes.json").write_text('{"about": {"format": "kernelgate-run"}}')
    (tmp_path / "link.json").symlink_to("notes.json")
    os.mkfifo(tmp_path / "pipe")
    for attempt in (Run.check_target, FULL.save):
        with pytest.raises(SetupError, match=complaint):
            attempt(tmp_path / target)
    assert "about" in (tmp_path / "notes.json").read_text()


def test_a_saved_run_is_replaced_by_another_but_not_by_an_empty_one(tmp_path):
    path = tmp_path / "new" / "run.json"
    Run({}, []).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1, sort_keys=True))
    FULL.save(path)
    with pytest.raises(SetupError, match="stays as it was"):
        Run({}, []).save(path)
    assert Run.load(path) == FULL
