"""Runs pytest in child processes, and reads the runs that they saved."""

import contextlib
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelgate.isolation.processes import Process
from kernelgate.records import Run

INTERRUPTED = 130
_TAIL_LINES, _POLL_SECONDS, _SAVING_SECONDS = 40, 0.2, 60


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    folder: Path | None = None
    log: Path | None = None
    """The output is added to this file, or else goes to our standard error."""
    hang: Callable[[], str] = str
    """Is asked while the child runs. Any words that it returns end the child, and stand in `Finished.hang`."""


@dataclass(frozen=True)
class Finished:
    status: int
    run: Run | None
    tail: str
    """The end of what it added to the log."""
    hang: str


def option(name: str, value: object) -> str:
    """Our pytest option `name` with a `value`, in a spelling that no option of the repository's own can take."""
    return f"--kernelgate-{name}={value}"


def run_together(requests: Sequence[Request], scratch: Path, save_on_interrupt: bool = False) -> list[Finished]:
    """Runs the `requests` at once, with their files in `scratch`. No process is left when this returns or raises.

    With `save_on_interrupt`, a first Ctrl-C lets each child save what it has, and its status is then `INTERRUPTED`.
    """
    saved = [Path(tempfile.mkdtemp(prefix="pytest-", dir=scratch), "run.json") for _ in requests]
    starts = [request.log.stat().st_size if request.log and request.log.exists() else 0 for request in requests]
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(contextlib.closing(each)) for each in map(_start, requests, saved)]
        running = dict(zip(processes, requests, strict=True))
        try:
            hangs = _wait(running, math.inf)
            endings = [(process.close(), hangs[process]) for process in processes]
        except KeyboardInterrupt:
            if not save_on_interrupt:
                raise
            for process in processes:
                process.interrupt()
            _wait(running, time.monotonic() + _SAVING_SECONDS)
            endings = [(INTERRUPTED, "")] * len(processes)
    return [
        Finished(status, Run.load(path) if path.exists() else None, tail(request.log, start), hang)
        for request, path, start, (status, hang) in zip(requests, saved, starts, endings, strict=True)
    ]


def _start(request: Request, saved: Path) -> Process:
    command = [*request.command, option("save-run", saved), "-p", "kernelgate.isolation.unattended"]
    with request.log.open("ab") if request.log else contextlib.nullcontext(sys.__stderr__) as output:
        return Process(command, request.environment, request.folder, output)


def _wait(running: Mapping[Process, Request], deadline: float) -> dict[Process, str]:
    """Closes each process as soon as it ends or hangs, since another may be waiting for it. Returns the hangs."""
    hangs: dict[Process, str] = {}
    while len(hangs) < len(running) and time.monotonic() < deadline:
        for process in running.keys() - hangs.keys():
            with contextlib.suppress(subprocess.TimeoutExpired):
                if not (hang := running[process].hang()):
                    process.wait(_POLL_SECONDS)
                process.close()
                hangs[process] = hang
    return hangs


def tail(log: Path | None, start: int = 0) -> str:
    """The last lines of pytest's `log`, from the byte `start` on."""
    output = log.read_bytes()[start:].decode(errors="replace") if log else ""
    return "\n".join(output.strip().splitlines()[-_TAIL_LINES:])
