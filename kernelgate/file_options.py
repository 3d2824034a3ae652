"""Lets `pytest --tolerances FILE`, `--save-run FILE` and `--cases FILE` name a file outside the suite.

pytest looks for its settings and for conftest.py before it knows these options, and starts from any value that is an
existing path. Every pytest loads this module through an entry point, so it imports little, and acts only in a suite.
"""

import os
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from kernelgate import suite
from kernelgate.errors import SetupError

_OPTIONS = [f"{start}{name}" for start in ("--", "--kernelgate-") for name in ("tolerances", "save-run", "cases")]
_AGAIN = pytest.StashKey[list[str]]()


def joined(args: Sequence[str], here: Path) -> list[str]:
    """Rewrites `OPTION FILE` in `args` as `OPTION=FILE`, wherever the file exists relative to `here`."""
    result: list[str] = []
    for arg in args:
        if result and result[-1] in _OPTIONS and os.path.isfile(here / arg):
            result[-1] += f"={arg}"
        else:
            result.append(arg)
    return result


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    _start_again_if_misled(early_config, args)
    yield
    if settings := early_config.pluginmanager.get_plugin("kernelgate.plugin.settings"):
        settings.respell(parser, args)


def _start_again_if_misled(early_config: pytest.Config, args: list[str]) -> None:
    given, here = list(early_config.invocation_params.args), early_config.invocation_params.dir
    again = joined(given, here)
    if again == given or early_config.pluginmanager.has_plugin("kernelgate.plugin"):
        return
    try:
        suite.find_root([here, *(here / arg.partition("::")[0] for arg in again if not arg.startswith("-"))])
    except (SetupError, OSError):
        return
    # The root folder and the settings have been chosen already, so this start is abandoned for a new one.
    early_config.stash[_AGAIN] = again
    early_config.known_args_namespace.noconftest = True
    args.clear()


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> int | None:
    if _AGAIN not in config.stash:
        return None
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        capture.stop_global_capturing()
    return pytest.main(config.stash[_AGAIN], config.invocation_params.plugins)
