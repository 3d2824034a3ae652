"""A verdict as text for the terminal, Markdown for the pull request, JSON and JUnit."""

import dataclasses
import html
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable
from xml.etree import ElementTree

from kernelgate.gate.findings import NO_VERDICT, OF_THE_JUDGE, PASS, REGRESSION, Finding, Status, Verdict
from kernelgate.report.text import encodable, escaped, plain

FORMAT, VERSION = "kernelgate-gate", 1
_WORDS = {PASS: "pass", REGRESSION: "regression", NO_VERDICT: "could not judge"}
_SECTIONS: dict[Status, str] = {
    "failed": "Failed",
    "not judged": "Could not be judged",
    "accepted": "Accepted by --accept-judge-changes",
    "not measured": "Not measured",
    "note": "Notes",
    "passed": "Passed",
}
_IF_INTENDED = "If the change to the table, cases, references or checks is intended, pass --accept-judge-changes."
_IF_UNRUNNABLE = (
    "Mend the tests that fail on base too. If they can't run in a copy of the tree, pass --skip-tests PATH."
)
# GitHub cuts a comment at 65,536 characters.
_MOST_ROWS, _MOST_DETAILS, _DETAIL_LENGTH, _CELL_LENGTH = 60, 3, 2000, 200


def headline(verdict: Verdict) -> str:
    words = _WORDS[verdict.exit_status]
    if verdict.exit_status == NO_VERDICT:
        return f"{words}: {verdict.having('not judged')[0].summary}"
    if verdict.exit_status == REGRESSION:
        return f"{words} in {', '.join(dict.fromkeys(finding.topic for finding in verdict.having('failed')))}"
    if not verdict.kernels and not verdict.findings:
        return f"{words}: no file differs from base's, so nothing was run"
    untimed = {finding.kernel for finding in verdict.having("not measured") if finding.topic == "speed"}
    untimed -= {finding.kernel for finding in verdict.having("passed") if finding.topic == "speed"}
    caveats = ["with accepted changes to the judge"] * bool(verdict.having("accepted"))
    caveats += [f"without judging the speed of {', '.join(sorted(untimed))}"] * bool(untimed)
    return ", ".join([words, *caveats])


def _preamble(verdict: Verdict) -> list[str]:
    lines = [f"Base: {verdict.base} {verdict.commit[:12]}".rstrip()]
    if verdict.environment:
        lines.append("Measured with: " + ", ".join(f"{name} {value}" for name, value in verdict.environment.items()))
    return lines + [f"Picked {kernel}: {reason}" for kernel, reason in verdict.kernels.items()]


def _hints(verdict: Verdict) -> list[str]:
    unrunnable = any((each.kernel, each.topic) == ("", "checks") for each in verdict.having("not judged"))
    acceptable = any(each.topic in OF_THE_JUDGE for each in verdict.having("failed"))
    return [_IF_INTENDED] * acceptable + [_IF_UNRUNNABLE] * unrunnable


def _title(finding: Finding) -> str:
    return ": ".join(filter(None, [finding.kernel, finding.topic, finding.subject]))


def _detailed(findings: list[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.detail and finding.detail not in finding.summary][:_MOST_DETAILS]


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length // 2]} … {text[-length // 2 :]}"


def _rest(findings: list[Finding]) -> list[str]:
    more = len(findings) - _MOST_ROWS
    return [f"and {more} more, which gate.json holds (see --output)"] * (more > 0)


def text(verdict: Verdict) -> str:
    lines = _preamble(verdict)
    # The worst comes last, where a terminal shows it.
    for status, heading in reversed(_SECTIONS.items()):
        if findings := verdict.having(status):
            lines += ["", heading]
            detailed = _detailed(findings)
            for finding in findings[:_MOST_ROWS]:
                lines.append(f"  {_title(finding)}: {finding.summary}")
                lines += [textwrap.indent(_cut(finding.detail, _DETAIL_LENGTH), " " * 6)] * (finding in detailed)
            lines += _rest(findings)
    lines += ["", *_hints(verdict), f"kernelgate gate: {headline(verdict)}"]
    return plain("\n".join(lines) + "\n")


def markdown(verdict: Verdict) -> str:
    lines = [f"<!-- {FORMAT} {VERSION} -->", f"## kernelgate: {escaped(headline(verdict))}", ""]
    lines += [f"- {escaped(line)}" for line in _preamble(verdict)]
    lines += ["", *_hints(verdict)]
    for status, heading in _SECTIONS.items():
        if findings := verdict.having(status):
            lines += ["", f"### {heading}", "", "| Kernel | Topic | Of | Result |", "|---|---|---|---|"]
            for finding in findings[:_MOST_ROWS]:
                cells = (finding.kernel, finding.topic, finding.subject, finding.summary)
                lines.append(f"| {' | '.join(escaped(_cut(cell, _CELL_LENGTH)) for cell in cells)} |")
            lines += ["", *_rest(findings)]
            for finding in _detailed(findings):
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", finding.detail))])
                title = html.escape(" ".join(_title(finding).split()))
                lines += ["", f"<details><summary><code>{title}</code></summary>", ""]
                lines += [fence, _cut(finding.detail, _DETAIL_LENGTH), fence, "", "</details>"]
    return encodable("\n".join(lines).rstrip() + "\n")


def as_json(verdict: Verdict) -> str:
    outcome = {"verdict": _WORDS[verdict.exit_status], "exit_status": verdict.exit_status}
    data = encodable({"format": FORMAT, "version": VERSION, **outcome, **dataclasses.asdict(verdict)})
    return json.dumps(data, indent=1) + "\n"


def junit(verdict: Verdict) -> str:
    """Only what was measured and passed is a passing test."""
    tags = {"failed": "failure", "not judged": "error", "accepted": "skipped", "not measured": "skipped"}
    findings = [finding for finding in verdict.findings if finding.status != "note"]
    # Readers of JUnit take a file without a test for a run that broke down, and merge tests of one name.
    findings = findings or [Finding("passed", "", "setup", headline(verdict), "what changed")]
    names: Counter[tuple[str, str]] = Counter()
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name="kernelgate gate", tests=str(len(findings)))
    properties = ElementTree.SubElement(suite, "properties")
    for name, value in {"format": FORMAT, "version": VERSION, "base": verdict.commit, **verdict.environment}.items():
        ElementTree.SubElement(properties, "property", name=name, value=str(value))
    for finding in findings:
        name = " ".join(plain(f"{finding.topic}: {finding.subject or finding.summary}").split())
        names[finding.kernel, name] += 1
        name += f" ({names[finding.kernel, name]})" * (names[finding.kernel, name] > 1)
        case = ElementTree.SubElement(suite, "testcase", classname=finding.kernel or "gate", name=name)
        if tag := tags.get(finding.status):
            ElementTree.SubElement(case, tag, message=f"{finding.status}: {finding.summary}").text = finding.detail
        else:
            ElementTree.SubElement(case, "system-out").text = finding.summary
    for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.SubElement(suite, "system-out").text = text(verdict)
    ElementTree.indent(suites)
    # XML can't hold most control characters, even escaped.
    document = re.sub("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", "\ufffd", ElementTree.tostring(suites, "unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{encodable(document)}\n'


FILES: dict[str, Callable[[Verdict], str]] = {"gate.md": markdown, "gate.json": as_json, "gate.xml": junit}
