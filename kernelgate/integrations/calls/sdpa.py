"""PyTorch's `scaled_dot_product_attention`, whose tensors are [...,H,S,D], and whose causal mask lies top left."""

import math

import torch
from torch import Tensor

from kernelgate.integrations.calls import Call, Given
from kernelgate.integrations.calls.contracts import dense, require


def read(given: Given) -> Call:
    """Reads the `given` call of the public function."""
    given.ignore("enable_gqa")
    return _call(given, *given.first(3))


def read_step(given: Given) -> Call:
    """Reads the `given` call of our own decoding step in transformers, which takes its tensors as SDPA does."""
    given.ignore("workspaces")
    return read(given)


def read_fused(given: Given) -> Call:
    """Reads the `given` call of a fused operator, or of its backward pass. They come with no defaults to compare."""
    return _call(given, given.get("query"), given.get("key"), given.get("value"))


def read_flash(given: Given) -> Call:
    """The same for the operator of FlashAttention on a GPU, which aligns its mask as we do."""
    return _call(given, given.get("query"), given.get("key"), given.get("value"), top_left=False)


def _call(given: Given, q: Tensor, k: Tensor, v: Tensor, top_left: bool = True) -> Call:
    require(not given.get("dropout_p"), "no contract has dropout")
    mask, causal = given.get("attn_mask", "attn_bias"), bool(given.get("is_causal"))
    queries, keys = q.shape[-2], k.shape[-2]
    if causal and top_left and queries < keys:
        # No query sees the later keys.
        k, v, mask = k[..., :queries, :], v[..., :queries, :], None if mask is None else mask[..., :queries]
    elif causal and top_left and queries > keys:
        mask, causal = _with_triangle(mask, q, keys), False

    # broadcast_shapes would import sympy.
    batch = torch.broadcast_tensors(*(torch.empty(x.shape[:-3], device="meta") for x in (q, k, v)))[0].shape
    heads = [x.shape[-3] if x.dim() > 2 else 1 for x in (q, k, v)]
    key_heads = max(heads[1:])
    require(min(heads[1:]) in (1, key_heads), "no contract has other numbers of heads for the keys and the values")
    q, k, v = (
        _four_axes(tensor, batch, count).transpose(1, 2)
        for tensor, count in [(q, max(heads)), (k, key_heads), (v, key_heads)]
    )
    if mask is not None and mask.dim() > 3 and len(batch) > 1:
        mask = _four_axes(mask, batch, mask.shape[-3])
    return dense(q, k, v, mask, causal=causal, scale=given.get("scale"))


def _four_axes(tensor: Tensor, batch: torch.Size, heads: int) -> Tensor:
    rest = heads, *tensor.shape[-2:]
    shape = math.prod(batch), *rest
    return tensor if tensor.shape == shape else tensor.expand(*batch, *rest).reshape(shape)


def _with_triangle(mask: Tensor | None, q: Tensor, keys: int) -> Tensor:
    visible = torch.ones(q.shape[-2], keys, dtype=torch.bool, device=q.device).tril()
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else mask + visible.to(mask.dtype).log()
