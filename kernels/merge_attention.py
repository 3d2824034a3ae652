"""Joins results of attention over disjoint sets of keys, for split, cascade and ring attention.

    outs [K,T,H,Dv]    lses [K,H,T]    out [T,H,Dv]    lse [H,T]

    lse = ln Σ_k exp lse_k        w_k = exp(lse_k − lse)        out = Σ_k w_k out_k

With g = ∂out and d_k = g·out_k, the gradients are ∂out_k = w_k g and ∂lse_k = w_k (d_k − Σ_j w_j d_j + ∂lse).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_parts import joined
from kernelgate.kernels._attention_softmax import LOG2_E, LOWEST, reciprocal
from kernelgate.kernels._attention_variant import check_beside
from kernelgate.kernels._helpers import (
    aligned,
    cdiv,
    check_tensors,
    choose,
    forbid_backward,
    next_power_of_2,
    on_supported_gpu,
)
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch

_MOST_CHANNELS = 512
_SIZES = ["part_octets", "token_octets", "head_octets", "parts", "tokens", "heads", "octets"]


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["lses_ptr"])
def merge_attention_fwd_kernel(
    outs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    part_octets: tl.int64,
    token_octets: tl.int64,
    head_octets: tl.int64,
    parts: tl.int32,
    tokens: tl.int64,
    heads: tl.int32,
    octets: tl.int32,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes some tokens of one head. Strides and Dv come in runs of 8 channels, so those are aligned."""
    head, channel = (tl.program_id(0) % heads).to(tl.int64), tl.arange(0, WIDTH)[None, None, :]
    token = (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    place, real, used = head * tokens + token, token < tokens, channel < 8 * octets
    outs_ptr += 8 * (token * token_octets + head * head_octets) + channel
    out, lse = joined(outs_ptr, 8 * part_octets, lses_ptr + place, heads * tokens, parts, real, PARTS, LOG2_E, used)
    tl.store(out_ptr + (token * heads + head) * octets * 8 + channel, out, real & used)
    tl.store(lse_ptr + place, lse, real)


@triton.jit
def _part(lses_ptr: tl.tensor, outs_ptr: tl.tensor, g: tl.tensor, peak: tl.tensor, real: tl.tensor, inside: tl.tensor):  # type: ignore[no-untyped-def]
    """Returns a part's weight, before it is normalised, and its d."""
    lse = tl.load(lses_ptr, real, float("-inf"))
    product = tl.sum(g * tl.load(outs_ptr, inside, 0.0), 1, keep_dims=True)
    return tl.exp(lse - peak), tl.where(lse == float("-inf"), 0.0, product), lse != float("-inf")


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["lses_ptr", "grad_lse_ptr"])
def merge_attention_bwd_kernel(
    outs_ptr: tl.tensor,
    lses_ptr: tl.tensor,
    part_octets: tl.int64,
    token_octets: tl.int64,
    head_octets: tl.int64,
    parts: tl.int32,
    tokens: tl.int64,
    heads: tl.int32,
    octets: tl.int32,
    g_ptr: tl.tensor,
    grad_lse_ptr: tl.tensor,
    douts_ptr: tl.tensor,
    dlses_ptr: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The weights are worked out again, since the rounded out and lse would bring their errors into the gradients."""
    rows, channel = tokens * heads, tl.arange(0, WIDTH)[None, :]
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    place, real = row % heads * tokens + row // heads, row < rows
    inside = real & (channel < 8 * octets)
    outs_ptr += 8 * (row // heads * token_octets + row % heads * head_octets) + channel
    g = tl.load(g_ptr + row * octets * 8 + channel, inside, 0.0).to(tl.float32)
    peak = tl.full([ROWS, 1], LOWEST, tl.float32)
    for part in range(parts):
        peak = tl.maximum(peak, tl.load(lses_ptr + part * rows + place, real, float("-inf")))
    total, mean = tl.zeros_like(peak), tl.zeros_like(peak)
    for part in range(parts):
        weight, d, _ = _part(lses_ptr + part * rows + place, outs_ptr + part * part_octets * 8, g, peak, real, inside)
        total, mean = total + weight, mean + weight * d
    shift = tl.load(grad_lse_ptr + place, real, 0.0) - mean * reciprocal(total)
    for part in range(parts):
        weight, d, counts = _part(
            lses_ptr + part * rows + place, outs_ptr + part * part_octets * 8, g, peak, real, inside
        )
        weight *= reciprocal(total)
        tl.store(douts_ptr + (part * rows + row) * octets * 8 + channel, tl.where(counts, weight * g, 0.0), inside)
        tl.store(dlses_ptr + part * rows + place, tl.where(counts, weight * (d + shift), 0.0), real)


def merge_attention(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over K disjoint sets of keys. It is differentiable in both tensors.

    Args:
        outs: The parts' outputs, [K,T,H,Dv]. Dv is a multiple of 8 up to 512.
        lses: The parts' float32 lse, [K,H,T]. A part whose lse is −∞ counts for nothing, whatever its output holds.

    Returns:
        out [T,H,Dv] and the float32 lse [H,T]. Where no part counts, they are 0 and −∞.
    """
    check_tensors(outs=(outs, 4))
    parts, tokens, heads, dim = outs.shape
    if dim % 8 or not 8 <= dim <= _MOST_CHANNELS:
        raise ValueError(f"the head dimension of outs must be a multiple of 8 from 8 to {_MOST_CHANNELS}, not {dim}")
    check_beside("lses", lses, outs, (torch.float32,), "outs")
    if lses.shape != (parts, heads, tokens):
        raise ValueError(f"lses must have shape {(parts, heads, tokens)}, which is [K,H,T], not {tuple(lses.shape)}")
    return _forward(outs, lses)


def _shared_arguments(outs: Tensor, lses: Tensor) -> tuple[Any, ...]:
    outs = aligned(outs)
    if any(stride % 8 for stride in outs.stride()[:3]):
        outs = outs.clone(memory_format=torch.contiguous_format)
    parts, tokens, heads, dim = outs.shape
    return outs, lses.contiguous(), *[stride // 8 for stride in outs.stride()[:3]], parts, tokens, heads, dim // 8


def _empty_results(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(*outs.shape[1:]), lses.new_empty(*lses.shape[1:])


def _empty_gradients(outs: Tensor, lses: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(*outs.shape), lses.new_empty(*lses.shape)


@operator("kernelgate::merge_attention")
def _forward(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _empty_results(outs, lses)
    if out.numel():
        parts, tokens, heads, dim = outs.shape
        width = max(64, next_power_of_2(dim))
        at_a_time, rows = choose(((1, 1024 // width), (16, 1)), best=parts > 8 and out.numel() < 2**20)
        with on_supported_gpu(outs):
            launch(merge_attention_fwd_kernel, (heads * cdiv(tokens, rows),))(
                *_shared_arguments(outs, lses), out, lse, at_a_time, rows, width
            )
    return out, lse


@operator("kernelgate::merge_attention_backward")
def _backward(outs: Tensor, lses: Tensor, g: Tensor, grad_lse: Tensor) -> tuple[Tensor, Tensor]:
    douts, dlses = _empty_gradients(outs, lses)
    if outs.numel():
        width = max(64, next_power_of_2(outs.shape[3]))
        with on_supported_gpu(outs):
            launch(merge_attention_bwd_kernel, (cdiv(grad_lse.numel(), 2048 // width),))(
                *_shared_arguments(outs, lses),
                *(aligned(g.contiguous()), grad_lse.contiguous(), douts, dlses, 2048 // width, width),
            )
    return douts, dlses


_forward.register_fake(_empty_results)
_forward.register_autograd(
    lambda ctx, *grads: _backward(*ctx.saved_tensors, *grads),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
_backward.register_fake(_empty_gradients)
forbid_backward(_backward, "the gradient of merge_attention")
