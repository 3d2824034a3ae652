"""A run as lines of text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from kernelgate.records import Measure, Record, Run
from kernelgate.report import gaps, text

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def worst_of(records: Iterable[Record]) -> tuple[Measure, Record] | None:
    """The measure in `records` that uses the most of its limit, with its test."""
    measures = ((measure, record) for record in records for measure in record.measures)
    return max(measures, key=lambda pair: pair[0].share, default=None)


def aligned(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Columns padded to one width. Those numbered in `right` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.rjust if number in set(right) else str.ljust for number in range(len(widths))]
    return [
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)).rstrip() for row in rows
    ]


def summary(run: Run) -> list[str]:
    """The closing table of `run`, and all that it left out."""
    trials = [record for record in run.records if record.impl]
    timed = [record for record in trials if record.check == "benchmark"]
    table = _speed(timed) if timed else _headroom(trials)
    lines = [*table, *gaps.draws(trials), *left_out(trials), *run.not_covered, *gaps.never_ran(run)]
    return [text.plain(line) for line in lines]


def _headroom(records: list[Record]) -> list[str]:
    rows = [["kernel", "dtype", "checks", "failed", "not run", "of limit", "worst in", "device"]]
    for (kernel, dtype), group in sorted(grouped(records, lambda record: (record.kernel, record.dtype)).items()):
        outcomes = Counter(record.outcome for record in group)
        ran = outcomes["passed"] + outcomes["failed"]
        counts, used = [ran, outcomes["failed"], len(group) - ran], ["-", "-"]
        if worst := worst_of(group):
            measure, record = worst
            share = f"{measure.share:.0%}" if measure.share < 100 else f"{measure.share:.4g}×"
            used = [share, f"{measure.output} {measure.metric}, {record.check}"]
        rows.append([kernel, dtype, *map(str, counts), *used, ", ".join(sorted({record.device for record in group}))])
    return aligned(rows, right=range(2, 6)) if records else []


def _speed(records: list[Record]) -> list[str]:
    timings = [(record, record.timing) for record in records if record.timing]
    if not timings:
        return []
    timings.sort(key=lambda pair: (pair[0].kernel, pair[0].dtype, pair[1].case, pair[1].direction, pair[1].seconds))
    rows = [["kernel", "case", "pass", "impl", "ms", "wall ms", "rate", "of ceiling", "peak MiB", "host µs"]]
    for record, timing in timings:
        wall = f"{timing.wall_seconds * 1e3:.4f}" if timing.wall_seconds else ""
        figures = [f"{timing.seconds * 1e3:.4f}", wall, timing.rate, timing.of_ceiling]
        figures += [f"{timing.peak_bytes / 2**20:,.1f}", f"{timing.host_seconds * 1e6:.0f}"]
        rows.append([record.kernel, f"{timing.case} {record.dtype}", timing.direction, record.impl, *figures])
    ceilings = f"Ceilings: a copy of as many bytes, and a matmul at {timing.matmul_rate / 1e12:.0f} TFLOP/s."
    return [*aligned(rows, right=range(4, 10)), f"Median device time on {record.device}, with a cold L2. {ceilings}"]


def left_out(records: list[Record]) -> list[str]:
    """Everything that was skipped, declined or waived, counted by reason."""
    reasons: Counter[tuple[str, str]] = Counter()
    for record in records:
        reason = text.first_line(record.message)
        if record.outcome == "unsupported":
            reasons[reason, record.kernel] += 1
        elif record.skip_cause == "waived":
            reasons[" ".join(record.message.split()), f"{record.check} on {record.subject}"] += 1
        elif record.outcome == "skipped":
            reasons[f"skipped: {reason}", record.kernel] += 1
        reasons.update((note, record.subject) for note in record.notes)
    by_reason = defaultdict(list)
    for (reason, subject), count in sorted(reasons.items()):
        by_reason[reason].append(f"{subject} ×{count}")
    return [f"{reason}: {', '.join(subjects)}" for reason, subjects in by_reason.items()]
