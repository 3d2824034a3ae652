"""A kernel that declines most calls still gets every check, and a search within its limits."""

import pytest

from . import _tiny_suite
from .running import saved_run

NARROW = """
    import torch

    from tests.harness import plain


    def attention(q, k, v, *, causal=False):
        if q.dtype != torch.float16 or q.shape != k.shape or q.shape[1] % 128 or q.shape[3] != 64 or not q.numel():
            raise NotImplementedError("float16, equal lengths that are multiples of 128, and no groups")
        return plain.attention(q, k, v, causal=causal)


    def ignores_a_stride(q, k, v, *, causal=False):
        return attention(q, k, v if v.stride(3) == 1 else v.flip(3), causal=causal)


    @torch.no_grad()
    def forward_only(q, k, v, window=17, *, scale=None):
        return plain.sliding_window(q, k, v, window, scale=scale)


    def waits(q, k, v, *, causal=False):
        return attention(q, k, v, causal=causal)


    waits.waives = {"layout": "it takes dense tensors only"}


    def leaks(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k):
        raise NotImplementedError("it takes nothing")


    leaks.waives = {"a_nan_stays_in_its_sequence": "a test that a helper module defines", "layouts": "a typo"}
"""


@pytest.fixture
def run_with(tmp_path):
    def run(kernel, function, *options):
        path = _tiny_suite.write(tmp_path, {"narrow.py": NARROW}) / "narrow.py"
        return saved_run(tmp_path, f"--kernel={kernel}", f"--impl={path}:{function}", "--dtype=fp16", *options)

    return run


def test_every_check_runs_within_the_limits(run_with):
    process, run = run_with("attention", "attention", "-k", "not test_loose")
    assert process.returncode == 0, process.stdout
    assert {record.dtype for record in run.records if record.dtype} == {"float16"}
    passed = {record.check for record in run.records if record.outcome == "passed" and record.measures}
    assert passed >= {"strict", "layout", "guarded_memory", "value_range", "first_call", "new_values", "search"}
    assert passed >= {"frozen_inputs", "inference", "backward_twice", "two_calls", "scaled_loss", "shared_tensor"}
    assert sum(record.draws for record in run.records) >= 20
    assert "never ran" in process.stdout


def test_a_stride_fault_is_found_in_spite_of_them(run_with):
    _, run = run_with("attention", "ignores_a_stride", "-k", "test_layout")
    failed = [record.test for record in run.records if record.outcome == "failed"]
    assert failed
    assert all("-v-" in test for test in failed)


def test_a_forward_only_kernel_passes_the_kernels_own_tests(run_with):
    process, run = run_with("sliding_window", "forward_only", "-k", "not (test_loose or test_search or test_layout)")
    assert process.returncode == 0, process.stdout
    assert "backward" in process.stdout
    assert {measure.output for record in run.records for measure in record.measures} == {"out"}


def test_only_a_waiver_that_names_no_test_is_warned_of(run_with):
    process, _ = run_with("packed_attention", "leaks", "-k", "test_first_call")
    assert "waives 'layouts', which is no check; the nearest is 'layout'" in process.stdout
    assert "waives 'a_nan_stays_in_its_sequence'" not in process.stdout


def test_a_waiver_shows_with_its_reason(run_with):
    process, run = run_with("attention", "waits", "-k", "test_layout or test_first_call")
    assert process.returncode == 0, process.stdout
    assert "it takes dense tensors only" in process.stdout
    assert not [record for record in run.records if (record.check, record.outcome) == ("layout", "passed")]
