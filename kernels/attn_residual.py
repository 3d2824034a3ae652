"""Phase 1 of Attention Residuals: each token attends over its own N earlier block outputs, once for each of S queries.

values v [N,B,T,D], queries w [S,D] → out o [S,B,T,D], lse L [S,B,T] in float32. With r_n = (mean(v_n²) + eps)^−½:

    z_sn = r_n (w_s·v_n)     L_s = ln Σ_n exp z_sn     p_sn = exp(z_sn − L_s)     o_s = Σ_n p_sn v_n

This file holds the public functions and their operators. The kernels are in `_attn_residual_forward`,
`_attn_residual_backward` and `_attn_residual_groups`.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._attn_residual_backward import launch_backward
from kernelgate.kernels._attn_residual_forward import launch_forward
from kernelgate.kernels._helpers import check_number, check_tensors, forbid_backward
from kernelgate.kernels._operators import operator

MAX_DIM = 8192
MAX_COUNT = 32


def attn_residual(values: Tensor, queries: Tensor, eps: float = 2**-23) -> tuple[Tensor, Tensor]:
    """Lets each token attend over its own earlier block outputs, once for each query.

    Args:
        values: The block outputs, [N,B,T,D], with N up to 32 and D up to 8192. N = 0 gives 0 and −∞.
        queries: The learned queries, [S,D], with S up to 32.
        eps: What the RMS norm of a value adds to its mean square.

    Returns:
        out [S,B,T,D] and the float32 lse [S,B,T]. Both are differentiable.
    """
    _check_inputs(values, queries)
    return _forward(values, queries, check_eps(eps))


def attn_residual_backward(
    values: Tensor, queries: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, eps: float = 2**-23
) -> tuple[Tensor, Tensor]:
    """Runs the backward pass of `attn_residual` alone, for a caller that accumulates gradients itself.

    Args:
        values: As given to the forward pass.
        queries: As given to the forward pass.
        lse: As the forward pass returned it.
        grad_out: The gradient of out, [S,B,T,D].
        grad_lse: The float32 gradient of lse, [S,B,T].
        eps: As given to the forward pass.

    Returns:
        The gradients of values and queries, in float32.
    """
    _check_inputs(values, queries)
    check_tensors(values=(values, 4), grad_out=(grad_out, 4))
    shape = (queries.shape[0], *values.shape[1:])
    if grad_out.shape != shape:
        raise ValueError(f"grad_out must have shape {shape}, not {tuple(grad_out.shape)}")
    check_statistic("lse", lse, grad_out)
    check_statistic("grad_lse", grad_lse, grad_out)
    return _backward(values, queries, lse, grad_out, grad_lse, check_eps(eps), torch.float32)


def check_eps(eps: float) -> float:
    if check_number("eps", eps) < 0:
        raise ValueError(f"eps must not be negative, not {eps}")
    return float(eps)


def check_dim(name: str, dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"the last dimension of {name} must be from 1 to {MAX_DIM}, not {dim}")


def check_statistic(name: str, statistic: Tensor, rows: Tensor) -> None:
    """Checks a tensor that holds one float32 number for each row of `rows`."""
    if not isinstance(statistic, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(statistic).__name__}")
    if statistic.dtype != torch.float32:
        raise TypeError(f"{name} must be float32, not {statistic.dtype}")
    if statistic.shape != rows.shape[:-1]:
        raise ValueError(f"{name} must have shape {tuple(rows.shape[:-1])}, not {tuple(statistic.shape)}")
    if statistic.device != rows.device:
        raise ValueError(f"{name} is on {statistic.device}, but the other tensors are on {rows.device}")


def _check_inputs(values: Tensor, queries: Tensor) -> None:
    check_tensors(values=(values, 4), queries=(queries, 2))
    check_dim("values", values.shape[3])
    if queries.shape[1] != values.shape[3]:
        raise ValueError(f"queries have {queries.shape[1]} channels, but values have {values.shape[3]}")
    for name, tensor in (("values", values), ("queries", queries)):
        if tensor.shape[0] > MAX_COUNT:
            raise ValueError(f"the first dimension of {name} must be at most {MAX_COUNT}, not {tensor.shape[0]}")


def _empty_outputs(values: Tensor, queries: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    shape = (queries.shape[0], *values.shape[1:])
    return values.new_empty(*shape), values.new_empty(*shape[:3], dtype=torch.float32)


@operator("kernelgate::attn_residual")
def _forward(values: Tensor, queries: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    out, lse = _empty_outputs(values, queries, eps)
    if not values.numel() or not queries.numel():
        return out.zero_(), lse.fill_(-math.inf)
    launch_forward(values, queries, out, lse, eps)
    return out, lse


@operator("kernelgate::attn_residual_backward")
def _backward(
    values: Tensor, queries: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    if not values.numel() or not queries.numel():
        return values.new_zeros(values.shape, dtype=dtype), queries.new_zeros(queries.shape, dtype=dtype)
    return launch_backward(values, queries, lse, grad_out, grad_lse, eps, dtype)


@_backward.register_fake
def _empty_gradients(
    values: Tensor, queries: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return values.new_empty(*values.shape, dtype=dtype), queries.new_empty(*queries.shape, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: tuple[Tensor, Tensor]) -> None:
    values, queries, ctx.eps = inputs
    ctx.save_for_backward(values, queries, output[1])


def _differentiate(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor, Tensor, None]:
    values, queries, lse = ctx.saved_tensors
    dv, dw = _backward(values, queries, lse, grad_out, grad_lse, ctx.eps, values.dtype)
    return dv, dw, None


_forward.register_fake(_empty_outputs)
_forward.register_autograd(_differentiate, setup_context=_save)
forbid_backward(_backward, "attn_residual_backward")
