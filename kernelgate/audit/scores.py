"""The end of an audit: its survivors and its scores, as text."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from kernelgate.audit import equivalents
from kernelgate.audit.mutant_runs import MutantResult
from kernelgate.audit.mutants import Mutant
from kernelgate.report.terminal import aligned


def score(results: Collection[MutantResult]) -> float | None:
    """The percentage killed of those that compile and aren't equivalent, if there are any."""
    counts = Counter(result.verdict for result in results)
    return 100 * counts["killed"] / judged if (judged := counts["killed"] + counts["survived"]) else None


def survivors(results: Mapping[Mutant, MutantResult]) -> Iterator[str]:
    for mutant, result in sorted(results.items(), key=lambda pair: (pair[0].file, pair[0].line)):
        if result.verdict == "survived":
            how = f"passed all {len(result.passed)} tests that reach it" if result.passed else "no test reaches it"
            yield from (f"Survivor {mutant.name.id} ({mutant.kind}): {how}", mutant.diff())
            yield f"If it can't change behaviour, add this to {equivalents.FILE_NAME}, and say why:"
            yield from (equivalents.entry(mutant.name), "")


def tables(
    results: Mapping[Mutant, MutantResult], users: Mapping[str, Sequence[str]], kernels: Sequence[str]
) -> Iterator[str]:
    """A mutant of shared code counts for each kernel that imports it, and once in the total."""
    rows = [["", "mutants", "don't compile", "equivalent", "survived", "killed", "score", "allclose(1e-2)"]]
    for kind in sorted({mutant.kind for mutant in results}):
        rows.append(_row(kind, [result for mutant, result in results.items() if mutant.kind == kind]))
    rows.append([""] * len(rows[0]))
    for kernel in kernels:
        rows.append(_row(kernel, [result for mutant, result in results.items() if kernel in users[mutant.file]]))
    rows.append(_row("all", results.values()))
    yield from aligned(rows, right=range(1, len(rows[0])))
    if failures := Counter(result.failure for result in results.values() if result.verdict == "killed"):
        yield f"Killed by: {', '.join(f'{failure} ×{count}' for failure, count in failures.most_common())}."


def _row(name: str, results: Collection[MutantResult]) -> list[str]:
    counts = Counter(result.verdict for result in results)
    shares = ["-", "-"]
    if (ours := score(results)) is not None:
        theirs = 100 * sum(bool(result.allclose) for result in results) / (counts["killed"] + counts["survived"])
        shares = [f"{ours:.1f}%", f"{theirs:.1f}%"]
    figures = [len(results), counts["invalid"], counts["equivalent"], counts["survived"], counts["killed"]]
    return [name, *map(str, figures), *shares]
