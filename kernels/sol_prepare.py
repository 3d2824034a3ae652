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
    aligned,
    check_alike,
    check_head_dim,
    check_number,
    forbid_backward,
    on_supported_gpu,
    resolve_scale,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._sol_prepare_blocks import BLOCK, summarise_blocks
from kernelgate.kernels._sol_prepare_thresholds import write_thresholds


def _allocate(q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    batch, tokens, heads, dim = q.shape
    shape = (batch, (tokens + BLOCK - 1) // BLOCK, heads)
    return q.new_empty(*shape, dim), q.new_empty(*shape, dim), q.new_empty(*shape, dtype=torch.float32)


def summaries(
    q: Tensor, k: Tensor, v: Tensor, tau: float, scale: float, exact: bool, mean_values: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Launches the kernels on aligned inputs that aren't empty. With `mean_values`, vc holds means and not sums."""
    kc, vc, threshold = _allocate(q)
    summarise_blocks(
        q, k, v, kc, vc, mean_values, lambda q_mean: write_thresholds(q_mean, kc, threshold, tau, scale * LOG2_E, exact)
    )
    return kc, vc, threshold


@operator("kernelgate::sol_prepare")
def _prepare(q: Tensor, k: Tensor, v: Tensor, tau: float, scale: float, exact: bool) -> tuple[Tensor, Tensor, Tensor]:
    if not q.numel():
        return _allocate(q)
    with on_supported_gpu(q):
        return summaries(aligned(q), aligned(k), aligned(v), tau, scale, exact)


_prepare.register_fake(lambda q, k, v, tau, scale, exact: _allocate(q))
forbid_backward(_prepare, "sol_prepare")


def checked_settings(
    q: Tensor, k: Tensor, v: Tensor, tau: float, scale: float | None, thresh_type: str
) -> tuple[float, float, bool]:
    """Checks the arguments that `sol_attention` takes too. Returns tau, the scale, and whether to be exact."""
    check_alike(4, q, k, v)
    shape = q.shape
    check_head_dim("q", shape[3])
    for name, tensor in (("k", k), ("v", v)):
        if tensor.shape != shape:
            raise ValueError(f"{name} must have the shape of q, {tuple(shape)}, not {tuple(tensor.shape)}")
    if thresh_type not in ("diag", "exact"):
        raise ValueError(f"thresh_type must be 'diag' or 'exact', not {thresh_type!r}")
    return check_number("tau", tau), resolve_scale(scale, shape[3]), thresh_type == "exact"


def sol_prepare(
    q: Tensor, k: Tensor, v: Tensor, *, tau: float = 1.0, scale: float | None = None, thresh_type: str = "diag"
) -> tuple[Tensor, Tensor, Tensor]:
    """Computes Sol-Attn's summaries of each block of 64 tokens, and its routing thresholds. Forward only.

    Args:
        q: Queries, [B,T,H,D].
        k: Keys, in the shape of q.
        v: Values, in the shape of q.
        tau: By how many standard deviations a threshold lies above the mean of a query block's base-2 logits against
            all rows of kc.
        scale: The factor of the logits. By default D^−½.
        thresh_type: "diag" ignores the correlation between channels, and "exact" doesn't.

    Returns:
        With N = ⌈T/64⌉: the mean keys kc and the summed values vc, both [B,N,H,D], and float32 thresholds [B,N,H].
    """
    return _prepare(q, k, v, *checked_settings(q, k, v, tau, scale, thresh_type))
