"""The recordings that base and head have, and what replaying them shows. They belong to the judge."""

import filecmp
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelgate.errors import SetupError
from kernelgate.gate import outcomes, weakening
from kernelgate.gate.change import Change
from kernelgate.gate.findings import Finding, Topic
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.isolation.trees import Tree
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

    def without_a_kernel(self, present: Collection[str]) -> Iterator[Finding]:
        """Reports the recorded kernels that aren't `present` in the suite."""
        unknown = sorted(set(self.kernels) - set(present))
        yield from (Finding("not measured", x, "checks", "the suite has no such kernel", self.name) for x in unknown)
        if self.in_head and unknown == self.kernels:
            yield Finding("not judged", "", "setup", "it has no call of a kernel of this suite", self.name)

    def findings(
        self, kernel: str, base: PytestRun, head: PytestRun, crossed: PytestRun | None, tree: Tree
    ) -> Iterator[Finding]:
        """Compares the runs that replayed a kernel's calls. `tree` is head's."""
        if {record.skip_cause for record in head.of(kernel)} == {"no GPU"}:
            yield Finding("not measured", kernel, "checks", "all its calls need a GPU", self.name)
            return
        topic: Topic = "checks" if self.in_head else "base's checks"
        found = list(outcomes.of_kernel(kernel, topic, head, base.of(kernel), True))
        if crossed:
            found += outcomes.of_kernel(kernel, "base's checks", crossed, base.of(kernel), True)
        if not head.trouble:
            found += weakening.in_tests(kernel, base.of(kernel), head.of(kernel))
        # The copy of the file is gone by the time that anyone reruns a test.
        shown = os.path.relpath(tree.top / self.name, tree.root)
        for each in found:
            yield replace(each, subject=each.subject or self.name, detail=each.detail.replace(str(self.path), shown))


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
