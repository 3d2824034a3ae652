"""`kernelgate init`."""

import pytest

from kernelgate import cli, suite
from kernelgate.records import Run
from kernelgate.suite import tolerances

from .running import run_pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_example_passes_at_once_forward_and_backward(tmp_path):
    assert cli.main(["init", "row_softmax"]) == 0
    done = run_pytest("-n0", "--save-run=run.json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    records = [record for record in Run.load(tmp_path / "run.json").records if record.outcome == "passed"]
    assert {"strict", "loose", "configurations", "opcheck", "torch_compile", "refusal"} <= {r.check for r in records}
    assert {measure.output for record in records for measure in record.measures} == {"out", "dx"}
    assert {record.dtype for record in records} == {"bfloat16", "float16", "float32"}


def test_in_a_suite_it_adds_three_files_and_rows_even_from_a_subfolder(tmp_path, monkeypatch):
    cli.main(["init", "first"])
    before = contents(tmp_path)
    monkeypatch.chdir(tmp_path / "tests")
    assert cli.main(["init", "second"]) == 0
    after = contents(tmp_path)
    changed = {path for path in after if after[path] != before.get(path)}
    assert changed == {"kernels/second.py", "references/second.py", "tests/test_second.py", "tolerances.toml"}
    assert (
        list(tolerances.load(tmp_path / "tolerances.toml")) == list(suite.kernel_files(tmp_path)) == ["first", "second"]
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["# Très strict\r\nversion = 1\r\n", "version = 1 # no last line end"])
def test_the_table_keeps_its_bytes_encoding_and_line_ends(tmp_path, encoding, text):
    path = tmp_path / "tolerances.toml"
    path.write_bytes(text.encode(encoding))
    assert cli.main(["init", "mine"]) == 0
    assert list(tolerances.load(path)["mine"]) == ["bfloat16", "float16", "float32"]
    new = path.read_bytes().decode(encoding)
    assert new.startswith(text)
    assert new.count("\r") == (new.count("\n") if "\r" in text else 0)


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"references/mine.py": "# mine"}, "already has references/mine.py"),
        ({"tests": "a file in the folder's place"}, "can't write"),
        ({"tolerances.toml": "[oops"}, "not valid TOML"),
    ],
)
def test_nothing_is_written_if_something_is_in_the_way(tmp_path, capsys, files, complaint):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    before = contents(tmp_path)
    assert cli.main(["init", "mine"]) == 2
    assert complaint in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_a_name_that_has_rows_is_refused(capsys):
    cli.main(["init", "mine"])
    assert cli.main(["init", "mine"]) == 2
    assert "already has rows for 'mine'" in capsys.readouterr().err


def test_an_existing_project_keeps_its_settings_and_is_told_what_to_add(tmp_path, capsys):
    (tmp_path / "tests").mkdir()
    for name in ("conftest.py", "pyproject.toml", ".gitignore"):
        (tmp_path / name).write_text("# mine\n")
    before = contents(tmp_path)
    assert cli.main(["init", "mine"]) == 0
    after = contents(tmp_path)
    assert before.items() <= after.items()
    assert not {"pytest.ini", "tests/__init__.py"} & after.keys()
    assert 'Add this to it: pytest_plugins = ["kernelgate.plugin"]' in capsys.readouterr().out


@pytest.mark.parametrize(
    "name", ["", "../up", "rms-norm", "RMSNorm", "2d", "_helpers", "é", "a\n", "lambda", "version", "torch", "test_a"]
)
def test_a_name_that_cannot_work_is_refused(tmp_path, capsys, name):
    assert cli.main(["init", name]) == 2
    assert f"{name!r} can't name a kernel" in capsys.readouterr().err
    assert contents(tmp_path) == {}
