"""Proposes strict limits from the errors that correct implementations made."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context, Decimal
from typing import NamedTuple

from kernelgate.records import Measure, Record, grouped
from kernelgate.suite.tolerances import Row, Table

MARGINS = {"rms": 1.3, "max": 1.5}
"""Room above the worst error, for other seeds. A maximum varies more than a mean does."""
FLOAT32_MARGIN = 3.0
"""For both metrics of a float32 row, whose errors depend on the order of summation, which is each kernel's choice."""
NEAR_MISS = 4.0
"""An error of more than this many times its limit can't come from rounding, and never counts."""


class LimitKey(NamedTuple):
    """One number in the table. `output` is empty for the row's own."""

    kernel: str
    dtype: str
    output: str
    metric: str


@dataclass
class Evidence:
    counted: list[Record] = field(default_factory=list)
    """The tests whose errors count."""
    distrusted: list[list[Record]] = field(default_factory=list)
    """For each implementation that was left out of a row, the tests that it failed."""
    ignored: list[Record] = field(default_factory=list)
    """Failed tests of trusted implementations that don't count."""


@dataclass(frozen=True)
class WorstError:
    """One output's worst error in one metric, beside its limit."""

    key: LimitKey
    worst: float
    source: Record
    limit: float


def gather(records: Iterable[Record], trusted: Collection[str] = ()) -> Evidence:
    """Decides which `records` count. An implementation that fails in a row counts only if `trusted`."""
    evidence = Evidence()
    ran = (record for record in records if record.impl and record.outcome in ("passed", "failed"))
    for (_, _, impl), group in grouped(ran, lambda r: (r.kernel.lower(), r.dtype, r.impl)).items():
        failed = [record for record in group if record.outcome == "failed"]
        if failed and impl not in trusted:
            evidence.distrusted.append(failed)
            continue
        for record in group:
            worst = max((measure.share for measure in record.measures), default=0)
            if record.outcome == "failed" and not 1 < worst <= NEAR_MISS:
                evidence.ignored.append(record)
            elif record.measures:
                evidence.counted.append(record)
    return evidence


def worst_errors(evidence: Evidence, table: Table) -> list[WorstError]:
    """The worst of `evidence` for each limit of `table`. The loose check's errors are shares, so its limit is 1."""
    by_limit = defaultdict(list)
    for record in evidence.counted:
        # A test that passes beyond a limit has planted the error itself.
        for measure in (each for each in record.measures if record.outcome == "failed" or each.share <= 1):
            key = LimitKey(record.kernel.lower(), record.dtype, measure.output.lower(), measure.metric)
            by_limit[key].append((measure, record))
    limits = {key: table[key.kernel][key.dtype].for_output(key.output).get(key.metric, 1.0) for key in by_limit}
    return [WorstError(key, *_worst(key.metric, by_limit[key]), limits[key]) for key in sorted(by_limit)]


def _worst(metric: str, measurements: list[tuple[Measure, Record]]) -> tuple[float, Record]:
    """The worst error that the table's limit must cover, after the slack that the checks add for small tensors.

    The largest tensors' `rms` counts in full, since still larger ones would get next to no slack.
    """
    least = min(measure.slack for measure, _ in measurements)

    def net(measure: Measure) -> float:
        if metric == "rms" and measure.slack == least:
            return measure.value
        return max(0.0, measure.value - measure.slack / MARGINS.get(metric, 1))

    measure, record = max(measurements, key=lambda pair: net(pair[0]))
    return net(measure), record


def propose(found: Iterable[WorstError], table: Table) -> dict[LimitKey, float]:
    """New values for each row of `table` for which errors were `found`, and for its existing overrides.

    An override is never tighter than its row: small errors may be luck, and another correct kernel would then fail.
    """
    proposal: dict[LimitKey, float] = {}
    wanted = (error for error in found if error.key.metric in MARGINS)
    for key, outputs in grouped(wanted, lambda error: error.key._replace(output="")).items():
        proposal.update(_for_row(key, outputs, table[key.kernel][key.dtype]))
    return proposal


def _for_row(key: LimitKey, outputs: list[WorstError], row: Row) -> Iterator[tuple[LimitKey, float]]:
    margin = FLOAT32_MARGIN if key.dtype == "float32" else MARGINS[key.metric]
    values = {error.key: _round_up(margin * error.worst) for error in outputs}
    inheriting = [error for error in outputs if key.metric not in row.overrides.get(error.key.output, {})]
    shared = max((values[error.key] for error in inheriting), default=max(values.values()))
    # An index output can be exact by luck, and a limit of 0 would then fail the first near tie.
    shared = shared or row.limits[key.metric]
    yield key, shared
    yield from ((error.key, max(values[error.key], shared)) for error in outputs if error not in inheriting)


def proposed_limit(proposal: Mapping[LimitKey, float], key: LimitKey) -> float | None:
    """The limit that `proposal` gives the output of `key`: its override, or else the row's value."""
    return proposal.get(key, proposal.get(key._replace(output="")))


def _round_up(value: float) -> float:
    """Rounds up to two digits. The first rounding keeps 1.5 × 0.2 from becoming 0.31."""
    return float(Context(prec=2, rounding=ROUND_CEILING).plus(Decimal(f"{value:.9g}")))
