"""The script that times whole models, at toy sizes."""

import re

import pytest
import torch

from .. import model_targets
from .running import ROOT


@pytest.fixture(autouse=True)
def one_round(context, monkeypatch):
    monkeypatch.setenv("KERNELGATE_DEVICE", context.device.type)
    monkeypatch.setattr(model_targets, "MOST_ROUNDS", 1)


def test_it_writes_a_row_for_each_model_and_task_into_the_manual(tmp_path):
    page = tmp_path / "page.md"
    page.write_bytes((ROOT / "docs/transformers.md").read_bytes())
    assert model_targets.main(["--tiny", "--write", str(page)]) == 0
    rows = re.findall(r"^\| (?:Llama|small).* ms.*× \| (.*)% \|$", page.read_text("utf-8"), re.MULTILINE)
    assert len(rows) == 8
    assert max(map(float, rows)) < 5


def test_compiling_prints_no_table(monkeypatch, capsys):
    monkeypatch.setattr(model_targets, "TASKS", model_targets.TASKS[:1])
    assert model_targets.main(["--tiny", "--compile-only"]) == 0
    assert capsys.readouterr().out == ""


def test_a_rival_that_runs_out_of_memory_loses_only_its_cell(context):
    model = model_targets.build(model_targets.MODELS["Llama 3.2 1B"] | model_targets.TINY, context.device)

    def work():
        if model.config._attn_implementation == "eager":
            raise torch.OutOfMemoryError
        return torch.ones(1)

    ours, sdpa, eager, _, difference = model_targets.cells(model_targets.measure(model, work))
    assert (" ms" in ours, " ms" in sdpa, eager, difference) == (True, True, "out of memory", "0.0%")
