"""The attention function that each layer calls, and its choice of a kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from kernelgate.integrations.transformers.masks import Mask
from kernelgate.integrations.transformers.rules import Rule
from kernelgate.integrations.transformers.sequences import Packed, Sizes
from kernelgate.kernels._attention_step import attention_step
from kernelgate.kernels.attention import attention

_MOST_COPIES = 4
"""Where sequences would gather each key more often than this, a bias takes less memory."""


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **others: Any,
) -> tuple[Any, None]:
    """Computes one layer's attention, as an `AttentionInterface`. Returns out [B,Sq,Hq,Dv], and None for the weights.

    Args:
        module: The layer.
        query: [B,Hq,Sq,D].
        key: [B,Hk,Sk,D].
        value: [B,Hk,Sk,Dv].
        attention_mask: What `make_mask` returned, or a 4-D mask: true where visible, or added to the logits.
        dropout: Must be 0 in training.
        scaling: The factor of the logits.
        softcap: The cap on the logits.
        s_aux: Each head's sink.
        position_bias: Is added to the logits.
        position_ids: [B,S] or [1,S]. Without a padding mask, a document starts wherever they restart.
        cu_seq_lens_q: The prefix sums of the documents' lengths, over all rows.
        others: The model's other keywords. `is_causal` and `sliding_window` count only where it made no mask.
    """
    if dropout and module.training:
        raise _cannot(f"drop attention weights out (the rate is {dropout}): set the model's attention dropout to 0")
    if others.get("output_attentions"):
        raise _cannot('return attention weights, as output_attentions asks: use "eager"')
    if others.get("indices") is not None or others.get("block_indices") is not None:
        raise _cannot('attend to the keys that this model\'s indexer selects: use "eager" or "sdpa"')
    # Under autocast, rotary embeddings leave q and k in float32.
    mixed = query.dtype is torch.float32 or query.dtype is not value.dtype
    if mixed and torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if s_aux is not None and s_aux.dtype is not query.dtype:
        s_aux = s_aux.float()

    (batch, _, queries, dim), (_, _, keys, v_dim) = query.shape, value.shape
    mask, bias, sizes = attention_mask, position_bias, (batch, queries, keys, query.device)
    if not isinstance(mask, Mask) or mask.sizes != sizes:
        mask, bias = _fitted(mask, bias, Sizes(*sizes), module, others)
    options = {"window": mask.rule[:2], "scale": scaling, "softcap": softcap, "sinks": s_aux}
    if cu_seq_lens_q is not None:
        cu_k = cu_seq_lens_q if others.get("cu_seq_lens_k") is None else others["cu_seq_lens_k"]
        if queries != keys or not mask.full:
            raise _cannot("take cu_seq_lens_q together with cached keys, or in cross-attention")
        if mask.keep is None and bias is None:
            packed = Packed(cu_seq_lens_q.to(query.device, torch.int32), cu_k.to(query.device, torch.int32))
            return packed.attend(query, key, value, options), None
        mask = mask.divided((cu_seq_lens_q, cu_k), _documents_of_sums)
    elif mask.packable and position_ids is not None and position_ids.shape in ((1, queries), (batch, queries)):
        mask = mask.divided(position_ids, _documents_of_positions)

    plain = softcap is None and s_aux is None
    if bias is None:
        if mask.dense and plain and dim == v_dim:
            if queries == 1:
                return attention_step(query, key, value, mask.bias, scaling, mask.workspaces), None
            q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
            return attention(q, k, v, causal=mask.rule.right == 0, scale=scaling), None
        sequences = mask.sequences()
        if sequences is not None and not (plain and _copies_much(sequences, batch * keys)):
            return sequences.attend(query, key, value, options), None
    if not plain:
        feature = "a cap on the logits" if softcap is not None else "attention sinks"
        raise _cannot(f'combine {feature} with a position bias, or with a mask that only a bias expresses: use "eager"')
    return _attend_with_bias(query, key, value, mask, bias, scaling), None


def _cannot(what: str) -> NotImplementedError:
    return NotImplementedError(f'attn_implementation="kernelgate" can\'t {what}')


def _fitted(
    mask: Mask | Tensor | None, bias: Tensor | None, sizes: Sizes, module: torch.nn.Module, others: dict[str, Any]
) -> tuple[Mask, Tensor | None]:
    """Returns a `Mask` of these sizes, and a bias that also holds what that leaves out."""
    shift = sizes.keys - sizes.queries
    if mask is None:
        causal = getattr(module, "is_causal", False) if others.get("is_causal") is None else others["is_causal"]
        reach = None if others.get("sliding_window") is None else others["sliding_window"] - 1
        return Mask(sizes, Rule(reach, 0 if causal else reach), shift, packable=True), bias
    if isinstance(mask, Mask):
        if mask.sizes[:3] == sizes[:3]:
            return mask.on(sizes.device), bias
        # As in `eager`, a mask of other sizes has to broadcast.
        mask = mask.visible().to(sizes.device)
    if not isinstance(mask, Tensor) or mask.dim() != 4:
        shown = f"one of shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise _cannot(f"take a mask that the model didn't prepare, unless it has 4 dimensions: this is {shown}")
    return Mask(sizes, Rule(), shift), _combined(mask, bias)


def _documents_of_positions(position_ids: Tensor, sizes: Sizes) -> Tensor | None:
    """A document starts at each row's least position, as it does for transformers' FlashAttention."""
    starts = (position_ids == position_ids.amin(1, keepdim=True)).expand(sizes.batch, -1)
    return starts.cumsum(1) if is_compiling() or starts[:, 1:].any() else None


def _documents_of_sums(sums: tuple[Tensor, Tensor], sizes: Sizes) -> Tensor:
    (cu_q, cu_k), what = sums, "combine a mask or a bias with cu_seq_lens_q and cu_seq_lens_k that differ"
    if is_compiling():
        torch._assert_async((cu_q == cu_k).all(), f"kernelgate can't {what}")
    elif not torch.equal(cu_q, cu_k):
        raise _cannot(what)
    tokens = sizes.range(sizes.batch * sizes.queries).view(sizes.batch, -1)
    return torch.bucketize(tokens, cu_q.to(sizes.device), right=True)


def _copies_much(sequences: object, keys: int) -> bool:
    gathered = sequences.keys if isinstance(sequences, Packed) and not is_compiling() else None
    return gathered is not None and len(gathered) > _MOST_COPIES * keys


def _combined(mask: Tensor, bias: Tensor | None) -> Tensor:
    """Joins two masks or biases. Each is boolean, or is added to the logits."""
    if bias is None:
        return mask
    if mask.dtype is torch.bool:
        return mask & bias if bias.dtype is torch.bool else torch.where(mask, bias, -torch.inf)
    return _combined(bias, mask) if bias.dtype is torch.bool else mask + bias


def _attend_with_bias(
    query: Tensor, key: Tensor, value: Tensor, mask: Mask, bias: Tensor | None, scale: float | None
) -> Tensor:
    if not mask.dense or mask.keep is not None:
        bias = _combined(mask.visible(), bias)
    if bias is not None and bias.is_floating_point() and bias.dtype is not query.dtype:
        bias = bias.float()
    # `attention` takes one head size, and channels of zeros change nothing.
    dim, v_dim = query.shape[3], value.shape[3]
    width = max(dim, v_dim)
    q, k, v = (
        (tensor if tensor.shape[3] == width else pad(tensor, (0, width - tensor.shape[3]))).transpose(1, 2)
        for tensor in (query, key, value)
    )
    causal = mask.dense and mask.rule.right == 0
    out: Any = attention(q, k, v, bias=bias, causal=causal, scale=dim**-0.5 if scale is None else scale)
    return out if width == v_dim else out[..., :v_dim].contiguous()
