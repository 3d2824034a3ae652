"""The one-line check passes what is right within rounding, and says where anything else is wrong."""

import pytest
import torch
import triton
import triton.language as tl

from kernelgate import Expected, TopK, assert_correct

from . import _tiny_suite, kinds
from .running import run_pytest


@pytest.fixture
def x(context):
    values = torch.randn(33, 70, generator=torch.Generator().manual_seed(0))
    return values.to(context.device, torch.bfloat16).requires_grad_()


def softmax(x, scale=1.0):
    return (x * scale).softmax(-1)


def accurate(x, scale=1.0):
    return softmax(x.float(), scale).to(x.dtype)


def test_a_correct_kernel_passes_and_the_callers_tensors_stay(x):
    before = x.detach().clone()
    assert_correct(accurate, softmax, (x,), {"scale": 0.7})
    assert_correct(kinds.square, lambda x: x * x, (x,), used_up=["x"])
    assert torch.equal(x, before)
    assert x.grad is None


def one_wrong_element(x):
    out = accurate(x)
    return out * (1 + 0.1 * (torch.arange(out.numel(), device=x.device).view_as(out) == 5 * 70 + 69)).to(x.dtype)


def reads_past_the_end(x):
    return accurate(x) + 0 * x.detach().as_strided([1], [1], x.storage_offset() + x.numel())


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (one_wrong_element, r"out: max error.*\n.*worst at \[.*5, .*69\]"),
        (lambda x: accurate(x * 1.5 - x.detach() * 0.5 + 0), "the gradient of x"),
        (lambda x: accurate(x).detach(), "gradient"),
        (lambda x: accurate(x).float(), "check_dtype=False"),
        (lambda x: accurate(x)[:-1], "shape"),
        (reads_past_the_end, "NaN"),
        (lambda x: (accurate(x), x.data.zero_())[0], "changed"),
    ],
)
def test_a_fault_is_named(x, kernel, message):
    with pytest.raises(AssertionError, match=message):
        assert_correct(kernel, softmax, (x,))


def test_an_update_in_place_and_a_choice(x):
    x, slots = x.detach(), torch.tensor([4, 1], device=x.device)
    assert_correct(kinds.append, kinds.SPECS["append"].reference, (x[:2] * 2, x, slots), in_place=["cache"])
    spec, args = kinds.SPECS["best_three"], (x.round(), x.new_ones(70))
    assert_correct(spec.kernel, spec.reference, args, choices={"out": TopK(lambda x, weights: x * weights)})
    with pytest.raises(AssertionError, match="out"):
        assert_correct(spec.kernel, spec.reference, args)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"in_place": ["y"]}, "no tensor 'y'"), ({"in_place": "x"}, "list of names"), ({"limits": {"rmss": 1}}, "rms")],
)
def test_a_bad_option_is_refused(x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        assert_correct(accurate, softmax, (x,), **options)


def test_a_user_may_give_the_magnitudes(x):
    def expected(query):
        x = query.args["parts"][0]
        return {
            "twice": Expected(2 * x, width * x.abs()),
            "dparts[0]": Expected(2 * query.grads["twice"], 99 * x.new_ones(())),
        }

    call, width = (lambda parts: 2.04 * parts[0], lambda parts: 2 * parts[0], ([x],)), 999
    assert_correct(*call, expected=expected, outputs=["twice"])
    width = 2
    with pytest.raises(AssertionError, match="twice: max error"):
        assert_correct(*call, expected=expected, outputs=["twice"])
    with pytest.raises(ValueError, match="outputs has 2 names"):
        assert_correct(*call, outputs=["twice", "lse"])


@triton.jit
def _through_scratch(x, scratch, out, IGNORES: tl.constexpr):
    at = tl.arange(0, 64)
    tl.store(scratch + at, tl.load(x + at), at < 32)
    loaded = tl.load(scratch + at)
    tl.store(out + at, tl.where(at < 32, loaded, 0.0) if IGNORES else tl.maximum(loaded, 0.0))


@pytest.mark.usefixtures("interpreter_only")
def test_a_kernel_may_load_unwritten_memory_only_if_it_then_ignores_it():
    def kernel(x, ignores):
        _through_scratch[1,](x, torch.empty_like(x), out := torch.empty_like(x), ignores)
        return out

    x, reference = torch.rand(64), lambda x, _: x * (torch.arange(64) < 32)
    assert_correct(kernel, reference, (x, True))
    with pytest.raises(AssertionError, match="never written: load"):
        assert_correct(kernel, reference, (x, False))


def test_a_triton_kernel_on_a_cpu_is_told_of_the_interpreter(tmp_path):
    test = """
        import kernelgate, torch, triton

        @triton.jit
        def nothing(x):
            pass

        def test_it():
            kernelgate.assert_correct(lambda x: nothing[1,](x), lambda x: x, (torch.ones(4),))
    """
    process = run_pytest(cwd=_tiny_suite.write(tmp_path, {"test_mine.py": test}))
    assert "Set TRITON_INTERPRET=1 before Triton is imported" in process.stdout


def test_it_needs_no_plugin_spec_or_table(tmp_path):
    test = """
        import kernelgate, torch

        def test_right():
            kernelgate.assert_correct(lambda x: x + x, lambda x: 2 * x, (torch.randn(99).half(),))

        def test_wrong():
            kernelgate.assert_correct(lambda x: x * 2.02, lambda x: 2 * x, (torch.randn(99).half(),))
    """
    process = run_pytest(cwd=_tiny_suite.write(tmp_path, {"test_mine.py": test}))
    assert "1 failed, 1 passed" in process.stdout
    assert "assertion.py" not in process.stdout
