"""A fused residual sum and RMSNorm: h = x + residual, out = h·weight / √(mean(h²) + eps)."""

import torch
import triton
import triton.language as tl


@triton.jit
def _normalised(x_ptr, residual_ptr, weight_ptr, width, eps, BLOCK: tl.constexpr):
    channel = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * width + channel, channel < width
    h = tl.load(x_ptr + at, inside, 0.0).to(tl.float32) + tl.load(residual_ptr + at, inside, 0.0).to(tl.float32)
    r = 1 / tl.sqrt(tl.sum(h * h) / width + eps)
    return h * r, r, tl.load(weight_ptr + channel, inside, 0.0).to(tl.float32), at, inside


@triton.jit
def _forward(x_ptr, residual_ptr, weight_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
    unit, _, weight, at, inside = _normalised(x_ptr, residual_ptr, weight_ptr, width, eps, BLOCK)
    tl.store(out_ptr + at, unit * weight, inside)


@triton.jit
def _backward(x_ptr, residual_ptr, weight_ptr, grad_ptr, dh_ptr, shares_ptr, width, eps, BLOCK: tl.constexpr):
    unit, r, weight, at, inside = _normalised(x_ptr, residual_ptr, weight_ptr, width, eps, BLOCK)
    grad = tl.load(grad_ptr + at, inside, 0.0).to(tl.float32)
    tl.store(dh_ptr + at, r * (grad * weight - unit * tl.sum(grad * weight * unit) / width), inside)
    tl.store(shares_ptr + at, grad * unit, inside)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, residual, weight, eps):
        ctx.save_for_backward(x, residual, weight)
        ctx.sizes = x.shape[1], eps, triton.next_power_of_2(x.shape[1])
        out = torch.empty_like(x)
        _forward[(len(x),)](x, residual, weight, out, *ctx.sizes)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, residual, weight = ctx.saved_tensors
        dh, shares = torch.empty_like(x), torch.empty_like(x, dtype=torch.float32)
        _backward[(len(x),)](x, residual, weight, grad.contiguous(), dh, shares, *ctx.sizes)
        return dh, dh, shares.sum(0).to(weight.dtype), None


def rms_norm(x, residual, weight, eps=1e-6):
    return _RMSNorm.apply(x.contiguous(), residual.contiguous(), weight.contiguous(), eps)
