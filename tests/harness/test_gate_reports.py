"""The verdict, and its four renderings."""

import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.gate import reports
from kernelgate.gate.findings import Finding, Verdict


def verdict_of(*pairs, accept=False):
    verdict = Verdict("main", accept, kernels={"k": "kernels/k.py changed"})
    verdict.add(*(Finding(status, "k", topic, "words") for status, topic in pairs))
    return verdict


@pytest.mark.parametrize(
    ("statuses", "exit_status"),
    [(["passed", "note", "not measured"], 0), (["passed", "not judged"], 2), (["not judged", "failed"], 1)],
)
def test_the_worst_finding_sets_the_exit_status(statuses, exit_status):
    verdict = verdict_of(*((status, "speed") for status in statuses))
    assert verdict.exit_status == json.loads(reports.as_json(verdict))["exit_status"] == exit_status


@pytest.mark.parametrize("topic", ["tolerances", "coverage", "base's checks"])
def test_the_flag_accepts_a_change_to_the_judge_and_the_report_shows_it(topic):
    assert "pass --accept-judge-changes" in reports.markdown(verdict_of(("failed", topic)))
    verdict = verdict_of(("failed", topic), accept=True)
    assert verdict.exit_status == 0
    assert reports.headline(verdict) == "pass, with accepted changes to the judge"
    assert "### Accepted by --accept-judge-changes" in reports.markdown(verdict)


@pytest.mark.parametrize("topic", ["checks", "speed", "memory"])
def test_the_flag_excuses_no_regression_of_the_kernel_itself(topic):
    assert verdict_of(("failed", topic), accept=True).exit_status == 1


def test_junit_passes_only_what_was_measured():
    statuses = ("passed", "failed", "not judged", "not measured", "accepted", "note")
    suite = ElementTree.fromstring(reports.junit(verdict_of(*((status, "speed") for status in statuses))))[0]
    assert [case[0].tag for case in suite.iter("testcase")] == ["system-out", "failure", "error", "skipped", "skipped"]
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "2"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.sampled_from(["<b>", "|", "\n", "```", "[a](b)", "@team", "\\", "\0", "\x1b[1m", "&", "x"])))
def test_names_and_messages_stay_text(pieces):
    words = "".join(pieces)
    verdict = Verdict(words)
    verdict.add(Finding("failed", words, "checks", words, words, f"{words}."))
    assert ElementTree.fromstring(reports.junit(verdict)).find(".//failure") is not None
    table, _, details = reports.markdown(verdict).partition("\n<details>")
    unescaped = re.sub(r"\\.", "", table.partition("-->")[2])
    assert not re.search(r"<|\[|`|@team", unescaped)
    assert unescaped.strip().splitlines()[-1].count("|") == 5
    fence = re.search("^`+", details, re.MULTILINE)[0]
    assert fence not in words


def test_thousands_of_failures_still_fit_a_pull_request_comment():
    verdict = Verdict("main")
    verdict.add(*(Finding("failed", "k", "checks", "x" * 999, f"test {n}", "y" * 9999) for n in range(2000)))
    text = reports.markdown(verdict)
    assert len(text) < 65_536
    assert "and 1940 more" in text


def test_junit_has_a_test_even_if_nothing_ran_and_no_two_share_a_name():
    assert len(ElementTree.fromstring(reports.junit(Verdict("main"))).findall(".//testcase")) == 1
    suite = ElementTree.fromstring(reports.junit(verdict_of(*[("failed", "checks")] * 3)))
    assert len({case.get("name") for case in suite.iter("testcase")}) == 3


def test_no_message_acts_on_a_workflows_log_or_breaks_a_file():
    words = "a\n::error::b \ud800"
    verdict = Verdict(words)
    verdict.add(Finding("failed", words, "checks", words, words, f"{words}."))
    assert not re.search(r"^\s*::", reports.text(verdict), re.MULTILINE)
    assert all(b"ud800" in render(verdict).encode() for render in (reports.text, *reports.FILES.values()))
