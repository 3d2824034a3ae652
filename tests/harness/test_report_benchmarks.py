"""`kernelgate report --benchmarks`: Markdown tables and a chart."""

import re
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate import cli
from kernelgate.report.benchmarks import BEGIN, END, spliced
from kernelgate.report.text import escaped

from ._saved_runs import MARKUP, record, save, timed

OURS = timed("triton", 2e-3)


@pytest.fixture
def page(tmp_path):
    return tmp_path / "benchmarks.md"


def report(page, *records, **fields):
    return cli.main(["report", save(page.with_name("run.json"), *records, **fields), "--benchmarks", str(page)])


def chart(page, tag):
    return list(ElementTree.parse(page.with_suffix(".svg")).iterfind(f".//{{*}}{tag}"))


def test_a_row_sets_the_public_function_beside_back_ends_and_peers(page):
    others = [timed("fa2", 5e-3, source="flash-attn 2.8"), timed("triton", 1.9e-3)]
    assert report(page, timed("default", 2e-3), *others, not_covered=["fa3 is absent"]) == 0
    lines = page.read_text().splitlines()
    ours = "| norm forward | T5 | 2.00 | 3.00 | 1.50 TB/s | 50% of copy | 64.0 | 25 |"
    assert f"{ours} triton 1.90 (0.95×; 64.0)<br>fa2 5.00 (2.50×; 64.0) |" in lines
    assert {"### GPU A, 2026-01-02", "- fa2 is flash-attn 2.8", "- fa3 is absent"} <= set(lines)


def test_shapes_are_grouped_by_their_ids_and_ordered_by_size(page):
    report(page, *(timed("triton", 1, case) for case in ("T50-x10", "near-T7", "T16384", "T4096")))
    found = re.findall(r"^#### (\w+)|^\| norm forward \| (\S+)", page.read_text(), re.MULTILINE)
    assert ["".join(pair) for pair in found] == ["Usual", "T4096", "T16384", "Nearby", "near-T7", "Ten", "T50-x10"]


def test_a_result_of_ours_that_was_wrong_gets_no_time_and_no_ratio(page):
    report(page, record("benchmark", variant="T5-forward", outcome="failed"), timed("fa2", 5e-3), exit_status=1)
    assert "| T5 | not timed |  |  |  |  |  | fa2 5.00 (64.0)<br>triton: failed |" in page.read_text()
    assert "This run did not pass" in page.read_text()


def test_runs_are_never_compared_with_each_other(page):
    runs = [save(page.with_name("a"), OURS), save(page.with_name("b"), timed("fa2", 1), device="GPU B")]
    assert cli.main(["report", *runs, "--benchmarks", str(page)]) == 0
    assert re.findall("^### (GPU .)", page.read_text(), re.MULTILINE) == ["GPU A", "GPU B"]
    assert "×" not in page.read_text()


def test_the_chart_draws_ours_and_a_peer_to_one_scale(page):
    report(page, OURS, timed("fa2", 4e-3))
    bar, mark = chart(page, "g/{*}rect")[0], chart(page, "g/{*}path[@transform]")[0]
    peer = float(re.findall(r"[\d.]+", mark.get("transform"))[0]) - float(bar.get("x"))
    assert float(bar.get("width")) == 2 * peer > 0


def test_names_stay_text(page):
    report(page, *(timed(impl, 1, MARKUP, kernel=MARKUP, source=END) for impl in ("triton", MARKUP)), device=MARKUP)
    row = next(line for line in page.read_text().splitlines() if "TB/s" in line)
    assert len(re.findall(r"(?<!\\)\|", row)) == 10
    assert not re.search(r"(?<!\\)<script", page.read_text())
    assert page.read_text().count(END) == 1
    assert MARKUP in [text.text for text in chart(page, "text")]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text("ab _*`<>[]|&\\\n"))
def test_escaping_loses_nothing_and_leaves_no_markup(text):
    assert re.sub(r"\\(.)", r"\1", escaped(text)) == " ".join(text.split())
    assert not re.search(r"[*`<>\[\]|&\n]|(?<![ab])_|_(?![ab])", re.sub(r"\\.", ".", escaped(text)))


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text("a\r\n<"), st.text("a\r\n<"))
def test_only_the_marked_region_is_rewritten(before, after):
    new = spliced(f"{before}{BEGIN}old{END}{after}", "new")
    assert re.fullmatch(rf"{before}{BEGIN}\s+new\s+{END}{after}", new)
    assert spliced(new, "new") == new


@pytest.mark.parametrize("text", ["prose", f"{END}\n{BEGIN}", f"{BEGIN}\n{END}\n{BEGIN}\n{END}"])
def test_a_page_without_one_pair_of_markers_is_left_alone(page, capsys, text):
    page.write_text(text)
    assert report(page, OURS) == 2
    assert "it must hold the line" in capsys.readouterr().err
    assert (page.read_text(), page.with_suffix(".svg").exists()) == (text, False)


def test_a_run_without_timings_is_refused(page, capsys):
    assert report(page, record()) == 2
    assert "holds no timing" in capsys.readouterr().err
