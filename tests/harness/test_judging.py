"""What counts beside the values that are compared: the rest of a sampled result, the inputs, and lost gradients."""

import contextlib
import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernelgate import Case, Expected, Input, Output, Sample, Spec
from kernelgate.errors import Fault
from kernelgate.numerics import checksums

from .running import trial_for, trial_of


def double(x):
    return x * 2


DOUBLING = Spec(
    kernel=double,
    inputs=[Input("x", ("row", "column"), "dx")],
    outputs=[Output("out", ("row", "column"), differentiable=True)],
    make_inputs=lambda draw, rows: {"x": draw.normal(rows, 3)},
    cases=[Case(f"R{rows}", {"rows": rows}, probe=rows == 65) for rows in (0, 1, 65, 4001)],
    reference=double,
)


@pytest.mark.parametrize(
    ("sampled", "outside", "passes"),
    [
        (1.0, 7.0, True),
        (1.0, math.nan, False),
        (1.0, math.inf, False),
        (1.0, -math.inf, False),
        (-math.inf, -math.inf, True),
        (-math.inf, math.nan, False),
    ],
)
def test_the_rest_holds_no_nan_and_infinities_only_if_the_sample_does(sampled, outside, passes, context):
    expected = Expected(torch.tensor([sampled]), torch.ones(1), sample=Sample((3,), {0: torch.tensor([1])}))
    trial = trial_for(context, DOUBLING, double)
    actual = torch.tensor([0.0, sampled, outside], dtype=trial.dtype, device=trial.device)
    with contextlib.nullcontext() if passes else pytest.raises(Fault, match="outside the part that was compared"):
        trial.judge({"out": actual}, {"out": expected})


@pytest.mark.parametrize("reference_breaks", [False, True])
def test_a_changed_input_is_named_before_anything_is_judged(context, reference_breaks):
    trial = trial_of(context, "sliding_window", "triton")
    kernel, expected = trial.impl.function, trial.spec.expected

    def spoiling(q, *args, **options):
        results = kernel(q, *args, **options)
        q.data[0, 0] = math.nan
        return results

    trial.impl = dataclasses.replace(trial.impl, function=spoiling)
    trial.spec = dataclasses.replace(trial.spec, expected=(lambda _: {}["q"]) if reference_breaks else expected)
    with pytest.raises(Fault, match=r"^the call changed q"):
        trial.verify(trial.inputs(N=5, H=1, D=16))
    assert not trial.record.measures


def test_a_changed_index_never_reaches_the_reference(context):
    trial = trial_of(context, "selected_attention", "triton")
    kernel, asked = trial.impl.function, []

    def spoiling(q, k, v, block_indices, *args, **options):
        results = kernel(q, k, v, block_indices.clone(), *args, **options)
        block_indices += 10**6
        return results

    trial.impl = dataclasses.replace(trial.impl, function=spoiling)
    trial.spec = dataclasses.replace(trial.spec, expected=asked.append)
    with pytest.raises(Fault, match=r"^the call changed block_indices"):
        trial.verify(trial.inputs(lengths=(2,)))
    assert not asked


@pytest.mark.parametrize("victim", ["x", "the gradient of out"])
def test_a_change_to_one_element_of_a_large_tensor_is_found(context, victim):
    def spoil(tensor):
        tensor.data[-1, 1] = 2

    def spoiling(x):
        out = x * 2
        out.register_hook(spoil) if victim != "x" else spoil(x)
        return out

    x = torch.ones(2**23 + 1, 3, dtype=torch.bfloat16, device=context.device)[:, :2]
    trial_for(context, DOUBLING, double).run({"x": x}, {"out": torch.ones_like(x)})
    with pytest.raises(Fault, match=rf"changed {victim}: in 1 of its 5 blocks.*\[row=8388608, column=0\]"):
        trial_for(context, DOUBLING, spoiling).run({"x": x}, {"out": torch.ones_like(x)})


@given(
    st.sampled_from([torch.bool, torch.float8_e5m2, torch.bfloat16, torch.float32, torch.int64, torch.float64]),
    st.lists(st.integers(2, 7), min_size=1, max_size=3),
    st.randoms(),
)
def test_checksums_follow_the_bits_and_their_places_but_not_the_strides(dtype, shape, chance):
    values = (
        torch.randn(shape, generator=torch.Generator().manual_seed(chance.getrandbits(31))).mul(9).round().to(dtype)
    )
    changes = [values.flip(0) if dtype.itemsize > 1 else values, values.double().neg().to(dtype), values.clone()]
    changes[-1].view(torch.uint8).view(-1)[chance.randrange(values.nbytes)] ^= 1
    with pytest.MonkeyPatch.context() as patch:
        checksums.of_blocks(values)
        patch.setattr(checksums, "_BLOCK_ELEMENTS", 6)
        before = checksums.of_blocks(values)
        assert torch.equal(before, checksums.of_blocks(torch.stack([values, values], -1)[..., 1]))
        for changed in changes:
            same = torch.equal(changed.view(torch.uint8), values.view(torch.uint8))
            assert torch.equal(checksums.of_blocks(changed), before) == same


class _Refusing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError


def verify_rows(context, function, rows):
    """As the only test of its process."""
    trial = trial_for(context, DOUBLING, function)
    trial.verify(trial.inputs(rows=rows))
    return trial.record


@pytest.mark.parametrize(
    ("detaches", "rows"),
    [
        (lambda x: len(x) > 1000, 4001),
        (lambda x: x.dtype == torch.bfloat16, 65),
    ],
    ids=["long", "one dtype"],
)
def test_a_gradient_that_is_dropped_in_some_calls_fails(context, detaches, rows):
    with pytest.raises(Fault, match="out carries no gradient, although the implementation has a backward pass for R"):
        verify_rows(context, lambda x: double(x.detach() if detaches(x) else x), rows)


@pytest.mark.parametrize(("detaches", "case"), [(lambda x: len(x) > 1, 1), (lambda x: len(x) < 1000, 3)])
def test_a_gradient_that_is_dropped_on_the_probe_fails_where_there_is_one(context, detaches, case):
    trial = trial_for(context, DOUBLING, lambda x: double(x.detach() if detaches(x) else x))
    with pytest.raises(Fault, match="has a backward pass here, but gives no gradient for R65"):
        trial.require_backward_on_probes(trial.verify_case(DOUBLING.cases[case]))


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (torch.no_grad()(double), 4001),
        (lambda x: double(x.detach() if len(x) else x), 4001),
        (lambda x: double(x if len(x) else x.detach()), 0),
        (lambda x: _Refusing.apply(x) if len(x) > 1000 else double(x), 4001),
    ],
    ids=["forward-only", "forward-only, but for empty inputs", "detached empty inputs", "declined"],
)
def test_a_backward_pass_may_be_absent_or_declined(context, function, rows):
    assert verify_rows(context, function, rows).notes == ["backward is unsupported"]


def scaled(x, weights=None, scale=1.0):
    return x * scale


@pytest.mark.parametrize(
    ("reference", "message"),
    [(lambda scale, x: x * scale, None), (lambda y, scale: y * scale, None), (lambda scale, y: y, "kernel's order")],
)
def test_a_reference_takes_its_arguments_by_name_or_in_the_kernels_order(context, reference, message):
    trial = trial_for(context, dataclasses.replace(DOUBLING, kernel=scaled, reference=reference), scaled)
    with pytest.raises(TypeError, match=message) if message else contextlib.nullcontext():
        trial.verify(trial.inputs(rows=9) | {"scale": 0.7})


def test_too_wide_an_allowance_fails_an_ordinary_case_and_is_noted_in_another(context):
    def cancelling(x):
        return x + 100 - 100

    trial = trial_for(context, dataclasses.replace(DOUBLING, reference=cancelling), cancelling)
    with pytest.raises(Fault, match="10% would pass"):
        trial.verify(trial.inputs(rows=65), ordinary=True)
    trial.verify(trial.inputs(rows=65))
    assert trial.record.notes == ["on some inputs out is too ill-conditioned to show an error of 10%"]


@pytest.mark.parametrize("kernel", ["packed_attention", "paged_attention"])
def test_a_failure_names_the_sequence_the_position_and_the_page(context, kernel):
    trial = trial_of(context, kernel, "triton")
    args = trial.inputs(Lq=(3, 4, 2), Lk=(9, 40, 5), H=1, D=16, padding=2)
    expected = trial.expect(args, {})
    out = expected["out"].value.to(trial.dtype)
    out[4:6] += 1
    with pytest.raises(Fault) as failure:
        trial.judge({"out": out.index_fill(0, torch.tensor(4, device=out.device), 9)}, expected)
    label = f"position 37, page {args['page_table'][1, 2]}" if "page_table" in args else "position 1"
    assert f"worst at [query=4 (sequence 1, {label})" in str(failure.value)
    assert "all in sequence 1" in str(failure.value)
    assert label in trial.record.heat_maps[0].worst
