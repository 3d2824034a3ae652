"""The folder of `--output`, in which only files that an earlier gate wrote are ever replaced."""

import os
import re
import tempfile
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import checking, reports, selftest
from kernelgate.records import FORMAT

RUN_FILES = [f"{side}.{kind}" for side in ("base", "head", "crossed") for kind in ("log", "json")]
SELF_TEST = "self-test.json"

_HEAD_BYTES = 4096
_MARKS = {
    "gate.md": rf"<!-- {reports.FORMAT} \d+ -->",
    "gate.json": rf'\s*{{\s*"format":\s*"{reports.FORMAT}"',
    "gate.xml": r'(?s)<\?xml.*<testsuite name="kernelgate gate"',
    SELF_TEST: rf'\s*{{\s*"format":\s*"{selftest.FORMAT}"',
}


def prepare(folder: Path, names: list[str]) -> None:
    """Refuses a folder that can't be written, or in which one of the names is taken."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        taken = [name for name in names if os.path.lexists(folder / name) and not _is_ours(folder / name)]
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SetupError(f"--output {folder}: {cause}") from None
    if taken:
        raise SetupError(f"--output {folder} holds {' and '.join(taken)}, which no gate wrote; name another folder")


def _starts_with(path: Path, pattern: str) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return bool(re.match(pattern.encode(), file.read(_HEAD_BYTES)))


def _is_ours(path: Path) -> bool:
    """A saved run is the gate's if its log is beside it. The first release's logs have no heading."""
    if path.name in _MARKS:
        return _starts_with(path, _MARKS[path.name])
    log = path.with_suffix(".log")
    unmarked = _is_ours(path.with_name("gate.json")) and _starts_with(log, r"=+ test session starts|bringing up nodes")
    if not unmarked and not _starts_with(log, re.escape(checking.LOG_HEADING)):
        return False
    return path == log or _starts_with(path, rf'{{"format": "{FORMAT}"')
