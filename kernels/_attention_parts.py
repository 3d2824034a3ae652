"""Splits the keys of a forward pass over the multiprocessors, and joins the parts in a fixed order.

For each query and head, a part leaves the m, l and a of its online softmax in float32:

    M = max m        w = 2^(m − M)        out = Σ w a / Σ w l        lse = (M + log₂ Σ w l) ln 2
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_tiles import LN_2, LOWEST
from kernelgate.kernels._helpers import cdiv, choose
from kernelgate.kernels._plans import launch

_LEAST_KEYS, _MOST_PARTS = 256, 128


@triton.jit
def places(parts_ptr: tl.tensor, part: tl.tensor, row: tl.tensor, parts: tl.tensor, rows: tl.tensor, dim: tl.tensor):  # type: ignore[no-untyped-def]
    """Where a row's a starts, and where its m is, with l after it. Rows count as in out: by batch, query and head."""
    index = part * rows + row
    return parts_ptr + index * dim, parts_ptr + parts * rows * dim + 2 * index


@triton.jit(do_not_specialize=["parts", "rows", "queries", "heads", "octets"])
def attention_join_kernel(
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    parts: tl.int32,
    rows: tl.int64,
    queries: tl.int32,
    heads: tl.int32,
    octets: tl.int32,
    PARTS: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    """A program takes so many runs of 8 channels, whatever rows they are in. Tiles are [part, run, channel]."""
    octet = tl.program_id(0).to(tl.int64) * OCTETS + tl.arange(0, OCTETS)[None, :, None]
    row, channel = octet // octets, octet % octets * 8 + tl.arange(0, 8)[None, None, :]
    peak = tl.full((1, OCTETS, 1), LOWEST, tl.float32)
    total = tl.zeros_like(peak)
    weighted = tl.zeros((1, OCTETS, 8), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None, None]
        inside = (part < parts) & (row < rows)
        weighted_ptr, peak_ptr = places(parts_ptr, part, row, parts, rows, octets * 8)
        peaks, totals = tl.load(peak_ptr, inside, LOWEST), tl.load(peak_ptr + 1, inside, 0.0)
        sums = tl.load(weighted_ptr + channel, inside, 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shrink, weights = tl.exp2(peak - new_peak), tl.exp2(peaks - new_peak)
        total = total * shrink + tl.sum(weights * totals, 0, keep_dims=True)
        weighted = weighted * shrink + tl.sum(weights * sums, 0, keep_dims=True)
        peak = new_peak
    tl.store(out_ptr + row * octets * 8 + channel, weighted * tl.where(total == 0, 0.0, 1 / total), row < rows)
    lse_ptr += (row // heads // queries * heads + row % heads) * queries + row // heads % queries
    tl.store(lse_ptr, (peak + tl.log2(total)) * LN_2, (row < rows) & (octet % octets == 0))


def worth_splitting(q: Tensor, k: Tensor) -> bool:
    """With fewer keys, the float32 parts would cost more than they save, and a causal mask would leave some idle."""
    return k.shape[1] >= max(_LEAST_KEYS, 8 * q.shape[1])


def split_keys(jobs: int, tiles: int, at_once: int, overhead: int) -> tuple[int, int]:
    """(parts, tiles in a part) with which the last of `jobs` walks over so many tiles of keys ends soonest.

    The GPU runs `at_once` parts together, and to start and to join one takes as long as `overhead` tiles.
    """

    def duration(parts: int) -> int:
        return -(-jobs * parts // at_once) * (-(-tiles // parts) + overhead) + (overhead if parts > 1 else 0)

    # For a given number of waves, as many parts as fit in them is best.
    most = min(tiles, _MOST_PARTS)
    filling = [min(waves * at_once // jobs, most) or 1 for waves in (1, 2, 3, 4)]
    span = -(-tiles // min(sorted({1, *filling, min(cdiv(4 * at_once, jobs), most)}), key=duration))
    return -(-tiles // span), span


def empty_parts(out: Tensor, parts: int) -> Tensor:
    batch, queries, heads, dim = out.shape
    return out.new_empty(parts * batch * queries * heads * (dim + 2), dtype=torch.float32)


def join(sums: Tensor, parts: int, out: Tensor, lse: Tensor) -> None:
    """Fills the contiguous out and lse from `empty_parts`, once those are written."""
    batch, queries, heads, dim = out.shape
    at_a_time, octets = choose([(2, 128), (32, 4)], best=int(parts > 4))
    launch(attention_join_kernel, (cdiv(out.numel(), 8 * octets),))(
        sums, out, lse, parts, batch * queries * heads, queries, heads, dim // 8, PARTS=at_a_time, OCTETS=octets
    )
