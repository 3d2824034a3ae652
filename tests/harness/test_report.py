"""The HTML page of `kernelgate report`."""

import base64
import html
import re
import zlib
from pathlib import Path

import pytest
import torch

from kernelgate import cli
from kernelgate.numerics import locate
from kernelgate.records import HUGE, HeatMap, Measure, Run
from kernelgate.report import grid, heat, page

from ._saved_runs import MARKUP, record, save, timed


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page_of(*records, **fields):
    assert cli.main(["report", save(Path("run.json"), *records, **fields)]) == 0
    return Path("report.html").read_text()


def using(share):
    return [Measure("out", "max", 4 * share, 4)]


def labels_in(picture):
    """The legend's label for each cell, decoded from the picture itself."""
    png = base64.b64decode(picture.source.partition(",")[2])
    width, pixels = int.from_bytes(png[16:20]), zlib.decompressobj().decompress(png[png.index(b"IDAT") + 4 :])
    rows = [pixels[start + 1 : start + 1 + width] for start in range(0, len(pixels), width + 1)]
    return [[heat.LEVELS[level][1] for level in row] for row in rows]


@pytest.mark.parametrize(
    ("records", "state", "text"),
    [
        ([record(measures=using(0.2)), record(measures=using(0.7))], "passed", "70%"),
        ([record(measures=using(0.95))], "tight", "95%"),
        ([record()], "passed", "✓"),
        ([record(measures=using(0.2)), record(outcome="skipped", measures=using(9))], "passed", "20%*"),
        ([record(outcome="unsupported"), record(outcome="skipped")], "absent", "not run"),
        ([record(measures=using(0.2)), record(outcome="failed")], "failed", "✗ 1"),
    ],
)
def test_a_cell_shows_the_worst_of_its_tests(records, state, text):
    cell = grid.grid_of(records).rows["norm", "triton", "bfloat16"]["strict"]
    assert (cell.state, cell.text) == (state, text)


def test_a_grid_of_many_checks_is_split_into_tables_that_fit_a_window():
    html = page.html({"run": Run({}, [record(f"check{number}") for number in range(45)])})
    assert [table.count('class="cell') for table in html.split('<table class="grid">')[1:]] == [15, 15, 15]


def test_the_grid_has_a_row_for_each_dtype_and_one_column_for_own_tests():
    found = grid.grid_of([record("a", variant=""), record("b", variant=""), record("layout"), record(dtype="float32")])
    assert found.checks == ["strict", "layout", "own tests"]
    assert [(key[2], list(cells)) for key, cells in found.rows.items()] == [
        ("bfloat16", ["own tests", "layout"]),
        ("float32", ["strict"]),
    ]


def test_a_bad_last_tile_is_drawn_under_its_own_tick():
    excess = torch.full((2, 200, 8), 0.3)
    excess[:, 192:] = 20
    axes = locate.axes_of(("head", "query", "dim"), excess.shape)
    picture = heat.picture_of(locate.heat_map("out", axes, excess))
    labels = labels_in(picture)
    assert labels == [["≤ ½"] * 8] * 48 + [["> 16"] * 8] * 2
    assert picture.rows.label == "query (200, 4 a cell)"
    assert (48 * picture.rows.pixels // len(labels), 192) in picture.rows.ticks


def test_the_colours_change_at_the_limit_and_set_nan_apart():
    picture = heat.picture_of(HeatMap("out", ["row", ""], [[0, 1, 2, 3], [0]], [4, 1], [[1], [1.01], [1e9], [HUGE]]))
    assert labels_in(picture) == [["≤ 1"], ["> 1"], ["> 64"], ["NaN or ∞"]]


@pytest.mark.parametrize(("starts", "size"), [([3, 40, 41, 90], 99), ([0, 3], 4), ([0], 4), ([*range(60)], 99)])
def test_an_axis_that_was_compared_in_part_is_marked(starts, size):
    picture = heat.picture_of(HeatMap("out", ["row", ""], [starts, [0]], [size, 1], [[2]] * len(starts)))
    assert picture.rows.label == f"row ({size}, sampled)"


def test_a_failed_cell_leads_to_its_message_heat_map_and_rerun_command():
    heat_map = HeatMap("out", ["row", "dim"], [[0], [0]], [1, 1], [[9]])
    wrong = record("layout", outcome="failed", message="too big", heat_maps=[heat_map], rerun="pytest again")
    page = page_of(wrong, record(outcome="failed", message="it crashed"), exit_status=1)
    targets = [page.split(f'id="{link}"')[1].split("</details>")[0] for link in re.findall('href="#(.*?)"', page)]
    assert re.search("it crashed.*No heat map", targets[0], re.DOTALL)
    assert re.search("too big.*data:image/png.*pytest again", targets[1], re.DOTALL)


def test_names_and_messages_stay_text_and_nothing_is_fetched():
    names = {"kernel": MARKUP, "dtype": MARKUP}
    heat_map = HeatMap(MARKUP, [MARKUP, MARKUP], [[0], [0]], [1, 1], [[9]])
    page = page_of(
        record(MARKUP, **names, outcome="failed", message=f"{MARKUP}\udcff", rerun=MARKUP, heat_maps=[heat_map]),
        record(**names, impl=MARKUP, variant=MARKUP, measures=[Measure(MARKUP, MARKUP, 1, 2)], notes=[MARKUP]),
        timed(MARKUP, 1, case=MARKUP, source=MARKUP, **names),
        device=MARKUP,
        not_covered=[MARKUP],
    )
    assert "<script" not in page
    assert "\"'" not in page
    assert MARKUP in html.unescape(page)
    assert all(link.startswith(("#", "data:")) for link in re.findall('(?:href|src)="(.*?)"', page))


@pytest.mark.parametrize(
    ("records", "status", "verdict"),
    [
        ([record()], 0, "Passed"),
        ([record(outcome="failed")], 1, "Failed"),
        ([record()], 2, "Not passed: pytest ended with exit status 2"),
        ([], 0, "No kernel was tested"),
    ],
)
def test_only_a_run_that_passed_is_shown_as_passed(records, status, verdict):
    assert re.findall("<b>(.*?).</b>", page_of(*records, exit_status=status)) == [verdict]


def test_what_was_not_covered_is_said():
    skipped, waived = record(outcome="skipped", message="needs a GPU"), record(notes=["repeatability is waived"])
    said = page_of(skipped, waived, not_covered=["fa3 is absent"]).split('class="not-covered"')[1].split("</ul>")[0]
    for words in ("needs a GPU", "repeatability is waived", "fa3 is absent", "timed nothing"):
        assert words in said


def test_speed_stands_beside_peers_and_the_ceiling():
    wrong = record("benchmark", impl="flex", variant="T5-forward", outcome="skipped", message="its result is wrong")
    page = page_of(timed("triton", 2e-3), timed("fa2", 5e-3), wrong)
    text = " ".join(re.sub("<.*?>", " ", page).split())
    assert "triton (ours) 2.00 3.00 1.50 TB/s 50% of copy 64.0 25 fa2 5.00 7.50 2.50× 0.60 TB/s 20% of copy" in text
    assert "flex skipped: its result is wrong" in text
    assert re.findall(r'style="width: (.*?)%"', page) == ["50.0", "20.0"]


def test_each_run_has_a_section_of_its_own():
    runs = [save(Path("a.json"), record(), device="GPU A"), save(Path("b.json"), record(), device="GPU B")]
    assert cli.main(["report", *runs, "-o", "new/both.html"]) == 0
    sections = Path("new/both.html").read_text().split("<section")[1:]
    assert [re.findall("GPU [AB]", section) for section in sections] == [["GPU A"], ["GPU B"]]


def test_an_earlier_report_is_replaced_and_no_other_file_is(capsys):
    assert page_of(record(), device="GPU A") != page_of(record(), device="GPU B")
    saved = Path("run.json").read_bytes()
    assert cli.main(["report", "run.json", "-o", "run.json"]) == 2
    assert "this command did not write it" in capsys.readouterr().err
    assert Path("run.json").read_bytes() == saved


@pytest.mark.parametrize(("name", "complaint"), [("missing.json", "can't read"), ("cut.json", "is not a whole run")])
def test_a_bad_run_gets_a_short_error_and_no_page(capsys, name, complaint):
    Path("cut.json").write_text(Path(save(Path("run.json"), record())).read_text()[:-9])
    assert cli.main(["report", "run.json", name]) == 2
    assert complaint in capsys.readouterr().err
    assert not Path("report.html").exists()
