"""A suite on disk: a folder with a tolerances.toml, and a tests/test_<kernel>.py that defines SPEC for each kernel."""

import ast
import contextlib
import fnmatch
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
        """Loads the suite with only `kernel` selected."""
        return load(self.root, self.table_path, [kernel])


@dataclass(frozen=True)
class Suite:
    """A loaded suite."""

    location: Location
    table: Table
    kernels: list[str]
    """The names of all its kernels."""
    specs: dict[str, "Spec"]
    """The selected kernels."""

    def rows(self, kernel: str) -> dict[str, Row]:
        """Returns `kernel`'s rows of the table, by dtype."""
        return self.table[kernel.lower()]


def find_root(starts: Iterable[Path]) -> Path:
    """Returns the nearest folder with a tolerances.toml, at or above the first of `starts` that has one."""
    for start in starts:
        for folder in (start, *start.parents):
            if (folder / tolerances.FILE_NAME).is_file():
                return folder
    raise SetupError(
        f"found no {tolerances.FILE_NAME} here or in a folder above; `kernelgate init NAME` starts a suite"
    )


def kernel_files(root: Path) -> dict[str, Path]:
    """Returns each kernel's test module, from anywhere under `root`/tests, without importing any."""
    candidates: dict[str, dict[Path, int]] = {}
    for path in test_modules(root / "tests"):
        if likelihood := _likelihood_of_a_spec(path, root):
            candidates.setdefault(path.stem.removeprefix("test_"), {})[path] = likelihood
    files = {}
    for name, paths in sorted(candidates.items()):
        files[name], *rivals = (path for path in paths if paths[path] == max(paths.values()))
        if rivals:
            raise SetupError(f"{files[name]} and {rivals[0]} both define the SPEC of '{name}': rename or remove one")
    return files


def test_modules(tests: Path) -> Iterator[Path]:
    """Yields each test_*.py under the folder `tests`."""
    for folder, inner, names in os.walk(tests):
        # Another suite, such as a test's fixture, and a virtual environment are not part of this one.
        inner[:] = sorted(
            name
            for name in inner
            if not name.startswith(".")
            and not any(os.path.exists(Path(folder, name, sign)) for sign in (tolerances.FILE_NAME, "pyvenv.cfg"))
        )
        yield from (Path(folder, name) for name in sorted(fnmatch.filter(names, "test_*.py")))


def _likelihood_of_a_spec(path: Path, root: Path) -> int:
    """Rates from 0 to 3 whether a module defines a kernel's SPEC. Other tests may have a SPEC of another kind."""
    source, name = path.read_bytes() if path.is_file() else b"", path.stem.removeprefix("test_")
    if not (definitions := _definitions_of_spec(source)):
        return 0
    names_us = b"kernelgate" in source
    if names_us and re.match(rf"SPEC[^=]*=\s*[\w.]*Spec\(.*\b{re.escape(name)}\b", definitions[-1], re.DOTALL):
        return 3
    if names_us and path.parent == root / "tests":
        return 2
    # One that a helper makes is known by its rows.
    with contextlib.suppress(SetupError):
        if name.lower() in tolerances.load(root / tolerances.FILE_NAME):
            return 2 if "(" in definitions[-1] else 1
    return 0


@functools.cache
def _definitions_of_spec(source: bytes) -> list[str]:
    if not re.search(rb"^SPEC\s*[:=]", source, re.MULTILINE):
        return []
    try:
        statements = [ast.unparse(statement) for statement in ast.parse(source).body]
    except (SyntaxError, ValueError):
        # Importing it will say what is wrong.
        statements = re.findall(r"^SPEC.*", source.decode(errors="replace"), re.MULTILINE | re.DOTALL)
    return [text for text in statements if re.match(r"SPEC\s*[:=]", text)]


def kernel_modules(root: Path, kernel: str) -> list[Path]:
    """Returns the module under `root` with `kernel`'s spec, and each test_KERNEL_*.py in the same folder."""
    files = kernel_files(root)
    beside = sorted(files[kernel].parent.glob("test_*.py")) if kernel in files else []
    return [path for path in beside if kernel_at(path, files) == kernel]


def kernel_at(path: Path, files: Mapping[str, Path]) -> str | None:
    """Returns the kernel to which the module at `path` belongs, if any. `files` come from `kernel_files`."""
    if path.suffix != ".py" or not kernel_of(path, files):
        return None
    folder = path.parent.resolve()
    return kernel_of(path, [name for name, file in files.items() if file.parent.resolve() == folder])


def kernel_of(path: Path, kernels: Iterable[str]) -> str | None:
    """Returns the longest of `kernels` for which `path` is named test_KERNEL.py or test_KERNEL_*.py."""
    return max((name for name in kernels if f"{path.stem}_".startswith(f"test_{name}_")), key=len, default=None)


def load(root: Path, table_path: Path | None = None, selected: Sequence[str] = ()) -> Suite:
    """Imports a suite's specs and checks the table against them. Choose the device first: this imports Triton.

    Args:
        root: the suite's folder.
        table_path: another table than its tolerances.toml.
        selected: the kernels to test. By default, all.
    """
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
    left_out = {name for name, spec in specs.items() if spec.rows_optional and name.lower() not in rows} - {*selected}
    covered = [name for name in files if name not in left_out]
    try:
        tolerances.check_names(rows, {name: specs[name].results if name in specs else None for name in covered})
    except SetupError as error:
        raise SetupError(f"{table_path}: {error}") from None
    return Suite(Location(root, table_path), rows, list(files), {name: specs[name] for name in selected or covered})


def _import_spec(name: str, path: Path) -> "Spec":
    # These import torch, which commands that only look at files do without.
    from kernelgate.spec import Spec
    from kernelgate.suite.implementations import import_from_package

    try:
        if not path.with_name("__init__.py").exists() and sys.path[:1] != [str(path.parent)]:
            # As pytest does, so that a module of the same name in another folder isn't found first.
            sys.path.insert(0, str(path.parent))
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
