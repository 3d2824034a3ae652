"""Compiling ahead makes a test's calls, and leaves all judging to the test."""

import time

from kernelgate.checks import warming
from kernelgate.checks.searching import Target
from kernelgate.plugin.warming import start
from kernelgate.suite import Location

from . import _tiny_suite


def test_the_calls_are_made_and_a_wrong_result_stops_nothing(tmp_path):
    noted = tmp_path / "calls"
    kernel = f"def halve(x):\n    print(len(x), file=open({str(noted)!r}, 'a'), flush=True)\n    return x\n"
    _tiny_suite.make(tmp_path, {"kernels/halve.py": kernel, "calls": ""})
    target = Target(Location(tmp_path, tmp_path / "tolerances.toml"), "halve", "triton", "bfloat16", "cpu")
    sidecar = start([warming.Job(target, "strict", case, True, 0) for case in ("R900", "R70")], timeout=120)
    deadline = time.monotonic() + 120
    while "70" not in noted.read_text() and time.monotonic() < deadline:
        time.sleep(0.1)
    sidecar.close()
    assert noted.read_text().split() == ["900", "70"]
