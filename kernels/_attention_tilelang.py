"""The optional `tilelang` back end of attention: the portable forward pass's maths, written in TileLang for Hopper.

A block owns 128 queries of one head. TileLang turns its loop over key tiles into a TMA producer and two consumers.
Sizes, the scale and the mask are run-time values, so there is one compilation for each dtype and head dimension.
"""

# TileLang declares tensors by calls in annotations.
# mypy: disable-error-code="valid-type"

import functools
import math
from typing import Any

import tilelang
import tilelang.language as T
import torch
from torch import Tensor

from kernelgate.kernels._attention_tiles import empty_outputs, hopper_refusal
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import LOG2_E

_TILE = 128


def _program(dtype: str, dim: int) -> Any:
    batch, queries, keys, heads, key_heads = (T.dynamic(name) for name in ("B", "Sq", "Sk", "Hq", "Hk"))
    query_shape, key_shape = (batch, queries, heads, dim), (batch, keys, key_heads, dim)
    tiles = T.ceildiv(queries, _TILE)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(
        q: T.Tensor(query_shape, dtype),
        k: T.Tensor(key_shape, dtype),
        v: T.Tensor(key_shape, dtype),
        out: T.Tensor(query_shape, dtype),
        lse: T.Tensor((batch, heads, queries), "float32"),
        reach: T.int32,
        log2_scale: T.float32,
    ) -> None:
        with T.Kernel(batch * heads * tiles, threads=256) as block:
            q_tile = T.alloc_shared((_TILE, dim), dtype)
            k_tile = T.alloc_shared((_TILE, dim), dtype)
            v_tile = T.alloc_shared((_TILE, dim), dtype)
            out_tile = T.alloc_shared((_TILE, dim), dtype)
            scores = T.alloc_fragment((_TILE, _TILE), "float32")
            weights = T.alloc_fragment((_TILE, _TILE), dtype)
            weighted = T.alloc_fragment((_TILE, dim), "float32")
            peak = T.alloc_fragment((_TILE,), "float32")
            new_peak = T.alloc_fragment((_TILE,), "float32")
            shrink = T.alloc_fragment((_TILE,), "float32")
            added = T.alloc_fragment((_TILE,), "float32")
            total = T.alloc_fragment((_TILE,), "float32")

            # Nothing here is negative, and `//` would pay for rounding down.
            item = T.truncdiv(block, tiles * heads)
            head = T.truncmod(T.truncdiv(block, tiles), heads)
            key_head = T.truncdiv(head, T.truncdiv(heads, key_heads))
            query = (tiles - 1 - T.truncmod(block, tiles)) * _TILE
            steps = T.ceildiv(T.max(T.min(query + _TILE + reach, keys), 1), _TILE)

            T.copy(q[item, query : query + _TILE, head, :], q_tile)
            # A finite start keeps ∞ − ∞ out of a row that has seen no key yet.
            T.fill(peak, torch.finfo(torch.float32).min)
            T.clear(total)
            T.clear(weighted)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(k[item, step * _TILE : (step + 1) * _TILE, key_head, :], k_tile)
                T.gemm(q_tile, k_tile, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                if (step + 1) * _TILE - 1 > T.min(query + reach, keys - 1):
                    for i, j in T.Parallel(_TILE, _TILE):
                        seen = j <= T.min(query + i + reach, keys - 1) - step * _TILE
                        scores[i, j] = T.if_then_else(seen, scores[i, j], -T.infinity("float32"))
                T.reduce_max(scores, new_peak, dim=1)
                for i in T.Parallel(_TILE):
                    new_peak[i] = T.max(peak[i], new_peak[i] * log2_scale)
                    shrink[i] = T.exp2(peak[i] - new_peak[i])
                    peak[i] = new_peak[i]
                for i, j in T.Parallel(_TILE, _TILE):
                    scores[i, j] = T.exp2(scores[i, j] * log2_scale - peak[i])
                T.reduce_sum(scores, added, dim=1)
                for i in T.Parallel(_TILE):
                    total[i] = total[i] * shrink[i] + added[i]
                for i, d in T.Parallel(_TILE, dim):
                    weighted[i, d] *= shrink[i]
                T.copy(scores, weights)
                T.copy(v[item, step * _TILE : (step + 1) * _TILE, key_head, :], v_tile)
                T.gemm(weights, v_tile, weighted, policy=by_rows)

            for i, d in T.Parallel(_TILE, dim):
                weighted[i, d] *= T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            T.copy(weighted, out_tile)
            T.copy(out_tile, out[item, query : query + _TILE, head, :])
            for i in T.Parallel(_TILE):
                if query + i < queries:
                    lse[item, head, query + i] = (peak[i] + T.log2(total[i])) * math.log(2)

    return attend


@functools.cache
def _kernel(dtype: torch.dtype, dim: int) -> Any:
    return tilelang.compile(
        _program(str(dtype).removeprefix("torch."), dim),
        target={"kind": "cuda", "arch": "sm_90a"},
        pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True},
    )


def unsupported(q: Tensor, variant: Variant) -> str | None:
    """Why this back end can't take the call, if it can't."""
    if not q.is_cuda:
        return "TileLang runs on a GPU only"
    return hopper_refusal(q, variant) or (
        None if q.shape[3] in (64, 128) else "it takes head dimensions 64 and 128 only"
    )


def forward(q: Tensor, k: Tensor, v: Tensor, variant: Variant) -> tuple[Tensor, Tensor]:
    """(out, lse) of aligned tensors that aren't empty. Inputs that aren't contiguous are copied."""
    out, lse = empty_outputs(q)
    _, reach = variant.band(q.shape[1], k.shape[1])
    inputs = (tensor.detach().contiguous() for tensor in (q, k, v))
    _kernel(q.dtype, q.shape[3])(*inputs, out, lse, reach, variant.scale * LOG2_E)
    return out, lse
