"""References for `packed_attention`: the attention of `references.attention`, within each of many packed sequences."""

import functools
import itertools
from typing import Any

from torch import Tensor

from kernelgate.expected import Expected
from kernelgate.references.attention_band import Window
from kernelgate.references.attention_eager import Core, compiled_core, eager_core, one_by_one
from kernelgate.references.attention_sequences import Gather, attend_each, batches, expect_gradients, expect_outputs
from kernelgate.spec import Query


def _gather(k: Tensor, v: Tensor, starts: Tensor) -> Gather:
    return lambda sequences, positions: (k[starts[sequences] + positions], v[starts[sequences] + positions])


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    causal: bool = False,
    window: Window = (None, None),
    batch_invariant: bool = False,
    return_lse: bool = False,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Computes attention within each sequence, in the dtype of q, which should be float32 or float64.

    Args:
        q: Queries, [Tq,Hq,D]. Rows from `cu_seqlens_q[-1]` on are padding, which gives 0 and an lse of −∞.
        k: Keys, [Tk,Hk,D].
        v: Values, [Tk,Hk,Dv].
        cu_seqlens_q: [B+1], the prefix sums of the numbers of queries.
        cu_seqlens_k: [B+1], the prefix sums of the numbers of keys.
        max_seqlen_q: Not needed by the formula.
        max_seqlen_k: Not needed by the formula.
        causal: Whether a query sees no key after its own position. A sequence's last query stands at its last key.
        window: How many keys a query sees before and after its own position. None is no bound.
        batch_invariant: Not needed by the formula.
        return_lse: Whether to return the log of each softmax's denominator too.
        options: `scale`, `softcap` and `sinks`, as for `references.attention.attention`.

    Returns:
        out [Tq,Hq,Dv], and with `return_lse` also lse [Hq,Tq], which carries no gradient.
    """
    starts = cu_seqlens_k.cpu().long()
    found = batches(cu_seqlens_q, starts.diff().tolist(), {"causal": causal, "window": window})
    out, lse = attend_each(q, found, _gather(k, v, starts), v.shape[2], **options)
    # Sums over nothing: even with no sequence, autograd can trace the result to the inputs.
    out = out + sum(tensor[:0].sum() for tensor in (q, k, v, options.get("sinks")) if tensor is not None)
    return (out, lse) if return_lse else out


def expected(query: Query) -> dict[str, Expected]:
    """Returns the values and magnitudes of out and lse, and of dq, dk, dv and dsinks if there is a gradient.

    Args:
        query: Its `args` are those of `packed_attention` by name. Its `grads` are empty, or hold "out".
    """
    args = query.args
    starts = args["cu_seqlens_k"].cpu().long()
    found = batches(args["cu_seqlens_q"], starts.diff().tolist(), args)
    outputs = expect_outputs(query, found, _gather(args["k"], args["v"], starts), args["v"].shape[2])
    return outputs | (expect_gradients(query, found, starts) if query.grads else {})


def low_precision(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    batch_invariant: bool = False,
    return_lse: bool = False,
    core: Core = eager_core,
    **options: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """Does what `packed_attention` does, as a model author would write it, in the dtype of the inputs."""
    sequences = ((k[start:end], v[start:end]) for start, end in itertools.pairwise(cu_seqlens_k.tolist()))
    out, lse = one_by_one(q, cu_seqlens_q, sequences, v.shape[2], core, **options)
    return (out, lse) if return_lse else out


compiled = functools.partial(low_precision, core=compiled_core)
