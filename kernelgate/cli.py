"""The `kernelgate` command. Each subcommand is a module of `kernelgate.commands`, with `add_arguments` and `main`."""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from kernelgate import bug_report, commands
from kernelgate.errors import SetupError
from kernelgate.report import text

CANNOT_PROCEED = 2


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(*bug_report.lines(), sep="\n")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernelgate", description="Correctness and speed checks for GPU kernels.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version, and what a bug report needs")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        summary = (module.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(found.name, help=summary, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def _parse(words: list[str]) -> argparse.Namespace:
    if words[:1] != ["run"]:
        return _parser().parse_args(words)
    # `run` leaves the installation as it finds it, even one that holds no bytecode yet.
    sys.dont_write_bytecode = True
    options = _parser().parse_args(words[:1])
    # argparse would answer some of pytest's options itself, and drop a `--`.
    options.passed_on = words[1:]
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(list(sys.argv[1:] if argv is None else argv))
    try:
        return int(options.main(options))
    except SetupError as error:
        print(text.plain(f"kernelgate {options.command}: {error}"), file=sys.stderr)
        return CANNOT_PROCEED
    except KeyboardInterrupt:
        return 130
