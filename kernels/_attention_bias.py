"""Describes the bias of dense attention to the kernels."""

from typing import Any, NamedTuple

from torch import Tensor

from kernelgate.kernels._helpers import LOG2_E, cdiv, choose

_LEAST_SCORES = 2**22
"""With fewer, a copy's launches cost more than it saves."""


class Bias(NamedTuple):
    """A bias as [B,Hq,Sq,Sk]. Triton specialises on these numbers, and loads vectors where they allow it."""

    base: Any
    batch_stride: int
    head_stride: int
    query_stride: int
    key_stride: int
    keys: int


def bias_of(bias: Tensor | None, q: Tensor, k: Tensor) -> Bias | None:
    if bias is None:
        return None
    batch, queries, heads, _ = q.shape
    return Bias._make((bias, *bias.expand(batch, heads, queries, k.shape[1]).stride(), k.shape[1]))


def bias_in_vectors(bias: Tensor | None, q: Tensor, k: Tensor) -> Bias | None:
    """`bias_of`, with a padded copy of rows that can't be loaded in vectors, which is five times as slow."""
    given = bias_of(bias, q, k)
    if given is None or given.key_stride == 0:
        return given
    base, batch_stride, head_stride, query_stride, key_stride, keys = given
    if key_stride == 1 and (base.data_ptr() | batch_stride | head_stride | query_stride | keys) % 16 == 0:
        return given
    batch, queries, heads, _ = q.shape
    rows = base[tuple(slice(None if stride else 1) for stride in base.stride())]
    # A copy of rows that overlap, as a relative bias's may, would expand them.
    overlapping, small = rows.nbytes > base.untyped_storage().nbytes(), batch * heads * queries * keys < _LEAST_SCORES
    if overlapping or choose(("copy", "in place"), small) == "in place":
        return given
    width = 16 * cdiv(keys, 16)
    copy = rows.new_zeros(*rows.shape[:-1], width)
    copy[..., :keys] = rows
    return Bias._make((copy, *copy.expand(batch, heads, queries, width).stride(), width))


def unit_of(bias: Tensor | Bias | None) -> float:
    return 1.0 if bias is None else LOG2_E
