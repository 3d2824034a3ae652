"""References for attention on [B,S,H,D] tensors.

They take more than the kernel `attention` does (a window, a cap, sinks, and values of another width), so that they can
judge other kernels too.
"""

import functools
from typing import Any

from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.references.attention_band import Band, Window, attend
from kernelgate.references.attention_eager import Core, compiled_core, eager_core, masked_attention
from kernelgate.references.attention_expected import expect
from kernelgate.spec import Query


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    causal: bool = False,
    window: Window = (None, None),
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes softmax attention in the dtype of q, which should be float32 or float64.

    Args:
        q: Queries, [B,Sq,Hq,D]. Query i stands at the position of key i + Sk − Sq.
        k: Keys, [B,Sk,Hk,D]. Hk divides Hq.
        v: Values, [B,Sk,Hk,Dv].
        bias: Broadcasts to [B,Hq,Sq,Sk]. It is added after the scale and the cap, or is true where a key is visible.
        causal: Whether a query sees no key after its own position.
        window: How many keys a query sees before and after its own position. None is no bound.
        scale: The factor of the logits. By default D^−½.
        softcap: c, to take c·tanh(x / c) for each logit x.
        sinks: [Hq], a logit of each head that joins the softmax's denominator, and has no value.
        return_lse: Whether to return the log of that denominator too.

    Returns:
        out [B,Sq,Hq,Dv], and with `return_lse` also lse [B,Hq,Sq], which carries no gradient.
    """
    band = Band.of(q.shape[1], k.shape[1], causal, window)
    out, lse = attend(q, k, v, band, scale=scale, softcap=softcap, bias=bias, sinks=sinks)
    return (out, lse) if return_lse else out


def expected(query: Query) -> dict[str, Expected]:
    """Returns the values and magnitudes of out and lse, and of dq, dk, dv, dbias and dsinks if there is a gradient.

    Args:
        query: Its `args` are those of `attention` by name. Its `grads` are empty, or hold "out".
    """
    args = query.args
    lengths = args["q"].shape[1], args["k"].shape[1]
    return expect(query, Band.of(*lengths, args.get("causal", False), args.get("window", (None, None))))


def low_precision(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, core: Core = eager_core, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """Does what `attention` does, as a model author would write it, in the dtype of the inputs."""
    out, lse = masked_attention(q, k, v, core, **options)
    return (out, lse) if return_lse else out


compiled = functools.partial(low_precision, core=compiled_core)
