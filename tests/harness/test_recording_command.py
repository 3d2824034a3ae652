"""`kernelgate record` around real programs, however they end."""

import shutil
import signal
import subprocess
import sys

import pytest

from kernelgate import cli, record
from kernelgate.recording.file import Recording

from ._recorded import attend, counts, kernelgate, start
from .running import eventually
from .test_recording_file import STORED

PROGRAM = """
import os, signal, subprocess, sys, time
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

# OpenMP's threads don't survive a fork.
torch.set_num_threads(1)

def attend(keys):
    sdpa(*(torch.ones(1, 1, length, 8) for length in (1, keys, keys)))

def mine(query, key, value, causal=True):
    return query
"""


def command(folder, ending, *options):
    (folder / "program.py").write_text(PROGRAM + ending)
    return "record", "-o", "calls.safetensors", *options, "--", sys.executable, "program.py"


def keys_and_counts(path):
    return sorted((kind.length, kind.count) for kind in Recording.load(path).kinds)


FAMILY = """
if sys.argv[1:]:
    attend(3)
    os.kill(os.getpid(), signal.SIGKILL)
attend(2)
subprocess.run([sys.executable, __file__, "worker"])
if not os.fork():
    attend(2)
    os._exit(0)
os.wait()
os.chdir("/")
mine(*[torch.ones(1, 4, 1, 8)] * 3)
print("loaded:", sorted({"triton", "pytest"} & sys.modules.keys()), sys.gettrace(), sys.their_own)
sys.exit(7)
"""


def test_forked_and_killed_workers_and_a_named_function_count_and_the_status_is_the_programs(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys; sys.their_own = 'ran'")
    words = command(tmp_path, FAMILY, "--function=program.py:mine@attention", "--function=program.py:absent@sdpa")
    status, output = kernelgate(tmp_path, *words, environment={"PYTHONPATH": str(tmp_path / "site")})
    assert status == 7, output
    assert keys_and_counts(tmp_path / "calls.safetensors") == [(2, 2), (3, 1), (4, 1)]
    assert "loaded: [] None ran\n" in output
    assert "no call of absent was seen" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_server_that_is_told_to_end_leaves_its_recording(tmp_path, number):
    shutil.copy(STORED, tmp_path / "calls.safetensors")
    words = command(tmp_path, "attend(2)\nopen('ready', 'w')\ntime.sleep(300)")
    # A shell starts its background jobs with Ctrl-C ignored, which a child inherits. A handler it doesn't.
    before = signal.signal(number, signal.default_int_handler)
    try:
        process = start(tmp_path, *words, start_new_session=True)
    finally:
        signal.signal(number, before)
    with process:
        assert eventually((tmp_path / "ready").exists, 120)
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    assert keys_and_counts(tmp_path / "calls.safetensors") == [(2, 1)]


def test_a_crash_leaves_the_earlier_recording_and_saves_its_own_beside_it(tmp_path):
    path = shutil.copy(STORED, tmp_path / "calls.safetensors")

    def program():
        attend(1, 2)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), record(path):
        program()
    assert keys_and_counts(tmp_path / "calls.partial.safetensors") == [(2, 1)]
    status, output = kernelgate(tmp_path, *command(tmp_path, "attend(3)\nsys.exit(3)"))
    assert status == 3, output
    assert keys_and_counts(tmp_path / "calls.partial.safetensors") == [(3, 1)]
    assert path.read_bytes() == STORED.read_bytes()


def test_a_process_that_starts_inside_a_block_is_recorded(tmp_path):
    *_, python, script = command(tmp_path, "attend(3)")
    with record(tmp_path / "calls"):
        assert subprocess.run([python, script], cwd=tmp_path, check=False).returncode == 0
    assert counts(Recording.load(tmp_path / "calls")) == [("B1-Sq1-Sk3-H1-Hk1-D8", 1, 0)]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--", "true"], "no attention call was seen, so nothing was written"),
        ([], "name the program after --"),
        (["--", "./absent"], "can't run ./absent"),
        (["--function=absent.py:f@sdpa", "--", "true"], "there is no file absent.py"),
        (["--function=module:f", "--", "true"], "add its dialect or the kernel"),
    ],
)
def test_without_a_recording_the_status_is_2_and_the_earlier_file_stays(tmp_path, capsys, words, message):
    path = shutil.copy(STORED, tmp_path / "calls")
    assert cli.main(["record", "-o", str(path), *words]) == 2
    assert message in capsys.readouterr().err
    assert path.read_bytes() == STORED.read_bytes()


def test_a_program_with_a_torch_that_we_cant_watch_runs_on(tmp_path):
    (tmp_path / "torch.py").write_text("version = 1")
    (tmp_path / "program.py").write_text(
        "def mine(q): return q\nmine(1)\nimport torch\nprint('ran', mine(torch.version))"
    )
    words = ["record", "-o", "calls", "--function=program.py:mine@attention", "--", sys.executable, "program.py"]
    status, output = kernelgate(tmp_path, *words)
    assert (status, "ran 1\n" in output, "is no longer recorded: it needs" in output) == (2, True, True), output
