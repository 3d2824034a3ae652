import json

import pytest

from kernelgate.errors import SetupError
from kernelgate.records import HeatMap, Measure, Record, Run, Timing
from kernelgate.report import terminal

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


def test_a_record_keeps_the_worst_measure_of_each_output_and_metric():
    record = Record("t", "attention", "strict")
    for output, value in [("out", 1), ("out", 3), ("out", 2), ("lse", 1)]:
        record.add(Measure(output, "max", value, 4))
    assert {(measure.output, measure.value) for measure in record.measures} == {("out", 3), ("lse", 1)}


def test_the_speed_table_holds_a_kernel_to_the_ceiling_that_binds_it():
    lines = terminal.summary(Run({}, [Record("t", "attention", "benchmark", "triton", "bfloat16", timing=TIMING)]))
    assert lines[1].split()[5:] == ["2.0000", "500", "TFLOP/s", "62%", "of", "matmul", "1.0", "50"]
