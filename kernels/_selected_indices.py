"""Drops the repeats from each query's list of blocks, so that `selected_attention` counts a block once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import cdiv
from kernelgate.kernels._plans import launch

_ROWS, _SLOTS = 128, 16


@triton.jit(do_not_specialize=["rows", "top_k"], do_not_specialize_on_alignment=["indices_ptr"])
def selected_distinct_kernel(
    indices_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.int64, top_k: tl.int32, ROWS: tl.constexpr, SLOTS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    for first in range(0, top_k, SLOTS):
        slot = first + tl.arange(0, SLOTS)[None, :]
        inside = (row < rows) & (slot < top_k)
        blocks = tl.load(indices_ptr + row * top_k + slot, inside)
        for earlier in range(tl.minimum(first + SLOTS, top_k) - 1):
            repeated = (blocks == tl.load(indices_ptr + row * top_k + earlier, row < rows)) & (earlier < slot)
            blocks = tl.where(repeated, -1, blocks)
        tl.store(out_ptr + row * top_k + slot, blocks, inside)


def distinct_blocks(block_indices: Tensor) -> Tensor:
    """Returns a contiguous copy with −1 in place of each index that stands earlier in its row."""
    key_heads, total, top_k = block_indices.shape
    given = block_indices.contiguous()
    out = torch.empty_like(given)
    launch(selected_distinct_kernel, (cdiv(key_heads * total, _ROWS),))(
        given, out, key_heads * total, top_k, _ROWS, _SLOTS
    )
    return out
