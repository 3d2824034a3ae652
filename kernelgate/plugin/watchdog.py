"""Ends a process that hangs, or whose parent has gone."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Self

import pytest

from kernelgate.plugin import frames
from kernelgate.plugin.settings import Settings
from kernelgate.report import text

_GRACE_SECONDS, _NEVER = 10, 10**8
_STACK_DEPTH = 8
_PR_SET_PDEATHSIG = 1
_STDERR = pytest.StashKey[int]()


def keep_stderr(config: pytest.Config) -> None:
    """Saves the real standard error for `say`. Call it while pytest isn't capturing output."""
    config.stash[_STDERR] = descriptor = os.dup(2)
    config.add_cleanup(lambda: os.close(descriptor))


def say(config: pytest.Config, message: str) -> None:
    """Prints `message` on the terminal at once, even from a worker."""
    with contextlib.suppress(OSError):
        os.write(config.stash[_STDERR], f"\n{text.plain(message)}\n".encode())


def debugging(config: pytest.Config) -> bool:
    """Whether the run may stop in a debugger, and so has no time limits."""
    return config.option.usepdb or config.option.trace


class Watchdog:
    """Calls `give_up` from another thread, with a message and the user's frames, if its block outlasts the timeout."""

    def __init__(self, config: pytest.Config, give_up: Callable[[str], object]) -> None:
        self._seconds = _NEVER if debugging(config) else min(Settings.of(config).hang_timeout, _NEVER)
        self._give_up = give_up
        self._stderr, self._thread = config.stash[_STDERR], threading.get_ident()

    def __enter__(self) -> Self:
        self._timer = threading.Timer(self._seconds, self._time_out)
        self._timer.daemon = True
        self._timer.start()
        # Native code that holds the interpreter's lock keeps the timer from running, but not this.
        faulthandler.dump_traceback_later(self._seconds + _GRACE_SECONDS, exit=True, file=self._stderr)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        faulthandler.cancel_dump_traceback_later()

    def _time_out(self) -> None:
        stack = traceback.format_stack(sys._current_frames()[self._thread])
        shown = [frame for frame in map(frames.trimmed, stack) if frame] or [frame.rstrip() for frame in stack]
        where = "\n".join(shown[-_STACK_DEPTH:])
        self._give_up(f"hang: no result after {self._seconds} s (see --hang-timeout). It was at:\n{where}")


WATCHDOG = pytest.StashKey[Watchdog]()
"""A test's watchdog, while it is being set up, called or torn down."""


@contextlib.contextmanager
def paused(item: pytest.Item) -> Iterator[None]:
    """Stops the hang timer of `item` while it waits for something else. Afterwards it has its whole time again."""
    if WATCHDOG not in item.stash:
        yield
        return
    item.stash[WATCHDOG].__exit__()
    try:
        yield
    finally:
        item.stash[WATCHDOG].__enter__()


def die_with_parent() -> None:
    """Asks Linux to kill this process when its parent ends, which works even if it is stuck in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
