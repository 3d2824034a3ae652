import torch


def rms_norm(x, residual, weight, eps=1e-6):
    h = x + residual
    return h * torch.rsqrt(h.square().mean(dim=1, keepdim=True) + eps) * weight
