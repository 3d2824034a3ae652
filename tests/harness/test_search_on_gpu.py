"""The default run finds faults for which no case was written, and shrinks each to about its smallest size."""

import ast
import re
import shlex

import pytest

from . import odd_faults
from .running import run_pytest, saved_run

pytestmark = pytest.mark.gpu


def size_of(message):
    params = ast.literal_eval(re.search(r"Case\(\S+, (\{.*\})", message)[1])
    length = params.get("N") or params["Sq"] * params.get("Sk", params["Sq"])
    return params["B"] * params["H"] * length * params["D"]


@pytest.mark.parametrize(
    ("kernel", "fault", "smallest"),
    [
        ("attention", "decoding_keeps_the_wrong_strides", 4 * 1 * 8),
        ("attention", "positions_have_16_bits", 32_769 * 8),
        ("sliding_window", "a_long_window_is_switched_off", 2 * 8),
        ("sliding_window", "reads_far_outside_at_an_odd_shape", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_odd_shape_is_found_shrunk_and_repeated(tmp_path, kernel, fault, smallest):
    impl = f"--impl={odd_faults.__name__}:{fault}"
    _, run = saved_run(tmp_path, f"--kernel={kernel}", impl, "-k", "test_search and bfloat16", "-x")
    failed = next(record for record in run.records if record.outcome == "failed")
    print(failed.message)
    assert "shrunk from" in failed.message
    assert smallest is None or size_of(failed.message) <= 2 * smallest
    command = shlex.split(re.search("this case alone: pytest (.*)", failed.message)[1])
    assert run_pytest(*command).returncode == pytest.ExitCode.TESTS_FAILED
