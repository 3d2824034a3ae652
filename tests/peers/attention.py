"""Other people's attention, with the signature of ours. Layout changes are views, except for small calls to `flex`."""

import torch
from torch import Tensor

from kernelgate.kernels._helpers import aligned
from kernelgate.spec import Function, Impl

from . import _flash, _flex
from ._common import require, require_launchable, require_vector_loads


def cudnn(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    require_launchable(q, k)
    require_vector_loads(q, k, v)
    require(not causal or q.shape[1] == k.shape[1], "aligns a causal mask top left, so the lengths must be equal")
    require(scale is None or scale > 0, "masks before it scales, also in a last tile, so the scale must be positive")
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    call = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    require(torch.backends.cuda.can_use_cudnn_attention(call), "PyTorch doesn't offer cuDNN for this shape")
    needs_lse = return_lse or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v)))
    out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        q, k, v, attn_bias=None, compute_log_sumexp=needs_lse, is_causal=causal, scale=scale
    )
    out = out.transpose(1, 2)
    if out.requires_grad:
        out.register_hook(_in_one_layout)
    return (out, lse.reshape(q.shape[:3])) if return_lse else out


def _in_one_layout(grad: Tensor) -> Tensor:
    """PyTorch keeps cuDNN's backward plan by the shapes alone, and reads later gradients with the first's strides."""
    dense = grad.stride() == torch.empty(grad.shape, device="meta").stride() and aligned(grad) is grad
    return grad if dense else grad.clone(memory_format=torch.contiguous_format)


def load_cudnn() -> Function:
    if not torch.backends.cudnn.is_available():
        raise ImportError("this PyTorch was built without cuDNN")
    return cudnn


def cudnn_source() -> str:
    return f"cuDNN {torch.backends.cudnn.version()} through PyTorch {torch.__version__}"


def flex(
    q: Tensor, k: Tensor, v: Tensor, *, causal: bool = False, scale: float | None = None, return_lse: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    queries, keys = q.shape[1], k.shape[1]
    return _flex.band_attention(q, k, v, -queries, keys - queries if causal else keys, scale, return_lse)


# FlashAttention and cuDNN add up dq with atomics, in whatever order the blocks finish.
PEERS: list[Impl] = [
    Impl("fa2", _flash.load_fa2, gpu_only=True, repeatable=False, source=_flash.fa2_source, waives=_flash.FA2_FAULTS),
    Impl("fa3", _flash.load_fa3, gpu_only=True, repeatable=False, source=_flash.fa3_source),
    Impl("fa4", _flash.load_fa4, gpu_only=True, repeatable=False, source=_flash.fa4_source),
    Impl("fa4-repeatable", lambda: _flash.load_fa4(deterministic=True), gpu_only=True, source=_flash.fa4_source),
    Impl("cudnn", load_cudnn, gpu_only=True, repeatable=False, source=cudnn_source),
    Impl("flex", lambda: flex, gpu_only=True, source=_flex.source),
]
