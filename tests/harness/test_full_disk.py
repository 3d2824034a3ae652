"""No command damages a user's file when the disk fills. A limit on the size of files stands in for that."""

import contextlib
import resource
import signal

import pytest

from kernelgate import cli
from kernelgate.errors import SetupError
from kernelgate.records import Measure, Run

from ._saved_runs import record, save, timed
from ._tiny_suite import ROW

ROOM = 2**14


@contextlib.contextmanager
def full_disk():
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (ROOM, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("init other", "tolerances.toml"),
        ("calibrate run.json --write", "tolerances.toml"),
        ("report run.json --benchmarks page.md", "page.md"),
        ("report run.json -o page.html", "page.html"),
    ],
)
def test_a_command_names_the_file_and_leaves_everything_as_it_was(tmp_path, monkeypatch, capsys, command, file):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tolerances.toml").write_text(f"[norm.bfloat16]\n{ROW}#".ljust(ROOM - 1, "#") + "\n")
    (tmp_path / "page.md").write_text("<!-- benchmarks:begin -->\n<!-- benchmarks:end -->\n".ljust(ROOM, "."))
    (tmp_path / "page.html").write_text("kernelgate-report 1")
    measured = record(measures=[Measure("out", "max", 0.1, 4)])
    save(tmp_path / "run.json", measured, timed("triton", 1), not_covered=["." * ROOM])
    before = contents(tmp_path)
    with full_disk():
        status = cli.main(command.split())
    assert (status, contents(tmp_path)) == (2, before)
    assert f"{file}: File too large" in capsys.readouterr().err


def test_a_saved_run_outlives_a_failure_to_replace_it(tmp_path):
    save(tmp_path / "run.json", record())
    before = contents(tmp_path)
    with full_disk(), pytest.raises(SetupError, match="File too large"):
        Run({}, [record(message="." * ROOM)]).save(tmp_path / "run.json")
    assert contents(tmp_path) == before
