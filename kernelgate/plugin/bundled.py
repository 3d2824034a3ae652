"""For `kernelgate run`: test paths name parts of the bundled suite, whatever the current folder holds."""

import os
from pathlib import Path

import pytest

from kernelgate.suite.bundled import ROOT


def locate(argument: str, here: Path) -> str:
    """The absolute form of a path or node id that is relative to the suite, or that leads into it from `here`."""
    path, separator, test = argument.partition("::")
    for candidate in (Path(os.path.realpath(folder / path)) for folder in (ROOT, here)):
        if os.path.exists(candidate) and candidate.is_relative_to(ROOT / "tests"):
            return f"{candidate}{separator}{test}"
    raise pytest.UsageError(
        f"{path} is not in the bundled suite, whose paths look like tests/test_NAME.py. "
        "Give your function as --impl FILE.py:FUNCTION, or run a suite of your own with pytest"
    )


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: pytest.Config) -> None:
    given = config.args if config.args_source is pytest.Config.ArgsSource.ARGS else []
    config.args = [locate(argument, config.invocation_params.dir) for argument in given or ["tests"]]
