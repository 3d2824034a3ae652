"""What `kernelgate calibrate` proposes from saved runs, and what it writes."""

import codecs
import collections
import dataclasses
import re
import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import calibration, cli
from kernelgate.calibration.editing import edited
from kernelgate.records import Measure, Record, Run
from kernelgate.suite import tolerances

from . import _tiny_suite
from .running import eventually

TABLE = """\
# max = 9 was too much.
[scan.bfloat16]
strict = { rms = 0.6, max = 4.0, bias = 0.1 }  # by eye
loose = { atol = 0.08, rtol = 0.08 }

# Never measured.
[scan.float16]
strict = { rms = 0.6, max = 4.0, bias = 0.1 }
loose = { atol = 0.01, rtol = 0.01 }
"""
LOOSE = "loose = { atol = 0.08, rtol = 0.08 }"
STRICT = "strict = { rms = 0.6, max = 4.0, bias = 0.1 }"
SPELLINGS = [
    TABLE,
    f"[Scan.BF16]\n{LOOSE}\nSTRICT.RMS=6e-1\nSTRICT.'max' = 4\nSTRICT.bias = 0",
    f"[scan.torch.bfloat16]\n{LOOSE}\n[scan.torch.bfloat16.strict]\nrms = +0.6\nmax = 1_0\nbias = 0.1 # rms = 3\n",
    f"[scan.bfloat16]\n{STRICT}\n{LOOSE}\n[scan.bf16.LSE]\nstrict = {{ bias = 0.2 }}\n",
    f"[scan.bfloat16]\n{STRICT}\n{LOOSE}\n[scan.bfloat16.lse]\nloose = {{ atol = 0.01 }}\n",
    f"[scan.bfloat16]\n{STRICT}\n{LOOSE}\nlse.strict.max = 8\n",
    f"[scan.bfloat16]\n{STRICT}\n{LOOSE}\n[scan.bfloat16.lse.strict]\n  max = 8  # wide\n",
    f"scan = {{ bfloat16 = {{ {STRICT}, {LOOSE}, lse.strict.rms = 2 }} }}\n",
    f"[scan.bf16]\n{STRICT}\n{LOOSE}\n[scan.fp16]\n{STRICT}\r\n{LOOSE}\n[scan.bf16.'d k']\nstrict.rms = 1\n",
]


def flattened(text):
    return {
        calibration.LimitKey(kernel, dtype, output, metric): value
        for kernel, rows in tolerances.parse(text).items()
        for dtype, row in rows.items()
        for output, limits in {"": row.limits, **row.overrides}.items()
        for metric, value in limits.items()
    }


def record(*measures, impl="triton", outcome="passed", device="H100"):
    return Record(
        "tests/test_scan.py::t", "scan", "strict", impl, "bfloat16", "", device, outcome, measures=[*measures]
    )


def peak(value, output="out"):
    return Measure(output, "max", value, 4.0)


@pytest.fixture
def calibrate(tmp_path, monkeypatch, capsys):
    """Takes a list of records for each saved run, and options. Gives the status, the output and the bfloat16 row."""
    monkeypatch.chdir(tmp_path)
    path = tmp_path / tolerances.FILE_NAME
    path.write_text(TABLE)

    def run(*words):
        for number, records in enumerate(words):
            if isinstance(records, list):
                Run({}, records).save(tmp_path / f"{number}.json")
        status = cli.main(["calibrate", *(w if isinstance(w, str) else f"{n}.json" for n, w in enumerate(words))])
        return status, "".join(capsys.readouterr()), tolerances.load(path)["scan"]["bfloat16"]

    run.path = path
    return run


def test_nothing_is_written_unless_asked(calibrate):
    status, text, _ = calibrate([record(peak(1.0))])
    assert status == 0
    assert "max out 1 4 4.00× 1.5" in " ".join(text.split())
    assert "[scan.float16] was not measured" in text
    assert calibrate.path.read_text() == TABLE


def test_the_worst_of_several_runs_sets_the_limit(calibrate):
    _, text, row = calibrate([record(peak(1.0), device="CPU")], [record(peak(2.0), impl="fa2")], "--write")
    assert row.limits["max"] == 3.0
    assert "No GPU was measured" not in text
    assert "No GPU was measured" in calibrate([record(peak(1.0), device="CPU")])[1]


def test_an_output_with_small_errors_is_not_held_to_them(calibrate):
    runs = [record(peak(2.0), peak(1.6, "dq"), peak(0.2, "lse"))]
    assert calibrate(runs, "--write")[2].overrides == {}
    assert "holds these values already" in calibrate(runs, "--write")[1]
    calibrate.path.write_text(f"{TABLE}[scan.bfloat16.lse]\nstrict = {{ max = 0.25 }}\n")
    assert calibrate(runs, "--write")[2].overrides == {"lse": {"max": 3.0}}


def test_results_without_any_error_leave_the_limit_as_it_is(calibrate):
    status, _, row = calibrate([record(peak(0.0))], "--write")
    assert (status, row.limits["max"]) == (0, 4.0)


def test_float32_gets_room_for_another_order_of_summation(calibrate):
    calibrate.path.write_text(TABLE.replace("scan.float16", "scan.float32"))
    calibrate([dataclasses.replace(record(peak(0.5)), dtype="float32")], "--write")
    assert tolerances.load(calibrate.path)["scan"]["float32"].limits["max"] == 1.5


def test_a_proposal_from_listed_cases_alone_says_so(calibrate):
    assert "No drawn case was measured" in calibrate([record(peak(1.0))])[1]
    assert "No drawn case" not in calibrate([dataclasses.replace(record(peak(1.0)), check="search")])[1]


def test_the_noise_of_a_small_tensor_does_not_widen_the_limit(calibrate):
    large, small = Measure("out", "rms", 0.4, 0.6, slack=0.01), Measure("out", "rms", 0.9, 0.6, slack=1.0)
    assert calibrate([record(large), record(small)], "--write")[2].limits["rms"] == 0.52


def test_small_tensors_alone_give_a_limit_that_would_hold_without_slack(calibrate):
    assert calibrate([record(Measure("out", "rms", 0.4, 0.6, slack=0.5))], "--write")[2].limits["rms"] == 0.52


def test_a_looser_limit_is_pointed_out(calibrate):
    assert "LOOSENS 1" in calibrate([record(peak(3.0))])[1]
    assert "LOOSE" not in calibrate([record(peak(2.0))])[1]


def test_an_implementation_that_failed_is_left_out_and_blocks_writing(calibrate):
    wrong = [record(peak(3.9), impl="bad"), record(peak(5.0), impl="bad", outcome="failed")]
    status, text, _ = calibrate([record(peak(1.0)), *wrong], "--write")
    assert status == 1
    assert "LEFT OUT of [scan.bfloat16]: bad" in text
    assert "max out 1 4 4.00× 1.5" in " ".join(text.split())
    assert calibrate.path.read_text() == TABLE


def test_trust_counts_near_misses_but_never_gross_errors(calibrate):
    failures = [record(peak(value), outcome="failed") for value in (5.0, 900.0)]
    status, text, row = calibrate(failures, "--trust=triton", "--write")
    assert (status, row.limits["max"]) == (0, 7.5)
    assert "Counted on trust" in text
    assert "Not counted" in text


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["missing.json"], "can't read missing.json"),
        (["tolerances.toml"], "not a whole run"),
        ([[record()]], "no error was measured"),
        ([[record(peak(1.0))], "--kernel=scam"], "the nearest is 'scan'"),
        ([[record(peak(1.0))], "--trust=tritn"], "the nearest is 'triton'"),
        ([[record(peak(1.0))], "--seeds=3"], "--seeds is for measuring"),
        ([[record(peak(1.0))], "--dtype=float32"], "--dtype float32: there is no such row"),
        ([[record(peak(1.0))], "--dtype=fp16"], "no error was measured"),
        ([[record(peak(5.0), outcome="failed")]], "nothing was counted"),
        ([[record(Measure("out", "loose", 0.5, 1.0))]], "nothing was counted"),
        (["--save-run=tolerances.toml"], "exists, and is not a saved run"),
    ],
)
def test_bad_input_is_refused_with_its_cause(calibrate, words, complaint):
    status, text, _ = calibrate(*words, "--write")
    assert status == 2
    assert complaint in text


def test_a_dtype_limits_what_is_reported_and_written(calibrate):
    other = dataclasses.replace(record(peak(2.0)), dtype="float16")
    status, text, row = calibrate([record(peak(1.0)), other], "--dtype=BF16", "--write")
    assert (status, row.limits["max"]) == (0, 1.5)
    assert "scan.float16" not in text
    assert tolerances.load(calibrate.path)["scan"]["float16"].limits["max"] == 4


def test_an_interrupted_run_counts_but_sets_no_limit_alone(calibrate, tmp_path):
    Run({}, [record(peak(2.0))], exit_status=2).save(tmp_path / "cut.json")
    status, text, row = calibrate("cut.json", "--write")
    assert (status, row.limits["max"]) == (2, 4.0)
    assert "cut short is all that measured [scan.bfloat16]" in text
    assert calibrate("cut.json", [record(peak(1.0))], "--write")[2].limits["max"] == 3.0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_an_interrupt_saves_what_has_been_measured(tmp_path, number):
    stalls = """
        import pathlib, time, pytest
        @pytest.mark.own_code
        def test_strict_stall(trial):
            pathlib.Path("stalled").touch()
            time.sleep(5)
    """
    _tiny_suite.make(tmp_path, {"tests/test_halve_last.py": stalls, "mine.py": "def halve(x):\n    return x / 2\n"})
    options = ["--kernel=halve", "--seeds=1", "-k", "test_strict", "--device=cpu", "--save-run=run.json"]
    options += ["--impl=mine.py:halve"] * (number == signal.SIGINT)
    command = ["env", "--default-signal=INT", sys.executable, "-m", "kernelgate", "calibrate", *options]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        assert eventually((tmp_path / "stalled").exists, 120)
        process.send_signal(number)
    run = Run.load(tmp_path / "run.json")
    assert (process.returncode, run.exit_status) == (130, 2)
    measured = collections.Counter(each.impl for each in run.records if each.measures)
    assert measured == {"triton": 8} | ({"mine.py:halve": 8} if number == signal.SIGINT else {})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("mark", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"\xff\xfe", "utf-16-le")])
def test_writing_keeps_comments_line_ends_and_byte_order_mark(calibrate, mark, encoding, newline):
    calibrate.path.write_bytes(mark + TABLE.replace("\n", newline).encode(encoding))
    calibrate([record(peak(2.0), peak(0.2, "lse"))], "--write")
    wanted = TABLE.replace("max = 4.0", "max = 3.0", 1)
    assert calibrate.path.read_bytes() == mark + wanted.replace("\n", newline).encode(encoding)


@pytest.mark.parametrize("text", SPELLINGS)
def test_only_the_numbers_change_in_any_spelling(text):
    values = {key: 0.875 for key in flattened(text) if key.metric in calibration.MARGINS}
    written = edited(text, values)
    assert flattened(written) == flattened(text) | values
    assert re.fullmatch(re.escape(written).replace(r"0\.875", r"[-+\w.]+"), text)


def test_a_big_endian_table_is_rewritten_too(calibrate):
    calibrate.path.write_bytes(codecs.BOM_UTF16_BE + TABLE.encode("utf-16-be"))
    calibrate([record(peak(2.0))], "--write")
    assert calibrate.path.read_text("utf-16") == TABLE.replace("max = 4.0", "max = 3.0", 1)


errors = st.just(0.0) | st.floats(1e-9, 4)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(SPELLINGS),
    st.dictionaries(st.tuples(st.sampled_from(["out", "lse", "d k"]), st.sampled_from(["rms", "max"])), errors),
)
def test_every_written_limit_has_its_margin(text, worst):
    evidence = calibration.gather([record(*(Measure(*name, value, 4.0) for name, value in worst.items()))])
    rows = tolerances.parse(text)
    proposal = calibration.propose(calibration.worst_errors(evidence, rows), rows)
    written = edited(text, proposal)
    row = tolerances.parse(written)["scan"]["bfloat16"]
    for (output, metric), value in worst.items():
        assert 0.999 * calibration.MARGINS[metric] * value <= row.for_output(output)[metric]
    assert flattened(written) == flattened(text) | proposal
    assert written.count("#") == text.count("#")
