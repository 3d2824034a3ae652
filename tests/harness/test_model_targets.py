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
    assert len(rows) == 10
    assert max(map(float, rows)) < 5


def test_compiling_prints_no_table(monkeypatch, capsys):
    monkeypatch.setattr(model_targets, "TASKS", model_targets.TASKS[:1])
    assert model_targets.main(["--tiny", "--compile-only"]) == 0
    assert capsys.readouterr().out == ""


def test_a_rival_that_runs_out_of_memory_loses_only_its_cell(context):
    model = model_targets.build(model_targets.MODELS["Llama 3.2 1B"] | model_targets.TINY, context.device)

    def work(_round):
        if model.config._attn_implementation == "eager":
            raise torch.OutOfMemoryError
        return torch.ones(1)

    ours, sdpa, eager, _, difference = model_targets.cells(model_targets.measure(model, work, seconds=1))
    assert (" ms" in ours, " ms" in sdpa, eager, difference) == (True, True, "out of memory", "0.0%")


def test_the_speed_up_compares_runs_of_one_round_with_the_faster_rival():
    """The host slows down in the middle of the second round."""
    seconds = {"kernelgate": [9, 1, 2, 2], "sdpa": [1, 1.1, 1.1, 2.2], "eager": [1, 3, 3]}
    found = {name: model_targets.Measurement(each, result=torch.ones(1)) for name, each in seconds.items()}
    assert model_targets.cells(found)[3] == "1.10×"


def test_new_lengths_never_come_twice(context):
    model = model_targets.build(model_targets.MODELS["Llama 3.2 1B"] | model_targets.TINY, context.device)
    work, seen = model_targets.workload(model, model_targets.NEW_LENGTHS, [9], 2), []
    model.model.register_forward_hook(lambda _, __, out: seen.append(out.past_key_values.get_seq_length()))
    for round_ in range(3):
        work(round_)
    assert seen == [9, 10, 7, 8, 5, 6]
