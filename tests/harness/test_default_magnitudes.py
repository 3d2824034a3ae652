"""A kernel may round where its reference would, and nowhere else. References come as users have them."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from kernelgate import assert_correct
from kernelgate.numerics.shadows import InFloat64

BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def _seeded_on_the_device(context):
    with torch.random.fork_rng(), context.device:
        torch.manual_seed(0)
        yield


def normal(*shape, dtype=BF16, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


def fused(function):
    return lambda *args: function(*(x.float() if x.is_floating_point() else x for x in args)).to(args[0].dtype)


def fails(message):
    return pytest.raises(AssertionError, match=message) if message else contextlib.nullcontext()


def tf32(x):
    return (x.view(torch.int32) & -8192).view(FP32)


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.float().tanh().to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return (grad.float() / ctx.saved_tensors[0].float().cosh().square()).to(grad.dtype)


def _into_a_buffer(x):
    out = torch.empty(x.shape, dtype=x.dtype)
    out[:8] = x[:8].tanh()
    torch.tanh(x[8:], out=out[8:])
    return out


SPELLINGS = {
    "casts": lambda x: x.float().tanh().to(x.dtype),
    "float64": lambda x: x.double().tanh(),
    "in place": lambda x: x.mul(2).sigmoid_().mul_(2).sub_(1),
    "a buffer": _into_a_buffer,
    "a custom function": _Tanh.apply,
    "a constant in the inputs' dtype": lambda x: (x * torch.tensor(0.7, dtype=x.dtype) / 0.7).tanh(),
    "a float64 constant": lambda x: (x @ torch.eye(70, dtype=torch.float64)).tanh(),
    "an operator that lacks bfloat16": lambda x: torch.fft.irfft(torch.fft.rfft(x)).tanh(),
    "lists": lambda x: torch.tensor(x.tanh().tolist(), dtype=x.dtype),
    "NumPy": lambda x: torch.from_numpy(x.tanh().cpu().numpy()).to(x.device),
    "compiled": lambda x: torch.compile(torch.tanh, fullgraph=True)(x),
    "a shape that depends on values": lambda x: torch.zeros_like(x).masked_scatter(x != 9, x[x != 9].tanh()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_of_a_reference_is_exact(spelling):
    x = normal(16, 70, grad=spelling not in ("a buffer", "lists", "NumPy", "in place"))
    assert_correct(_Tanh.apply, SPELLINGS[spelling], (x,))
    with fails("bias error"):
        assert_correct(lambda x: 1.02 * _Tanh.apply(x), SPELLINGS[spelling], (x,))


_STEPS = [
    lambda x: x * 0.3 + x.roll(1, 0),
    lambda x: x.float().softmax(-1).to(x.dtype),
    lambda x: x.t().contiguous().t(),
    lambda x: x @ x.t() / 4,
    lambda x: torch.cat([x[1:], x[:1].neg()]),
    lambda x: x.clone().index_put_((torch.tensor([0, 0]),), x[1:3], accumulate=True),
    lambda x: (y := x.clone(), y[:, ::2].mul_(1.1), y)[2],
    lambda x: x.where(x > 0, 0.1),
    lambda x: x[:1].expand(4, 4) / 3,
]


@given(st.lists(st.sampled_from(_STEPS), max_size=6), st.sampled_from([BF16, torch.float16, FP32]))
def test_any_program_gives_what_float64_gives_and_leaves_its_input(steps, dtype):
    x, mode = normal(4, 4, dtype=dtype), InFloat64()
    before = x.clone()
    with mode.running():
        got = functools.reduce(lambda x, step: step(x), steps, x.mul_(1.7))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        want = functools.reduce(lambda x, step: step(x), steps, before.double() * 1.7)
    assert got.dtype == dtype
    assert torch.equal(x, before)
    torch.testing.assert_close(mode.wide(got), want, rtol=1e-13, atol=1e-13)


def test_a_default_eps_is_that_of_the_kernels_dtype():
    x = 1e-4 * normal(16, 70, dtype=FP32)
    assert_correct(lambda x: F.rms_norm(x, [70], eps=2**-23), lambda x: F.rms_norm(x, [70]), (x,))


def test_a_cast_to_a_dtype_that_no_input_has_is_part_of_the_formula():
    def remainder(x):
        return x - x.half().float()

    x = normal(16, 70, dtype=FP32)
    assert_correct(remainder, remainder, (x,))
    with fails("max error"):
        assert_correct(torch.zeros_like, remainder, (x,))


def test_what_numpy_hides_may_be_rounded():
    def reference(a, b):
        return torch.from_numpy(a.cpu().numpy() ** 3 @ b.cpu().numpy()).to(a.device)

    assert_correct(lambda a, b: a**3 @ b, reference, (normal(64, 70), normal(70, 64)))


def test_a_loop_that_adds_zeros_to_a_gradient_rounds_nothing():
    def by_rows(x):
        return torch.stack([x[at].sin() for at in range(len(x))])

    def one_row_off(x):
        return fused(torch.sin)(x) + 0.05 * F.pad((x - x.detach())[-1:] * x[-1:].detach().cos(), (0, 0, 99, 0))

    with fails("the gradient of x"):
        assert_correct(one_row_off, by_rows, (normal(100, 8, grad=True),), ordinary=False)


def test_exact_inputs_excuse_nothing():
    def rope(x, positions, frequencies):
        return (x * (positions[:, None] * frequencies).cos()).to(x.dtype)

    args = normal(64, 32), torch.arange(4000, 4064), 10000 ** -(torch.arange(32) / 32)
    assert_correct(rope, rope, args)
    with fails("max error"):
        assert_correct(lambda x, positions, frequencies: rope(x, positions + 1, frequencies), rope, args)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_huge_elements_do_not_blind_the_rest(mask):
    def masked(x):
        return 3 * x + mask * (torch.arange(200) > 9)

    with fails("max error"):
        assert_correct(lambda x: masked(1.001 * x), masked, (normal(50, 200, dtype=FP32),))


def test_a_result_has_the_unit_of_its_own_dtype():
    x = normal(64, 320)
    assert_correct(lambda x: x.float().logsumexp(-1), lambda x: x.logsumexp(-1), (x,))
    rounded = (lambda x: x.float().sum(-1).to(BF16).float(), lambda x: x.sum(-1), (x,))
    with fails('precision="inputs"'):
        assert_correct(*rounded)
    assert_correct(*rounded, precision="inputs")


@pytest.mark.parametrize(("dtype", "narrower"), [(torch.float64, FP32), (torch.complex128, torch.complex64)])
def test_float64_is_judged_as_float64(dtype, narrower):
    x = torch.randn(40, 70, dtype=dtype, requires_grad=True)
    assert_correct(lambda x: (x / 2).exp().square() @ x.mH, lambda x: x.exp() @ x.mH, (x,))
    with fails("max error"):
        assert_correct(lambda x: x.to(narrower).exp().to(dtype), torch.exp, (x,))


def test_both_parts_of_a_complex_result_count():
    x = normal(32, 256, dtype=FP32, grad=True)
    assert_correct(lambda x: torch.fft.fft(x)[:, :129], torch.fft.rfft, (x,))
    with fails("all in part 1"):
        assert_correct(lambda x: torch.fft.rfft(x).conj(), torch.fft.rfft, (x.detach(),))


def test_tf32_is_named_and_may_be_declared():
    call = (lambda a, b: tf32(a) @ tf32(b), torch.mm, (normal(64, 512, dtype=FP32), normal(512, 64, dtype=FP32)))
    with fails('size of TF32 products.*precision="tf32"'):
        assert_correct(*call)
    assert_correct(*call, precision="tf32")
    with fails("bias error") as failure:
        assert_correct(lambda a, b: 1.02 * a @ b, *call[1:])
    assert "TF32" not in str(failure.value)


def test_tf32_shrinks_all_products_alike_and_a_later_step_may_magnify_that():
    # Each result compares two sums of about 400, from which independent errors would mostly cancel.
    def formula(a, b, cut=lambda x: x):
        return (cut(a) @ cut(b) - 400).sigmoid()

    args = [torch.rand(shape) + 0.384 for shape in [(64, 512), (512, 64)]]
    assert_correct(functools.partial(formula, cut=tf32), formula, args, precision="tf32", ill_conditioned=["out"])
    with fails("out: max error"):
        assert_correct(lambda a, b: formula(1.02 * a, b), formula, args, precision="tf32", ill_conditioned=["out"])


def test_fp8_products_are_named_and_may_be_declared():
    def kernel(a, b):
        return (a.to(torch.float8_e4m3fn).float() @ b.float()).to(BF16)

    call = kernel, torch.mm, (normal(64, 512), normal(512, 64))
    with fails("size of FP8 products"):
        assert_correct(*call)
    assert_correct(*call, precision=torch.float8_e4m3fn)


def _scaled_gradient(module, name, factor):
    module = copy.deepcopy(module)
    module.get_parameter(name).register_hook(lambda grad: factor * grad)
    return module


@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64])
def test_a_modules_parameters_are_judged_against_a_copy_in_any_dtype(dtype):
    module = nn.Sequential(nn.Linear(70, 64), nn.RMSNorm(64), nn.Linear(64, 64)).to(BF16)
    reference, x = copy.deepcopy(module).to(dtype), normal(80, 70)
    assert_correct(module, reference, (x,))
    with fails(r"reference:\nthe gradient of 2.bias"):
        assert_correct(_scaled_gradient(module, "2.bias", 1.05), reference, (x,))
    assert_correct(_scaled_gradient(module, "2.bias", 1.05), reference, (x,), nondifferentiable=["2.bias"])
    assert all(parameter.grad is None for parameter in [*module.parameters(), *reference.parameters()])


def test_weights_in_a_closure_are_judged():
    master = normal(70, dtype=FP32, grad=True)
    weight, x = (master * master).to(BF16), normal(80, 70, grad=True)
    assert_correct(lambda x: x * weight, lambda x: weight * x, (x,))
    with fails("the gradient of weight0"):
        assert_correct(lambda x: x * (2 * weight - weight.detach()), lambda x: weight * x, (x,))


def test_a_modules_statistics_are_judged_and_put_back():
    module, x = nn.BatchNorm1d(32), normal(64, 32, dtype=FP32)
    assert_correct(module, module, (x,))
    assert_correct(module, copy.deepcopy(module), (x,))
    assert not module.running_mean.any()
    assert not module.num_batches_tracked
    lazy = copy.deepcopy(module)
    lazy.momentum = 0
    with fails("running_mean"):
        assert_correct(lazy, module, (x,))


def _two(x):
    return 2 * x, x.square().mean()


def _one(x):
    return 2 * x, x.detach().square().mean()


@pytest.mark.parametrize(("kernel", "reference"), [(_one, _two), (_two, _one)], ids=["the kernel", "the reference"])
def test_a_gradient_that_one_side_lacks_must_be_declared(kernel, reference):
    x = normal(32, 64, grad=True)
    with fails(r"nondifferentiable=\['out\[1\]'\]"):
        assert_correct(kernel, reference, (x,))
    assert_correct(kernel, reference, (x,), nondifferentiable=["out[1]"])
    with torch.no_grad():
        assert_correct(kernel, reference, (x,))


@pytest.mark.parametrize("swapped", [False, True])
def test_a_gradient_of_zeros_is_as_good_as_none(swapped):
    pair = [torch.sgn, lambda x: x.detach().sgn()]
    assert_correct(pair[swapped], pair[not swapped], (normal(8, 64, grad=True),))


def test_a_parameter_that_one_side_does_not_train_is_named():
    ours, x = nn.Linear(64, 64), normal(8, 64, dtype=FP32, grad=True)
    frozen = copy.deepcopy(ours).requires_grad_(False)
    with fails("only the kernel gives a gradient to weight"):
        assert_correct(ours, frozen, (x,))
    with fails("only the reference gives a gradient to weight"):
        assert_correct(frozen, ours, (x,))
    with fails("the gradient of ours.bias"):
        assert_correct(lambda x: F.linear(x, ours.weight, ours.bias.detach()), ours, (x,))
    with pytest.warns(UserWarning, match="only the forward pass is judged"):
        assert_correct(lambda x: frozen(x), ours, (x.detach(),))


@pytest.mark.parametrize("grad", [False, True])
def test_a_write_that_only_the_reference_makes_is_refused(grad):
    x = normal(8, 64, grad=grad)
    before = x.detach().clone()
    with pytest.raises(ValueError, match=r"the reference writes to x\. Declare it `in_place`"):
        assert_correct(lambda x: x * 3, lambda x: x.mul_(3), (x,))
    assert_correct(lambda x: x * 3, lambda x: x.mul_(3), (x,), used_up=["x"])
    assert torch.equal(x, before)


def test_an_allowance_that_would_hide_a_tenth_is_refused_if_the_kernel_needs_it():
    def cancelling(x):
        return (x + 100) - 100

    x = normal(32, 64)
    assert_correct(fused(cancelling), cancelling, (x,))
    with fails(r"can't be judged:\n.*10% would pass in \d+% of out.*ill_conditioned=\['out'\]"):
        assert_correct(cancelling, cancelling, (x,))
    assert_correct(cancelling, cancelling, (x,), ill_conditioned=["out"])


def test_a_kernel_that_rounds_only_its_products_operands_is_judged_where_an_angle_is_too_large_to_round():
    def formula(steps, w, narrow=lambda x: x):
        return (narrow((3 * steps.float().cumsum(1)).cos()) @ w.float()).to(w.dtype)

    args = normal(16, 96).abs(), normal(96, 64)
    assert_correct(functools.partial(formula, narrow=lambda x: x.bfloat16().float()), formula, args)
    with fails("10% would pass|max error"):
        assert_correct(lambda steps, w: 1.05 * formula(steps, w), formula, args)


@pytest.mark.parametrize(("rows", "message"), [(3, None), (2, "NaN"), (4, "out")])
def test_a_declared_output_may_leave_alone_what_the_reference_leaves_alone(rows, message):
    def fill(x, out, rows=3):
        out[:rows] = 2 * x[:rows]

    with fails(message):
        assert_correct(functools.partial(fill, rows=rows), fill, (normal(6, 64), normal(6, 64)), write_only=["out"])


def test_views_of_one_storage_stay_views():
    def through_the_first(q, k):
        return q * q.as_strided(q.shape, q.stride(), q.storage_offset() + 64)

    q, k = normal(8, 128).chunk(2, 1)
    assert_correct(through_the_first, torch.mul, (q, k))

    def shift(source, target):
        target.copy_(source.clone())

    def in_the_wrong_order(source, target):
        for row in range(len(source)):
            target[row] = source[row]

    rows = normal(8, 64)
    assert_correct(shift, shift, (rows[:-1], rows[1:]), in_place=["target"])
    with fails("target"):
        assert_correct(in_the_wrong_order, shift, (rows[:-1], rows[1:]), in_place=["target"])
    assert_correct(lambda x, out: torch.neg(x, out=out), lambda x, out: -x, (rows, rows), write_only=["out"])


def test_only_what_is_read_is_widened():
    pool, table, widened = normal(512, 16, 64), torch.tensor([3, 400, 7]), []
    original = InFloat64.wide

    def counting(mode, tensor):
        widened.append(tensor.numel())
        return original(mode, tensor)

    def reference(pool, table):
        return pool.flatten(1)[table].softmax(-1).square().sum(0)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InFloat64, "wide", counting)
        assert_correct(reference, reference, (pool, table))
    assert max(widened) == 3 * 16 * 64


def test_dropout_draws_the_same_mask_and_leaves_the_generator():
    x, state = normal(32, 64, grad=True), torch.get_rng_state()
    assert_correct(functools.partial(F.dropout, p=0.5), functools.partial(F.dropout, p=0.5), (x,))
    assert torch.equal(torch.get_rng_state(), state)


def test_it_works_in_inference_mode():
    with torch.inference_mode():
        module, x = nn.Linear(64, 64).to(BF16), normal(8, 64)
        assert_correct(module, lambda x: F.linear(x.float(), module.weight.float(), module.bias.float()), (x,))
        with fails("bias error"):
            assert_correct(lambda x: 1.02 * module(x), module, (x,))
