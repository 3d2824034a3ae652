"""Looks for a miscompilation of ptxas 12.8 in Hopper's machine code, which needs no GPU."""

import contextlib
import re
from unittest import mock

import pytest
import torch

from kernelgate.isolation.sidecar import Sidecar
from kernelgate.kernels import _attention_ragged_schedule as schedule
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
