"""Changes limits in a tolerance table, and keeps its comments, spellings and line ends."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomlkit

from kernelgate.calibration import LimitKey
from kernelgate.errors import SetupError
from kernelgate.records import write_atomically
from kernelgate.suite import tolerances


def rewrite(path: Path, values: Mapping[LimitKey, float]) -> bool:
    """Puts `values` in place of those limits in the table at `path`. Returns whether any had to change."""
    before, encoding = tolerances.read(path)
    try:
        if (after := edited(before, values)) != before:
            write_atomically(path, after, encoding)
    except OSError as error:
        raise SetupError(f"can't rewrite {path}: {error.strerror}; it stays as it was") from None
    return after != before


def edited(text: str, values: Mapping[LimitKey, float]) -> str:
    """The table `text` with new `values` for limits that it holds."""
    document = tomlkit.parse(text)
    for key, section, spelling in list(_limits(document)):
        if key in values and section[spelling] != values[key]:
            section[spelling] = values[key]
    return document.as_string()


def _limits(section: Any, names: tuple[str, ...] = ()) -> Iterator[tuple[LimitKey, Any, str]]:
    """Each limit below `section`, with the section that holds it and its spelling there."""
    for spelling, value in section.items():
        if isinstance(value, dict):
            # Without quotes, [kernel.torch.bfloat16] nests one level deeper.
            is_prefix = len(names) == 1 and spelling.lower() == "torch"
            yield from _limits(value, names if is_prefix else (*names, spelling.lower()))
        elif names:
            kernel, dtype, *output, _ = names
            yield LimitKey(kernel, tolerances.dtype_name(dtype), "".join(output), spelling.lower()), section, spelling
