"""The `kernelgate` command. Each subcommand is a module of `kernelgate.commands`, with `add_arguments` and `main`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from kernelgate import commands
from kernelgate.errors import SetupError

CANNOT_PROCEED = 2


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kernelgate", description="Correctness and speed checks for GPU kernels.")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(found.name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    options = parser.parse_args(argv)
    try:
        return int(options.main(options))
    except SetupError as error:
        print(f"kernelgate {options.command}: {error}", file=sys.stderr)
        return CANNOT_PROCEED
    except KeyboardInterrupt:
        return 130
