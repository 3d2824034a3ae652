"""Block summaries and routing thresholds of Sol-Attn. Over each block of 64 tokens, the last one shorter:

    kc = mean of k        vc = sum of v        q̄ = mean of q
    threshold = λ q̄·μ + tau·√(λ²·max(var, 0) + 10⁻⁶)        λ = scale·log₂e

μ and C are the population mean and covariance of a head's rows of kc, as rounded. var is Σ_d q̄_d² C_dd for `"diag"`,
and q̄ᵀC q̄ for `"exact"`. The device code is in `_sol_prepare_blocks`, `_statistics` and `_thresholds`.
"""

import torch
from torch import Tensor

from kernelgate.kernels._helpers import (
    LOG2_E,
    check_head_dim,
    check_number,
    check_tensors,
    forbid_backward,
    on_supported_gpu,
    resolve_scale,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._sol_prepare_blocks import BLOCK, summarising_blocks
from kernelgate.kernels._sol_prepare_thresholds import write_thresholds


def _allocate(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, dim = q.shape
    shape = (batch, (tokens + BLOCK - 1) // BLOCK, heads)
    return q.new_empty(*shape, dim), q.new_empty(*shape, dim), q.new_empty(*shape, dtype=torch.float32)


@operator("kernelgate::sol_prepare")
def _prepare(q: Tensor, k: Tensor, v: Tensor, tau: float, scale: float, exact: bool) -> tuple[Tensor, Tensor, Tensor]:
    kc, vc, threshold = _allocate(q)
    if q.numel():
        with on_supported_gpu(q), summarising_blocks(q, k, v, kc, vc) as q_mean:
            write_thresholds(q_mean, kc, threshold, tau, scale * LOG2_E, exact)
    return kc, vc, threshold


_prepare.register_fake(lambda q, k, v, tau, scale, exact: _allocate(q))
forbid_backward(_prepare, "sol_prepare")


def sol_prepare(
    q: Tensor, k: Tensor, v: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> tuple[Tensor, Tensor, Tensor]:
    """For q, k, v [B, T, H, D] and N = ⌈T/64⌉, returns kc and vc [B, N, H, D], and float32 thresholds [B, N, H].

    A threshold lies `tau` standard deviations above the mean of a query block's base-2 logits against all rows of kc.
    `thresh_type="diag"` ignores the correlation between channels, and `"exact"` doesn't. Forward only.
    """
    check_tensors(q=(q, 4), k=(k, 4), v=(v, 4))
    check_head_dim("q", q.shape[3])
    for name, tensor in (("k", k), ("v", v)):
        if tensor.shape != q.shape:
            raise ValueError(f"{name} must have the shape of q, {tuple(q.shape)}, not {tuple(tensor.shape)}")
    if thresh_type not in ("diag", "exact"):
        raise ValueError(f"thresh_type must be 'diag' or 'exact', not {thresh_type!r}")
    return _prepare(q, k, v, check_number("tau", tau), resolve_scale(scale, q.shape[3]), thresh_type == "exact")
