"""A suite on disk: a folder with a tolerances.toml, and a tests/test_<kernel>.py that defines SPEC for each kernel."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelgate.errors import SetupError, suggest
from kernelgate.suite import modules, tolerances
from kernelgate.suite.tolerances import Row, Table

if TYPE_CHECKING:
    from kernelgate.spec import Spec


@dataclass(frozen=True)
class Location:
    """All that another process needs to load the same suite."""

    root: Path
    table_path: Path

    def load(self, kernel: str) -> "Suite":
        return load(self.root, self.table_path, [kernel])


@dataclass(frozen=True)
class Suite:
    location: Location
    table: Table
    kernels: list[str]
    specs: dict[str, "Spec"]
    """The selected kernels."""

    def rows(self, kernel: str) -> dict[str, Row]:
        return self.table[kernel.lower()]


def find_root(starts: Iterable[Path]) -> Path:
    for start in starts:
        for folder in (start, *start.parents):
            if (folder / tolerances.FILE_NAME).is_file():
                return folder
    raise SetupError(
        f"found no {tolerances.FILE_NAME} here or in a folder above; `kernelgate init NAME` starts a suite"
    )


def kernel_files(root: Path) -> dict[str, Path]:
    """Each kernel's test module, found without importing it."""
    paths = sorted((root / "tests").glob("test_*.py"))
    defines_spec = re.compile(rb"^SPEC\s*[:=]", re.MULTILINE)
    return {path.stem.removeprefix("test_"): path for path in paths if defines_spec.search(path.read_bytes())}


def kernel_of(path: Path, kernels: Iterable[str]) -> str | None:
    """The kernel to which test_NAME.py or test_NAME_something.py belongs."""
    return max((name for name in kernels if f"{path.stem}_".startswith(f"test_{name}_")), key=len, default=None)


def load(root: Path, table_path: Path | None = None, selected: Sequence[str] = ()) -> Suite:
    """Imports the specs and checks the table against them. Choose the device first: this imports Triton."""
    table_path = table_path or root / tolerances.FILE_NAME
    rows = tolerances.load(table_path)
    files = kernel_files(root)
    for name in selected:
        if name not in files:
            raise SetupError(f"--kernel {name}: unknown kernel; {suggest(name, files)}")
    modules.expose(root)
    specs = {}
    for name, path in files.items():
        try:
            specs[name] = _import_spec(name, path)
        except SetupError:
            # Work on one kernel can go on while another is broken.
            if not selected or name in selected:
                raise
    try:
        tolerances.check_names(rows, {name: specs[name].results if name in specs else None for name in files})
    except SetupError as error:
        raise SetupError(f"{table_path}: {error}") from None
    return Suite(Location(root, table_path), rows, list(files), {name: specs[name] for name in selected or files})


def _import_spec(name: str, path: Path) -> "Spec":
    # These import torch, which commands that only look at files do without.
    from kernelgate.spec import Spec
    from kernelgate.suite.implementations import import_from_package

    try:
        spec = import_from_package(path).SPEC
    except Exception as error:
        raise SetupError(f"importing {path} failed{modules.blame(error)}") from None
    if not isinstance(spec, Spec) or spec.name != name:
        raise SetupError(f"{path}: SPEC must be a kernelgate.spec.Spec whose kernel is the function '{name}'")
    for cases in (spec.cases, spec.benchmarks):
        ids = [case.id for case in cases]
        if repeated := [case_id for case_id in ids if ids.count(case_id) > 1]:
            raise SetupError(f"{path}: two cases have the id '{repeated[0]}'")
    if not spec.probes:
        raise SetupError(f"{path}: mark at least one small, awkward case with probe=True; most checks vary those")
    return spec
