"""A kernel may refuse a layout or declare which it needs, and is never wrong on one in silence."""

import contextlib
import dataclasses

import pytest
import torch

from kernelgate import Domain, Fault, Size, Unsupported
from kernelgate.checks import Subject, all_checks

from .running import run_check, trial_for
from .test_repeated_calls import SPEC_OF_PRODUCT

VARYING = {"layout", "huge_offsets", "changed_strides", "repeated_calls"}


def failed_checks(context, function, own=False, layout=None, **changes):
    inputs = [dataclasses.replace(SPEC_OF_PRODUCT.inputs[0], layout=layout), SPEC_OF_PRODUCT.inputs[1]]
    spec = dataclasses.replace(SPEC_OF_PRODUCT, inputs=inputs, **changes)
    impl = dataclasses.replace(trial_for(context, spec, function, partial=False).impl, own=own)
    failed, compared = set(), set()
    for check in (check for check in all_checks() if check.name in VARYING):
        for variant in check.variants(Subject(spec, impl, torch.bfloat16, first_dtype=True)):
            trial = dataclasses.replace(trial_for(context, spec, function), impl=impl)
            try:
                with contextlib.suppress(Unsupported):
                    if "compile" not in variant.id:
                        check.run(trial, variant)
            except Exception:
                failed.add(check.name)
            compared |= {check.name} if trial.record.measures else set()
    assert compared | failed == VARYING
    return failed


def raising(error):
    def product(a, b):
        if not a.is_contiguous():
            raise error
        return a * b

    return product


def assuming(holds):
    return lambda a, b: (a if holds(a) else a.flip(1)) * b


REFUSALS = [NotImplementedError(), ValueError("a"), AssertionError(), RuntimeError("a must be contiguous")]


@pytest.mark.parametrize("function", [*map(raising, REFUSALS), lambda a, b: a.view(-1).view_as(b) * b])
def test_a_kernel_may_refuse_a_layout_unless_its_spec_says_otherwise(context, function):
    assert not failed_checks(context, function, own=True)
    assert failed_checks(context, function, own=True, takes_any_layout=True) == VARYING


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA error: misaligned address"), IndexError(), Fault("out of bounds")]
)
def test_a_crash_is_no_refusal(context, error):
    assert failed_checks(context, raising(error)) == VARYING


@pytest.mark.parametrize(
    ("holds", "too_weak", "layout"),
    [
        (lambda a: a.stride(1) == 1, None, "dense_rows"),
        (torch.Tensor.is_contiguous, None, "contiguous"),
        (torch.Tensor.is_contiguous, "dense_rows", "contiguous"),
        (lambda a: a.is_contiguous() and a.data_ptr() % 16 == 0, "contiguous", "fixed"),
    ],
)
def test_an_assumed_layout_fails_until_it_is_declared(context, holds, too_weak, layout):
    assert "layout" in failed_checks(context, assuming(holds), layout=too_weak)
    assert not failed_checks(context, assuming(holds), layout=layout)


def test_a_declaration_excuses_no_other_input(context):
    assert (
        failed_checks(context, lambda a, b: assuming(torch.Tensor.is_contiguous)(b, a), layout="contiguous") == VARYING
    )


@pytest.mark.parametrize(
    ("function", "layout", "passes"),
    [
        (raising(ValueError("a")), None, True),
        (assuming(torch.Tensor.is_contiguous), "contiguous", True),
        (assuming(torch.Tensor.is_contiguous), None, False),
    ],
)
def test_the_search_keeps_the_same_contract(context, function, layout, passes):
    spec = dataclasses.replace(
        SPEC_OF_PRODUCT,
        inputs=[dataclasses.replace(SPEC_OF_PRODUCT.inputs[0], layout=layout), SPEC_OF_PRODUCT.inputs[1]],
        make_inputs=lambda draw, rows=5: {"a": draw.normal(rows, 67), "b": draw.normal(rows, 67)},
        domain=Domain({"rows": Size(2, 3)}),
    )
    trial = trial_for(context, spec, function, partial=False)
    with contextlib.nullcontext() if passes else pytest.raises(Fault, match="called as strict,a="):
        for part in range(6):
            run_check(trial, f"search.*pairs-{part}", context)
    assert trial.record.measures
