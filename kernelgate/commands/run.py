"""Run the bundled suite from any folder. Every option goes to pytest."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from kernelgate.suite import bundled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("passed_on", nargs="*", metavar="PYTEST_OPTION")


def main(options: argparse.Namespace) -> NoReturn:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kernelgate", "pytest")
    ours = [f"--config-file={bundled.SETTINGS}", f"--rootdir={bundled.ROOT}", f"--override-ini=cache_dir={cache}"]
    environment = {**os.environ, "KERNELGATE_COMMAND": _own_command(), "PYTHONDONTWRITEBYTECODE": "1"}
    # With -P, no file in the current folder can stand in for a module that the suite imports.
    os.execve(sys.executable, [sys.executable, "-P", "-m", "pytest", *ours, *options.passed_on], environment)


def _own_command() -> str:
    """The shortest spelling that reaches this installation."""
    script = Path(os.path.abspath(sys.argv[0]))
    if script.name != "kernelgate":
        return shlex.join([sys.executable, "-m", "kernelgate", "run"])
    on_path = shutil.which(script.name)
    return shlex.join([script.name if on_path and script.samefile(on_path) else str(script), "run"])
