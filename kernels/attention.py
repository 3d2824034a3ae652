"""Dense or causal softmax attention with grouped heads, and the choice among its forward back ends.

    q [B,Sq,Hq,D]    k, v [B,Sk,Hk,D]    out [B,Sq,Hq,D]    lse [B,Hq,Sq]

    s_ij = scale q_i·k_j        lse_i = ln Σ_j exp s_ij        out_i = Σ_j exp(s_ij − lse_i) v_j

Query head h uses key head ⌊h / (Hq/Hk)⌋. A causal query i sees keys j ≤ i + Sk − Sq. All back ends share one backward
pass.
"""

import functools
from types import ModuleType

from torch import Tensor

from kernelgate.kernels import _attention_decode, _attention_forward
from kernelgate.kernels._attention_backward import register_backward
from kernelgate.kernels._attention_tiles import blank_outputs, check_qkv, empty_outputs
from kernelgate.kernels._helpers import aligned, choose, gpu_of, on_supported_gpu, resolve_scale
from kernelgate.kernels._operators import operator

BACKENDS = ("triton", "triton_ws", "tilelang")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax attention. It is differentiable in q, k and v.

    Args:
        q: Queries, [B,Sq,Hq,D].
        k: Keys, [B,Sk,Hk,D]. Hk divides Hq.
        v: Values, in the shape of k.
        causal: Whether query i sees only the keys up to i + Sk − Sq.
        scale: The factor of the logits. By default D^−½.
        return_lse: Whether to return the log of each softmax's denominator too.
        backend: "triton", "triton_ws" or "tilelang". By default the fastest that fits the call. One that is named and
            doesn't fit raises `NotImplementedError`.

    Returns:
        out in the shape of q, and with `return_lse` also the float32 lse [B,Hq,Sq], which carries no gradient. A query
        that sees nothing gives 0 and an lse of −∞.
    """
    check_qkv(q, k, v)
    for name, flag in (("causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(BACKENDS)}, not {backend!r}")
    out, lse = _attention(q, k, v, causal, resolve_scale(scale, q.shape[3]), backend)
    return (out, lse) if return_lse else out


@operator("kernelgate::attention")
def _attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float, backend: str | None
) -> tuple[Tensor, Tensor]:
    if not q.numel() or not k.numel():
        return blank_outputs(q)
    with on_supported_gpu(q):
        q, k, v = aligned(q), aligned(k), aligned(v)
        if backend is None:
            fast = gpu_of(q).capability == 90 and not _module("triton_ws").unsupported(q, k, v, causal, scale)
            backend = "triton_ws" if fast and not _attention_decode.packing_pays(q, k) else "triton"
        elif backend != "triton" and (reason := _module(backend).unsupported(q, k, v, causal, scale)):
            raise NotImplementedError(f"backend {backend!r} can't take this call: {reason}")
        if backend != "triton":
            return _module(backend).forward(q, k, v, causal, scale)
        if choose(["whole", "split"], best=_attention_decode.pays(q, k)) == "split":
            return _attention_decode.forward(q, k, v, causal, scale)
        return _attention_forward.forward(q, k, v, *_window(causal), scale)


@functools.cache
def _module(backend: str) -> ModuleType:
    """Imported on first use: TileLang is optional, and Gluon is of no use on most GPUs."""
    if backend == "triton_ws":
        import kernelgate.kernels._attention_ws as warp_specialised

        return warp_specialised
    import kernelgate.kernels._attention_tilelang as tilelang

    return tilelang


def _window(causal: bool) -> tuple[None, int | None]:
    return None, 0 if causal else None


_attention.register_fake(lambda q, *_: empty_outputs(q))
register_backward(_attention, lambda causal, scale, _: (*_window(causal), scale))
