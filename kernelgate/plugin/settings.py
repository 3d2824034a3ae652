"""The values of our options, and their spellings.

Each is registered as `--kernelgate-NAME`. The short `--NAME` is ours only if no other plugin or conftest.py wants it.
"""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import pytest

from kernelgate.plugin import Wrapper

_LONG = "--kernelgate-"
_DEST = "kernelgate_"
_ENTRY_POINT = "kernelgate.file_options"
_ABSENT = object()
_claimed: set[str] = set()
"""The short spellings that are registered as ours."""


class Settings(argparse.Namespace):
    """The values of our options, which `options` declares. In `config.option`, `seed` may be the repository's own."""

    @classmethod
    def of(cls, config: pytest.Config) -> "Settings":
        ours = {dest: value for dest, value in vars(config.option).items() if dest.startswith(_DEST)}
        return cls(**{dest.removeprefix(_DEST): value for dest, value in ours.items()})


def add_option(parser: pytest.Parser, plugins: pytest.PytestPluginManager, name: str, **attributes: Any) -> None:
    """Registers our option of this `name`. `attributes` are those of argparse's `add_argument`."""
    group = parser.getgroup("kernelgate", f"kernelgate (--NAME is short for {_LONG}NAME, unless it is taken)")
    # Without the entry point, a plugin that a conftest.py loads has no later chance to claim the short spelling.
    last_chance = not plugins.has_plugin(_ENTRY_POINT) and any(
        plugin.endswith("conftest.py") for plugin, _ in plugins.list_name_plugin()
    )
    short = [f"--{name}"] if last_chance and not _is_known(parser, f"--{name}", []) else []
    _claimed.update(short)
    if attributes["help"] != argparse.SUPPRESS:
        attributes["help"] = f"--{name}: {attributes['help']}"
    group.addoption(_LONG + name, *short, dest=_DEST + name.replace("-", "_"), **attributes)


def word(config: pytest.Config, name: str, given: object) -> str:
    """`--NAME=VALUE`, in the shortest spelling that is ours."""
    free = f"--{name}" in _claimed or config.getoption(f"--{name}", _ABSENT) is _ABSENT
    return f"{'--' if free else _LONG}{name}={given}"


def _is_known(parser: pytest.Parser, option: str, args: list[str]) -> bool:
    try:
        return parser.parse_known_and_unknown_args([*args, option])[1][-1:] != [option]
    except pytest.UsageError:
        # It wants a value.
        return True


def respell(parser: pytest.Parser, args: list[str]) -> None:
    """Rewrites each `--NAME` in `args` to our long spelling, unless a plugin or conftest.py has registered it."""
    for at in reversed(range(len(args))):
        if args[at].startswith("@"):
            with contextlib.suppress(OSError, UnicodeError):
                args[at : at + 1] = Path(args[at][1:]).read_text().splitlines()
    flags = args[: args.index("--")] if "--" in args else list(args)
    dests = [dest.removeprefix(_DEST) for dest in vars(parser.parse_known_args(flags)) if dest.startswith(_DEST)]
    given = {flag.partition("=")[0] for flag in flags} & {f"--{dest.replace('_', '-')}" for dest in dests}
    free = {option for option in given if not _is_known(parser, option, flags)}
    for at, flag in enumerate(flags):
        if flag.partition("=")[0] in free:
            args[at] = _LONG + flag.removeprefix("--")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(parser: pytest.Parser, args: list[str]) -> Wrapper[None]:
    """Respells options under `-p kernelgate.plugin`. If a conftest.py loads us, `file_options` does it."""
    yield
    respell(parser, args)
