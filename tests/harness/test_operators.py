"""`operator` gives the same derivatives with and without PyTorch's dispatcher, and never a silent zero."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

from kernelgate.kernels._operators import operator
from kernelgate.runtime.memory import GuardedAllocations


@operator("kernelgate_tests::triple")
def triple(x: torch.Tensor) -> torch.Tensor:
    return 3 * x


@operator("kernelgate_tests::total")
def total(xs: list[torch.Tensor]) -> torch.Tensor:
    return sum(x.detach() for x in xs)


triple.register_fake(torch.empty_like)
triple.register_autograd(lambda ctx, g: 5 * g, setup_context=lambda ctx, inputs, output: None)
total.register_autograd(lambda ctx, g: [g, 2 * g], setup_context=lambda ctx, inputs, output: None)
ONES = torch.ones(2)


def test_an_operator_is_differentiable_with_and_without_the_dispatcher():
    x = torch.ones(1, requires_grad=True)
    for call in (triple, triple.registered, torch.compile(triple, backend="aot_eager", fullgraph=True)):
        assert torch.autograd.grad(call(x), x)[0] == 5
    assert triple(x.to("meta")).is_meta
    assert torch.vmap(triple)(torch.ones(2, 1)).tolist() == [[3], [3]]


def test_tensors_in_a_list_keep_their_gradients():
    x = torch.ones(1, requires_grad=True)
    assert torch.autograd.grad(total([torch.ones(1), x]), x)[0] == 2


def dual(function):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(ONES, ONES))).tangent


def jvp(function):
    return func.jvp(function, (ONES,), (ONES,))[1]


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager")


FORWARD_MODES = {
    "dual": lambda: dual(triple),
    "dual by keyword": lambda: dual(lambda x: triple(x=x)),
    "dual in a list": lambda: dual(lambda x: total([ONES, x])),
    "dual under no_grad": lambda: dual(torch.no_grad()(lambda x: triple(x))),
    "jvp": lambda: jvp(triple),
    "jvp of vmap": lambda: jvp(lambda x: torch.vmap(lambda row: triple(row))(x)),
    "outer tangent only": lambda: jvp(lambda x: jvp(lambda y: y * triple(x))),
    "jacfwd": lambda: func.jacfwd(lambda x: triple(x))(ONES),
    "compiled jvp": lambda: compiled(lambda: jvp(lambda x: triple(x)))(),
    "dual into compiled code": lambda: dual(compiled(lambda x: triple(x))),
}


@pytest.mark.parametrize("mode", FORWARD_MODES)
def test_a_forward_mode_derivative_raises(mode):
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        FORWARD_MODES[mode]()


def test_a_call_without_tangents_may_be_part_of_a_forward_derivative():
    assert dual(lambda x: x * triple(ONES)).tolist() == [3, 3]


@pytest.mark.parametrize("transform", [func.grad, func.jacrev])
def test_reverse_mode_transforms_raise(transform):
    with pytest.raises(RuntimeError, match="functorch"):
        transform(lambda x: triple(x).sum())(ONES)


def test_guarded_memory_hands_on_a_list_with_undefined_tensors(monkeypatch):
    torch.library.define("kernelgate_tests::with_a_gap", "(Tensor x) -> Tensor[]")
    # Only C++ can return such a list.
    operator = torch.ops.kernelgate_tests.with_a_gap.default
    monkeypatch.setattr(operator, "redispatch", lambda keys, x: [2 * x, None])
    with GuardedAllocations():
        assert [each.tolist() for each in operator(torch.ones(1))] == [[2], []]
