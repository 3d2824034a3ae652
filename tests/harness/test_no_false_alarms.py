"""False alarms are faults too: plain PyTorch passes every generic check with the same table."""

import contextlib

import pytest
import torch

from kernelgate import suite
from kernelgate.checks import Subject, all_checks

from . import plain
from .running import ROOT, trial_of

KERNELS = [kernel for kernel in suite.kernel_files(ROOT) if hasattr(plain, kernel)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_plain_pytorch_passes(context, kernel, dtype):
    request = f"{plain.__name__}:{kernel}"
    first = trial_of(context, kernel, request, dtype)
    subject = Subject(first.spec, first.impl, first.dtype, first_dtype=first.dtype == torch.bfloat16)
    compared = set()
    # The loose check would spend minutes in torch.compile, and the layouts of other dtypes show nothing new.
    left_out = {"loose"} if subject.first_dtype else {"loose", "layout", "huge_offsets", "repeated_calls", "search"}
    for check in (check for check in all_checks() if check.needs is None and check.name not in left_out):
        for variant in check.variants(subject):
            if not variant.case.gpu_only and not variant.case.many_programs:
                trial = trial_of(context, kernel, request, dtype)
                with contextlib.suppress(pytest.skip.Exception):
                    check.run(trial, variant, context)
                compared |= {check.name} if trial.record.measures else set()
    assert compared >= {"strict", "guarded_memory", "value_range", "first_call", "new_values"}
