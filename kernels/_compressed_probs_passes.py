"""The two passes of `compressed_probs`. Each computes the visible logits s = λ q·k, and neither stores them.

    first:   m_ht = max_j s_htj        w_ht = 1 / Σ_j 2^(s_htj − m_ht)
    second:  probs_gtj = Σ_{h in group g} w_ht 2^(s_htj − m_ht)

m and w stay apart, where one logarithm of the sum would do, so that rows still sum to 1 when the logits are huge.
"""

import triton
import triton.language as tl

from kernelgate.kernels._compressed_tiles import (
    NO_SEQUENCE,
    UNSPECIALISED,
    load_ranges,
    load_rows,
    next_sequence,
    products,
)


@triton.jit(do_not_specialize=UNSPECIALISED)
def compressed_probs_normalise_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    ranges_ptr: tl.tensor,
    total_q: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    log2_scale: tl.float32,
    peak_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program keeps a tile of queries of one head, and walks over their keys."""
    head, top = tl.program_id(0) % heads, tl.program_id(0) // heads * QUERIES
    query = top.to(tl.int64) + tl.arange(0, QUERIES)
    first, count = load_ranges(ranges_ptr, query, total_q)
    queries = load_rows(q, top, head)
    statistics = head.to(tl.int64) * total_q + query

    sequence = tl.min(first)
    while sequence != NO_SEQUENCE:
        mine = first == sequence
        seen = tl.max(tl.where(mine, count, 0))
        seen_by_all = tl.min(tl.where(mine, count, seen))
        peak = tl.full((QUERIES,), -float("inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        for start in range(0, seen, KEYS):
            keys = load_rows(k, sequence + start, head // group)
            logits = products(queries, keys) * log2_scale
            if start + KEYS > seen_by_all:
                logits = tl.where(tl.arange(0, KEYS)[None, :] < count[:, None] - start, logits, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(logits, axis=1))
            total = total * tl.exp2(peak - new_peak) + tl.sum(tl.exp2(logits - new_peak[:, None]), axis=1)
            peak = new_peak
        tl.store(peak_ptr + statistics, peak, mask=mine)
        tl.store(weight_ptr + statistics, 1 / total, mask=mine)
        sequence = next_sequence(first, sequence)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "width"])
def compressed_probs_sum_heads_kernel(
    q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    ranges_ptr: tl.tensor,
    total_q: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    log2_scale: tl.float32,
    peak_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    width: tl.int32,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A program keeps a tile of the output and its keys, and walks over the heads of the group.

    All of them see the same keys, so one mask after the walk discards whatever invisible entries have come to.
    """
    key_tiles, key_heads = tl.cdiv(width, KEYS), heads // group
    start, rest = tl.program_id(0) % key_tiles * KEYS, tl.program_id(0) // key_tiles
    key_head, top = rest % key_heads, rest // key_heads * QUERIES
    query = top.to(tl.int64) + tl.arange(0, QUERIES)
    first, count = load_ranges(ranges_ptr, query, total_q)

    probs = tl.zeros((QUERIES, KEYS), tl.float32)
    # Sequences whose queries see none of these keys are passed over.
    first = tl.where(start < count, first, NO_SEQUENCE)
    sequence = tl.min(first)
    while sequence != NO_SEQUENCE:
        mine = first == sequence
        keys = load_rows(k, sequence + start, key_head)
        for member in range(group):
            head = key_head * group + member
            queries = load_rows(q, top, head)
            statistics = head.to(tl.int64) * total_q + query
            peak = tl.load(peak_ptr + statistics, mask=mine)[:, None]
            weight = tl.load(weight_ptr + statistics, mask=mine)[:, None]
            powers = tl.exp2(products(queries, keys) * log2_scale - peak)
            probs = tl.where(mine[:, None], probs + weight * powers, probs)
        sequence = next_sequence(first, sequence)

    key = start + tl.arange(0, KEYS)[None, :]
    out = out_ptr + (key_head.to(tl.int64) * total_q + query[:, None]) * width + key
    tl.store(out, tl.where(key < count[:, None], probs, 0.0), mask=(query[:, None] < total_q) & (key < width))
