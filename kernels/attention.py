"""Dense or causal softmax attention with grouped heads, and the choice among its forward back ends.

    q [B,Sq,Hq,D]    k, v [B,Sk,Hk,D]    out [B,Sq,Hq,D]    lse [B,Hq,Sq]

    s_ij = scale q_i·k_j + bias_ij        lse_i = ln Σ_j exp s_ij        out_i = Σ_j exp(s_ij − lse_i) v_j

Query head h uses key head ⌊h / (Hq/Hk)⌋. A causal query i sees keys j ≤ i + Sk − Sq. All back ends share one backward
pass.
"""

import torch
from torch import Tensor

from kernelgate.kernels import _attention_decode, _attention_forward
from kernelgate.kernels._attention_backward import register_backward
from kernelgate.kernels._attention_tiles import blank_outputs, check_qkv, empty_outputs, hopper_refusal
from kernelgate.kernels._attention_variant import Variant, check_beside, check_flag
from kernelgate.kernels._helpers import aligned, choose, on_supported_gpu, resolve_scale
from kernelgate.kernels._operators import operator

BACKENDS = ("triton", "triton_ws", "tilelang")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax attention. It is differentiable in q, k, v and a floating-point bias.

    Args:
        q: Queries, [B,Sq,Hq,D].
        k: Keys, [B,Sk,Hk,D]. Hk divides Hq.
        v: Values, in the shape of k.
        bias: Broadcasts to [B,Hq,Sq,Sk], and is never expanded in memory. A boolean one is true where a key is visible.
            One in float32 or in the dtype of q is added to the logits after the scale, and may hold −∞.
        causal: Whether query i sees only the keys up to i + Sk − Sq.
        scale: The factor of the logits. By default D^−½.
        return_lse: Whether to return the log of each softmax's denominator too.
        backend: "triton", "triton_ws" or "tilelang". By default the fastest that fits the call. One that is named and
            doesn't fit raises `NotImplementedError`.

    Returns:
        out in the shape of q, and with `return_lse` also the float32 lse [B,Hq,Sq], which carries no gradient. A query
        that sees nothing gives 0 and an lse of −∞.
    """
    (_, _, _, dim), _ = check_qkv(q, k, v)
    check_flag("causal", causal)
    check_flag("return_lse", return_lse)
    if bias is not None:
        _check_bias(bias, q, k)
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(BACKENDS)}, not {backend!r}")
    out, lse = _attention(q, k, v, bias, 0 if causal else None, resolve_scale(scale, dim), backend)
    return (out, lse) if return_lse else out


def _check_bias(bias: Tensor, q: Tensor, k: Tensor) -> None:
    check_beside("bias", bias, q, (torch.bool, torch.float32, q.dtype))
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    if bias.dim() > 4 or any(
        size != 1 and size != full for size, full in zip(bias.shape[::-1], scores[::-1], strict=False)
    ):
        raise ValueError(f"bias {tuple(bias.shape)} must broadcast to [B,Hq,Sq,Sk], which is {scores}")


@operator("kernelgate::attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, right: int | None, scale: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    if not q.numel() or not k.numel():
        return blank_outputs(q)
    variant = Variant(None, right, scale, bias=bias)
    with on_supported_gpu(q):
        q, k, v = aligned(q), aligned(k), aligned(v)
        keys = k.shape[1]
        decoding = _attention_decode.packing_pays(q.shape[1], keys)
        if backend is None:
            backend = "triton" if decoding or hopper_refusal(q, variant) else "triton_ws"
        elif backend == "triton_ws":
            _require_fit(backend, hopper_refusal(q, variant))
        # These two are imported on first use: TileLang is optional, and Gluon is of no use on most GPUs.
        if backend == "triton_ws":
            import kernelgate.kernels._attention_ws as warp_specialised

            return warp_specialised.forward(q, k, v, variant, keys)
        if backend == "tilelang":
            import kernelgate.kernels._attention_tilelang as tilelang

            _require_fit(backend, tilelang.unsupported(q, variant))
            return tilelang.forward(q, k, v, variant)
        if choose(("whole", "split"), best=decoding or _attention_decode.fills_the_card(q, keys)) == "split":
            return _attention_decode.forward(q, k, v, variant)
        return _attention_forward.forward(q, k, v, variant)


def _require_fit(backend: str, refusal: str | None) -> None:
    if refusal:
        raise NotImplementedError(f"backend {backend!r} can't take this call: {refusal}")


_attention.register_fake(lambda q, *_: empty_outputs(q))
register_backward(_attention, lambda right, scale, _: (None, right, scale))
