"""A pytest plugin for a run that a program reads: whatever the user's settings say, every test is run, to the end."""

from collections.abc import Generator
from typing import Any

import pytest

_OURS = "--kernelgate-"
# By the names under which pytest and its plugins store their options.
_OVERRULED: dict[str, Any] = {
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset"), False),
    **dict.fromkeys(("usepdb", "trace", "looponfail", "testmon"), False),
    **dict.fromkeys(("maxfail", "reruns", "cov_fail_under"), 0),
    "pastebin": None,
}


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> Generator[None, None, None]:
    """Drops our options from a run of tests that don't load our plugin, since pytest would refuse them."""
    yield
    if not early_config.pluginmanager.has_plugin("kernelgate.plugin"):
        args[:] = [arg for arg in args if not arg.startswith(_OURS)]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    for options in (vars(config.option), vars(config.known_args_namespace)):
        options.update({name: value for name, value in _OVERRULED.items() if name in options})
    return (yield)
