"""What `check_kernel` found."""

import textwrap
from dataclasses import dataclass

from kernelgate.records import Record, grouped
from kernelgate.report import text

_ALSO_STRIDED = ("changed_strides", "repeated_calls")


@dataclass(frozen=True, repr=False)
class Report:
    """What `check_kernel` found. Its `str` is the summary.

    Args:
        name: the kernel's.
        records: one for each test, with its `check`, `outcome`, `message`, `notes` and `measures`.
    """

    name: str
    records: list[Record]

    def with_outcome(self, *outcomes: str) -> list[Record]:
        """Returns the records that have one of the `outcomes`: "passed", "failed", "skipped" or "unsupported"."""
        return [record for record in self.records if record.outcome in outcomes]

    def __repr__(self) -> str:
        failed, ran = len(self.with_outcome("failed")), len(self.with_outcome("passed", "failed"))
        if failed == ran:
            return f"{self.name} differs from its reference"
        return f"{self.name} failed {failed} of {ran} tests" if failed else f"{self.name} passed {ran} tests"

    def __str__(self) -> str:
        lines = [f"{self!r}."]
        failed = self.with_outcome("failed")
        for group in _by_cause(failed):
            lines += ["", f"{group[0].cause}, in {_tests(group, 4)}", textwrap.indent(group[0].message, "  ")]
        passed = grouped(self.with_outcome("passed"), lambda record: record.check)
        if checks := [check for check in passed if all(record.check != check for record in failed)]:
            lines += [""] * bool(failed) + [f"Passed: {', '.join(checks)}"]
        gaps = [(record.message, record) for record in self.with_outcome("skipped", "unsupported")]
        gaps += [(note, record) for record in self.records for note in record.notes]
        lines.append("Not checked:")
        for reason, pairs in grouped(gaps, lambda pair: pair[0]).items():
            lines.append(f"  {_tests([record for _, record in pairs], 2)}: {reason}")
        return text.plain("\n".join(lines))


def _by_cause(failed: list[Record]) -> list[list[Record]]:
    """Groups failures by what their tests changed, since the example passed. Each tensor's layout is one cause."""
    layouts = [record for record in failed if record.check in ("layout", "huge_offsets")]
    groups = [*grouped(layouts, lambda record: record.variant.rpartition("-")[0]).values()]
    for (check, _), group in grouped([x for x in failed if x not in layouts], lambda x: (x.check, x.cause)).items():
        if check in _ALSO_STRIDED and any(record.check == "layout" for record in layouts):
            groups[0] += group
        else:
            groups.append(group)
    return groups


def _tests(records: list[Record], most: int) -> str:
    """Names `records`, as in "layout[x-fused, x-padded], repeated_calls ×6". Above `most`, a check's are counted."""
    names = []
    for check, group in grouped(records, lambda record: record.check).items():
        variants = ", ".join(filter(None, (record.variant for record in group)))
        names.append(f"{check} ×{len(group)}" if len(group) > most else f"{check}[{variants}]" if variants else check)
    return ", ".join(names)
