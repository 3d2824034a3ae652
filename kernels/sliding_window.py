"""Attention in which query i sees keys i − left … i + right.

    q, out [B,N,Hq,D]    k, v [B,N,Hk,D]

    out_i = Σ_j softmax_j(scale q_i·k_j) v_j        Query head h uses key head ⌊h / (Hq/Hk)⌋.

Narrow windows have forward kernels of their own. Wider ones, and most backward passes, use those of `attention`.
"""

import torch
from torch import Tensor

from kernelgate.kernels import _attention_forward, _sliding_window_narrow
from kernelgate.kernels import _attention_narrow_groups as narrow_groups
from kernelgate.kernels._attention_backward import register_backward
from kernelgate.kernels._attention_tiles import blank_outputs, check_qkv, empty_outputs, hopper_refusal
from kernelgate.kernels._attention_variant import Variant, check_window
from kernelgate.kernels._helpers import aligned, choose, on_supported_gpu, resolve_scale
from kernelgate.kernels._operators import operator

_WIDE = 256
"""From this window on, the warp-specialised kernel's tiles of 128 queries hide few enough keys."""


@operator("kernelgate::sliding_window")
def _sliding_window(
    q: Tensor, k: Tensor, v: Tensor, no_bias: Tensor | None, left: int, right: int, scale: float, keep_lse: bool
) -> tuple[Tensor, Tensor]:
    """Returns (out, lse). Only a backward pass needs lse, so without `keep_lse` it is empty."""
    if not q.numel():
        return _kept(*blank_outputs(q), keep_lse)
    with on_supported_gpu(q):
        q, k, v = aligned(q), aligned(k), aligned(v)
        if _sliding_window_narrow.fits(q, left, right):
            return _sliding_window_narrow.forward(q, k, v, left, right, scale, keep_lse)
        variant = Variant(left, right, scale)
        if (
            narrow_groups.fits(q, v, variant)
            and choose(("by head", "by group"), narrow_groups.fills_the_card(q, v)) == "by group"
        ):
            return _kept(*narrow_groups.forward(q, k, v, variant), keep_lse)
        if (
            not hopper_refusal(q, variant)
            and choose(("portable", "warp-specialised"), left + right >= _WIDE) != "portable"
        ):
            import kernelgate.kernels._attention_ws as warp_specialised

            return _kept(*warp_specialised.forward(q, k, v, variant, k.shape[1]), keep_lse)
        return _kept(*_attention_forward.forward(q, k, v, variant), keep_lse)


def _kept(out: Tensor, lse: Tensor, keep_lse: bool) -> tuple[Tensor, Tensor]:
    return out, lse if keep_lse else lse.new_empty(0)


_sliding_window.register_fake(lambda q, *rest: _kept(*empty_outputs(q), rest[-1]))
register_backward(_sliding_window, lambda left, right, scale, _: (left, right, scale))


def sliding_window(
    q: Tensor, k: Tensor, v: Tensor, window: int | tuple[int, int] = 17, *, scale: float | None = None
) -> Tensor:
    """Computes attention in which each query sees only the keys near it. It is differentiable in q, k and v.

    Args:
        q: Queries, [B,N,Hq,D].
        k: Keys, [B,N,Hk,D]. Hk divides Hq.
        v: Values, in the shape of k.
        window: How many keys a query sees to its left and to its right: a pair, or one number for both.
        scale: The factor of the logits. By default D^−½.

    Returns:
        out, in the shape of q.
    """
    (_, queries, _, dim), (_, keys, _, _) = check_qkv(q, k, v)
    if keys != queries:
        raise ValueError(f"k has {keys} tokens, but q has {queries}")
    sides = check_window(window if isinstance(window, (tuple, list)) else (window, window), open_sides=False)
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    return _sliding_window(q, k, v, None, *sides, resolve_scale(scale, dim), training)[0]
