import gc

import pytest
from hypothesis import settings

from kernelgate.plugin.context import CONTEXT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def context(request):
    """This repository's suite, on the device of the run."""
    return request.config.stash[CONTEXT]


@pytest.fixture
def interpreter_only(context):
    if context.on_gpu:
        pytest.skip("this run doesn't use the interpreter")


@pytest.fixture
def no_collector():
    """A GPU's memory doesn't start Python's collector, so a tensor in a reference cycle may stay for long."""
    gc.disable()
    yield
    gc.enable()
