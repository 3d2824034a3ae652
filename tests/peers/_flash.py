"""FlashAttention-2, from the flash-attn package or else from PyTorch, and FlashAttention-3 and -4."""

import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import math
from typing import Any

import torch
from torch import Tensor

from kernelgate.spec import Function

from ._common import require, require_launchable, require_vector_loads, with_aligned_gradient

NO_WINDOW = (-1, -1)
FA2_FAULTS = {"nan_shows": "a row of NaN gets the lse of a row that sees nothing"}


def load_fa2() -> Function:
    return _adapt(importlib.import_module("flash_attn").flash_attn_func if has_package() else _bundled)


def fa2_source() -> str:
    if has_package():
        return f"flash-attn {importlib.import_module('flash_attn').__version__}"
    return f"the FlashAttention-2 in PyTorch {torch.__version__}"


def load_fa3() -> Function:
    function = importlib.import_module("flash_attn_interface").flash_attn_func
    keywords = inspect.signature(function).parameters
    if "num_splits" in keywords:
        # It splits the keys only when it is told to choose for itself.
        function = functools.partial(function, num_splits=0)
    if "return_attn_probs" in keywords:
        return _adapt(function)

    def released(*tensors: Tensor, return_attn_probs: bool, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
        """That of flash-attn 2.8.3 returns out alone, and earlier ones always add lse."""
        result = function(*tensors, **options)
        if isinstance(result, tuple):
            return result if return_attn_probs else result[0]
        require(not return_attn_probs, "this release returns no lse")
        return result

    return _adapt(released)


def fa3_source() -> str:
    """The interface is a lone module, and its version is that of the package beside it."""
    if importlib.util.find_spec("flash_attn_3"):
        holder = importlib.import_module("flash_attn_3")
    else:
        holder = importlib.import_module("flash_attn_interface")
    return f"flash_attn_interface {getattr(holder, '__version__', 'without a version')}"


def load_fa4(deterministic: bool = False) -> Function:
    function = importlib.import_module("flash_attn.cute").flash_attn_func

    def fa4(*tensors: Tensor, window_size: tuple[int, int], return_attn_probs: bool, **options: Any) -> Any:
        window = tuple(None if side < 0 else side for side in window_size)
        out, lse = function(
            *tensors, window_size=window, deterministic=deterministic, return_lse=return_attn_probs, **options
        )
        return (out, lse) if return_attn_probs else out

    return _adapt(fa4)


def fa4_source() -> str:
    return f"flash-attn-4 {importlib.metadata.version('flash-attn-4')}"


def has_package() -> bool:
    """FlashAttention-4 installs `flash_attn.cute` alone, which leaves a namespace package without an origin."""
    found = importlib.util.find_spec("flash_attn")
    return found is not None and found.origin is not None


def _bundled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    return_attn_probs: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """PyTorch's copy, called as the package is. Unlike scaled_dot_product_attention, it aligns bottom right."""
    out, lse, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=q.shape[1],
        max_k=k.shape[1],
        dropout_p=0.0,
        is_causal=causal,
        return_debug_mask=False,
        scale=softmax_scale,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
    )
    return (out, lse) if return_attn_probs else out


def _adapt(flash_attn_func: Function) -> Function:
    """Takes a function with FlashAttention-2's keywords."""

    def attention(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        causal: bool = False,
        scale: float | None = None,
        return_lse: bool = False,
        window: tuple[int, int] = NO_WINDOW,
    ) -> Tensor | tuple[Tensor, Tensor]:
        require_launchable(q, k)
        require_vector_loads(q, k, v)
        require(scale is None or scale > 0, "takes row maxima before it scales, so the scale must be positive")
        result = flash_attn_func(
            q, k, v, softmax_scale=scale, causal=causal, window_size=window, return_attn_probs=return_lse
        )
        if not return_lse:
            return with_aligned_gradient(result)
        out, lse = result[0], result[1].detach()
        if causal and q.shape[1] > k.shape[1]:
            # FlashAttention-2 marks a row that sees nothing with +∞.
            lse = lse.masked_fill(lse == math.inf, -math.inf)
        return with_aligned_gradient(out), lse

    return attention
