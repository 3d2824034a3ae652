"""How much the search drew, and which checks never ran."""

from collections import Counter, defaultdict

from kernelgate.records import Record, Run

_WHY = {"no GPU": "no GPU", "waived": "waived", "memory": "too little memory", "memory held": "memory held"}


def draws(records: list[Record]) -> list[str]:
    counts: Counter[str] = Counter()
    for record in records:
        counts[record.subject] += record.draws
    drawn = [f"{subject} {count:,}" for subject, count in sorted(counts.items()) if count]
    return [f"draws of the search: {', '.join(drawn)}"] if drawn else []


def never_ran(run: Run) -> list[str]:
    """Names the checks that never ran in `run`: one line for those that need a GPU, and one per implementation."""
    reasons: dict[tuple[str, str], set[str]] = defaultdict(set)
    kernels = {}
    for record in run.records:
        if record.impl:
            kernels[record.subject] = record.kernel
            reasons[record.subject, record.check].add(_why(record))
    for subject, checks in run.no_case.items():
        for check in checks:
            reasons[subject, check].add("no case for it")
    without_gpu: dict[str, dict[str, None]] = defaultdict(dict)
    others: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (subject, check), whys in sorted(reasons.items()):
        if whys == {"no GPU"}:
            without_gpu[check][subject] = None
        elif "" not in whys:
            others[subject][" or ".join(sorted(whys))].append(check)
    lines = [_wanting_a_gpu(without_gpu, kernels, set(reasons))] if without_gpu else []
    for subject, by_reason in others.items():
        parts = [f"{', '.join(checks)} ({why})" for why, checks in by_reason.items()]
        lines.append(f"never ran on {subject}: {'; '.join(parts)}")
    return lines


def _why(record: Record) -> str:
    """Why a test didn't run. Empty if it did."""
    if record.outcome == "skipped":
        return _WHY.get(record.skip_cause, "skipped")
    return "declined" if record.outcome == "unsupported" else ""


def _wanting_a_gpu(missed: dict[str, dict[str, None]], kernels: dict[str, str], every: set[tuple[str, str]]) -> str:
    """Lists the `missed` checks. One that did run on some kernel is listed with those on which it didn't."""
    names = []
    for check, subjects in sorted(missed.items()):
        tested = {subject for subject, other in every if other == check}
        spared = {kernels.get(subject) for subject in tested - subjects.keys()}
        places = dict.fromkeys(subject if kernels[subject] in spared else kernels[subject] for subject in subjects)
        names.append(f"{check} on {' and '.join(places)}" if spared else check)
    return f"never ran, for want of a GPU: {', '.join(names)}"
