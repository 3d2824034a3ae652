"""The specs of packed, paged, merged and biased attention pass correct code, and catch the faults of real kernels."""

import contextlib
from pathlib import Path

import pytest
import torch

from kernelgate import Fault, Unsupported
from kernelgate.checks import Subject, all_checks

from . import serving_faults, small_serving
from .running import trial_of

pytestmark = pytest.mark.usefixtures("interpreter_only")


def run_checks(context, kernel, request, dtype, wanted):
    """Runs each small variant that is `wanted(check, case)`, and returns the names of the checks that compared."""
    first, compared = trial_of(context, kernel, request, dtype), set()
    subject = Subject(first.spec, first.impl, first.dtype, first_dtype=first.dtype == torch.bfloat16)
    for check in (check for check in all_checks() if check.needs is None):
        for variant in check.variants(subject):
            if wanted(check.name, variant.case) and not variant.case.gpu_only and not variant.case.many_programs:
                trial = trial_of(context, kernel, request, dtype)
                with contextlib.suppress(pytest.skip.Exception):
                    check.run(trial, variant, context)
                compared |= {check.name} if trial.record.measures else set()
    return compared


def is_new(kernel, case):
    """Other tests cover `attention` without a bias."""
    return kernel != "attention" or "bias" in case.params


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("kernel", serving_faults.BY_KERNEL)
def test_the_correct_version_passes(context, kernel, dtype):
    def wanted(check, case):
        # These spend their time in torch.compile or in planning, and other dtypes show nothing new in most checks.
        slow = check in ("loose", "repeated_calls") or case.id == "pairs"
        return is_new(kernel, case) and (
            not slow if dtype == "bfloat16" else check in ("strict", "value_range", "scaled_loss")
        )

    assert "strict" in run_checks(context, kernel, f"{small_serving.__name__}:{kernel}", dtype, wanted)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_merge_may_take_a_part_at_a_time_and_reuse_its_rounded_results(context, dtype):
    request, wanted = f"{small_serving.__name__}:merge_in_turn", {"strict", "value_range"}
    assert run_checks(context, "merge_attention", request, dtype, lambda check, _: check in wanted) == wanted


def before_biases(q, k, v, *, causal=False, scale=None, return_lse=False):
    return small_serving.attention(q, k, v, causal=causal, scale=scale, return_lse=return_lse)


def forwarding(*tensors, **options):
    return before_biases(*tensors, **options)


@pytest.mark.parametrize("function", ["before_biases", "forwarding"])
def test_a_function_from_before_biases_declines_only_the_calls_with_one(context, function):
    trial = trial_of(context, "attention", f"{__name__}:{function}")
    trial.verify(trial.inputs(Sq=5, H=2, D=8, causal=True))
    with pytest.raises(Unsupported, match="bias"):
        trial.verify(trial.inputs(Sq=5, H=2, D=8, bias="QK"))


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [(kernel, fault) for kernel, faults in serving_faults.BY_KERNEL.items() for fault in faults],
    ids=lambda value: getattr(value, "kind", value),
)
def test_a_planted_fault_fails(context, tmp_path, kernel, fault):
    source = Path(small_serving.__file__).read_text()
    for old, new in fault.edits.items():
        assert source.count(old) == 1, old
        line = source[source.rindex("\n", 0, source.index(old)) + 1 :]
        source = source.replace(old, new.replace("\n", "\n" + line[: -len(line.lstrip())]))
    (tmp_path / "planted.py").write_text(source)
    request = f"{tmp_path / 'planted.py'}:{kernel}"
    with pytest.raises(Fault, match=rf"\b{fault.wrong}(:| was never written)"):
        run_checks(
            context, kernel, request, "bfloat16", lambda check, case: check == fault.check and is_new(kernel, case)
        )
