"""What the float32 references of `compressed_scores` and `compressed_probs` share: each query's visible logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kernelgate.expected import Sample
from kernelgate.references._helpers import true_float32

_CHUNK_ELEMENTS = 2**26
_SAMPLED_FROM_LOGITS = 2**27
_ROWS_PER_SAMPLE = 64


@dataclass(frozen=True)
class Logits:
    """Of some queries. Each tensor is, or broadcasts to, [Hk, group, queries, max_seqlen_k]."""

    natural: Tensor
    """scale·q·k, and 0 where invisible."""
    squared_terms: Tensor
    """scale²·Σ q²k², and 0 where invisible."""
    visible: Tensor


@dataclass(frozen=True)
class Call:
    """The arguments of either kernel."""

    q: Tensor
    k: Tensor
    kernel_size: int
    kernel_stride: int
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    scale: float | None = None

    def logits(self, sample: Sample | None = None) -> Iterator[Logits]:
        """Goes through the sampled queries, or all of them, in at least one chunk."""
        total_q, heads, dim = self.q.shape
        total_k, key_heads, _ = self.k.shape
        scale = 1 / math.sqrt(dim) if self.scale is None else self.scale
        rows = (torch.arange(total_q) if sample is None else sample.indices[1]).to(self.q.device, non_blocking=True)
        keys_then_zero = torch.cat([self.k, self.k.new_zeros(1, key_heads, dim)])
        per_query = self.max_seqlen_k * (key_heads * dim + heads)
        for chunk in rows.split(max(1, _CHUNK_ELEMENTS // max(1, per_query))):
            index, visible = self._keys_of(chunk)
            q = self.q[chunk].unflatten(1, (key_heads, heads // max(1, key_heads)))
            k = keys_then_zero[index.where(visible, total_k)]
            with true_float32():
                products = torch.einsum("tghd,tjgd->ghtj", q, k)
                squares = torch.einsum("tghd,tjgd->ghtj", q.square(), k.square())
            yield Logits(scale * products, scale**2 * squares, visible)

    def sample(self, output_heads: int, seed: int) -> Sample | None:
        """For a large call: the first query, the last, and a seeded one of every 64."""
        total_q, heads, _ = self.q.shape
        if heads * total_q * self.max_seqlen_k < _SAMPLED_FROM_LOGITS:
            return None
        tops = torch.arange(0, total_q, _ROWS_PER_SAMPLE)
        seeded = tops + torch.randint(_ROWS_PER_SAMPLE, tops.shape, generator=torch.Generator().manual_seed(seed))
        rows = torch.cat([seeded, torch.tensor([0, total_q])]).clamp(max=total_q - 1).unique()
        return Sample((output_heads, total_q, self.max_seqlen_k), {1: rows})

    def _keys_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, max_seqlen_k] twice: where key j of each query's sequence lies in k, and whether the query sees it."""
        starts_q, starts_k = self.cu_seqlens_q.long().contiguous(), self.cu_seqlens_k.long()
        counts = starts_k.diff(append=starts_k[-1:])
        sequence = torch.searchsorted(starts_q, rows, right=True)[:, None] - 1
        t = rows[:, None] - starts_q[sequence]
        j = torch.arange(self.max_seqlen_k, device=rows.device)
        return starts_k[sequence] + j, (j < counts[sequence]) & (t >= j * self.kernel_stride + self.kernel_size - 1)
