"""Each query's key blocks, from the result P of `compressed_probs`. Query t lies in block c = ⌊t / block_size⌋.

    "sum":  score_b = Σ_j P_j · (tokens that compressed key j shares with block b) / stride
    "max":  score_b = the greatest P_j among the keys that share a token with b, or 0

Blocks b < init_blocks and c − local_blocks < b ≤ c are always chosen, blocks after c never, and the best of the others
fill the row up to min(top_k, c + 1). Ties go to the lower index. t and j count within a sequence.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._compressed_packing import check_prefix_sums, token_ranges
from kernelgate.kernels._helpers import cdiv, check_integer, check_tensors, choose, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch

MOST_BLOCKS = 128
_QUERIES = 16
_NO_BLOCK = tl.constexpr(2**31 - 1)
_FORCED = tl.constexpr(2**31 - 1)
_SIZES = ["total", "keys", "block_size", "top_k", "init_blocks", "local_blocks", "block_steps", "key_steps"]


@triton.jit
def pooled(
    rows: tl.tensor,
    key_stride: tl.tensor,
    keys: tl.tensor,
    block: tl.tensor,
    wanted: tl.tensor,
    block_steps: tl.tensor,
    key_steps: tl.tensor,
    SUM: tl.constexpr,
) -> tl.tensor:
    """The scores of a tile of blocks. A block and a compressed key are so many strides long."""
    scores = tl.zeros(wanted.shape, tl.float32)
    for step in range(1 - key_steps, block_steps):
        key = block * block_steps + step
        p = tl.load(rows + key * key_stride, wanted & (key >= 0) & (key < keys), 0.0).to(tl.float32)
        if SUM:
            scores += p * (tl.minimum(step + key_steps, block_steps) - tl.maximum(step, 0))
        else:
            scores = tl.maximum(scores, p)
    return scores


@triton.jit(do_not_specialize=[*_SIZES, "head_stride", "query_stride", "key_stride"])
def select_blocks_kernel(
    probs_ptr: tl.tensor,
    ranges_ptr: tl.tensor,
    out_ptr: tl.tensor,
    head_stride: tl.int64,
    query_stride: tl.int64,
    key_stride: tl.int64,
    total: tl.int64,
    keys: tl.int64,
    block_size: tl.int64,
    top_k: tl.int32,
    init_blocks: tl.int32,
    local_blocks: tl.int32,
    block_steps: tl.int32,
    key_steps: tl.int32,
    QUERIES: tl.constexpr,
    BLOCKS: tl.constexpr,
    SLOTS: tl.constexpr,
    SUM: tl.constexpr,
) -> None:
    """A row keeps its best blocks so far, and swaps its worst for a tile's best while that is better.

    A block's rank is one integer: its score's bits, which order as the scores do, above its index counted downward.
    """
    tiles = tl.cdiv(total, QUERIES)
    head = tl.program_id(0) // tiles
    query = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)[:, None]
    candidates = tl.cdiv(tl.load(ranges_ptr + 2 * query + 1, query < total, 0), block_size).to(tl.int32)
    rows = probs_ptr + head * head_stride + query * query_stride
    slots = tl.arange(0, SLOTS)[None, :]

    # Free slots hold distinct negative ranks, and those past top_k one that nothing beats.
    best = tl.where(slots < top_k, -1 - slots.to(tl.int64), 2**63 - 1).broadcast_to(QUERIES, SLOTS)
    for first in range(0, tl.max(candidates), BLOCKS):
        block = first + tl.arange(0, BLOCKS)[None, :]
        scores = pooled(rows, key_stride, keys, block, block < candidates, block_steps, key_steps, SUM)
        merit = tl.minimum(tl.abs(scores).to(tl.int32, bitcast=True), _FORCED - 1)
        merit = tl.where((block < init_blocks) | (block >= candidates - local_blocks), _FORCED, merit)
        ranks = tl.where(block < candidates, (merit.to(tl.int64) << 31) + (_NO_BLOCK - block), -(2**63))

        challenger, worst = tl.max(ranks, 1, keep_dims=True), tl.min(best, 1, keep_dims=True)
        swaps = 0
        while (swaps < top_k) & (tl.max((challenger > worst).to(tl.int32)) > 0):
            best = tl.where(best == worst, tl.maximum(challenger, worst), best)
            ranks = tl.where(ranks == challenger, -(2**63), ranks)
            challenger, worst = tl.max(ranks, 1, keep_dims=True), tl.min(best, 1, keep_dims=True)
            swaps += 1

    chosen = tl.where((best >= 0) & (slots < top_k), _NO_BLOCK - (best & _NO_BLOCK).to(tl.int32), _NO_BLOCK)
    rising = tl.full((QUERIES, SLOTS), -1, tl.int32)
    for slot in range(tl.minimum(top_k, tl.max(candidates))):
        least = tl.min(chosen, 1, keep_dims=True)
        rising = tl.where((slots == slot) & (least != _NO_BLOCK), least, rising)
        chosen = tl.where(chosen == least, _NO_BLOCK, chosen)
    tl.store(out_ptr + (head * total + query) * top_k + slots, rising, (query < total) & (slots < top_k))


def _allocate(probs: Tensor, top_k: int) -> Tensor:
    return probs.new_empty(*probs.shape[:2], top_k, dtype=torch.int32)


@operator("kernelgate::select_blocks")
def _select(
    probs: Tensor,
    cu_seqlens: Tensor,
    size: int,
    stride: int,
    block_size: int,
    top_k: int,
    init_blocks: int,
    local_blocks: int,
    add: bool,
) -> Tensor:
    out = _allocate(probs, top_k)
    if not out.numel():
        return out
    heads, total, keys = probs.shape
    with on_supported_gpu(probs):
        launch(select_blocks_kernel, (heads * cdiv(total, _QUERIES),))(
            *(probs, token_ranges(out[0], cu_seqlens), out, *probs.stride(), total, keys),
            *(block_size, top_k, init_blocks, local_blocks, block_size // stride, size // stride),
            QUERIES=_QUERIES,
            BLOCKS=choose([128, 16]),
            SLOTS=16 if top_k <= 16 else MOST_BLOCKS,
            SUM=add,
        )
    return out


_select.register_fake(lambda probs, cu_seqlens, size, stride, block_size, top_k, *_: _allocate(probs, top_k))


def select_blocks(
    probs: Tensor,
    cu_seqlens_q: Tensor,
    kernel_size: int,
    kernel_stride: int,
    *,
    block_size: int = 64,
    top_k: int = 16,
    init_blocks: int = 1,
    local_blocks: int = 2,
    pooling: str = "sum",
) -> Tensor:
    """Picks each query's most probable key blocks, for `selected_attention`. Ties go to the lower index.

    Args:
        probs: The result of `compressed_probs`, [Hk,total_q,max_k]. No entry may be negative.
        cu_seqlens_q: The int32 prefix sums of the sequences' lengths, starting with 0.
        kernel_size: As given to `compressed_probs`.
        kernel_stride: As given to `compressed_probs`. It must divide `kernel_size` and `block_size`.
        block_size: The tokens in a block.
        top_k: How many blocks a query gets, up to 128. The next two kinds count towards it.
        init_blocks: How many of a sequence's first blocks every query gets.
        local_blocks: How many blocks every query gets that end with its own. InfLLM-v2 counts one less.
        pooling: How a block's score is made: "sum" as in Native Sparse Attention, or "max" as in InfLLM-v2.

    Returns:
        int32 [Hk,total_q,top_k]: rising indices, and then −1.
    """
    check_tensors(probs=(probs, 3))
    check_prefix_sums("cu_seqlens_q", cu_seqlens_q, probs.device)
    check_integer("kernel_stride", kernel_stride, least=1)
    for name, length in (("kernel_size", kernel_size), ("block_size", block_size)):
        check_integer(name, length, least=1)
        if length % kernel_stride:
            raise ValueError(f"kernel_stride must divide {name}, but {kernel_stride} doesn't divide {length}")
    check_integer("init_blocks", init_blocks, least=0)
    check_integer("local_blocks", local_blocks, least=0)
    check_integer("top_k", top_k, least=1)
    if not init_blocks + local_blocks <= top_k <= MOST_BLOCKS:
        least = f"init_blocks + local_blocks = {init_blocks + local_blocks}"
        raise ValueError(f"top_k must be from {least} to {MOST_BLOCKS}, not {top_k}")
    if pooling not in ("sum", "max"):
        raise ValueError(f"pooling must be 'sum' or 'max', not {pooling!r}")
    sizes = (kernel_size, kernel_stride, block_size, top_k, init_blocks, local_blocks)
    return _select(probs.detach(), cu_seqlens_q, *sizes, pooling == "sum")
