"""A run as lines of text."""

from collections import Counter
from collections.abc import Container, Sequence

from kernelgate.records import Record, Run, grouped, worst_of
from kernelgate.report import gaps, replayed, text


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> list[str]:
    """Columns padded to one width. Those numbered in `right` are flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    line = "  ".join(f"{{:{'>' if number in right else '<'}{width}}}" for number, width in enumerate(widths))
    return [line.format(*row).rstrip() for row in rows]


def summary(run: Run) -> list[str]:
    """The closing table of `run`, and all that it left out."""
    trials = [record for record in run.records if record.impl]
    timed = [record for record in trials if record.check == "benchmark"]
    table = _speed(timed) if timed else _headroom(trials)
    if totals := replayed.totals(run):
        table += ["", *aligned(totals, right=range(2, 5)), replayed.TOTALS_METHOD]
    table += replayed.coverage(run)
    lines = [*table, *gaps.draws(trials), *gaps.left_out(trials), *run.not_covered, *gaps.never_ran(run)]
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
