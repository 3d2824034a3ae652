"""Makes Triton's interpreter compute as a GPU does, and shows `memcheck` every launch and access.

This is the only package that touches its private names, and `interpreter_selftest` refuses a Triton on which the result
is wrong.
"""

import functools

import triton

from kernelgate.errors import SetupError
from kernelgate.interpreter import accesses, arithmetic, launching, scalars, shortcuts
from kernelgate.interpreter.launching import last_programs

__all__ = ["install", "last_programs"]


@functools.cache
def install() -> None:
    from kernelgate import interpreter_selftest

    try:
        arithmetic.mend()
        scalars.mend()
        accesses.watch()
        launching.take_over()
        shortcuts.take()
        problems = interpreter_selftest.problems()
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
    if problems:
        raise SetupError(
            f"the interpreter of Triton {triton.__version__} fails kernelgate's self-test, so CPU results would "
            f"mean nothing: {'; '.join(problems)}. Use a GPU, or a Triton that the README lists"
        )
