"""What a run left out, which checks never ran, and how much the search drew."""

from collections import Counter

from kernelgate.records import Record, Run, grouped
from kernelgate.report.text import first_line

_WHY = {"no GPU": "no GPU", "waived": "waived", "memory": "too little memory", "memory held": "memory held"}


def draws(records: list[Record]) -> list[str]:
    """A line with the number of each implementation's draws, if `records` have any."""
    drawn = sorted(grouped((record for record in records if record.draws), lambda record: record.subject).items())
    counts = ", ".join(f"{subject} {sum(record.draws for record in group):,}" for subject, group in drawn)
    return [f"draws of the search: {counts}"] if drawn else []


def left_out(records: list[Record]) -> list[str]:
    """Everything that was skipped, declined or waived, counted by reason."""
    counts: Counter[tuple[str, str]] = Counter()
    for record in records:
        if record.outcome == "unsupported":
            counts[first_line(record.message), record.kernel] += 1
        elif record.skip_cause == "waived":
            counts[" ".join(record.message.split()), f"{record.check} on {record.subject}"] += 1
        elif record.outcome == "skipped":
            counts[f"skipped: {first_line(record.message)}", record.kernel] += 1
        counts.update((note, record.subject) for note in record.notes)
    by_reason = grouped(sorted(counts), lambda key: key[0])
    return [f"{why}: {', '.join(f'{key[1]} ×{counts[key]}' for key in keys)}" for why, keys in by_reason.items()]


def never_ran(run: Run) -> list[str]:
    """Names the checks that never ran in `run`: one line for those that need a GPU, and one per implementation."""
    tests = grouped((record for record in run.records if record.impl), lambda record: (record.subject, record.check))
    reasons = {(subject, check): "no case for it" for subject, checks in run.no_case.items() for check in checks}
    reasons |= {key: _why_none_ran(group) for key, group in tests.items()}
    by_check = sorted(grouped((tests[key][0] for key in sorted(tests)), lambda record: record.check).items())
    names = []
    for check, records in by_check:
        missed = [record for record in records if reasons[record.subject, check] == "no GPU"]
        # A check that did run on some kernel is listed with those on which it didn't.
        spared = {record.kernel for record in records if record not in missed}
        places = dict.fromkeys(record.subject if record.kernel in spared else record.kernel for record in missed)
        if missed:
            names.append(f"{check} on {' and '.join(places)}" if spared else check)
    lines = [f"never ran, for want of a GPU: {', '.join(names)}"] if names else []
    others = sorted(key for key, why in reasons.items() if why not in ("", "no GPU"))
    for subject, keys in grouped(others, lambda key: key[0]).items():
        parts = [f"{', '.join(check for _, check in same)} ({why})" for why, same in grouped(keys, reasons.get).items()]
        lines.append(f"never ran on {subject}: {'; '.join(parts)}")
    return lines


def _why_none_ran(records: list[Record]) -> str:
    """Empty if any of these tests ran."""
    if any(record.outcome in ("passed", "failed") for record in records):
        return ""
    whys = {"declined" if each.outcome == "unsupported" else _WHY.get(each.skip_cause, "skipped") for each in records}
    return " or ".join(sorted(whys))
