"""Where torch came without bytecode and none may be written, a run's processes share theirs in a scratch folder.

Many container images are like that, and each process would spend seconds on compiling the same imports.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator

import pytest

from kernelgate.isolation import processes


@functools.cache
def _folder() -> str | None:
    """None if it isn't needed: Python would then look nowhere else, and overlook the bytecode that there is."""
    torch = importlib.util.find_spec("torch")
    if not sys.dont_write_bytecode or sys.pycache_prefix or not torch or os.path.exists(torch.cached or ""):
        return None
    lifetime = contextlib.ExitStack()
    atexit.register(lifetime.close)
    return str(lifetime.enter_context(processes.scratch("kernelgate-bytecode-")))


@contextlib.contextmanager
def shared(ahead: str = "") -> Iterator[None]:
    """For what this process imports meanwhile, and for the processes that it starts.

    A spare process imports the module `ahead`, which they would otherwise all compile at once.
    """
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as spare:
        if folder := _folder():
            patch.setattr(sys, "pycache_prefix", folder)
            patch.setattr(sys, "dont_write_bytecode", False)
            patch.setenv("PYTHONPYCACHEPREFIX", folder)
            patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
            if ahead:
                command = [sys.executable, "-P", "-c", f"import {ahead}"]
                log = spare.enter_context(open(os.devnull, "wb"))
                spare.callback(processes.Process(command, os.environ, output=log).close)
        yield
