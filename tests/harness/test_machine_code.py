"""Looks for a miscompilation of ptxas 12.8, and for a race, in the code for Hopper. That needs no GPU."""

import contextlib
import re
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from kernelgate.isolation.sidecar import Sidecar
from kernelgate.kernels import _attention_ragged_schedule as schedule
from kernelgate.kernels._attention_step import attention_step
from kernelgate.kernels.attention import attention
from kernelgate.kernels.attn_residual import attn_residual
from kernelgate.kernels.paged_attention import paged_attention
from kernelgate.runtime import compiling, layouts


def added_before_written(sass):
    """The uniform registers that an addition reads above their first write. Descriptors of tiles are made in those."""
    written, found = set(), []
    for operation, first, sources in re.findall(r"([A-Z][\w.]+) (?:!?U?P\w, )?UR(\d+)(.*);", sass):
        if operation.startswith("UIADD3"):
            found += [number for number in map(int, re.findall(r"UR(\d+)", sources)) if number not in written]
        written.update(range(int(first), int(first) + 1 + (".64" in operation or "WIDE" in operation)))
    return found


def faults_with(dim, v_dim, value_tile=None):
    """In a process without the interpreter. `value_tile` replaces the width that the launcher chooses."""

    *key_tiles, chosen = schedule._dims(dim, v_dim)
    dims = *key_tiles, value_tile or chosen
    schedule.schedules.cache_clear()
    with mock.patch.object(schedule, "_dims", return_value=dims):
        (faults,) = faults_of(*(torch.empty(4, 16, 1, width, dtype=torch.float8_e4m3fn) for width in (dim, v_dim)))
    return faults


def faults_with_transposed(names):
    pages = torch.empty(4, 16, 1, 8, dtype=torch.float8_e4m3fn)
    return faults_of(*(layouts.transposed(pages) if name in names else pages for name in "kv"), queries=300)


def faults_of(k, v, queries=64):
    """Those of each kernel that has descriptors."""
    q = torch.empty(queries, 1, k.shape[3], dtype=torch.bfloat16)
    sums, lengths, table = (torch.zeros(shape, dtype=torch.int32) for shape in (2, 1, (1, 64)))
    with compiling.compile_only(90) as kernels:
        paged_attention(q, k, v, sums, lengths, table, queries, 1024)
    return [added_before_written(kernel.asm["sass"]) for kernel in kernels if "wgmma" in kernel.asm["ptx"]]


@pytest.mark.usefixtures("interpreter_only")
def test_narrow_values_beside_wider_keys_get_whole_descriptors():
    with contextlib.closing(Sidecar(120)) as sidecar:
        # Once ptxas is mended this fails, and the launcher can stop padding.
        assert sidecar.call(faults_with, 40, 8, 32)
        assert [sidecar.call(faults_with, *widths) for widths in [(40, 8), (128, 32), (32, 64)]] == [[], [], []]


@pytest.mark.usefixtures("interpreter_only")
def test_pages_whose_channels_lie_apart_get_no_descriptors():
    with contextlib.closing(Sidecar(120)) as sidecar:
        assert [sidecar.call(faults_with_transposed, names) for names in ("", "k", "v")] == [[[]], [], []]


def shuffles_a_product(ptx):
    """Whether a sum over a warp starts from a bare product, which ptxas then fuses: see `sum_of_products`."""
    products = set(re.findall(r"\bmul\.f32\s+(%\w+)", ptx))
    return not products.isdisjoint(re.findall(r"shfl\.sync\.bfly\.b32\s+%\w+, (%\w+)", ptx))


def plain_sum(x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 32))
    tl.store(x_ptr, tl.sum(x * x))


def kernels_that_shuffle_products():
    q, k = (torch.empty(1, heads, length, 64, dtype=torch.bfloat16) for heads, length in [(32, 1), (8, 2048)])
    values, queries = (
        torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(8, 1, 64, 128), (8, 128)]
    )
    with compiling.compile_only(90) as kernels:
        triton.jit(plain_sum)[(1,)](torch.empty(32))
        attn_residual(values, queries)[0].sum().backward()
        with torch.no_grad():
            attention(q.transpose(1, 2), k.transpose(1, 2), k.transpose(1, 2))
            attention_step(q, k, k, None, 0.1, {})
    assert {"attention_join_kernel", "attn_residual_groups_bwd_kernel"} <= {kernel.name for kernel in kernels}
    return [kernel.name for kernel in kernels if shuffles_a_product(kernel.asm["ptx"])]


@pytest.mark.usefixtures("interpreter_only")
def test_the_threads_of_a_warp_agree_on_their_sums():
    with contextlib.closing(Sidecar(120)) as sidecar:
        assert sidecar.call(kernels_that_shuffle_products) == ["plain_sum"]
