"""Finds where head asks less of a kernel than base does: in the table, in the spec, or in what really ran."""

from collections.abc import Iterator, Mapping, Sequence

from kernelgate.gate.findings import Finding, Status
from kernelgate.gate.messages import Inventory, Item
from kernelgate.records import Record
from kernelgate.report.terminal import grouped
from kernelgate.suite.tolerances import KEYS, Row

NEEDS_A_GPU = "needs a GPU"
"""Released, and no longer read: verdicts depend on `Record.skip_cause`."""


def in_rows(kernel: str, base: Mapping[str, Row], head: Mapping[str, Row]) -> Iterator[Finding]:
    for dtype, before in base.items():
        if dtype not in head:
            yield Finding("failed", kernel, "tolerances", "the row was removed", f"[{kernel}.{dtype}]")
            continue
        after = head[dtype]
        for output in ["", *sorted({*before.overrides, *after.overrides})]:
            # Adding or dropping an override changes that output's limit too.
            overridden = {*before.overrides.get(output, {}), *after.overrides.get(output, {})}
            for group, key in ((group, key) for group, keys in KEYS.items() for key in keys):
                old, new = before.for_output(output)[key], after.for_output(output)[key]
                if old != new and (not output or key in overridden):
                    summary = f"{group}.{key} was {'loosened' if new > old else 'tightened'} from {old:g} to {new:g}"
                    row = ".".join(filter(None, [kernel, dtype, output]))
                    yield Finding("failed" if new > old else "note", kernel, "tolerances", summary, f"[{row}]")


def in_spec(kernel: str, base: Inventory, head: Inventory) -> Iterator[Finding]:
    kinds = {
        "case": (base.cases, head.cases),
        "benchmark": (base.benchmarks, head.benchmarks),
        "back end": (base.backends, head.backends),
    }
    for kind, (before, after) in kinds.items():
        for name, item in before.items():
            if loss := _loss(item, after.get(name)):
                yield Finding("failed", kernel, "coverage", loss, f"{kind} {name}")
    if base.contract and head.contract and (loss := _loss(base.contract, head.contract)):
        yield Finding("failed", kernel, "coverage", loss, "the spec")
    if base.has_domain and not head.has_domain:
        yield Finding("failed", kernel, "coverage", "it was removed", "the domain")
    for waived, reason in head.waivers:
        if waived not in dict(base.waivers):
            yield Finding("failed", kernel, "coverage", f"newly waived: {reason}", waived)


def _loss(before: Item, after: Item | None) -> str:
    if after is None:
        return "it was removed"
    if not before.is_same_problem(after):
        old, new = (item.params if before.params != after.params else item.shapes for item in (before, after))
        changes = [
            f"{name} from {old.get(name, 'unset')} to {new.get(name, 'unset')}"
            for name in {**old, **new}
            if old.get(name) != new.get(name)
        ]
        return f"it is another problem under the same id: {', '.join(changes)}"
    lost = sorted(before.demands - after.demands)
    lost += [f"run in {dtype}" for dtype in before.dtypes if dtype not in after.dtypes]
    return f"it is no longer {', nor '.join(lost)}" if lost else ""


def in_runs(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Tests that went missing, are newly skipped, or compare less. Those with one cause make one finding."""
    now = {record.test: record for record in head}
    for (status, loss), records in grouped(base, lambda record: _lapse(record, now.get(record.test))).items():
        if loss:
            checks = ", ".join(dict.fromkeys(record.check for record in records))
            tests = "\n".join(record.test for record in records)
            yield Finding(status, kernel, "coverage", loss, f"{len(records)} of base's tests ({checks})", tests)


def _lapse(before: Record, after: Record | None) -> tuple[Status, str]:
    # What only waits for a GPU is a test all the same, and can be taken away on a CPU.
    counted = before.outcome in ("passed", "failed") or before.skip_cause == "no GPU"
    if not counted or (after and after.outcome == "failed"):
        return "passed", ""
    if after is None:
        return "failed", "removed"
    if after.outcome != "passed":
        if before.skip_cause == after.skip_cause == "no GPU":
            return "passed", ""
        status: Status = "not judged" if after.skip_cause in ("memory", "memory held") else "failed"
        return status, f"newly skipped: {after.message.partition(chr(10))[0]}"
    if before.check == "search":
        # What a draw compares changes with the domain, which is judged as a whole.
        if after.skip_cause == "memory" and before.skip_cause != "memory":
            return "not judged", "some draws no longer fit in the GPU's memory"
        return "passed", ""
    if before.outcome == "passed" and (waived := [note for note in after.notes if note not in before.notes]):
        return "failed", f"newly waived: {'; '.join(waived)}"
    if lost := {measure.output for measure in before.measures} - {measure.output for measure in after.measures}:
        return "failed", f"no longer compared: {', '.join(sorted(lost))}"
    return "passed", ""
