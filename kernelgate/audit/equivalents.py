"""The suite's list of mutants that no check can or should kill, each with its reason."""

import json
import tomllib
from pathlib import Path

from kernelgate.audit.mutants import Name
from kernelgate.errors import SetupError, suggest

FILE_NAME = "equivalent_mutants.toml"
VERSION = 1
_TEXTS = ("function", "was", "now", "reason")


def load(path: Path) -> dict[Name, str]:
    """Reasons by mutant. A suite need not have the file."""
    try:
        data = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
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


def entry(name: Name) -> str:
    """To be pasted into the file, where it is refused until it has a reason."""
    fields = {key: value for key, value in name._asdict().items() if value != 1} | {"reason": ""}
    return "\n".join(["[[mutant]]", *(f"{key} = {json.dumps(v, ensure_ascii=False)}" for key, v in fields.items())])
