"""Reads the suite's list of equivalent mutants: those that leave the kernel correct, each with its reason."""

import json
import tomllib
from collections.abc import Collection
from pathlib import Path

from kernelgate import records
from kernelgate.audit.mutants import Name
from kernelgate.errors import SetupError, suggest

FILE_NAME = "equivalent_mutants.toml"
VERSION = 1
_MOST_BYTES = 2**24
_TEXTS = ("function", "was", "now", "reason")


def load(path: Path) -> dict[Name, str]:
    """Returns the reason for each mutant that the file at `path` lists. A suite need not have the file."""
    try:
        data = tomllib.loads(records.read_text(path, _MOST_BYTES, "a list of mutants")[0]) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise SetupError(f"can't read {path}: {error}") from None
    if (version := data.pop("version", VERSION)) != VERSION:
        raise SetupError(f"{path} has version {version!r}, but this release reads version {VERSION}")
    entries = data.pop("mutant", [])
    if data or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise SetupError(f"{path} may hold only `version` and [[mutant]] sections")
    reasons = {}
    for number, entry in enumerate(entries, 1):
        where = f"{path}, [[mutant]] number {number}"
        for key in entry.keys() - {*_TEXTS, "occurrence"}:
            raise SetupError(f"{where}: unknown key '{key}'; {suggest(key, [*_TEXTS, 'occurrence'])}")
        for key in _TEXTS:
            if not isinstance(entry.get(key), str) or not entry[key].strip():
                raise SetupError(f"{where} needs a text for '{key}'")
        if type(entry.get("occurrence", 1)) is not int:
            raise SetupError(f"{where}: 'occurrence' must be a whole number")
        reason = entry.pop("reason")
        reasons[Name(**entry)] = reason
    return reasons


def current_name(listed: Name, existing: Collection[Name]) -> Name:
    """The name of a `listed` mutant among the `existing` ones. Its file's name may have gained a leading underscore."""
    private = listed._replace(function=f"_{listed.function}")
    return private if listed not in existing and private in existing else listed


def entry(name: Name) -> str:
    """Writes the entry to paste into the file for the mutant of this `name`. It is refused until it has a reason."""
    fields = {key: value for key, value in name._asdict().items() if value != 1} | {"reason": ""}
    return "\n".join(["[[mutant]]", *(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in fields.items())])
