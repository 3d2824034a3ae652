"""Makes Triton's interpreter compute as a GPU does, and shows `memcheck` every launch and access.

This is the only package that touches its private names, and `selftest` refuses a Triton on which the result is
wrong. Importing it doesn't import Triton, which has to wait for the choice of a device.
"""

import contextlib
import functools

from kernelgate.errors import SetupError


def last_programs(count: int) -> contextlib.AbstractContextManager[None]:
    """Makes each launch run only its last `count` programs along the first axis."""
    from kernelgate.interpreter import launching

    return launching.last_programs(count)


@functools.cache
def install() -> None:
    """Patches the interpreter for this process, and raises SetupError if it then fails the self-test."""
    import triton

    from kernelgate.interpreter import accesses, arithmetic, launching, scalars, selftest, shortcuts

    try:
        arithmetic.patch()
        scalars.patch()
        accesses.watch()
        launching.take_over()
        shortcuts.install()
        problems = selftest.problems()
    except Exception as error:
        problems = [f"{type(error).__name__}: {error}"]
    if problems:
        raise SetupError(
            f"the interpreter of Triton {triton.__version__} fails kernelgate's self-test, so CPU results would "
            f"mean nothing: {'; '.join(problems)}. Use a GPU, or a Triton that the README lists"
        )
