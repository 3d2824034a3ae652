"""A plan repeats what its function did, on other tensors, or there is none."""

import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings
from hypothesis import strategies as st
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelgate.kernels import _plans
from kernelgate.kernels._helpers import overrides
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import kind_of, launch, planned
from kernelgate.kernels._recording import record
from kernelgate.kernels._relaunch import relaunching
from kernelgate.kernels.attention_parts import split_keys
from kernelgate.numerics import calling
from kernelgate.suite import implementations
from kernelgate.trial import Trial

ELSEWHERE = torch.ones(3, 4)


def plan_of(function, *args, stream=lambda: 0):
    return record(function, args, {}, stream)[1]


def mixed(x, y, factor):
    total = x.new_zeros(2, *x.shape)
    total[1].copy_(x.T.contiguous().T * factor)
    order = torch.cat([total.sum(0), y[1:]]).sort(0).indices
    return total[1, :, 1:], order


def test_operators_and_views_are_repeated_on_other_tensors():
    plan = plan_of(mixed, torch.randn(3, 4), torch.randn(3, 4), 2.0)
    x, y = torch.randn(7, 3, 4)[2:4]
    for found, wanted in zip(plan.run([x, y], 0), mixed(x, y, 2.0), strict=True):
        assert torch.equal(found, wanted)
        assert found.stride() == wanted.stride()


def test_a_copy_whose_schema_says_view_is_made_again():
    with torch.inference_mode():
        plan = plan_of(lambda x: x.contiguous(), torch.randn(4, 6)[:, :3])
        x = torch.randn(4, 6)[:, :3]
        assert torch.equal(plan.run([x], 0), x)


def test_a_tensor_that_was_passed_twice_may_be_two_later():
    x = torch.ones(3)
    assert plan_of(torch.sub, x, x).run([x, 3 * x], 0).tolist() == [-2, -2, -2]


@pytest.mark.usefixtures("no_collector")
def test_a_plan_keeps_no_tensor():
    seen = []

    def function(x):
        seen.extend(map(weakref.ref, [x, doubled := x * 2, result := doubled[1:] + 1]))
        return result

    # A process's first dispatch mode makes PyTorch import modules, which leaves the frames in a cycle.
    plan_of(torch.neg, torch.ones(3))
    plan = plan_of(function, torch.ones(3))
    assert plan
    assert [reference() for reference in seen] == [None] * 3
    x = torch.ones(3)
    seen = [weakref.ref(x), weakref.ref(plan.run([x], 0))]
    del x
    assert [reference() for reference in seen] == [None] * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x.max().item(),
        lambda x: x[x > 0],
        lambda x: x + ELSEWHERE,
        lambda x: ELSEWHERE,
        lambda x: (x + 1, 3),
        lambda x: x.view(torch.int32) + 1,
        lambda x: (x + 1).t_(),
        lambda x: torch.empty_like(x),
    ],
    ids=["value", "shape", "foreign input", "foreign result", "number", "other dtype", "new strides", "foreign kernel"],
)
def test_what_can_not_be_repeated_has_no_plan(function):
    assert plan_of(function, torch.randn(3, 4)) is None


def test_work_on_a_second_stream_has_no_plan():
    assert plan_of(torch.neg, torch.ones(3), stream=iter(range(9)).__next__) is None


def test_every_difference_between_calls_makes_another_kind():
    memory = torch.zeros(64)
    x = memory[:16].view(4, 4)
    calls = [(x, 1), (x, 1.0), (x, True), (x, 0.0), (x, -0.0), (x, 0), (x, None), (x, "1"), (x, (1, 1)), (x, (1, 2))]
    calls += [(other, 1) for other in (x.T, x[:3], x.view(torch.int32), memory[1:17].view(4, 4))]
    kinds = [kind_of(call)[0] for call in calls]
    assert all(kinds)
    assert len(set(kinds)) == len(calls)
    assert kind_of((memory[16:32].view(4, 4), 1))[0] == kinds[0]


def test_the_dtypes_that_pytorch_would_choose_are_part_of_a_kind():
    def kind():
        return kind_of([ELSEWHERE])[0]

    plain = kind()
    with mock.patch.object(torch, "get_default_dtype", return_value=torch.float16):
        assert kind() != plain
    torch.set_autocast_enabled(True)
    try:
        assert kind() != plain
    finally:
        torch.set_autocast_enabled(False)


@pytest.mark.parametrize(
    "value", [[1, 2], (1, True), torch.ones(1, requires_grad=True), torch.ones(1, dtype=torch.cfloat).conj().imag]
)
def test_a_call_with_an_argument_that_no_kind_describes_has_none(value):
    assert kind_of((torch.ones(1), value)) == ((), [])


def test_a_kernel_is_started_again_with_new_addresses_and_nothing_else_changed():
    run = mock.Mock(global_scratch_size=1)
    compiled = types.SimpleNamespace(run=run, function="function", packed_metadata="metadata")
    x, y, new_x, new_y = torch.empty(4, 16, 16)
    descriptor = TensorDescriptor.from_tensor(y, [16, 16])
    slots = {id(x): (0, 32), id(y): (1, 0)}
    relaunching(compiled, (5, 2), [x, 7, descriptor, (y, 3)], lambda tensor: slots[id(tensor)])([new_x, new_y], 99)
    *head, pointer, number, moved, pair = run.call_args.args
    assert head == [5, 2, 1, 99, "function", "metadata", None, None, None]
    assert (pointer, number, pair) == (new_x.data_ptr() + 32, 7, (new_y.data_ptr(), 3))
    assert (moved.base.data_ptr(), moved.shape, moved.strides) == (new_y.data_ptr(), y.shape, y.stride())


def test_an_operator_is_differentiable_with_and_without_the_dispatcher():
    @operator("kernelgate_tests::triple")
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    triple.register_autograd(lambda ctx, g: 5 * g, setup_context=lambda ctx, inputs, output: None)
    x = torch.ones(1, requires_grad=True)
    for call in (triple, triple.registered, torch.compile(triple, backend="aot_eager", fullgraph=True)):
        assert torch.autograd.grad(call(x), x)[0] == 5
    assert triple(x.to("meta")).is_meta
    assert torch.vmap(triple)(torch.ones(2, 1)).tolist() == [[3], [3]]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 5000), st.integers(1, 10**5), st.integers(1, 300))
def test_the_parts_cover_every_key_and_none_is_empty(jobs, tiles, at_once):
    parts, span = split_keys(jobs, tiles, at_once, overhead=2)
    assert (parts - 1) * span < tiles <= parts * span


@triton.jit
def _scale_kernel(x_ptr, out_ptr, factor, SIZE: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, SIZE), tl.load(x_ptr + tl.arange(0, SIZE)) * factor)


def scaled(x, factor, start=launch):
    out = torch.zeros_like(x)
    start(_scale_kernel, (1,))(x, out, factor, SIZE=len(x))
    return out


@pytest.mark.gpu
def test_only_the_first_call_of_a_kind_runs_the_function_and_plans_are_bounded():
    function = mock.Mock(wraps=scaled, __name__="scaled")
    call = planned(function)
    for x in torch.randn(3, 16, device="cuda"):
        assert torch.equal(call(x, 2.0), 2 * x)
    assert function.call_count == 1
    for factor in range(2 * _plans.MOST_PLANS):
        assert torch.equal(call(x, float(factor)), factor * x)
    assert 0 < len(call.plans) <= _plans.MOST_PLANS


@pytest.mark.gpu
def test_a_kernel_that_is_started_without_launch_still_runs_every_time():
    call = planned(lambda x: scaled(x, 2.0, lambda kernel, grid: kernel[grid]))
    for x in torch.randn(3, 16, device="cuda"):
        assert torch.equal(call(x), 2 * x)


def in_a_new_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_each_thread_enters_the_cuda_context_once_before_its_first_kernel():
    calls = mock.Mock()
    start = launch({(1,): calls.kernel}, (1,))
    with mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, current_device=lambda: 3, set_device=calls.set_device
    ):
        for _ in range(2):
            in_a_new_thread(lambda: (start(), start()))
    assert calls.mock_calls == [mock.call.set_device(3), mock.call.kernel(), mock.call.kernel()] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("plans", [True, False])
def test_a_compiled_kernel_may_be_the_first_thing_that_a_thread_does(context, monkeypatch, plans):
    """As when activation checkpointing repeats a forward pass on autograd's thread."""
    monkeypatch.setattr(overrides, "plans", plans)
    for name, spec in context.suite.specs.items():
        trial = Trial.of(context.suite, name, implementations.public(spec), torch.bfloat16, context.device, "thread")
        params = next(case.params for case in spec.cases if case.probe)
        # The second has other addresses, for which no descriptor is kept.
        first, second = (spec.make_inputs(trial.draw, **params) for _ in range(2))
        trial.forward(first)
        found = calling.tensors(in_a_new_thread(trial.forward, second))
        assert found
        torch.testing.assert_close(found, calling.tensors(trial.forward(second)), rtol=0, atol=0)
