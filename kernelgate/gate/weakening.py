"""Finds where head asks less of a kernel than base does.

Each `in_*` function takes the kernel's name, then base's and head's side of one thing: the table, the spec, the tests
that ran, or the figures that those recorded. The last show a looser judge whichever file it lies in.
"""

import math
import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from kernelgate.gate.findings import Finding, Status
from kernelgate.gate.messages import Coverage, Inventory
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.records import Record, grouped
from kernelgate.report.text import first_line
from kernelgate.suite.tolerances import KEYS, Row

# The growth of a figure that counts, and the further growth that other random inputs explain.
_OF_THE_MEDIAN, _OF_ONE_TEST, _OF_OTHER_INPUTS = 1.05, 2.0, 1.3
_NOTABLE_SHARE = 0.02
_SAME_SIZE, _SAME_PATTERN = 2e-3, 0.05

Figures = Callable[[Record], dict[str, float]]
Pair = tuple[float, float, str]
"""A figure before and after, and its test."""


def in_rows(
    kernel: str, base: Mapping[str, Row], head: Mapping[str, Row], outputs: Collection[str]
) -> Iterator[Finding]:
    """Compares the limits that each of base's `outputs` gets. A new output may have any."""
    for dtype, before in base.items():
        if not (after := head.get(dtype)):
            yield Finding("failed", kernel, "tolerances", "the row was removed", f"[{kernel}.{dtype}]")
            continue
        for output in ["", *sorted({*before.overrides, *after.overrides}.intersection(outputs))]:
            # Adding or dropping an override changes that output's limit too.
            overridden = {*before.overrides.get(output, {}), *after.overrides.get(output, {})}
            for group, key in ((group, key) for group, keys in KEYS.items() for key in keys):
                old, new = before.for_output(output)[key], after.for_output(output)[key]
                if old != new and (not output or key in overridden):
                    summary = f"{group}.{key} was {'loosened' if new > old else 'tightened'} from {old:g} to {new:g}"
                    row = ".".join(filter(None, [kernel, dtype, output]))
                    yield Finding("failed" if new > old else "note", kernel, "tolerances", summary, f"[{row}]")


def in_spec(kernel: str, base: Inventory, head: Inventory) -> Iterator[Finding]:
    """Finds what was removed, changed or waived. A new back end may waive what it likes."""
    for name, before in base.parts.items():
        if loss := _loss(before, head.parts.get(name)):
            yield Finding("failed", kernel, "coverage", loss, name)
    new_backends = head.backends.keys() - base.backends.keys()
    for waived, reason in head.waivers.items():
        if waived not in base.waivers and waived.partition(" on ")[2] not in new_backends:
            yield Finding("failed", kernel, "coverage", f"newly waived: {reason}", waived)


def _loss(before: Coverage, after: Coverage | None) -> str:
    if after is None:
        return "it was removed"
    if changes := before.differences(after):
        return f"it is another problem under the same id: {', '.join(changes)}"
    lost = sorted(before.demands - after.demands)
    lost += [f"run in {dtype}" for dtype in before.dtypes if dtype not in after.dtypes]
    return f"it is no longer {', nor '.join(lost)}" if lost else ""


def in_tests(
    kernel: str, base: Sequence[Record], head: Sequence[Record], displaced: Collection[tuple[str, ...]] = ()
) -> Iterator[Finding]:
    """Finds tests that went missing, are newly skipped, or compare less. Those with one cause make one finding.

    A test that was `displaced` (see `worker.displaced_tests`) isn't missing if a new test of its check does as well.
    """
    now, known = {record.test: record for record in head}, {record.test for record in base}
    new = {(record.check, record.outcome, record.skip_cause) for record in head if record.test not in known}

    def lapse(old: Record) -> tuple[Status, str]:
        replaced = not new.isdisjoint([(old.check, "passed", ""), (old.check, old.outcome, old.skip_cause)])
        moved = replaced and (old.check, old.impl, old.dtype, old.variant) in displaced
        return ("passed", "") if moved else _lapse(old, now.get(old.test))

    for (status, loss), records in grouped(base, lapse).items():
        if loss:
            checks = ", ".join(dict.fromkeys(record.check for record in records))
            tests = "\n".join(record.test for record in records)
            yield Finding(status, kernel, "coverage", loss, f"{len(records)} of base's tests ({checks})", tests)


def _lapse(before: Record, after: Record | None) -> tuple[Status, str]:
    # A test that only lacks a GPU counts too, or a run on a CPU would let it be removed.
    counted = before.outcome in ("passed", "failed") or before.skip_cause == "no GPU"
    if not counted or (after and (after.outcome == "failed" or before.skip_cause == after.skip_cause == "no GPU")):
        return "passed", ""
    if after is None:
        return "failed", "removed"
    if after.outcome != "passed":
        status: Status = "not judged" if after.skip_cause in ("memory", "memory held") else "failed"
        return status, f"newly skipped: {first_line(after.message)}"
    if before.check == "search":
        # What a draw compares changes with the domain, which is judged as a whole.
        crowded = after.skip_cause == "memory" and before.skip_cause != "memory"
        return "not judged", "some draws no longer fit in the GPU's memory" * crowded
    if before.outcome == "passed" and (waived := [note for note in after.notes if note not in before.notes]):
        return "failed", f"newly waived: {'; '.join(waived)}"
    if lost := {measure.output for measure in before.measures} - {measure.output for measure in after.measures}:
        return "failed", f"no longer compared: {', '.join(sorted(lost))}"
    return "passed", ""


def in_other_tests(base: PytestRun, head: PytestRun, folder: Path, code_changed: bool) -> Iterator[Finding]:
    """Finds kernels' modules in `folder` that `pytest` now passes over and, if `code_changed`, lost other tests."""
    lost = [test for test, (outcome, _) in base.tests.items() if outcome == "collected" and (folder / test).exists()]
    lost += [test for test, (outcome, _) in base.tests.items() if outcome == "passed" and code_changed]
    # Where a module no longer imports, the module has the outcome.
    now = grouped(lost, lambda test: head.tests.get(test, head.tests.get(test.partition("::")[0], ("gone", "")))[0])
    for outcome, summary in {"gone": "`pytest` no longer runs them", "skipped": "newly skipped"}.items():
        if (tests := now.get(outcome)) and not head.trouble:
            yield Finding("failed", "", "coverage", summary, f"{len(tests)} of base's tests", "\n".join(tests))


def in_limits(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Compares the limits that the tests applied, which a plugin or a conftest.py can set too."""
    limits = _paired(base, head, lambda record: {f"{m.output} {m.metric}": m.limit for m in record.measures})
    for subject, pairs in limits.items():
        old, new, test = max(pairs, key=lambda pair: pair[1] - pair[0])
        if new > old:
            summary = f"the limit that was applied grew from {old:g} to {new:g}"
            yield Finding("failed", kernel, "tolerances", summary, subject, test)


def in_magnitudes(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Compares how much error the references allow. That doesn't depend on the kernel, which may have changed too."""

    def drift(record: Record) -> dict[str, float]:
        return {each.output: 1 + each.slack for each in record.measures if each.metric == "max"}

    kinds = (drift, _of_reference("typical roundoff"), _of_reference("mean roundoff"))
    grown = {subject: worst for figures in kinds for subject, worst in _grown(base, head, figures)}
    for subject, (old, new, test) in grown.items():
        summary = f"its reference allows up to {new / old:.3g} times as much error"
        yield Finding("failed", kernel, "tolerances", summary, subject, test)


def in_errors(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Finds errors that shrank. Both runs must have had the same kernel, so that only the judge can be the cause."""
    measures = [(record.dtype, each) for record in base for each in record.measures if each.metric != "bias"]
    notable = {f"{dtype} {each.output} {each.metric}" for dtype, each in measures if each.share > _NOTABLE_SHARE}

    def figures(record: Record) -> dict[str, float]:
        # The floor keeps noise near zero from counting.
        return {f"{m.output} {m.metric}": max(m.value, _NOTABLE_SHARE * m.limit / 4) for m in record.measures}

    for subject, (new, old, test) in _grown(head, base, figures):
        if subject in notable:
            summary = f"the same kernel's error shrank from {old:.3g} to {new:.3g}, so the judge is looser"
            yield Finding("failed", kernel, "tolerances", summary, subject, test)


def in_references(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Finds other expected values. Both runs must have had base's judge, so a part of the judge then lies elsewhere."""
    # A kernel's own test may feed the reference with the kernel's results.
    generic = [record for record in base if record.variant]
    sizes = _paired(generic, head, _of_reference("size")).items()
    moved = {name: test for name, pairs in sizes for old, new, test in pairs if abs(new / old - 1) > _SAME_SIZE}
    moved |= dict(_redrawn(generic, head))
    for subject, test in moved.items():
        summary = "the reference or the inputs changed, in a file that counts as the kernel's"
        yield Finding("failed", kernel, "base's checks", summary, subject, test)


def _of_reference(figure: str) -> Figures:
    return lambda record: {name: each[figure] for name, each in record.references.items() if figure in each}


def _redrawn(base: Sequence[Record], head: Sequence[Record]) -> list[tuple[str, str]]:
    """Each result and test for which the two references give other values."""
    patterns = _paired(base, head, _of_reference("pattern")).items()
    return [(name, test) for name, pairs in patterns for old, new, test in pairs if abs(new - old) > _SAME_PATTERN]


def _paired(base: Sequence[Record], head: Sequence[Record], figures: Figures) -> dict[str, list[Pair]]:
    """The `figures` of the tests that both sides ran alike, by dtype and name."""
    now = {record.test: record for record in head}
    found: dict[str, list[Pair]] = {}
    for before in base:
        after = now.get(before.test)
        # The search's draws move with its domain, and a path in an id moves the seed.
        if after and before.notes == after.notes and before.check != "search" and "<" not in before.test:
            new = figures(after)
            for name, old in figures(before).items():
                if name in new:
                    found.setdefault(f"{before.dtype} {name}", []).append((old, new[name], before.test))
    return found


def _grown(base: Sequence[Record], head: Sequence[Record], figures: Figures) -> Iterator[tuple[str, Pair]]:
    """Each of the `figures` that grew, with its worst test."""
    redrawn = {test for _, test in _redrawn(base, head)}

    def ratio(pair: Pair) -> float:
        old, new, test = pair
        return new / old / (_OF_OTHER_INPUTS if test in redrawn else 1) if old else math.inf if new else 1

    for subject, pairs in _paired(base, head, figures).items():
        if max(map(ratio, pairs)) > _OF_ONE_TEST or statistics.median(map(ratio, pairs)) > _OF_THE_MEDIAN:
            yield subject, max(pairs, key=ratio)
