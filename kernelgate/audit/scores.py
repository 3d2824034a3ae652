"""The end of an audit: its survivors and its scores, as text."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from kernelgate.audit import equivalents
from kernelgate.audit.hunt import Fate
from kernelgate.audit.mutants import Mutant
from kernelgate.tables import aligned


def score(fates: Collection[Fate]) -> float | None:
    """The percentage killed of those that compile and aren't equivalent, if there are any."""
    counts = Counter(fate.verdict for fate in fates)
    return 100 * counts["killed"] / judged if (judged := counts["killed"] + counts["survived"]) else None


def survivors(fates: Mapping[Mutant, Fate]) -> Iterator[str]:
    for mutant, fate in sorted(fates.items(), key=lambda pair: (pair[0].file, pair[0].line)):
        if fate.verdict == "survived":
            how = f"passed all {len(fate.passed)} tests that reach it" if fate.passed else "no test reaches it"
            yield from (f"Survivor {mutant.name.id} ({mutant.kind}): {how}", mutant.diff())
            yield f"If it can't change behaviour, add this to {equivalents.FILE_NAME}, and say why:"
            yield from (equivalents.entry(mutant.name), "")


def tables(fates: Mapping[Mutant, Fate], users: Mapping[str, Sequence[str]], kernels: Sequence[str]) -> Iterator[str]:
    """A mutant of shared code counts for each kernel that imports it, and once in the total."""
    rows = [["", "mutants", "don't compile", "equivalent", "survived", "killed", "score", "allclose(1e-2)"]]
    for kind in sorted({mutant.kind for mutant in fates}):
        rows.append(_row(kind, [fate for mutant, fate in fates.items() if mutant.kind == kind]))
    rows.append([""] * len(rows[0]))
    for kernel in kernels:
        rows.append(_row(kernel, [fate for mutant, fate in fates.items() if kernel in users[mutant.file]]))
    rows.append(_row("all", fates.values()))
    yield from aligned(rows, right=range(1, len(rows[0])))
    if failures := Counter(fate.failure for fate in fates.values() if fate.verdict == "killed"):
        yield f"Killed by: {', '.join(f'{failure} ×{count}' for failure, count in failures.most_common())}."


def _row(name: str, fates: Collection[Fate]) -> list[str]:
    counts = Counter(fate.verdict for fate in fates)
    shares = ["-", "-"]
    if (ours := score(fates)) is not None:
        theirs = 100 * sum(bool(fate.allclose) for fate in fates) / (counts["killed"] + counts["survived"])
        shares = [f"{ours:.1f}%", f"{theirs:.1f}%"]
    figures = [len(fates), counts["invalid"], counts["equivalent"], counts["survived"], counts["killed"]]
    return [name, *map(str, figures), *shares]
