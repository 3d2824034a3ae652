"""Proposes strict limits from the errors that correct implementations made."""

import math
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


class Measurement(NamedTuple):
    measure: Measure
    record: Record


@dataclass
class Evidence:
    measurements: dict[LimitKey, list[Measurement]] = field(default_factory=lambda: defaultdict(list))
    distrusted: list[list[Record]] = field(default_factory=list)
    """For each implementation that was left out of a row, the tests that it failed."""
    near_misses: list[Record] = field(default_factory=list)
    """Failed tests of trusted implementations that count."""
    ignored: list[Record] = field(default_factory=list)
    """Failed tests of trusted implementations that don't."""


@dataclass(frozen=True)
class WorstError:
    """One output's worst error in one metric, beside its limit."""

    key: LimitKey
    worst: float
    source: Record
    limit: float

    @property
    def headroom(self) -> float:
        return self.limit / self.worst if self.worst else math.inf


def gather(records: Iterable[Record], trusted: Collection[str] = ()) -> Evidence:
    """Sorts the errors in `records` by limit. An implementation that fails in a row counts only if `trusted`."""
    evidence = Evidence()
    ran = (record for record in records if record.impl and record.outcome in ("passed", "failed"))
    for (kernel, dtype, impl), group in grouped(ran, lambda r: (r.kernel.lower(), r.dtype, r.impl)).items():
        failed = [record for record in group if record.outcome == "failed"]
        if failed and impl not in trusted:
            evidence.distrusted.append(failed)
            continue
        for record in group:
            if record.outcome == "failed":
                near = 1 < max((measure.share for measure in record.measures), default=0) <= NEAR_MISS
                (evidence.near_misses if near else evidence.ignored).append(record)
                if not near:
                    continue
            for measure in record.measures:
                # A test that passes beyond a limit has planted the error itself.
                if record.outcome == "failed" or measure.share <= 1:
                    key = LimitKey(kernel, dtype, measure.output.lower(), measure.metric)
                    evidence.measurements[key].append(Measurement(measure, record))
    return evidence


def worst_errors(evidence: Evidence, table: Table) -> list[WorstError]:
    """The worst of `evidence` for each limit of `table`. The loose check's errors are shares, so its limit is 1."""
    found = []
    for kernel, rows in table.items():
        for dtype, row in rows.items():
            for key in sorted(key for key in evidence.measurements if key[:2] == (kernel, dtype)):
                limit = row.for_output(key.output).get(key.metric, 1.0)
                found.append(WorstError(key, *_worst(key.metric, evidence.measurements[key]), limit))
    return found


def _worst(metric: str, measurements: list[Measurement]) -> tuple[float, Record]:
    """The worst error that the table's limit must cover, after the slack that the checks add for small tensors.

    The largest tensors' `rms` counts in full, since still larger ones would get next to no slack.
    """
    least = min(measure.slack for measure, _ in measurements)

    def net(measure: Measure) -> float:
        if metric == "rms" and measure.slack == least:
            return measure.value
        return max(0.0, measure.value - measure.slack / MARGINS.get(metric, 1))

    measure, record = max(measurements, key=lambda measurement: net(measurement.measure))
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
