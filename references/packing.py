"""Where a token stands among packed sequences."""

import torch
from torch import Tensor


def sequence_starts(cu_seqlens: Tensor, total: int, device: torch.device) -> Tensor:
    """[total]: the first token of each token's sequence."""
    sums = cu_seqlens.to(device, torch.int64)
    return sums[:-1].repeat_interleave(sums.diff(), output_size=total)


def longest_sequence(cu_seqlens: Tensor) -> int:
    return max(cu_seqlens.diff().tolist(), default=0)
