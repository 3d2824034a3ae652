"""Reads tolerances.toml: the limits for each kernel and dtype, with overrides for named outputs."""

import reprlib
import sys
import textwrap
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelgate.errors import SetupError, suggest
from kernelgate.records import read_text

FILE_NAME = "tolerances.toml"
VERSION = 1
LOOSEST = 0.08
LARGEST = 2**20
"""In bytes."""
KEYS = {"strict": ("rms", "max", "bias"), "loose": ("atol", "rtol")}
_MOST_DOTS, _LONGEST_KEY = 100, 200
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}

Limits = Mapping[str, float]
"""Values by the names in `KEYS`."""


@dataclass(frozen=True)
class Row:
    limits: Limits
    overrides: Mapping[str, Limits]
    """By lower-case output name, only the values that differ."""

    def for_output(self, name: str) -> Limits:
        return {**self.limits, **self.overrides.get(name.lower(), {})}


Table = dict[str, dict[str, Row]]
"""Rows by lower-case kernel name, then by dtype name, in the order of the file."""


def read(path: Path) -> tuple[str, str]:
    """The text of the table at `path`, and its encoding."""
    try:
        return read_text(path, LARGEST, "a tolerance table")
    except OSError as error:
        raise SetupError(f"can't read the tolerance table {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path}: not UTF-8 text") from None


def load(path: Path) -> Table:
    """Reads the table at `path`. Raises SetupError with the cause if it is faulty."""
    text, _ = read(path)
    try:
        return parse(text)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def parse(text: str) -> Table:
    try:
        # The parser's time and memory grow with the square of a dotted key's length.
        if any(line.count(".") > _MOST_DOTS and not line.lstrip().startswith("#") for line in text.split("\n")):
            raise RecursionError
        kernels = _section(tomllib.loads(text), "the table")
    except RecursionError:
        raise SetupError("nested too deeply") from None
    except ValueError as error:
        raise SetupError(f"not valid TOML: {textwrap.shorten(str(error), 200)}") from None
    version = kernels.pop("version", VERSION)
    if type(version) is not int or version != VERSION:
        raise SetupError(f"version = {_shown(version)}, but this release of kernelgate reads version {VERSION}")
    return {kernel: _rows(kernel, rows) for kernel, rows in kernels.items()}


def _shown(value: Any) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:
        return "a number of thousands of digits"


def check_names(table: Table, results: Mapping[str, Collection[str] | None]) -> None:
    """Checks the table against each kernel's outputs and gradients, which are None where they are unknown."""
    known = {kernel.lower(): names for kernel, names in results.items()}
    for kernel, rows in table.items():
        if kernel not in known:
            raise SetupError(f"[{kernel}.{next(iter(rows))}]: there is no kernel '{kernel}'; {suggest(kernel, known)}")
        if (names := known[kernel]) is None:
            continue
        for dtype, row in rows.items():
            for output in row.overrides.keys() - {name.lower() for name in names}:
                hint = suggest(output, [*KEYS, *names])
                raise SetupError(f"[{kernel}.{dtype}.{output}]: unknown key or output '{output}'; {hint}")
    for kernel in known.keys() - table.keys():
        raise SetupError(f"the kernel '{kernel}' has no row; add one such as [{kernel}.bfloat16]")


def dtype_name(dtype: object) -> str:
    """The table's name for a torch dtype or a spelling of one: 'bfloat16' for torch.bfloat16 or 'BF16'."""
    name = str(dtype).lower().removeprefix("torch.")
    return _DTYPES.get(name, name)


def _section(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise SetupError(f"{where} must be a table, not {_shown(value)}")
    section: dict[str, Any] = {}
    for key, item in value.items():
        if len(key) > _LONGEST_KEY or not key.isprintable():
            raise SetupError(f"{where} has the key {_shown(key)}, which can't be a name")
        if key.lower() in section:
            raise SetupError(f"{where} has '{key.lower()}' twice, in different letter case")
        section[key.lower()] = item
    return section


def _rows(kernel: str, value: Any) -> dict[str, Row]:
    section = _section(value, f"[{kernel}]")
    # Without quotes, [kernel.torch.bfloat16] nests one level deeper.
    nested = _section(section.pop("torch", {}), f"[{kernel}.torch]")
    rows: dict[str, Row] = {}
    for spelling, row in [*section.items(), *nested.items()]:
        dtype = dtype_name(spelling)
        if dtype not in _DTYPES.values():
            raise SetupError(f"[{kernel}.{spelling}]: unknown dtype '{spelling}'; {suggest(dtype, _DTYPES.values())}")
        rows[dtype] = _merge(rows.get(dtype), _row(f"{kernel}.{spelling}", row), f"{kernel}.{dtype}")
    if not rows:
        raise SetupError(f"[{kernel}] has no row; add one such as [{kernel}.bfloat16]")
    for dtype, row in rows.items():
        missing = [f"{group}.{key}" for group, keys in KEYS.items() for key in keys if key not in row.limits]
        if missing:
            raise SetupError(f"[{kernel}.{dtype}] lacks {', '.join(missing)}")
    return rows


def _merge(earlier: Row | None, row: Row, name: str) -> Row:
    """A row and its overrides may spell their dtype differently."""
    if earlier is None:
        return row
    if (earlier.limits and row.limits) or earlier.overrides.keys() & row.overrides.keys():
        raise SetupError(f"[{name}] is given twice, in different spellings")
    return Row({**earlier.limits, **row.limits}, {**earlier.overrides, **row.overrides})


def _row(name: str, value: Any) -> Row:
    section = _section(value, f"[{name}]")
    outputs = {
        key: _limits(f"{name}.{key}", _section(item, f"[{name}.{key}]"))
        for key, item in section.items()
        if key not in KEYS and isinstance(item, dict) and all(isinstance(part, dict) for part in item.values())
    }
    return Row(_limits(name, {key: item for key, item in section.items() if key not in outputs}), outputs)


def _limits(name: str, section: dict[str, Any]) -> Limits:
    limits = {}
    for group, values in section.items():
        if group not in KEYS:
            raise SetupError(f"[{name}]: unknown key '{group}'; {suggest(group, KEYS)}")
        for key, value in _section(values, f"[{name}]: {group}").items():
            if key not in KEYS[group]:
                raise SetupError(f"[{name}]: unknown key '{group}.{key}'; {suggest(key, KEYS[group])}")
            if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
                raise SetupError(f"[{name}]: {group}.{key} must be a finite number of 0 or more, not {_shown(value)}")
            if group == "loose" and value > LOOSEST:
                raise SetupError(f"[{name}]: loose.{key} = {value} is looser than {LOOSEST}, the most that is allowed")
            limits[key] = float(value)
    return limits
