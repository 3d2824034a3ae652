"""Sol-Attn: attention in which a block of 64 queries takes some key blocks exactly, and the rest by their summaries.

With kc, vc and θ from `sol_prepare`, λ = scale·log₂e, and ℓ_j tokens in block j, a query t of block i has the logits
a_tj = λ q_t·kc_j. The pair (i, j) is exact if the mean of a_tj over block i is above θ_i, if |i − j| ≤ 1, or if block j
holds a sink. With e_tu = 2^(λ q_t·k_u), u over the exact blocks' tokens and j over the other blocks:

    out_t = (Σ_u e_tu v_u + Σ_j 2^a_tj vc_j) / (Σ_u e_tu + Σ_j ℓ_j 2^a_tj)

The kernel keeps vc_j / ℓ_j, the mean of a block's values, because their sum can overflow float16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Tiles, load_tile, padded_dim, store_tile, tiler
from kernelgate.kernels._attention_sequences import grid_over
from kernelgate.kernels._attention_softmax import accumulate, nothing_seen
from kernelgate.kernels._attention_tiles import Tiling, mask_band, positive_scale
from kernelgate.kernels._helpers import (
    aligned,
    check_integer,
    choose,
    forbid_backward,
    gpu_of,
    on_supported_gpu,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch
from kernelgate.kernels.sol_prepare import checked_settings, summaries

_BLOCK = 64


@triton.jit
def take_lowest_bit(words: tl.tensor, BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Its position among words of so many bits, and the words without it. A bit as a float has that as exponent."""
    word, others = tl.arange(0, words.shape[0]), words & (words - 1)
    positions = word * BITS + ((words ^ others).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    lowest = tl.min(tl.where(words != 0, positions, words.shape[0] * BITS))
    return lowest, tl.where(positions == lowest, others, words)


@triton.jit(do_not_specialize=["tokens", "heads", "first_sink", "end_sink", "stored_routes"])
def sol_attention_kernel(
    q_tiles: "Tiles",
    k_tiles: "Tiles",
    v_tiles: "Tiles",
    kc_tiles: "Tiles",
    vc_tiles: "Tiles",
    out_tiles: "Tiles",
    threshold_ptr: tl.tensor,
    routes_ptr: tl.tensor,
    tokens: tl.int32,
    heads: tl.int32,
    first_sink: tl.int32,
    end_sink: tl.int32,
    stored_routes: tl.int32,
    log2_scale: tl.tensor,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    """A program owns a block of queries. It routes up to WORDS tiles of summaries, and then visits their exact blocks.

    Each tile leaves a word with a bit for each exact block. So the visits are one long loop, whose loads run ahead.
    """
    blocks = tl.cdiv(tokens, BLOCK)
    own = tl.program_id(0) % blocks
    head = tl.program_id(0) // blocks % heads
    batch = tl.program_id(0) // blocks // heads
    q = load_tile(q_tiles, batch, own * BLOCK, head)
    threshold = tl.load(threshold_ptr + (batch * blocks + own) * heads + head)
    # With one axis, the sums over these would stop Triton 3.6's compiler for sm_100.
    columns = tl.arange(0, COLUMNS)[None, :]

    peak, total, weighted = nothing_seen(q.shape[0], q.shape[1])
    for start in range(0, blocks, WORDS * COLUMNS):
        chosen, counts = tl.zeros([WORDS], tl.uint64), tl.zeros_like(columns)
        for word in tl.range(tl.minimum(tl.cdiv(blocks - start, COLUMNS), WORDS), num_stages=2):
            first = start + word * COLUMNS
            block = first + columns
            logits = tl.dot(q, load_tile(kc_tiles, batch, first, head).T, input_precision="ieee") * log2_scale
            # Rows past the end are zero, and add nothing.
            above = tl.sum(logits, 0, keep_dims=True) / tl.minimum(tokens - own * BLOCK, BLOCK) > threshold
            forced = (tl.abs(block - own) <= 1) | ((block >= first_sink) & (block < end_sink))
            exact = (above | forced) & (block < blocks)
            tl.store(routes_ptr + tl.program_id(0).to(tl.int64) * blocks + block, exact, block < stored_routes)
            chosen = tl.where(tl.arange(0, WORDS) == word, tl.sum(exact.to(tl.uint64) << columns.to(tl.uint64)), chosen)
            counts += exact

            logits = tl.where(exact | (block >= blocks), float("-inf"), logits)
            lengths = tl.minimum(tokens - block * BLOCK, BLOCK)
            vc = load_tile(vc_tiles, batch, first, head)
            peak, total, weighted = accumulate(peak, total, weighted, logits, vc, tokens=lengths)

        for _ in range(tl.sum(counts)):
            offset, chosen = take_lowest_bit(chosen, COLUMNS)
            for part in range(BLOCK // COLUMNS):
                key = (start + offset) * BLOCK + part * COLUMNS
                scores = tl.dot(q, load_tile(k_tiles, batch, key, head).T, input_precision="ieee")
                scores = mask_band(scores, 0, key, -tokens - BLOCK, tokens, tokens, float("-inf"))
                v = load_tile(v_tiles, batch, key, head)
                peak, total, weighted = accumulate(peak, total, weighted, scores, v, log2_scale)

    store_tile(out_tiles, batch, own * BLOCK, head, weighted / total[:, None])


def _tiling(q: Tensor) -> Tiling:
    dim = padded_dim(q)
    if q.dtype == torch.float32:
        return choose([Tiling(_BLOCK, 32 if dim <= 64 else 16, 8, 1)])
    if dim == 256:
        return choose([Tiling(_BLOCK, 32, 4, 2 if gpu_of(q).shared_bytes > 2**17 else 1)])
    return choose([Tiling(_BLOCK, 64, 4, 3 if gpu_of(q).shared_bytes > 2**17 else 2)])


def _allocate(q: Tensor, return_routes: bool) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    blocks = (tokens + _BLOCK - 1) // _BLOCK if return_routes else 0
    return q.new_empty(*q.shape), q.new_empty(batch, heads, blocks, blocks, dtype=torch.bool)


@operator("kernelgate::sol_attention")
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tau: float,
    scale: float,
    exact: bool,
    first_sink: int,
    end_sink: int,
    return_routes: bool,
) -> tuple[Tensor, Tensor]:
    out, routes = _allocate(q, return_routes)
    if not q.numel():
        return out, routes
    rows, columns, warps, stages = _tiling(q)
    with on_supported_gpu(q):
        q, k, v = aligned(q), aligned(k), aligned(v)
        kc, vc, threshold = summaries(q, k, v, tau, scale, exact, mean_values=True)
        q, log2_scale = positive_scale(q, scale)
        tiles_of = tiler(q)
        launch(sol_attention_kernel, grid_over(q, rows))(
            tiles_of(q, rows),
            *[tiles_of(tensor, columns) for tensor in (k, v, kc, vc)],
            *(tiles_of(out, rows), threshold, routes),
            *(q.shape[1], q.shape[2], first_sink, end_sink, routes.shape[3], log2_scale),
            BLOCK=rows,
            COLUMNS=columns,
            # A loop that loads nothing ahead gains nothing by being long.
            WORDS=32 if stages > 1 else 2,
            num_warps=warps,
            num_stages=stages,
        )
    return out, routes


_attend.register_fake(lambda q, *rest: _allocate(q, rest[-1]))
forbid_backward(_attend, "sol_attention")


def _sink_blocks(tokens: int, sink_tokens: int, sink_start: int | None) -> tuple[int, int]:
    check_integer("sink_tokens", sink_tokens, least=0)
    if sink_tokens > tokens:
        raise ValueError(f"sink_tokens must be at most the {tokens} tokens of q, not {sink_tokens}")
    start = tokens - sink_tokens if sink_start is None else sink_start
    check_integer("sink_start", start, least=0)
    if start + sink_tokens > tokens:
        raise ValueError(f"{sink_tokens} sink_tokens from sink_start={start} on end past the {tokens} tokens of q")
    return (start // _BLOCK, (start + sink_tokens + _BLOCK - 1) // _BLOCK) if sink_tokens else (0, 0)


def sol_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    tau: float = 1.0,
    scale: float | None = None,
    thresh_type: str = "diag",
    sink_tokens: int = 0,
    sink_start: int | None = None,
    return_routes: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes Sol-Attn, which attends exactly to some blocks of 64 keys and to summaries of the rest.

    It is not causal, and forward only.

    Args:
        q: Queries, [B,T,H,D].
        k: Keys, in the shape of q.
        v: Values, in the shape of q.
        tau: As for `sol_prepare`. A greater one makes fewer pairs of blocks exact.
        scale: The factor of the logits. By default D^−½.
        thresh_type: As for `sol_prepare`.
        sink_tokens: How many tokens every query attends to exactly.
        sink_start: The first of those tokens. By default they are the last ones.
        return_routes: Whether to return the exact pairs too.

    Returns:
        out [B,T,H,D], and with `return_routes` also booleans [B,H,⌈T/64⌉,⌈T/64⌉].
    """
    if not isinstance(return_routes, bool):
        raise TypeError(f"return_routes must be True or False, not {return_routes!r}")
    settings = checked_settings(q, k, v, tau, scale, thresh_type)
    sinks = _sink_blocks(q.shape[1], sink_tokens, sink_start)
    out, routes = _attend(q, k, v, *settings, *sinks, return_routes)
    return (out, routes) if return_routes else out
