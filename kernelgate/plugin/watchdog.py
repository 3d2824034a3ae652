"""Ends a process that hangs, or whose parent has gone."""

import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Self

import pytest

from kernelgate.plugin import frames
from kernelgate.plugin.settings import Settings
from kernelgate.report import text

_GRACE_SECONDS = 10
_STACK_DEPTH = 8
_PR_SET_PDEATHSIG = 1
_STDERR = pytest.StashKey[int]()
_TIMER = pytest.StashKey["_Timer"]()
# Tests may freeze `time.monotonic`.
_now = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)


def keep_stderr(config: pytest.Config) -> None:
    """Call it while pytest isn't capturing."""
    config.stash[_STDERR] = descriptor = os.dup(2)
    config.add_cleanup(lambda: os.close(descriptor))


def say(config: pytest.Config, message: str) -> None:
    """At once, on the terminal, from whichever process."""
    with contextlib.suppress(OSError):
        os.write(config.stash[_STDERR], f"\n{text.plain(message)}\n".encode())


class _Timer(threading.Thread):
    """One thread for all of a run's watchdogs, since starting one for each takes seconds in all.

    They all wait equally long, so none that is added while it sleeps is due before it wakes.
    """

    def __init__(self, seconds: float) -> None:
        super().__init__(name="kernelgate watchdog", daemon=True)
        self.seconds, self.stopped = seconds, threading.Event()
        self.deadlines: dict[Callable[[], None], float] = {}

    @classmethod
    def of(cls, config: pytest.Config) -> "_Timer":
        # A forked child inherits the object, but not the thread.
        if _TIMER not in config.stash or not config.stash[_TIMER].is_alive():
            timer = config.stash[_TIMER] = cls(min(Settings.of(config).hang_timeout, 10**8))
            config.add_cleanup(timer.stopped.set)
            timer.start()
        return config.stash[_TIMER]

    def run(self) -> None:
        while not self.stopped.wait(min([_now() + self.seconds, *self.deadlines.copy().values()]) - _now()):
            for call, deadline in self.deadlines.copy().items():
                if deadline <= _now() and self.deadlines.pop(call, None) is not None:
                    call()


class Watchdog:
    """Calls `give_up` with a message and the user's frames, from another thread, unless it is stopped in time."""

    def __init__(self, config: pytest.Config, give_up: Callable[[str], object]) -> None:
        self._timer, self._give_up = _Timer.of(config), give_up
        self._stderr, self._thread = config.stash[_STDERR], threading.get_ident()

    def __enter__(self) -> Self:
        self._timer.deadlines[self._time_out] = _now() + self._timer.seconds
        # Native code that holds the interpreter's lock keeps the timer from running, but not this.
        faulthandler.dump_traceback_later(self._timer.seconds + _GRACE_SECONDS, exit=True, file=self._stderr)
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.deadlines.pop(self._time_out, None)
        faulthandler.cancel_dump_traceback_later()

    def _time_out(self) -> None:
        stack = traceback.format_stack(sys._current_frames()[self._thread])
        shown = [frame for frame in map(frames.trimmed, stack) if frame] or [frame.rstrip() for frame in stack]
        where = "\n".join(shown[-_STACK_DEPTH:])
        self._give_up(f"hang: no result after {self._timer.seconds} s (see --hang-timeout). It was at:\n{where}")


WATCHDOG = pytest.StashKey[Watchdog]()
"""Of a test, while it is being set up, called or torn down."""


@contextlib.contextmanager
def paused(item: pytest.Item) -> Iterator[None]:
    """For waiting that is no hang. The test then has its whole time again."""
    if WATCHDOG not in item.stash:
        yield
        return
    item.stash[WATCHDOG].__exit__()
    try:
        yield
    finally:
        item.stash[WATCHDOG].__enter__()


def die_with_parent() -> None:
    """The kernel sends the signal, so it ends even a process that is stuck in native code."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
