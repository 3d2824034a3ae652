"""The recordings in a repository, as base and head have them. They belong to the judge."""

import filecmp
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate.change import Change
from kernelgate.gate.findings import Finding
from kernelgate.recording.file import Recording

FOLDER = "tests/recordings"
"""In a suite. Every .safetensors file there is a recording, which the gate takes unasked."""


@dataclass(frozen=True)
class Recorded:
    """One version of one recording."""

    name: str
    path: Path
    kernels: list[str]
    in_base: bool
    in_head: bool


def of_change(change: Change, named: Sequence[Path]) -> tuple[list[Recorded], list[Finding]]:
    """Returns each version of each recording, and what is wrong with any. `named` are those of `--cases`.

    Base's version always judges the change, so editing the file lets nothing through.
    """
    found, findings = [], []
    for name, (old, new) in _places(change, named).items():
        same = old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)
        if os.path.lexists(old) and not same:
            summary = f"the recording was {'changed' if os.path.lexists(new) else 'removed'}"
            findings.append(Finding("failed", "", "coverage", summary, name))
        for path in filter(os.path.lexists, [new] if same else [old, new]):
            try:
                recording = Recording.load(path)
            except SetupError as error:
                # A change may mend or remove a file that is damaged in base.
                summary = str(error).replace(str(path), name)
                findings.append(Finding("not judged" if path == new else "not measured", "", "setup", summary))
                continue
            found.append(Recorded(name, path, recording.kernels, same or path == old, path == new))
            findings += [Finding("not measured", "", "checks", gap, name) for gap in recording.gaps if path == new]
    return found, findings


def _places(change: Change, named: Sequence[Path]) -> dict[str, tuple[Path, Path]]:
    """Base's and head's path of each recording, by its name in the repository."""
    base, head = change.base, change.head
    places = {
        str((head.root / FOLDER / name).relative_to(head.top)): (base.root / FOLDER / name, head.root / FOLDER / name)
        for name in sorted({*_names(base.root / FOLDER), *_names(head.root / FOLDER)})
    }
    for path in named:
        if not path.is_relative_to(head.origin):
            raise SetupError(f"--cases {path}: the gate takes a recording only from the repository")
        name = path.relative_to(head.origin)
        if not any(map(os.path.lexists, places.setdefault(str(name), (base.top / name, head.top / name)))):
            raise SetupError(f"--cases {name}: neither base nor head has such a file")
    return places


def _names(folder: Path) -> Iterator[Path]:
    return (path.relative_to(folder) for path in folder.rglob("*.safetensors"))
