"""`launch` and `operator`: the short path that every call of our kernels takes."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgate.kernels._attention_parts import split_keys
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch
from kernelgate.numerics import calling
from kernelgate.suite import implementations
from kernelgate.trial import Trial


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
def test_a_compiled_kernel_may_be_the_first_thing_that_a_thread_does(context):
    """As when activation checkpointing repeats a forward pass on autograd's thread."""
    for name, spec in context.suite.specs.items():
        trial = Trial.of(context.suite, name, implementations.public(spec), torch.bfloat16, context.device, "thread")
        params = next(case.params for case in spec.cases if case.probe)
        # The second has other addresses, for which no descriptor is kept.
        first, second = (spec.make_inputs(trial.draw, **params) for _ in range(2))
        trial.forward(first)
        found = calling.tensors(in_a_new_thread(trial.forward, second))
        assert found
        torch.testing.assert_close(found, calling.tensors(trial.forward(second)), rtol=0, atol=0)
