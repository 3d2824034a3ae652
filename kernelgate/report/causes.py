"""Failures grouped by cause, each with its smallest example."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kernelgate.records import Record, grouped

SLIGHTLY = 2.0
"""A result that stays within this multiple of every strict limit is imprecise rather than wrong. It fails too."""
WRONG, IMPRECISE = "wrong", "slightly less precise than it could be"

_LONGEST = 100


@dataclass(frozen=True)
class Group:
    cause: str
    records: list[Record]
    """The smallest first."""

    @property
    def example(self) -> Record:
        return self.records[0]

    @property
    def title(self) -> str:
        return f"{self.example.subject}: {self.cause}"

    @property
    def extent(self) -> str:
        """As in '3 tests: strict ×2, layout; bfloat16'."""
        checks = Counter(record.check for record in self.records).most_common()
        names = ", ".join(check if count == 1 else f"{check} ×{count}" for check, count in checks)
        dtypes = ", ".join(sorted({record.dtype for record in self.records} - {""}))
        count = "1 test" if len(self.records) == 1 else f"{len(self.records):,} tests"
        return f"{count}: {names}" + (f"; {dtypes}" if dtypes else "")


def groups(records: Iterable[Record]) -> list[Group]:
    """Groups the failures among `records`: the commonest cause first, and mere imprecision last."""
    failures = sorted((record for record in records if record.outcome == "failed"), key=_size)
    found = grouped(failures, lambda record: (record.kernel, record.impl, cause_of(record)))
    return sorted(
        (Group(cause, members) for (_, _, cause), members in found.items()),
        key=lambda group: (group.cause.endswith(IMPRECISE), -len(group.records), group.example.check != "strict"),
    )


def _size(record: Record) -> tuple[bool, float, bool, str]:
    """Orders examples: the search's shrunken cases first, then by size, and the strict check before others."""
    return record.check != "search", record.elements or math.inf, record.check != "strict", record.test


def cause_of(record: Record) -> str:
    """A few words on why `record` failed. A run of version 1 stores none, so they are derived."""
    return record.cause or from_measures(record) or from_message(record.message)


def from_measures(record: Record) -> str:
    """The cause if a comparison in `record` failed. It names the first wrong output, since others mostly follow."""
    over = [measure for measure in record.measures if measure.share > 1]
    far = {each.output for each in over if each.share > SLIGHTLY or each.metric not in ("max", "rms", "bias")}
    # A NaN out of place is in the map, and in no measure.
    far |= {each.output for each in record.heat_maps if any(cell > SLIGHTLY for row in each.cells for cell in row)}
    outputs = [each.output for each in record.heat_maps] + [each.output for each in over]
    if wrong := [output for output in outputs if output in far]:
        return f"{wrong[0]} is {WRONG}"
    return f"{over[0].output} is {IMPRECISE}" if over else ""


def from_message(message: str) -> str:
    """The first statement of `message`, without the numbers that differ from case to case."""
    lines = [line for line in message.splitlines() if line.strip()] or ["no message"]
    line = next((line for line in lines if not line.endswith(":") and not line[0].isspace()), lines[-1])
    line = re.sub(r"\([-\d, ]*\)|\[[^]]*\d[^]]*\]|\b0x[\da-f]+|(?<![\w.])\d+([,.]\d+)*(e[-+]?\d+)?", "…", line[:1000])
    line = re.split(r": …|; ", line.strip())[0]
    return line if len(line) <= _LONGEST else f"{line[:_LONGEST]}…"
