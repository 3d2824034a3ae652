"""In a copy of a tree, as the gate and the audit make: proves that the code under test came from that copy."""

import pytest

from kernelgate.errors import SetupError
from kernelgate.isolation import trees
from kernelgate.plugin.context import CONTEXT


def pytest_sessionstart(session: pytest.Session) -> None:
    if not session.config.pluginmanager.has_plugin(trees.PLUGIN):
        return
    try:
        trees.prove_imports(spec.kernel for spec in session.config.stash[CONTEXT].suite.specs.values())
    except SetupError as error:
        raise pytest.UsageError(str(error)) from None
