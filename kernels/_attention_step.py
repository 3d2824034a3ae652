"""A decoding step of `attention`, on tensors as a model holds them.

An eager model that generates is bound by the host. There, three transposes, the operator, its checks and a second
launch would take twice as long as SDPA. So this reads each fact about a tensor once, and leaves to `attention`
whatever is unusual or wrong.
"""

import math
from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._attention_bias import Bias
from kernelgate.kernels._attention_decode import fill
from kernelgate.kernels._attention_parts import Workspaces
from kernelgate.kernels._helpers import DTYPES, LOG2_E, on_supported_gpu
from kernelgate.kernels._operators import operators_are_watched
from kernelgate.kernels.attention import attention


def attention_step(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, scale: float | None, workspaces: Workspaces
) -> Any:
    """Returns out [B,1,Hq,D] for q [B,Hq,1,D], k and v [B,Hk,Sk,D], and padding as a boolean mask [B,1,1,Sk].

    The layers of one forward pass share the `workspaces`.
    """
    if (
        not (operators_are_watched() or torch.is_grad_enabled())
        and type(q) is type(k) is type(v) is Tensor
        and q.dtype is k.dtype is v.dtype in DTYPES
        and q.device == k.device == v.device
        and not (q.is_meta or q.is_neg() or k.is_neg() or v.is_neg())
        and type(scale) is float
        and 2.0**-126 < scale < math.inf
    ):
        (batch, heads, queries, dim), (_, key_heads, keys, _) = q.shape, (k_shape := k.shape)
        (q_batch, q_head, q_token, q_channel), (k_batch, k_head, k_token, k_channel) = q.stride(), k.stride()
        v_batch, v_head, v_token, v_channel = v.stride()
        strides = q_batch, q_head, q_token, k_batch, k_head, k_token, v_batch, v_head, v_token
        if (
            k_shape == v.shape == (batch, key_heads, keys, dim)
            and queries == q_channel == k_channel == v_channel == 1
            and 0 not in (batch, heads, key_heads, keys, dim)
            and dim <= 256
            and not (heads % key_heads or math.gcd(dim, *strides) % 8)
            and not (q.data_ptr() | k.data_ptr() | v.data_ptr()) % 16
            and (attn_mask is None or _is_padding(attn_mask, (batch, 1, 1, keys), q.device))
        ):
            bias = None if attn_mask is None else Bias(attn_mask, keys, 0, 0, 1, keys)
            out, sizes = q.new_empty(batch, 1, heads, dim), (batch, 1, heads, dim, keys, key_heads)
            with on_supported_gpu(q):
                fill(q, k, v, out, None, sizes, strides, keys, scale * LOG2_E, bias, workspaces)
            return out
    return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias=attn_mask, scale=scale)


def _is_padding(mask: Tensor, shape: tuple[int, ...], device: torch.device) -> bool:
    plain = type(mask) is Tensor and mask.dtype is torch.bool
    return plain and mask.shape == shape and mask.device == device and mask.is_contiguous()
