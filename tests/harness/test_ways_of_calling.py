"""Each way of calling has a check, which a planted fault of that kind fails and the kernel itself passes."""

import dataclasses
import re

import pytest
import torch

from kernelgate.errors import Fault

from . import odd_faults, plain
from .running import run_check, trial_of

IN_A_WINDOW = [
    ("gradients_need_q_to_train", r"frozen_inputs.*-v\]", "when v alone requires a gradient:\ndv: "),
    ("inference_drops_the_scale", "inference.*-none", "when no input requires a gradient:\nout: "),
    ("no_grad_drops_the_scale", "inference.*-no_grad", "under torch.no_grad:\nout: "),
    ("inference_mode_drops_the_scale", "inference.*-inference_mode", "under torch.inference_mode:\nout: "),
    ("backward_spoils_what_was_saved", "backward_twice", "in a second backward pass.*\ndq: "),
    ("calls_share_a_workspace", "two_calls", "in the first of two calls.*\ndq: "),
    ("a_cache_ignores_the_scale", "changed_option", "with scale=.*\nout: "),
    ("a_cache_ignores_the_strides", "changed_strides", "a gap after each row.*\nout: "),
    ("a_cache_ignores_the_dtype", "changed_dtype", "same shape in torch.float16:\nout: "),
    ("a_head_stride_of_0_is_mended", "layout.*-v-broadcast_2", r"with v at strides \(\d+, \d+, 0, 1\)"),
    ("equal_inputs_share_a_gradient", "shared_tensor", "with one tensor as k and v:\ndk: "),
    ("nan_is_swallowed", r"nan_shows.*-q\]", "out is a number where the reference is NaN.*query=74"),
    ("nan_spreads_over_the_batch", "nan_stays.*-batch", "NaN in batch 1 .*out: .* NaN .*all in batch 2"),
]
IN_FLOAT16 = [
    ("an_intermediate_overflows", "scaled_loss", "with the loss scaled by .*\ndq: .* NaN"),
    ("autocast_casts_the_inputs", "autocast", "under torch.autocast to bfloat16:\nout: "),
    ("a_buffer_has_the_default_dtype", "default_dtype", r"set_default_dtype\(torch.bfloat16\):\nout: "),
]
IN_PREFIX_SUMS = [
    ("prefix_sums_are_taken_for_dense", "layout.*-cu_seqlens_q-fused", "with cu_seqlens_q "),
    ("prefix_sums_are_kept_by_address", "new_values", "new values in the same buffers:\nscores: "),
    ("prefix_sums_are_kept_by_shape", "new_values", "with new tensors .*\nscores: "),
]
FAULTS = [
    *(("sliding_window", "bfloat16", *fault) for fault in IN_A_WINDOW),
    *(("sliding_window", "float16", *fault) for fault in IN_FLOAT16),
    *(("compressed_scores", "bfloat16", *fault) for fault in IN_PREFIX_SUMS),
]


@pytest.mark.parametrize(("kernel", "dtype", "fault", "test", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_a_planted_fault_fails(context, kernel, dtype, fault, test, message):
    odd_faults.remembered.clear()
    with pytest.raises(Fault, match=re.compile(message, re.DOTALL)):
        run_check(trial_of(context, kernel, f"{odd_faults.__name__}:{fault}", dtype), test, context)


@pytest.mark.parametrize("test", ["frozen_inputs", "backward_twice", "two_calls", "scaled_loss"])
def test_the_wrapper_in_which_faults_are_planted_passes(context, test):
    trial = trial_of(context, "sliding_window", f"{odd_faults.__name__}:right", "float16")
    run_check(trial, test, context)
    assert "dq" in {measure.output for measure in trial.record.measures}


def test_plain_pytorch_may_follow_autocast_but_not_cast_on_its_own(context):
    trial = trial_of(context, "sliding_window", f"{plain.__name__}:sliding_window", "float16")
    run_check(trial, "autocast")
    assert trial.record.notes == ["autocast lowers the precision of its PyTorch operators"]

    def casting(q, *args, **options):
        q = q.bfloat16().half() if torch.is_autocast_enabled(q.device.type) else q
        return plain.sliding_window(q, *args, **options)

    trial.impl = dataclasses.replace(trial.impl, function=casting)
    with pytest.raises(Fault, match=r"under torch\.autocast"):
        run_check(trial, "autocast")


def test_options_that_a_kernel_refuses_together_are_passed_over(context):
    refused = []

    def choosy(q, k, v, window=17, *, scale=None):
        if window != (9, 5):
            refused.append(window)
            raise ValueError("this window doesn't go with the other arguments")
        return plain.sliding_window(q, k, v, window, scale=scale)

    trial = trial_of(context, "sliding_window", f"{plain.__name__}:sliding_window")
    trial.impl = dataclasses.replace(trial.impl, function=choosy)
    run_check(trial, "changed_option")
    assert refused
