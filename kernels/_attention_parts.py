"""Splits the keys of a forward pass over the multiprocessors, and joins the parts in a fixed order.

For each query and head, a part leaves the m, l and a of its online softmax in float32:

    M = max m        w = 2^(m − M)        out = Σ w a / Σ w l        lse = (M + log₂ Σ w l) ln 2
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_softmax import LOWEST, lse_of, reciprocal
from kernelgate.kernels._helpers import cdiv, choose
from kernelgate.kernels._plans import launch
from kernelgate.kernels._reductions import sum_of_products

_LEAST_KEYS, _MOST_PARTS = 256, 128

Workspaces = dict[tuple[int, ...], Tensor]
"""The buffers of `counted_parts`, which their owner keeps between calls. It starts empty."""


@triton.jit
def places(parts_ptr: tl.tensor, index: tl.tensor, count: tl.tensor, dim: tl.tensor):  # type: ignore[no-untyped-def]
    """Returns where the a of one of `count` rows starts, and where its m is, with l after it. Parts vary slowest."""
    return parts_ptr + index * dim, parts_ptr + count * dim + 2 * index


@triton.jit
def joined(  # type: ignore[no-untyped-def]
    weighted_ptrs: tl.tensor,
    weighted_stride: tl.tensor,
    peak_ptrs: tl.tensor,
    peak_stride: tl.tensor,
    parts: tl.tensor,
    inside: tl.tensor,
    PARTS: tl.constexpr,
    UNIT: tl.constexpr = 1.0,
    channels: tl.tensor = None,
):
    """Returns out and lse for some rows, or runs of 8 channels. Tiles are [part, row, channel], and point at part 0.

    With a mask of `channels`, the parts are finished results: they have out for a and lse for m, and their l is 1.
    """
    peak = tl.full(inside.shape, LOWEST, tl.float32)
    total, weighted = tl.zeros_like(peak), tl.zeros(weighted_ptrs.shape, tl.float32)
    for first in range(0, parts, PARTS):
        part = (first + tl.arange(0, PARTS)[:, None, None]).to(tl.int64)
        given = (part < parts) & inside
        peaks = tl.load(peak_ptrs + part * peak_stride, given, float("-inf"))
        if channels is not None:
            sums = tl.load(weighted_ptrs + part * weighted_stride, given & channels, 0.0)
            totals, sums = 1.0, tl.where(peaks == float("-inf"), 0.0, sums.to(tl.float32))
        else:
            sums = tl.load(weighted_ptrs + part * weighted_stride, given, 0.0)
            totals = tl.load(peak_ptrs + part * peak_stride + 1, given, 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shrink, weights = tl.exp2((peak - new_peak) * UNIT), tl.exp2((peaks - new_peak) * UNIT)
        total = total * shrink + sum_of_products(weights, totals, 0)
        weighted = weighted * shrink + sum_of_products(weights, sums, 0)
        peak = new_peak
    return weighted * reciprocal(total), lse_of(peak, total, UNIT)


@triton.jit
def runs_of(first: tl.tensor, octets: tl.tensor, OCTETS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Returns the rows and channels of so many runs of 8 channels, and which of the runs start a row."""
    octet = first * OCTETS + tl.arange(0, OCTETS)[None, :, None]
    return octet // octets, octet % octets * 8 + tl.arange(0, 8)[None, None, :], octet % octets == 0


@triton.jit(do_not_specialize=["parts", "rows", "queries", "heads", "octets"])
def attention_join_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: "tl.tensor | None",
    parts: tl.int32,
    rows: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    UNIT: tl.constexpr,
    PARTS: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    row, channel, leading = runs_of(tl.program_id(0).to(tl.int64), octets, OCTETS)
    weighted_ptr, peak_ptr = places(parts_ptr, row, parts * rows, octets * 8)
    out, lse = joined(weighted_ptr + channel, rows * octets * 8, peak_ptr, 2 * rows, parts, row < rows, PARTS, UNIT)
    tl.store(out_ptr + row * octets * 8 + channel, out, row < rows)
    if lse_ptr is not None:
        lse_ptr += (row // heads // queries * heads + row % heads) * queries + row // heads % queries
        tl.store(lse_ptr, lse, (row < rows) & leading)


@triton.jit
def join_if_last(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: "tl.tensor | None",
    job: tl.tensor,
    first_row: tl.tensor,
    job_rows: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    octets: tl.tensor,
    UNIT: tl.constexpr,
) -> None:
    """Counts this program's part of a job as written. The one that completes the count joins the job's rows.

    A row is a head of a sequence's only query. The counts lie after the parts: they must be 0 at the launch, and are
    so again afterwards. No program waits, and the bits don't depend on which one is last.
    """
    dim = octets * 8
    count_ptr = (parts_ptr + parts * rows * (dim + 2)).to(tl.pointer_type(tl.int32)) + job
    # One thread counts for all, so the others' stores must come first.
    tl.debug_barrier()
    if tl.atomic_add(count_ptr, 1, sem="acq_rel") == parts - 1:
        tl.store(count_ptr, 0)
        for run in range(tl.cdiv(job_rows * octets, 32)):
            own_row, channel, leading = runs_of(run, octets, 32)
            row, inside = first_row + own_row, own_row < job_rows
            weighted_ptr, peak_ptr = places(parts_ptr, row, parts * rows, dim)
            out, lse = joined(weighted_ptr + channel, rows * dim, peak_ptr, 2 * rows, parts, inside, 16, UNIT)
            tl.store(out_ptr + row * dim + channel, out, inside)
            if lse_ptr is not None:
                tl.store(lse_ptr + row, lse, inside & leading)


def worth_splitting(queries: int, keys: int) -> bool:
    """With fewer keys, the float32 parts would cost more than they save, and a causal mask would leave some idle."""
    return keys >= _LEAST_KEYS and keys >= 8 * queries


@functools.lru_cache(4096)
def split_keys(jobs: int, tiles: int, at_once: int, overhead: int) -> tuple[int, int]:
    """(parts, tiles in a part) with which the last of `jobs` walks over so many tiles of keys ends soonest.

    The GPU runs `at_once` parts together, and to start and to join one takes as long as `overhead` tiles.
    """
    best, least = 1, -(-jobs // at_once) * (tiles + overhead)
    for parts, waves in _fillings(jobs, at_once):
        if parts > tiles:
            parts, waves = tiles, -(-jobs * tiles // at_once)
        if (duration := waves * (-(-tiles // parts) + overhead) + overhead) < least:
            best, least = parts, duration
    span = -(-tiles // best)
    return -(-tiles // span), span


@functools.lru_cache(4096)
def _fillings(jobs: int, at_once: int) -> list[tuple[int, int]]:
    """The most parts that fit in one to four waves, and the next number, each with its waves."""
    counts = {
        min(parts, _MOST_PARTS) for parts in (*(n * at_once // jobs for n in (1, 2, 3, 4)), cdiv(4 * at_once, jobs))
    }
    return [(parts, cdiv(jobs * parts, at_once)) for parts in sorted(counts - {0, 1})]


def empty_parts(like: Tensor, parts: int, rows: int, dim: int) -> Tensor:
    return like.new_empty(parts * rows * (dim + 2), dtype=torch.float32)


def counted_parts(like: Tensor, parts: int, rows: int, dim: int, jobs: int, kept: Workspaces) -> Tensor:
    """`empty_parts` with the counts of `join_if_last`. Calls that follow each other on a stream share one buffer."""
    floats, device = parts * rows * (dim + 2), like.get_device()
    key = floats, jobs, device, 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)
    if (found := kept.get(key)) is None:
        found = like.new_zeros(floats + jobs, dtype=torch.float32)
        # Zeros that are captured in a graph aren't written until it is replayed.
        if device < 0 or not torch.cuda.is_current_stream_capturing():
            kept[key] = found
    return found


def join(sums: Tensor, parts: int, out: Tensor, lse: Tensor | None, unit: float = 1.0) -> None:
    """Fills the contiguous out and lse from `empty_parts`, once those are written."""
    batch, queries, heads, dim = out.shape
    at_a_time, octets = choose(((2, 128), (32, 4)), parts > 4)
    launch(attention_join_kernel, (-(-batch * queries * heads * dim // (8 * octets)),))(
        sums, out, lse, parts, batch * queries * heads, queries, heads, dim // 8, unit, at_a_time, octets
    )
