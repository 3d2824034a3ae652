"""What `kernelgate calibrate` prints."""

from collections.abc import Iterator, Mapping

from kernelgate.calibration import MARGINS, NEAR_MISS, Evidence, LimitKey, WorstError, proposed_limit
from kernelgate.records import Record, grouped
from kernelgate.report.terminal import aligned
from kernelgate.suite.tolerances import Table

_METRICS = ("rms", "max", "bias", "loose")


def report(
    evidence: Evidence, found: list[WorstError], proposal: Mapping[LimitKey, float], table: Table
) -> Iterator[str]:
    by_row = grouped(found, lambda error: error.key[:2])
    for kernel, rows in table.items():
        for dtype in rows:
            if (kernel, dtype) not in by_row:
                yield from (f"[{kernel}.{dtype}] was not measured, and stays as it is", "")
                continue
            yield f"[{kernel}.{dtype}] {_sources(evidence, kernel, dtype)}"
            yield from (f"  {line}" for line in _lines(by_row[kernel, dtype], proposal))
            yield ""
    yield from _failures(evidence)
    strict = [error for error in found if error.key.metric in MARGINS]
    if found and all(record.check != "search" for record in evidence.counted):
        yield "No drawn case was measured, so these limits may fail a correct kernel at other shapes."
    if loosened := sum(_loosens(error, proposal) for error in strict):
        yield f"The proposal LOOSENS {loosened} limits, which `kernelgate gate` accepts only as an intended change."
    if found and all(record.device.startswith("CPU") for record in evidence.counted):
        yield "No GPU was measured. Its larger cases and its own arithmetic can give greater errors."


def _sources(evidence: Evidence, kernel: str, dtype: str) -> str:
    records = [record for record in evidence.counted if (record.kernel.lower(), record.dtype) == (kernel, dtype)]
    impls = ", ".join(sorted({record.impl for record in records}))
    devices = " and ".join(sorted({record.device for record in records}))
    return f"{len(records):,} tests of {impls} on {devices}"


def _loosens(error: WorstError, proposal: Mapping[LimitKey, float]) -> bool:
    return (proposed_limit(proposal, error.key) or 0) > error.limit


def _lines(found: list[WorstError], proposal: Mapping[LimitKey, float]) -> list[str]:
    rows = [["metric", "output", "worst", "limit", "headroom", "proposed", "", "worst in"]]
    for error in sorted(found, key=lambda error: _METRICS.index(error.key.metric)):
        key, source, value = error.key, error.source, proposed_limit(proposal, error.key)
        remarks = ["override"] * (key in proposal) + ["LOOSER"] * _loosens(error, proposal)
        headroom = f"{error.limit / error.worst:,.2f}×" if error.worst else "-"
        figures = [f"{error.worst:.3g}", f"{error.limit:g}", headroom, "-" if value is None else f"{value:g}"]
        where = " ".join(filter(None, [source.impl, source.check, source.variant]))
        rows.append([key.metric, key.output, *figures, ", ".join(remarks), where])
    return aligned(rows, right=range(2, 6))


def _failures(evidence: Evidence) -> Iterator[str]:
    for failed in evidence.distrusted:
        first = failed[0]
        yield f"LEFT OUT of [{first.kernel}.{first.dtype}]: {first.impl}, which failed {_listed(failed)}"
    if evidence.distrusted:
        yield "If such an implementation is right and the limit wrong, pass --trust=NAME."
    if near_misses := [record for record in evidence.counted if record.outcome == "failed"]:
        yield f"Counted on trust, though they failed: {_listed(near_misses)}"
    if evidence.ignored:
        yield f"Not counted, being beyond {NEAR_MISS:g}× a limit or failed otherwise: {_listed(evidence.ignored)}"


def _listed(records: list[Record]) -> str:
    return f"{len(records)} tests, such as {records[0].test}" if len(records) > 1 else records[0].test
