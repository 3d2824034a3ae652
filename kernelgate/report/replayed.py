"""How much of a recording a run covered, and each implementation's total time on it."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelgate.records import Record, Run, grouped

TOTALS_METHOD = (
    "A total is the device time of all the recorded calls that were timed. A kind of call that wasn't timed itself is "
    "interpolated between a smaller and a larger one. There is no total for an implementation that lacks any of them."
)
NONE_JUDGED = "An implementation was judged on none of the recorded calls, so the run fails."
_AS_RECORDED, _JUDGED = ("strict", "benchmark"), ("passed", "failed")
_PASSES = ("forward", "backward")
# It only picks among back ends, which get every case themselves.
_DISPATCHER = "default"


def coverage(run: Run) -> list[str]:
    """A line for each implementation in `run`, with the recorded calls at whose very shapes it was judged."""
    lines = []
    tests = [each for each in run.records if each.kernel in run.recorded and each.impl not in ("", _DISPATCHER)]
    for subject, records in grouped((each for each in tests if each.check != "benchmark"), lambda x: x.subject).items():
        judged = [each.calls for each in records if each.check == "strict" and each.outcome in _JUDGED]
        recorded = run.recorded[records[0].kernel]
        kinds = f"{sum(map(bool, judged)):,} of {recorded['kinds']:,} kinds"
        lines.append(
            f"{subject} was judged on {sum(judged):,.0f} of {recorded['forward']:,} recorded calls, in {kinds}"
        )
    return lines


def judged_none(run: Run, each: bool) -> bool:
    """Whether `run` was to judge recorded calls as they are, and judged none: on `each` implementation, or on any."""
    tests = [record for record in run.records if record.kernel in run.recorded and record.check in _AS_RECORDED]
    groups = grouped(tests, lambda record: each and record.impl).values()
    return any(all(record.outcome not in _JUDGED for record in group) for group in groups)


def totals(run: Run) -> list[list[str]]:
    """The table of each implementation's weighted times, with its header. Empty unless `run` timed a recording."""
    rows = []
    benchmarks = [each for each in run.records if each.check == "benchmark" and each.kernel in run.recorded]
    for kernel, records in sorted(grouped(benchmarks, lambda record: record.kernel).items()):
        # What no implementation was timed on counts for none, so that the totals can be compared.
        timed = {record.variant: record.calls for record in records if record.timing}
        wanted = [{name: calls for name, calls in timed.items() if name.endswith(f"-{each}")} for each in _PASSES]
        found = [_row(own, wanted, run.recorded[kernel]) for own in grouped(records, lambda x: x.impl).values()]
        rows += [row for _, row in sorted(found)]
    return [["kernel", "impl", "forward ms", "backward ms", "total ms", "timed"], *rows] if rows else []


def _row(
    records: Sequence[Record], wanted: list[dict[str, float]], recorded: Mapping[str, Any]
) -> tuple[float, list[str]]:
    """Returns one implementation's total in seconds, and its row. `wanted` has each pass's benchmarks and calls."""
    seconds = {record.variant: record.timing.seconds for record in records if record.timing}
    sums, counts = [], []
    for name, weights in zip(_PASSES, wanted, strict=True):
        whole = weights.keys() <= seconds.keys() and bool(weights or not recorded[name])
        sums.append(sum(seconds[variant] * calls for variant, calls in weights.items()) if whole else float("inf"))
        if recorded[name]:
            own = sum(calls for variant, calls in weights.items() if variant in seconds)
            counts.append(f"{own:,.0f} of {recorded[name]:,} {name}")
    cells = ["-" if each in (0, float("inf")) else f"{each * 1e3:,.3f}" for each in (*sums, sum(sums))]
    return sum(sums), [records[0].kernel, records[0].impl, *cells, f"{' and '.join(counts)} calls"]
