"""Imports torch and collects the tests with the garbage collector paused, which saves a quarter of that time."""

import contextlib
import gc
import sys
from collections.abc import Generator, Iterator

import pytest

from kernelgate.plugin import bytecode


@contextlib.contextmanager
def _making_what_lasts() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Modules and tests live to the end, so later collections needn't look at them either.
        gc.freeze()
        gc.enable()


if "torch" not in sys.modules:
    with _making_what_lasts(), bytecode.shared():
        import torch  # noqa: F401


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    with _making_what_lasts():
        result = yield
        # A module may have left large tensors in a cycle.
        gc.collect()
    return result
