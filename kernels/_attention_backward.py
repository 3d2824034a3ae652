"""The backward pass of dense, windowed and packed attention: which kernels take a call, and its operator.

With g = ∂out, p = exp(logit − lse) for a visible key, and δ = Σ_d g·out for each query:

    ds = scale p (g·v − δ)        ∂q = Σ_keys ds k        ∂k = Σ_queries ds q        ∂v = Σ_queries p g

A cap multiplies ds by 1 − tanh². ds is scaled before it is rounded: unscaled, it would overflow float16 under a loss
scaler while ∂q and ∂k still fit. Every kernel adds in a fixed order, so the bits are the same on every call.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kernelgate.kernels import _attention_two_passes, _sliding_window_backward
from kernelgate.kernels._attention_bias_backward import bias_backward
from kernelgate.kernels._attention_tiles import runs_gluon
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import aligned, choose, on_supported_gpu
from kernelgate.kernels._operators import operator

Gradients = tuple[Tensor, Tensor, Tensor]


def empty_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Gradients:
    return q.new_empty(*q.shape), k.new_empty(*k.shape), v.new_empty(*v.shape)


def fill_gradients(
    inputs: tuple[Tensor, ...],
    lse: Tensor,
    gradients: Gradients,
    variant: Variant,
    longest: int,
    bounds: Tensor | None = None,
) -> None:
    """Takes q, k, v, g and out as [B,S,H,D], none of them empty. No sequence has more than `longest` keys."""
    q, k, v, *_ = inputs = tuple(map(aligned, inputs))
    left, right = variant.left, variant.right
    given = inputs, lse.contiguous(), gradients
    # The fastest comes first.
    ways: dict[str, Callable[[], None]] = {
        "two passes": functools.partial(_attention_two_passes.fill_gradients, *given, variant, longest, bounds)
    }
    if bounds is None and left is not None and right is not None and _sliding_window_backward.fits(q, k, left, right):
        ways = {"narrow": lambda: _sliding_window_backward.fill_gradients(*given, left, right, variant.scale)} | ways
    elif runs_gluon(q) and max(q.shape[3], v.shape[3]) <= 128 and variant.softcap is None and variant.bias is None:
        import kernelgate.kernels._attention_ws_backward as hopper

        ordered = {"ordered": functools.partial(hopper.fill_gradients, *given, variant, longest, bounds)}
        ways = ordered | ways if variant.batch_invariant or hopper.pays(q, k, variant, longest) else ways | ordered
    ways[choose(list(ways))]()


@operator("kernelgate::attention_backward")
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    g: Tensor,
    bias: Tensor | None,
    left: int | None,
    right: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the contiguous ∂q, ∂k and ∂v of a dense batch, given the forward pass's out and lse."""
    dq, dk, dv = gradients = empty_gradients(q, k, v)
    if not q.numel() or not k.numel():
        return dq.zero_(), dk.zero_(), dv.zero_()
    with on_supported_gpu(q):
        fill_gradients((q, k, v, g, out), lse, gradients, Variant(left, right, scale, bias=bias), k.shape[1])
    return gradients


attention_backward.register_fake(empty_gradients)


def register_backward(operator: Any, settings: Callable[..., tuple[int | None, int | None, float]]) -> None:
    """Makes `operator(q, k, v, bias, *rest) -> (out, lse)` differentiable.

    `settings(*rest)` returns (left, right, scale).
    """

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*inputs[:4], *output)
        ctx.mark_non_differentiable(output[1])
        # Filling a gradient of lse with zeros would take a launch.
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[4:]

    def backward(ctx: Any, g: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * (4 + len(ctx.rest))
        q, k, v, bias, out, lse = ctx.saved_tensors
        given = q, k, v, out, lse, g, bias, *settings(*ctx.rest)
        dbias = bias_backward(*given) if ctx.needs_input_grad[3] else None
        return *attention_backward(*given), dbias, *(None for _ in ctx.rest)

    operator.register_autograd(backward, setup_context=save)
