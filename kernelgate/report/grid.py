"""The kernel × dtype × check grid."""

from collections import Counter
from dataclasses import dataclass

from kernelgate.records import HUGE, Record, grouped, worst_of

_OWN_TESTS = "own tests"
_FIRST = ("strict", "loose")
_TIGHT = 0.9


@dataclass(frozen=True)
class Cell:
    state: str
    """passed, tight, failed or absent"""
    text: str
    details: str
    share: float = 0.0
    first_failure: Record | None = None


@dataclass(frozen=True)
class Grid:
    checks: list[str]
    rows: dict[tuple[str, str, str], dict[str, Cell]]
    """By kernel, implementation and dtype, then by check."""


def grid_of(records: list[Record]) -> Grid:
    checks = sorted(set(map(_column, records)), key=_position)
    rows = grouped(records, lambda record: (record.kernel, record.impl, record.dtype))
    order = sorted(rows, key=lambda key: (key[0], not key[1], key))
    cells = {key: {check: _cell(group) for check, group in grouped(rows[key], _column).items()} for key in order}
    return Grid(checks, cells)


def _column(record: Record) -> str:
    """A generic check has a column. A kernel's own tests, which have no variant, share one."""
    return record.check if record.variant else _OWN_TESTS


def _position(check: str) -> tuple[int, bool, str]:
    return _FIRST.index(check) if check in _FIRST else len(_FIRST), check == _OWN_TESTS, check


def _cell(records: list[Record]) -> Cell:
    details = ", ".join(f"{count} {outcome}" for outcome, count in Counter(r.outcome for r in records).items())
    ran = [record for record in records if record.outcome in ("passed", "failed")]
    if not ran:
        return Cell("absent", "not run", details)
    text, share = "✓", 0.0
    if found := worst_of(ran):
        worst, record = found
        share, text = worst.share, _share_text(worst.share)
        details += f"; worst: {worst.output} {worst.metric}, {text} of its limit, in {record.variant or record.check}"
    if failures := [record for record in ran if record.outcome == "failed"]:
        return Cell("failed", f"✗ {len(failures)}", details, share, failures[0])
    return Cell("tight" if share > _TIGHT else "passed", text + "*" * (len(ran) < len(records)), details, share)


def _share_text(share: float) -> str:
    return "∞" if share >= HUGE else f"{share:.0%}" if share < 10 else f"{share:.3g}×"
