"""Runs pytest in a child process, and reads the run that it saved."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate.isolation.processes import Process
from kernelgate.records import Run

_UNATTENDED = Path(__file__).with_name("unattended.py")
_TAIL_LINES = 40


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path | None = None
    log: Path | None = None
    """The output is added to this file, or else goes to our standard error."""
    plugins: Sequence[Path] = ()
    """Files that stand alone, and so load whichever kernelgate the child imports."""


@dataclass(frozen=True)
class Finished:
    status: int
    run: Run | None
    tail: str
    """The end of what it added to the log."""


def option(name: str, value: object) -> str:
    """One of kernelgate's options for pytest, in a spelling that no option of the repository's own can take."""
    return f"--kernelgate-{name}={value}"


def run_together(requests: Sequence[Request], scratch: Path) -> list[Finished]:
    """No process is left when this returns or raises. `scratch` holds what they need meanwhile."""
    with contextlib.ExitStack() as stack:
        folders = [Path(tempfile.mkdtemp(prefix="pytest-", dir=scratch)) for _ in requests]
        starts = [request.log.stat().st_size if request.log and request.log.exists() else 0 for request in requests]
        processes = [stack.enter_context(contextlib.closing(each)) for each in map(_start, requests, folders)]
        statuses = [process.wait() for process in processes]
    return list(map(_read, requests, folders, starts, statuses))


def _start(request: Request, folder: Path) -> Process:
    command = [*request.command, option("save-run", folder / "run.json")]
    for plugin in (_UNATTENDED, *request.plugins):
        command += ["-p", Path(shutil.copy(plugin, folder / f"kernelgate_{plugin.name}")).stem]
    search = os.pathsep.join(filter(None, [request.environment.get("PYTHONPATH"), str(folder)]))
    with request.log.open("ab") if request.log else contextlib.nullcontext(sys.__stderr__) as output:
        return Process(command, {**request.environment, "PYTHONPATH": search}, request.folder, output)


def _read(request: Request, folder: Path, start: int, status: int) -> Finished:
    saved = folder / "run.json"
    output = request.log.read_bytes()[start:].decode(errors="replace") if request.log else ""
    tail = "\n".join(output.strip().splitlines()[-_TAIL_LINES:])
    return Finished(status, Run.load(saved) if saved.exists() else None, tail)
