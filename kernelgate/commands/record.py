"""Record the attention calls of a program, for `pytest --cases`.

Example: kernelgate record -o calls.safetensors -- python script.py

It exits with the program's status. If that is 0 but no whole recording could be saved, it exits with 2.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.isolation import processes
from kernelgate.recording.naming import named_function
from kernelgate.recording.session import Session
from kernelgate.report import text

_INCOMPLETE = 2
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# A signal to our whole process group has reached the program too, which gets this long to end by itself.
_GRACE_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the recording; it replaces only a recording")
    add("--values", action="store_true", help="keep a sample of the tensors' values too, of at most 64 MiB")
    form = "FILE.py:FUNCTION@FORM"
    add("--function", action="append", default=[], metavar=form, help="record this too; FORM is a dialect or a kernel")
    add("program", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="the program, with its arguments")


def main(options: argparse.Namespace) -> int:
    if not (command := options.program[options.program[:1] == ["--"] :]):
        raise SetupError("name the program after --, as in: kernelgate record -o FILE -- python script.py")
    named, program = list(map(named_function, options.function)), _Program()
    with contextlib.ExitStack() as stack:
        try:
            session = Session(options.output, stack.enter_context(processes.scratch()), options.values, named)
        except OSError as error:
            raise SetupError(f"can't write to the temporary folder: {error.strerror}") from None
        # These stay while the file is saved, so that a second Ctrl-C doesn't lose it.
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(signal.signal, number, signal.signal(number, program.pass_on))
        status = program.run(command, os.environ | session.variables)
        try:
            whole = session.finish(crashed=status != 0 and not program.stopped)
        except SetupError as error:
            print(text.plain(f"kernelgate record: {error}"), file=sys.stderr)
            whole = False
    return status or (0 if whole else _INCOMPLETE)


class _Program:
    """The recorded program, which has our terminal and our process group, as if the user had started it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self.stopped = False
        """Whether the user has told it to end."""

    def run(self, command: list[str], environment: dict[str, str]) -> int:
        """Runs the `command` in this `environment`, and returns its exit status as a shell gives it."""
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            raise SetupError(f"can't run {command[0]}: {error.strerror}") from None
        status = self._process.wait()
        return status if status >= 0 else 128 - status

    def pass_on(self, number: int, _: object) -> None:
        """Handles a signal to us. A terminal sends Ctrl-C to the program itself."""
        self.stopped = True
        if self._process and not (number == signal.SIGINT and _in_foreground()):
            timer = threading.Timer(_GRACE_SECONDS, self._process.send_signal, [number])
            timer.daemon = True
            timer.start()


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
