"""A seeded sample of the corpus: correct kernels pass with default magnitudes, and planted faults fail."""

import json
import subprocess
import sys

import pytest

from . import corpus
from .running import ROOT

SAMPLES = {"opinfo": 40, "authors": 8, "models": 3, "liger": 8, "fla": 3}


def run_corpus(*arguments):
    command = [sys.executable, "-m", corpus.__name__, "--workers=1", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1200)


def verdicts(folder):
    return [outcome["verdict"] for outcome in json.loads((folder / "outcomes.json").read_text())["outcomes"]]


@pytest.mark.parametrize("group", corpus.GROUPS)
def test_a_sample_meets_the_targets(context, group):
    if missing := corpus.missing(group):
        pytest.skip(f"it needs {' and '.join(missing)}")
    process = run_corpus(group, "-v", f"--sample={SAMPLES[group]}", f"--device={context.device.type}")
    assert process.returncode == 0, process.stdout


def test_saved_calls_can_be_judged_without_their_device(context, tmp_path):
    cases = ["authors", "-k", "(swiglu-eager|adam)/bfloat16"]
    run_corpus(*cases, "--defer=authors", f"--device={context.device.type}", "--output", tmp_path)
    assert verdicts(tmp_path) == ["unjudged"] * 2
    assert run_corpus(*cases, "--again", tmp_path, "--output", tmp_path / "again").returncode == 0
    assert verdicts(tmp_path / "again") == ["passed"] * 2
