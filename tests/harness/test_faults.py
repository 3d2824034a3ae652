"""A planted fault of every kind fails the suite, with a message that points at its cause."""

import dataclasses
import re

import pytest
import torch

from kernelgate.checks import Subject, arguments
from kernelgate.errors import Fault
from kernelgate.kernels.attn_residual import attn_residual
from kernelgate.kernels.compressed_scores import compressed_scores
from kernelgate.kernels.sliding_window import sliding_window

from . import faults, serving
from .running import plant, run_check, trial_for, trial_of


@pytest.fixture(autouse=True)
def _on_the_cpu(context):
    if context.on_gpu:
        pytest.skip("some of these faults would end a CUDA context: test_faults_on_gpu.py has those for a GPU")


@pytest.mark.parametrize("fault", faults.ALL, ids=lambda fault: fault.kind)
def test_a_planted_fault_fails_where_the_correct_kernel_passes(context, tmp_path, fault):
    correct = trial_of(context, "attention", "tests.harness.small_attention:attention", fault.dtype)
    run_check(correct, fault.test)
    with pytest.raises(Fault, match=re.compile(fault.message, re.DOTALL)):
        run_check(trial_of(context, "attention", plant(tmp_path, fault.edits), fault.dtype), fault.test)


def packed_offsets_rounded(q, k, kernel_size, kernel_stride, cu_seqlens_q, *rest, **options):
    aligned = torch.cat([cu_seqlens_q[:-1] // 16 * 16, cu_seqlens_q[-1:]])
    return compressed_scores(q, k, kernel_size, kernel_stride, aligned, *rest, **options)


def lse_gradient_ignored(*args, **options):
    out, lse = attn_residual(*args, **options)
    return out, lse * 0 + lse.detach()


def eps_ignored(values, queries, eps=2**-23):
    return attn_residual(values, queries, 1e-6 if eps == 2**-23 else eps)


def window_capped_at_32(q, k, v, window=17, **options):
    return sliding_window(q, k, v, 32 if window == 33 else window, **options)


@pytest.mark.parametrize(
    ("kernel", "function", "test", "message"),
    [
        ("compressed_scores", packed_offsets_rounded, "guarded_memory", "scores: .* where the reference is not"),
        ("attn_residual", lse_gradient_ignored, "single_gradient.*-lse", "with a gradient for lse alone:\ndvalues"),
        ("attn_residual", eps_ignored, "value_range.*tiny", "lse: max error|dvalues: max error"),
        ("sliding_window", window_capped_at_32, "strict.*window33", "out: max error"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_faults_that_only_other_kernels_can_have(context, kernel, function, test, message):
    with pytest.raises(Fault, match=message):
        run_check(trial_of(context, kernel, f"{__name__}:{function.__name__}"), test)


def test_a_spec_that_never_varies_an_option_fails(context):
    trial = trial_of(context, "sliding_window", "triton")
    trial.spec = dataclasses.replace(trial.spec, cases=[c for c in trial.spec.cases if "scale" not in c.params])
    with pytest.raises(Fault, match="no small case varies scale"):
        arguments.options_varied(trial, None, Subject(trial.spec, trial.impl, trial.dtype, True))


def test_all_options_that_never_vary_are_named_at_once(context):
    def decode(q, k, v, table, lens, longest=None, causal=True, scale=1.0): ...

    trial = trial_for(context, dataclasses.replace(serving.PAGED, kernel=decode), decode)
    with pytest.raises(Fault, match=r"varies causal \(by default True\), scale \(by default 1.0\)\."):
        arguments.options_varied(trial, None, Subject(trial.spec, trial.impl, trial.dtype, True))


def test_a_formula_that_cannot_be_compiled_is_compared_as_it_is(context, capfd):
    def formula(q, k, v, table, lens, longest):
        return serving.gathering(q, k, v, table, lens) if max(lens.tolist()) > 0 else q

    spec = dataclasses.replace(serving.PAGED, reference=formula)
    trial = trial_for(context, spec, serving.decoder())
    run_check(trial, "loose")
    assert re.search(r"uncompiled, .* at test_faults.py:\d+\), .*tolist.*`compiled`", trial.record.notes[0])
    assert not capfd.readouterr().err
    with pytest.raises(Fault, match=r"uncompiled.*\nout: "):
        run_check(trial_for(context, spec, lambda *args: -serving.decoder()(*args)), "loose")


def test_a_differentiable_output_that_carries_no_gradient_breaks_the_contract(context):
    trial = trial_of(context, "sliding_window", "triton")
    run_check(trial, "gradient_contract")
    trial.impl = dataclasses.replace(trial.impl, function=torch.no_grad()(sliding_window))
    with pytest.raises(Fault, match="out must carry a gradient"):
        run_check(trial, "gradient_contract")
