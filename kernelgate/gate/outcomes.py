"""Turns the outcomes of pytest's runs into findings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kernelgate.gate.findings import Finding, Status, Topic
from kernelgate.gate.pytest_runs import PytestRun
from kernelgate.records import Measure, Record, grouped
from kernelgate.report.text import first_line

_GROWTH, _NOTABLE_SHARE = 1.1, 0.02
_LONGEST_SUMMARY = 200


def of_kernel(kernel: str, topic: Topic, result: PytestRun, base: Sequence[Record], picked: bool) -> Iterator[Finding]:
    """What failed, passed and was skipped among the tests of `kernel` in `result`. `base` has base's own records.

    Of a kernel that was `picked`, some test must have run.
    """
    records = result.of(kernel)
    failed_before = {record.test for record in base if record.outcome == "failed"}
    for record in records:
        if record.outcome == "failed":
            summary = first_line(record.message) + " (base fails it too)" * (record.test in failed_before)
            rerun = f"\n\nrerun: {record.rerun}" if topic == "checks" else ""
            yield Finding("failed", kernel, topic, summary, record.test, record.message + rerun)
    counts = Counter(record.outcome for record in records)
    if result.trouble:
        # A run that left no result may have been killed, which says nothing about the kernels.
        status: Status = "failed" if result.run.exit_status else "not judged"
        yield Finding(status, kernel, topic, "the run did not go through", detail=result.trouble)
    elif result.clears(kernel):
        yield Finding("passed", kernel, topic, f"{counts['passed']} of {len(records)} tests passed")
    elif not counts["failed"]:
        yield Finding("failed" if picked else "not measured", kernel, topic, "no test ran")
    # A waiver is reported from the spec.
    left_out = [r for r in records if r.outcome in ("skipped", "unsupported") and r.skip_cause != "waived"]
    for reason, group in grouped(left_out if topic == "checks" else [], lambda r: first_line(r.message)).items():
        status = "not judged" if group[0].skip_cause == "memory held" else "not measured"
        yield Finding(status, kernel, topic, reason, f"{len(group)} skipped")


def of_others(topic: Topic, result: PytestRun, base: PytestRun, place: str) -> Iterator[Finding]:
    """The same for the other tests, which ran in the folder `place`. Of head's, a failure never leaves a pass."""
    # What fails in base's copy too may lack something there, and so isn't blamed on the change.
    shared: Status = "not judged" if topic == "checks" else "not measured"
    by_outcome = grouped(result.tests, lambda test: result.tests[test][0])
    for test in by_outcome.get("failed", ()):
        message = result.tests[test][1]
        errors = [line[1:].strip() for line in message.splitlines() if line.startswith("E ")]
        summary = (errors[0] if errors else first_line(message))[:_LONGEST_SUMMARY]
        if base.tests.get(test, [""])[0] == "failed":
            yield Finding(shared, "", topic, f"base fails it too: {summary}", place + test, message)
        else:
            yield Finding("failed", "", topic, summary, place + test, message)
    if result.trouble:
        summary = "`pytest` did not go through" + ", on base either" * bool(base.trouble)
        yield Finding(shared if base.trouble else "failed", "", topic, summary, place, result.trouble)
    elif passed := by_outcome.get("passed"):
        yield Finding("passed", "", topic, f"{len(passed)} other tests passed", place)
    skipped = by_outcome.get("skipped", []) if topic == "checks" else []
    for reason, tests in grouped(skipped, lambda test: first_line(result.tests[test][1])).items():
        yield Finding("not measured", "", topic, reason, f"{len(tests)} skipped", "\n".join(tests))


def error_growth(kernel: str, base: Sequence[Record], head: Sequence[Record]) -> Iterator[Finding]:
    """Notes each error of `kernel` that grew within its limit, over the tests that pass in `base` and in `head`."""
    common = {record.test for record in base if record.outcome == "passed" and record.check != "search"}
    common &= {record.test for record in head if record.outcome == "passed"}
    before, after = (_worst([record for record in side if record.test in common]) for side in (base, head))
    grown = [
        (key, old, new)
        for key, new in after.items()
        if (old := before.get(key))
        and new.value > max(_GROWTH * old.value, old.value + _NOTABLE_SHARE * (new.limit + new.slack))
    ]
    for subject, entries in grouped(grown, lambda entry: entry[0][0]).items():
        (_, impl, check), old, new = max(entries, key=lambda entry: entry[2].value - entry[1].value)
        summary = f"grew from {old.value:.3g} to {new.value:.3g}, {new.share:.0%} of the limit ({check}, {impl})"
        yield Finding("note", kernel, "errors", summary, subject, figures={"base": old.value, "head": new.value})


def _worst(records: Sequence[Record]) -> dict[tuple[str, str, str], Measure]:
    measures = [(record, measure) for record in records for measure in record.measures]
    return {
        (f"{record.dtype} {measure.output} {measure.metric}", record.impl, record.check): measure
        for record, measure in sorted(measures, key=lambda pair: pair[1].value)
    }
