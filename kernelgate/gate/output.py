"""The folder of `--output`, in which only files that an earlier gate wrote are ever replaced."""

import os
import re
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import pytest_runs, reports, selftest
from kernelgate.records import FORMAT, probe_folder, starts_with

RUN_FILES = [f"{side}.{kind}" for side in ("base", "head", "crossed") for kind in ("json", "log")]
_MARKS = {
    "gate.md": rf"<!-- {reports.FORMAT} \d+ -->",
    "gate.json": rf'\s*{{\s*"format":\s*"{reports.FORMAT}"',
    "gate.xml": r'<\?xml.*<testsuite name="kernelgate gate"',
    selftest.FILE_NAME: rf'\s*{{\s*"format":\s*"{selftest.FORMAT}"',
}


def prepare(folder: Path, names: list[str]) -> list[Path]:
    """The paths of `names` in `folder`. Refuses a folder that can't be written, or in which one of them is taken."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        probe_folder(folder)
        taken = [name for name in names if os.path.lexists(folder / name) and not _is_ours(folder / name)]
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"--output {folder}: {cause}") from None
    if taken:
        raise SetupError(f"--output {folder} holds {' and '.join(taken)}, which no gate wrote; name another folder")
    return [folder / name for name in names]


def _is_ours(path: Path) -> bool:
    """A saved run is the gate's if its log is beside it. In a folder of release 0.1, the logs have no heading."""
    if path.is_symlink():
        return False
    if path.name in _MARKS:
        return starts_with(path, _MARKS[path.name])
    log = path.with_suffix(".log")
    unmarked = _is_ours(path.with_name("gate.json")) and starts_with(log, r"=+ test session starts|bringing up nodes")
    if not unmarked and not starts_with(log, re.escape(pytest_runs.LOG_HEADING)):
        return False
    return path == log or starts_with(path, rf'{{"format": "{FORMAT}"')
