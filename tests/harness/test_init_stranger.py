"""Kernels that aren't attention, added by `init` with only a plain PyTorch reference and the default magnitudes."""

import contextlib
import functools
import shutil
from pathlib import Path

import pytest

from kernelgate import cli
from kernelgate.records import Run

from .running import run_pytest

PIECES = {"kernels": "kernels/{}.py", "references": "references/{}.py", "specs": "tests/test_{}.py"}

# The source that is replaced, what replaces it, and how a line of the message starts.
FAULTS = {
    ("rms_norm", "mean_over_the_padding"): ("tl.sum(h * h) / width", "tl.sum(h * h) / BLOCK", "out: max error"),
    ("rms_norm", "no_eps"): (" / width + eps", " / width", "out: max error"),
    ("rms_norm", "one_percent_off"): ("unit * weight, inside", "1.01 * unit * weight, inside", "out: "),
    ("rms_norm", "gradient_ignores_the_norm"): (" - unit * tl.sum(grad * weight * unit) / width", "", "dx: max error"),
    ("rms_norm", "last_token_not_summed"): ("shares.sum(0)", "shares[:-1].sum(0)", "dweight: max error"),
    ("matmul", "last_term_dropped"): ("(k[None, :] < K)", "(k[None, :] < K - 1)", "out: max error"),
    ("matmul", "narrow_accumulator"): ('"ieee")', '"ieee").to(a.dtype).to(tl.float32)', "out: "),
    ("matmul", "tf32"): ('"ieee"', '"tf32"', "out: max error"),
}


@pytest.fixture(scope="module")
def records_of(tmp_path_factory):
    """One run for each kernel: the right version under most checks, and the wrong ones under the numerical ones."""

    @functools.cache
    def run(kernel):
        folder = tmp_path_factory.mktemp(kernel)
        with contextlib.chdir(folder):
            assert cli.main(["init", kernel]) == 0
        for piece, target in PIECES.items():
            shutil.copy(Path(__file__).with_name("stranger") / piece / f"{kernel}.py", folder / target.format(kernel))
        source = (folder / "kernels" / f"{kernel}.py").read_text()
        options = ["-n0", f"--kernel={kernel}", "--save-run=run.json", "--impl=triton"]
        for (owner, fault), (right, wrong, _) in FAULTS.items():
            if owner == kernel:
                assert source.count(right) == 1
                (folder / f"{fault}.py").write_text(source.replace(right, wrong))
                options.append(f"--impl={fault}.py:{kernel}")
        chosen = "(triton- and not test_loose and not test_compiles) or test_strict or (test_value_range and tiny)"
        done = run_pytest(*options, "-k", chosen, cwd=folder)
        assert done.returncode == pytest.ExitCode.TESTS_FAILED, done.stdout
        return Run.load(folder / "run.json").records

    return run


@pytest.mark.parametrize("kernel", ["rms_norm", "matmul"])
def test_a_correct_kernel_passes(records_of, kernel):
    records = [record for record in records_of(kernel) if record.impl == "triton"]
    assert [record.message for record in records if record.outcome == "failed"] == []
    assert {"strict", "value_range", "layout", "guarded_memory"} <= {r.check for r in records if r.measures}


@pytest.mark.parametrize(("kernel", "fault"), FAULTS)
def test_a_planted_fault_fails_in_the_result_that_it_spoils(records_of, kernel, fault):
    failures = [r for r in records_of(kernel) if r.impl == f"{fault}.py:{kernel}" and r.outcome == "failed"]
    assert any(line.startswith(FAULTS[kernel, fault][2]) for record in failures for line in record.message.splitlines())
