"""`select_blocks` in plain PyTorch. A forced block scores +∞, and one after the query's own −∞.

The inputs are exact, so a sum's only error is the float32 noise of its own size, and a maximum has none.
"""

import functools
import math
import random
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.expected import Expected, Sample
from kernelgate.references.attention_expected import sampled_rows
from kernelgate.references.packing import longest_sequence, sequence_starts
from kernelgate.spec import Query

_MOST_SCORES = 2**24


@dataclass(frozen=True)
class _Call:
    probs: Tensor
    cu_seqlens_q: Tensor
    kernel_size: int
    kernel_stride: int
    _: KW_ONLY
    block_size: int = 64
    top_k: int = 16
    init_blocks: int = 1
    local_blocks: int = 2
    pooling: str = "sum"

    @functools.cached_property
    def blocks(self) -> int:
        return math.ceil(longest_sequence(self.cu_seqlens_q) / self.block_size)

    def scores(self, queries: Tensor | None = None) -> Tensor:
        """[Hk, queries, blocks]. Every compressed key gives to each block that its tokens reach."""
        total, device = self.probs.shape[1], self.probs.device
        queries = torch.arange(total, device=device) if queries is None else queries.to(device)
        if not len(self.probs):
            # The masks below have no axis of heads, and would be as large as ever.
            return self.probs.new_empty(0, len(queries), self.blocks)
        probs, size, block_size = self.probs[:, queries], self.kernel_size, self.block_size
        starts = torch.arange(probs.shape[2], device=device) * self.kernel_stride
        # One more, for what lies past the last block.
        scores = probs.new_zeros(*probs.shape[:2], self.blocks + 1)
        for later in range(math.ceil(size / block_size) + 1):
            block = starts // block_size + later
            shared = (starts + size).minimum((block + 1) * block_size) - starts.maximum(block * block_size)
            block = block.where(shared > 0, self.blocks).clamp(max=self.blocks)
            if self.pooling == "sum":
                scores.index_add_(2, block, probs * (shared // self.kernel_stride))
            else:
                scores.scatter_reduce_(2, block.expand_as(probs), probs, "amax")

        own = ((queries - sequence_starts(self.cu_seqlens_q, total, device)[queries]) // block_size)[:, None]
        block = torch.arange(self.blocks, device=device)
        forced = (block < self.init_blocks) | (block > own - self.local_blocks)
        return scores[..., :-1].masked_fill(forced, math.inf).masked_fill(block > own, -math.inf)

    def best(self, scores: Tensor) -> Tensor:
        padded = F.pad(scores, (0, self.top_k), value=-math.inf)
        values, blocks = (each[..., : self.top_k] for each in padded.sort(descending=True, stable=True))
        rising = blocks.where(values != -math.inf, self.blocks).sort().values
        return rising.where(rising < self.blocks, -1).int()


def scores(*args: Any, **kwargs: Any) -> Tensor:
    return _Call(*args, **kwargs).scores()


def reference(*args: Any, **kwargs: Any) -> Tensor:
    call = _Call(*args, **kwargs)
    return call.best(call.scores())


def _require_rising(indices: Tensor) -> None:
    """`TopK` judges which blocks a row holds, in any order."""
    before, after = indices[..., :-1], indices[..., 1:]
    if (wrong := (after >= 0) & ((after < before) | (before == -1))).any():
        head, query, _ = wrong.nonzero()[0].tolist()
        row = indices[head, query].tolist()
        raise Fault(f"indices must rise, and then be −1, but [key_head={head}, query={query}] is {row}")


def expected(query: Query) -> dict[str, Expected]:
    call = _Call(**query.args)
    heads, total, keys = call.probs.shape
    if (actual := query.actual.get("indices")) is not None and actual.dim() == 3:
        _require_rising(actual)
    large = heads * total * max(call.blocks, keys // 4) > _MOST_SCORES
    rows = sampled_rows(total, random.Random(query.seed)) if large else None
    sample = None if rows is None else Sample((heads, total, call.top_k), {1: rows})
    found = call.scores(rows)
    magnitude = found.where(found.isfinite(), 0) * (call.pooling == "sum")
    terms = (call.block_size + call.kernel_size) // call.kernel_stride
    best = call.best(found)
    return {"indices": Expected(best, torch.zeros_like(best), sample=sample, scores=Expected(found, magnitude, terms))}


def low_precision(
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
    """As a model would do it without a kernel: pool over windows, mask, and take the top k."""
    total, keys = probs.shape[1:]
    step, overhang = block_size // kernel_stride, kernel_size // kernel_stride - 1
    blocks = max(-(-total // block_size), top_k)
    windows = F.pad(probs, (overhang, blocks * step - keys)).unfold(2, step + overhang, step).float()
    if pooling == "sum":
        ramp = torch.arange(1, step + overhang + 1, device=probs.device)
        pooled = (windows * ramp.minimum(ramp.flip(0)).clamp(max=min(step, overhang + 1))).sum(-1)
    else:
        pooled = windows.amax(-1)
    token = torch.arange(total, device=probs.device, dtype=torch.int32)
    position = token - cu_seqlens_q[torch.bucketize(token, cu_seqlens_q, right=True) - 1]
    block = torch.arange(blocks, device=probs.device)
    behind = position[:, None] // block_size - block
    pooled = torch.where(behind < 0, -1, torch.where((block < init_blocks) | (behind < local_blocks), math.inf, pooled))
    values, chosen = pooled.topk(top_k)
    chosen = torch.where(values < 0, blocks, chosen).sort().values
    return torch.where(chosen == blocks, -1, chosen).int()
