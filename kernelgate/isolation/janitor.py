"""Ends the processes that another has started, and removes its folders. As a script, it does so once that one is gone.

It imports only the standard library, and so starts in milliseconds.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from collections.abc import Iterator

MARKS = "KERNELGATE_PROCESSES"
"""Each child gets one more word in this variable, and hands it down, also to what leaves its process group."""

_PATIENCE_SECONDS, _PAUSE_SECONDS = 5, 0.01


def kill(mark: str, session: int | None = None) -> None:
    """Kills every process that bears the mark, and all in their sessions. Each marked child leads a new session."""
    sessions = {session} if session else set()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        running = dict(_running())
        sessions |= {its_session for pid, its_session in running.items() if _bears(pid, mark)}
        # /proc gives 0 for a session that it cannot name: that of a dying process, and often that of the system's own.
        sessions -= {0, os.getsid(0)}
        if not (found := [pid for pid, its_session in running.items() if its_session in sessions]):
            return
        for pid in found:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(_PAUSE_SECONDS)


def _running() -> Iterator[tuple[int, int]]:
    """Each process with its session."""
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError), open(f"/proc/{name}/stat", "rb") as file:
            state, _, _, session, *_ = file.read().rpartition(b")")[2].split()
            if state != b"Z":
                yield int(name), int(session)


def _bears(pid: int, mark: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        entries = file.read().split(b"\0")
        return any(entry.startswith(f"{MARKS}=".encode()) and mark.encode() in entry for entry in entries)
    return False


def _clean_up_after(mark: str) -> None:
    """The standard input names the folders, and ends when the parent does, in whatever way."""
    folders = sys.stdin.buffer.read().split(b"\0")[:-1]
    kill(mark)
    for folder in folders:
        shutil.rmtree(os.fsdecode(folder), ignore_errors=True)


if __name__ == "__main__":
    _clean_up_after(sys.argv[1])
