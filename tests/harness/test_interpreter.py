"""The mended interpreter computes as a GPU does, and its memory checks let correct patterns pass."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given
from hypothesis import strategies as st

from kernelgate.errors import Fault
from kernelgate.interpreter import bfloat16, memcheck, selftest

pytestmark = pytest.mark.usefixtures("interpreter_only")


@given(st.lists(st.floats(width=32), min_size=1))
def test_bfloat16_rounds_as_pytorch_does(values):
    ours = bfloat16.to_float32(bfloat16.from_float(np.array(values, np.float32)))
    np.testing.assert_array_equal(ours, torch.tensor(values).bfloat16().float().numpy())


def test_the_self_test_passes_and_notices_a_truncating_cast(monkeypatch):
    assert selftest.problems() == []
    rounding = bfloat16.from_float
    monkeypatch.setattr(bfloat16, "from_float", lambda values, truncate=False: rounding(values, True))
    assert "wrong cast" in selftest.problems()


@given(
    st.sampled_from([tl.int32, tl.float32, tl.bfloat16]), st.lists(st.sampled_from([1, 2, 16]), min_size=1, max_size=3)
)
def test_shared_types_keep_their_elements_and_shapes_apart(scalar, shape):
    for element in scalar, tl.pointer_type(scalar), tl.pointer_type(scalar, const=True):
        first, second = (tl.tensor(handle, tl.block_type(element, shape)) for handle in ("first", "second"))
        assert (first.handle, second.handle) == ("first", "second")
        assert (second.dtype, list(second.type.shape), second.numel.value) == (element, shape, math.prod(shape))
        assert [size.value for size in second.shape] == shape


@pytest.mark.parametrize(("size", "complaint"), [(16.0, "must have type"), (24, "power of 2")])
def test_a_bad_size_is_refused_every_time(size, complaint):
    tl.block_type(tl.float32, [16])
    for _ in range(2):
        with pytest.raises((TypeError, ValueError), match=complaint):
            tl.block_type(tl.float32, [size])


@triton.jit
def total(x_ptr, out_ptr):
    tl.store(out_ptr, tl.sum(tl.load(x_ptr + tl.arange(0, 4))))


def test_a_bfloat16_sum_rounds_its_partial_sums():
    out = torch.zeros(1)
    total[(1,)](torch.tensor([256.0, -256.0, 1.0, 0.0]).bfloat16(), out)
    assert out.item() == 0


@triton.jit
def declared(
    out_ptr, plain, wide: tl.int64, quoted: "tl.int64", fine: tl.float64, coarse: tl.bfloat16, n: tl.int32 = 4
):
    tl.store(out_ptr, plain * 2**30)
    tl.store(out_ptr + 1, wide * 2**30)
    tl.store(out_ptr + 2, quoted * 2**30)
    tl.store(out_ptr + 3, fine)
    tl.store(out_ptr + 4, coarse.to(tl.float32))
    tl.store(out_ptr + 5, n * 2**30)


def test_an_argument_has_the_type_that_it_declares():
    out = torch.ones(6, dtype=torch.float64)
    declared[(1,)](out, 4, 4, quoted=4, fine=0.1, coarse=257.0, num_warps=1)
    assert out.tolist() == [0, 2**32, 2**32, 0.1, 256, 0]
    with pytest.raises(TypeError, match="wide is declared as int64"):
        declared[(1,)](out, 4, 4.5, 4, 0.1, 1.0)


def test_a_hook_sees_plain_numbers_once(monkeypatch):
    seen = []
    monkeypatch.setattr(declared, "pre_run_hooks", [lambda out, *numbers: seen.append(numbers)])
    declared[(2,)](torch.ones(6), 1, 2, 3, 4.0, 5.0)
    assert seen == [(1, 2, 3, 4.0, 5.0)]


@triton.jit
def add_up(x_ptr, out_ptr, ATOMIC: tl.constexpr):
    value = tl.load(x_ptr + tl.program_id(0))
    if ATOMIC:
        tl.atomic_add(out_ptr + tl.arange(0, 2), value)
    else:
        tl.store(out_ptr, tl.load(out_ptr) + value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_atomics_are_no_race_but_a_plain_update_is(dtype):
    x, out = torch.tensor([1.0, 2.0, 4.0], dtype=dtype), torch.zeros(2, dtype=dtype)
    with memcheck.exact({"x": x}):
        add_up[(3,)](x, out, True)
        assert out.tolist() == [7, 7]
        with pytest.raises(Fault, match=r"race with a write by program \(0, 0, 0\): load"):
            add_up[(3,)](x, out, False)


@triton.jit
def last_one_adds_up(parts_ptr, counter_ptr, out_ptr):
    tl.store(parts_ptr + tl.program_id(0), tl.program_id(0) + 1.0)
    tl.store(out_ptr + 1, 5.0)
    if tl.atomic_add(counter_ptr, 1) == 3:
        tl.store(out_ptr, tl.sum(tl.load(parts_ptr + tl.arange(0, 4))))


def test_a_counter_orders_programs_and_all_may_store_one_value():
    out = torch.zeros(2)
    with memcheck.exact({}):
        last_one_adds_up[(4,)](torch.zeros(4), torch.zeros(1, dtype=torch.int32), out)
    assert out.tolist() == [10, 5]


def test_the_gaps_of_a_strided_input_are_out_of_bounds():
    x = torch.ones(8)[::2]
    with memcheck.exact({"x": x}), pytest.raises(Fault, match="out of bounds: load at offset 1 from x_ptr"):
        total[(1,)](x, torch.zeros(1))


@triton.jit
def store_far_off(first_ptr, second_ptr, offset):
    tl.store(first_ptr + offset, 1.0)


def test_a_stray_store_is_charged_to_its_own_tensor_and_never_reaches_the_one_that_it_hits():
    first, second = torch.zeros(8), torch.zeros(8)
    offset = (second.data_ptr() - first.data_ptr()) // 4
    with pytest.raises(Fault, match=f"out of bounds: store at offset {offset:,} from first_ptr"):
        store_far_off[(1,)](first, second, offset)
    assert not second.any()


@triton.jit
def store_to_either(first_ptr, second_ptr):
    lanes = tl.arange(0, 8)
    tl.store(tl.where(lanes < 4, first_ptr + lanes, second_ptr + lanes), 1.0)
    tl.store(first_ptr + 7 + (second_ptr.to(tl.int64) - first_ptr.to(tl.int64)) // 4, 2.0)
    tl.store(first_ptr.to(tl.int64).to(tl.pointer_type(tl.float32)), 3.0)


def test_a_kernel_may_choose_between_tensors_and_compute_with_their_addresses():
    first, second = torch.zeros(8), torch.zeros(8)
    store_to_either[(1,)](first, second)
    assert (first.tolist(), second.tolist()) == ([3, 1, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 2])


def test_programs_whose_tiles_overlap_store_the_same_bits():
    @triton.jit
    def product(a, b, out):
        rows, columns = tl.program_id(0) * 7 + tl.arange(0, 16)[:, None], tl.arange(0, 64)
        tile = tl.dot(tl.load(a + rows * 64 + columns[None, :]), tl.load(b + columns[:, None] * 64 + columns[None, :]))
        tl.store(out + rows * 64 + columns[None, :], tile)

    a, b = torch.randn(87, 64, generator=torch.Generator().manual_seed(0)).half().split([23, 64])
    out = torch.zeros(23, 64)
    with memcheck.exact({"a": a, "b": b}):
        product[(2,)](a, b, out)
    torch.testing.assert_close(out, a.float() @ b.float())


def test_a_comparison_of_scalars_combines_with_a_mask():
    @triton.jit
    def mark(x, out):
        values = tl.load(x + tl.arange(0, 4))
        tl.store(out + tl.arange(0, 4), tl.where((values > 1) & (tl.sum(values) < 7.0), 1.0, 0.0))

    out = torch.empty(4)
    mark[(1,)](torch.arange(4.0), out)
    assert out.tolist() == [0, 0, 1, 1]


def test_our_kernels_patch_the_interpreter_in_a_program_of_their_own(tmp_path):
    program = """
import torch
from kernelgate.kernels.attention import attention
q = torch.randn(1, 70, 1, 16, dtype=torch.bfloat16, generator=torch.Generator().manual_seed(0))
torch.set_default_dtype(torch.bfloat16)
with torch.inference_mode(), torch.autocast("cpu"):
    out, x = attention(q, q, q), q[0, :, 0].float()
torch.testing.assert_close(out[0, :, 0].float(), (x @ x.T / 4).softmax(1) @ x, atol=0.03, rtol=0.03)
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
