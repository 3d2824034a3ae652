"""Phase 2 of Attention Residuals: folds the current block's partial sum into phase 1's result for one query.

partial u [B,T,D], query w [D], and phase 1's out o [B,T,D] and lse L [B,T] (float32) → y [B,T,D]:

    r = (mean(u²) + eps)^−½     z = r (w·u)     α = sigmoid(z − L)     y = o + α (u − o)

which equals phase 1 with u appended to its values. With g = ∂y and δ = α (1 − α) g·(u − o):

    ∂u = α g + δ r (w − z r u / D)     ∂w = Σ_tokens δ r u     ∂o = (1 − α) g     ∂L = −δ
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attn_residual_tiles import token_rows, vector_length
from kernelgate.kernels._helpers import (
    aligned,
    check_tensors,
    forbid_backward,
    gpu_of,
    next_power_of_2,
    on_supported_gpu,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch
from kernelgate.kernels.attn_residual import check_dim, check_eps, check_statistic

_SIZES = ["lse_ptr", "u_stride", "o_stride", "vectors"]
_CHANNELS_PER_WARP = 512
_BACKWARD_WARPS_PER_MULTIPROCESSOR = 16


@triton.jit
def _load_row(row: tl.tensor, column: tl.tensor, dim: tl.tensor) -> tl.tensor:
    return tl.load(row + column, mask=column < dim, other=0.0).to(tl.float32)


@triton.jit
def _gate(u: tl.tensor, w: tl.tensor, lse: tl.tensor, dim: tl.tensor, eps: tl.tensor) -> tuple[tl.tensor, ...]:
    """r, z, α and 1 − α. The last is a sigmoid of its own, since the difference would lose it when α is nearly 1."""
    r = tl.rsqrt(tl.sum(u * u) / dim + eps)
    z = tl.sum(w * u) * r
    return r, z, tl.sigmoid(z - lse), tl.sigmoid(lse - z)


@triton.jit(do_not_specialize=_SIZES)
def attn_residual_merge_fwd_kernel(
    u_ptr: tl.tensor,
    w_ptr: tl.tensor,
    o_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    u_stride: tl.int64,
    o_stride: tl.int64,
    vectors: tl.tensor,
    eps: tl.tensor,
    y_ptr: tl.tensor,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, column, dim = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH), vectors * VECTOR
    u = _load_row(u_ptr + token * u_stride * VECTOR, column, dim)
    o = _load_row(o_ptr + token * o_stride * VECTOR, column, dim)
    _, _, alpha, beta = _gate(u, _load_row(w_ptr, column, dim), tl.load(lse_ptr + token), dim, eps)
    tl.store(y_ptr + token * dim + column, alpha * u + beta * o, mask=column < dim)


@triton.jit(do_not_specialize=[*_SIZES, "g_stride", "tokens"])
def attn_residual_merge_bwd_kernel(
    u_ptr: tl.tensor,
    w_ptr: tl.tensor,
    o_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    u_stride: tl.int64,
    o_stride: tl.int64,
    vectors: tl.tensor,
    eps: tl.tensor,
    g_ptr: tl.tensor,
    du_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    do_ptr: tl.tensor,
    dlse_ptr: tl.tensor,
    g_stride: tl.int64,
    tokens: tl.tensor,
    VECTOR: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    share, column, dim = tl.program_id(0), tl.arange(0, WIDTH), vectors * VECTOR
    w = _load_row(w_ptr, column, dim)
    dw = tl.zeros_like(w)
    for step in range(share, tokens, tl.num_programs(0)):
        token = tl.cast(step, tl.int64)
        u = _load_row(u_ptr + token * u_stride * VECTOR, column, dim)
        o = _load_row(o_ptr + token * o_stride * VECTOR, column, dim)
        g = _load_row(g_ptr + token * g_stride * VECTOR, column, dim)
        r, z, alpha, beta = _gate(u, w, tl.load(lse_ptr + token), dim, eps)
        delta = alpha * beta * tl.sum(g * (u - o))
        dw += delta * r * u
        tl.store(du_ptr + token * dim + column, alpha * g + delta * r * (w - z * r / dim * u), mask=column < dim)
        tl.store(do_ptr + token * dim + column, beta * g, mask=column < dim)
        tl.store(dlse_ptr + token, -delta)
    tl.store(shares_ptr + share * dim + column, dw, mask=column < dim)


def attn_residual_merge(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float = 2**-23) -> Tensor:
    """Adds the current block's partial sum, as one more value, to a result of `attn_residual`.

    It is differentiable in all four tensors.

    Args:
        partial: The partial sum, [B,T,D], with D up to 8192.
        query: One of the queries, [D].
        out: That query's out from `attn_residual`, [B,T,D].
        lse: That query's float32 lse, [B,T]. Where it is −∞, as after no blocks, the result is `partial`.
        eps: What the RMS norm of `partial` adds to its mean square.

    Returns:
        The merged output, [B,T,D].
    """
    check_tensors(partial=(partial, 3), query=(query, 1), out=(out, 3))
    check_dim("partial", partial.shape[2])
    if query.shape[0] != partial.shape[2]:
        raise ValueError(f"query has {query.shape[0]} channels, but partial has {partial.shape[2]}")
    if out.shape != partial.shape:
        raise ValueError(f"out must have shape {tuple(partial.shape)}, not {tuple(out.shape)}")
    check_statistic("lse", lse, out)
    return _forward(partial, query, out, lse, check_eps(eps))


def _shared_arguments(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float) -> tuple[Any, ...]:
    u, o, vector = token_rows(partial), token_rows(out), vector_length(partial)
    return (
        u,
        aligned(query),
        o,
        lse.contiguous(),
        u.stride(0) // vector,
        o.stride(0) // vector,
        u.shape[1] // vector,
        eps,
    )


def _options(partial: Tensor) -> dict[str, int]:
    width = max(_CHANNELS_PER_WARP, next_power_of_2(partial.shape[2]))
    return {"VECTOR": vector_length(partial), "WIDTH": width, "num_warps": width // _CHANNELS_PER_WARP}


def _empty_output(partial: Tensor, *_: Any) -> Tensor:
    return partial.new_empty(*partial.shape)


def _empty_gradients(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, *_: Any) -> list[Tensor]:
    return [tensor.new_empty(*tensor.shape) for tensor in (partial, query, out, lse)]


@operator("kernelgate::attn_residual_merge")
def _forward(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float) -> Tensor:
    merged = _empty_output(partial)
    if tokens := lse.numel():
        with on_supported_gpu(partial):
            launch(attn_residual_merge_fwd_kernel, (tokens,))(
                *_shared_arguments(partial, query, out, lse, eps), merged, **_options(partial)
            )
    return merged


@operator("kernelgate::attn_residual_merge_backward")
def _backward(partial: Tensor, query: Tensor, out: Tensor, lse: Tensor, eps: float, grad: Tensor) -> list[Tensor]:
    du, dw, do, dlse = _empty_gradients(partial, query, out, lse)
    g, options, tokens = token_rows(grad), _options(partial), lse.numel()
    programs = gpu_of(partial).multiprocessors * _BACKWARD_WARPS_PER_MULTIPROCESSOR // options["num_warps"]
    # Each program leaves its share of ∂w, and the shares are summed in a fixed order.
    shares = lse.new_empty((min(tokens, programs), *query.shape))
    if tokens:
        with on_supported_gpu(partial):
            launch(attn_residual_merge_bwd_kernel, (len(shares),))(
                *_shared_arguments(partial, query, out, lse, eps),
                *(g, du, shares, do, dlse, g.stride(0) // options["VECTOR"], tokens),
                **options,
            )
    return [du, dw.copy_(shares.sum(0)), do, dlse]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, ctx.eps, grad), None


_forward.register_fake(_empty_output)
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(_empty_gradients)
forbid_backward(_backward, "the gradient of attn_residual_merge")
