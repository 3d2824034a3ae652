"""Finds a looser judge in what the runs really used, whichever file the change lies in."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from kernelgate.gate.findings import Finding
from kernelgate.records import Record

# Other inputs move one test's figures a good deal, and their median hardly at all.
_OF_THE_MEDIAN, _OF_ONE_TEST = 1.05, 2.0
_NOTABLE_SHARE = 0.02
_SAME_SIZE, _SAME_PATTERN = 2e-3, 0.05

Figures = Callable[[Record], dict[str, float]]
Change = tuple[float, float, str]
"""Before, after, and the test."""


def _paired(base: Sequence[Record], head: Sequence[Record], figures: Figures) -> dict[str, list[Change]]:
    """By dtype and figure. The search's draws move with its domain, and a path in an id moves the seed."""
    now = {record.test: record for record in head}
    found: dict[str, list[Change]] = {}
    for before in base:
        after = now.get(before.test)
        if after and before.notes == after.notes and before.check != "search" and "<" not in before.test:
            new = figures(after)
            for name, old in figures(before).items():
                if name in new:
                    found.setdefault(f"{before.dtype} {name}", []).append((old, new[name], before.test))
    return found


def _grown(changes: list[Change]) -> Change | None:
    def ratio(change: Change) -> float:
        return change[1] / change[0] if change[0] else float("inf") if change[1] else 1

    worst = max(changes, key=ratio)
    return worst if ratio(worst) > _OF_ONE_TEST or statistics.median(map(ratio, changes)) > _OF_THE_MEDIAN else None


def limits(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Whatever set them: another table, a plugin or a conftest.py."""

    def figures(record: Record) -> dict[str, float]:
        return {f"{measure.output} {measure.metric}": measure.limit for measure in record.measures}

    for subject, changes in _paired(base, head, figures).items():
        if (worst := max(changes, key=lambda change: change[1] - change[0]))[1] > worst[0]:
            summary = f"the limit that was applied grew from {worst[0]:g} to {worst[1]:g}"
            yield Finding("failed", kernel, "tolerances", summary, subject, worst[2])


def magnitudes(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """They don't depend on the kernel, so this holds even where it changed too, or makes no error at all."""

    def of(figure: str) -> Figures:
        return lambda record: {name: each[figure] for name, each in record.references.items() if figure in each}

    def drift(record: Record) -> dict[str, float]:
        return {each.output: 1 + each.slack for each in record.measures if each.metric == "max"}

    grown = {
        subject: worst
        for figures in (drift, of("typical roundoff"), of("mean roundoff"))
        for subject, changes in _paired(base, head, figures).items()
        if (worst := _grown(changes))
    }
    for subject, (old, new, test) in grown.items():
        summary = f"its reference allows up to {new / old:.3g} times as much error"
        yield Finding("failed", kernel, "tolerances", summary, subject, test)


def shrunken_errors(kernel: str, before: Sequence[Record], after: Sequence[Record]) -> Iterator[Finding]:
    """Both runs had the same kernel, so only the judge can have made its errors smaller."""
    notable = {
        f"{record.dtype} {measure.output} {measure.metric}"
        for record in before
        for measure in record.measures
        if measure.share > _NOTABLE_SHARE and measure.metric != "bias"
    }

    def figures(record: Record) -> dict[str, float]:
        # The floor keeps noise near zero from counting.
        return {f"{m.output} {m.metric}": max(m.value, _NOTABLE_SHARE * m.limit / 4) for m in record.measures}

    for subject, changes in _paired(after, before, figures).items():
        if subject in notable and (worst := _grown(changes)):
            summary = f"the same kernel's error shrank from {worst[1]:.3g} to {worst[0]:.3g}, so the judge is looser"
            yield Finding("failed", kernel, "tolerances", summary, subject, worst[2])


def other_values(kernel: str, base: Sequence[Record], rival: Sequence[Record]) -> Iterator[Finding]:
    """`rival` had the judge's files from base. If it expects other values, a part of the judge lies elsewhere."""

    def of(figure: str) -> dict[str, list[Change]]:
        # A kernel's own test may feed it its own results.
        generic = [record for record in base if record.variant]
        return _paired(generic, rival, lambda r: {name: x[figure] for name, x in r.references.items() if figure in x})

    moved = {name: test for name, each in of("size").items() for a, b, test in each if abs(b / a - 1) > _SAME_SIZE}
    moved |= {name: test for name, each in of("pattern").items() for a, b, test in each if abs(b - a) > _SAME_PATTERN}
    for subject, test in moved.items():
        summary = "the reference or the inputs changed, in a file that counts as the kernel's"
        yield Finding("failed", kernel, "base's checks", summary, subject, test)
