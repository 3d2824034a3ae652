"""Attention over sequences that are packed end to end, as in training.

    q [Tq,Hq,D]    k [Tk,Hk,D]    v [Tk,Hk,Dv]    out [Tq,Hq,Dv]    lse [Hq,Tq]

With Lq queries and Lk keys in a sequence, query i stands at p = i + Lk − Lq. It sees the keys from p − left to
p + right:

    x_j = c·tanh(scale q·k_j / c), or scale q·k_j without a cap c
    Z = exp(sink_h) + Σ exp x_j        out = Σ exp(x_j) v_j / Z        lse = ln Z

The forward pass is `_attention_ws` or `_attention_narrow_groups` on Hopper, and `_attention_ragged` elsewhere. The
backward pass is `_attention_backward`.
"""

from typing import Any

from torch import Tensor

from kernelgate.kernels import _attention_narrow_groups as narrow_groups
from kernelgate.kernels import _attention_ragged_launch as ragged
from kernelgate.kernels._attention_backward import empty_gradients, fill_gradients
from kernelgate.kernels._attention_sequences import bounds_of
from kernelgate.kernels._attention_sinks_backward import sinks_backward
from kernelgate.kernels._attention_tiles import hopper_refusal
from kernelgate.kernels._attention_variant import Variant, Window, check_flag, check_tokens, checked_options
from kernelgate.kernels._compressed_packing import check_both_prefix_sums
from kernelgate.kernels._helpers import (
    aligned,
    check_alike,
    check_head_dim,
    check_head_groups,
    choose,
    on_supported_gpu,
)
from kernelgate.kernels._operators import operator

_TALL, _LONG = 64, 256
"""From these mean numbers of queries on, the tiles of `_attention_ws` and of `narrow_groups` are full enough."""


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes attention within each of some packed sequences. It is differentiable in q, k, v and the sinks.

    Args:
        q: Packed queries, [Tq,Hq,D]. Rows past the last sequence are padding, and may hold any bits.
        k: Packed keys, [Tk,Hk,D]. Hk divides Hq.
        v: Packed values, [Tk,Hk,Dv]. D and Dv are multiples of 8 up to 256.
        cu_seqlens_q: The int32 prefix sums of the sequences' numbers of queries, [B + 1].
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: An upper bound on a sequence's queries. A tight one picks faster tiles.
        max_seqlen_k: An upper bound on a sequence's keys.
        causal: Whether a query sees no key after its own. The last query's own key is the last one.
        window: How many keys a query sees before and after its own. None is no bound.
        scale: The factor of the logits. By default D^−½.
        softcap: With a cap c, a logit x becomes c·tanh(x / c).
        sinks: For each head, a logit that joins the softmax but has no value: [Hq], in float32 or the dtype of q.
        batch_invariant: Whether a sequence's results and gradients keep their bits whatever else is in the batch.
        return_lse: Whether to return the log of each softmax's denominator too.

    Returns:
        out [Tq,Hq,Dv], and with `return_lse` also the float32 lse [Hq,Tq], which carries no gradient. A query that sees
        nothing gives 0, with an lse of −∞ or of its sink. Padding gives 0 and −∞.
    """
    check_alike(3, q, k, v)
    (keys, key_heads, dim), v_shape = k.shape, v.shape
    if dim != q.shape[2]:
        raise ValueError(f"k must have the head dimension of q, {q.shape[2]}, not {dim}")
    if v_shape[0] != keys or v_shape[1] != key_heads:
        raise ValueError(f"v {tuple(v_shape)} must have the tokens and heads of k {tuple(k.shape)}")
    check_tokens("k", keys)
    check_head_groups(q.shape[1], key_heads)
    check_head_dim("q", dim)
    check_head_dim("v", v_shape[2])
    check_both_prefix_sums(cu_seqlens_q, cu_seqlens_k, q.device)
    check_flag("return_lse", return_lse)
    longest = max_seqlen_q, max_seqlen_k
    settings = checked_options(q, *longest, causal, window, scale, softcap, sinks, batch_invariant)
    out, lse = _attend(q, k, v, cu_seqlens_q, cu_seqlens_k, sinks, *longest, *settings, batch_invariant)
    return (out, lse) if return_lse else out


@operator("kernelgate::packed_attention")
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    sinks: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    left: int | None,
    right: int | None,
    scale: float,
    softcap: float | None,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor]:
    if not q.numel():
        return ragged.empty_results(q, v)
    variant = Variant(left, right, scale, softcap, None if sinks is None else sinks.contiguous(), None, batch_invariant)
    with on_supported_gpu(q):
        q, k, v = aligned(q), aligned(k), aligned(v)
        way = choose(_ways(q, v, variant, cu_seqlens_q.shape[0] - 1))
        if way == "ragged":
            out, lse = ragged.forward(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, variant)
            return out, lse
        bounds = bounds_of(cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0])
        if way == "narrow":
            return narrow_groups.forward(q, k, v, variant, bounds)
        import kernelgate.kernels._attention_ws as warp_specialised

        return warp_specialised.forward(q, k, v, variant, max_seqlen_k, bounds)


def _ways(q: Tensor, v: Tensor, variant: Variant, batch: int) -> tuple[str, ...]:
    """Returns the forward passes that can take a call, the fastest first."""
    if not v.shape[0]:
        return ("ragged",)
    if narrow_groups.fits(q, v, variant) and not variant.batch_invariant:
        pays = q.shape[0] >= _LONG * batch and narrow_groups.fills_the_card(q, v)
        return ("narrow", "ragged") if pays else ("ragged", "narrow")
    if hopper_refusal(q, variant):
        return ("ragged",)
    tall = variant.batch_invariant or q.shape[0] >= _TALL * batch
    return ("warp-specialised", "ragged") if tall else ("ragged", "warp-specialised")


@operator("kernelgate::packed_attention_backward")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    out: Tensor,
    lse: Tensor,
    g: Tensor,
    max_seqlen_k: int,
    left: int | None,
    right: int | None,
    scale: float,
    softcap: float | None,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = empty_gradients(q, k, v)
    if not q.numel() or not k.numel():
        return dq.zero_(), dk.zero_(), dv.zero_()
    variant = Variant(left, right, scale, softcap, batch_invariant=batch_invariant)
    with on_supported_gpu(q):
        bounds = bounds_of(cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0])
        inputs = tuple(tensor.unsqueeze(0) for tensor in (q, k, v, g, out))
        gradients = dq.unsqueeze(0), dk.unsqueeze(0), dv.unsqueeze(0)
        fill_gradients(inputs, lse, gradients, variant, min(max_seqlen_k, k.shape[0]), bounds)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.mark_non_differentiable(output[1])
    # Filling a gradient of lse with zeros would take a launch.
    ctx.set_materialize_grads(False)
    ctx.settings = inputs[7:]


def _differentiate(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if g is None:
        return (None,) * 13
    *tensors, sinks, out, lse = ctx.saved_tensors
    dsinks = sinks_backward(sinks, out, lse, g) if ctx.needs_input_grad[5] else None
    return *_backward(*tensors, out, lse, g, *ctx.settings), None, None, dsinks, *(None,) * 7


_attend.register_fake(lambda q, k, v, *_: ragged.empty_results(q, v))
_attend.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(empty_gradients)
