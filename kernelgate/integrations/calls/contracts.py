"""Builds calls of our three general kernels, refuses what they don't take, and measures a call's lengths."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from kernelgate.integrations.calls import Call, Inexpressible

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
LENGTHS = ("B", "Sq", "Sk", "Lq", "Lk")
"""The params of a case that change from one step of a model to the next."""

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_MLA = (576, 512)


def require(condition: object, reason: str) -> None:
    """Raises Inexpressible with this `reason`, unless the `condition` holds."""
    if not condition:
        raise Inexpressible(reason)


def even_sums(count: int, each: int, device: torch.device) -> Tensor:
    """Returns the prefix sums of `count` sequences with `each` tokens, on `device`."""
    return torch.arange(count + 1, dtype=torch.int32, device=device) * each


def longest(lengths: Tensor, bound: Any = None) -> int:
    """Returns the caller's `bound` on the `lengths`, or else the greatest."""
    return max(lengths.tolist(), default=0) if bound is None else int(bound)


def ours(kernel: str, args: dict[str, Any]) -> Call:
    """Returns the call of any `kernel` of ours with these `args`."""
    args = {name: value for name, value in args.items() if value is not None}
    if kernel == "paged_attention":
        pools = {name: args[name].__getitem__ for name in ("k_pages", "v_pages")}
        return Call(kernel, args, pools, "page_table")
    return Call(kernel, args, masks=("bias",) if kernel == "attention" else ())


def dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, **options: Any) -> Call:
    """Returns the call on [B,S,H,D] tensors. Where `attention` lacks one of the `options`, the batch is packed."""
    options = {name: value for name, value in options.items() if value is not None}
    if q.shape[3] == v.shape[3] and options.keys() <= {"causal", "scale", "return_lse"}:
        _check(q, k, v)
        return ours("attention", {"q": q, "k": k, "v": v, "bias": bias, **options})
    require(bias is None, "no contract has a mask together with values of another width than the keys")
    sums = [even_sums(len(q), tensor.shape[1], q.device) for tensor in (q, k)]
    return packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), sums[0], sums[1], None, None, **options)


def packed(q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor, cu_k: Tensor, max_q: Any, max_k: Any, **options: Any) -> Call:
    """Returns the call of `packed_attention` with these arguments. A maximum may be None."""
    _check(q, k, v)
    args = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_q.int(), "cu_seqlens_k": cu_k.int()}
    maxima = {"max_seqlen_q": longest(cu_q.diff(), max_q), "max_seqlen_k": longest(cu_k.diff(), max_k)}
    return ours("packed_attention", args | maxima | options)


def paged(
    q: Tensor, k: Tensor, v: Tensor, sums: Tensor, lengths: Tensor, table: Tensor, *bounds: Any, **options: Any
) -> Call:
    """Returns the call of `paged_attention` with these arguments. The two `bounds` on the lengths may be None."""
    _check(q, k, v, in_pages=True)
    batch = len(sums) - 1
    args = {"q": q, "k_pages": k, "v_pages": v, "cu_seqlens_q": sums.int()}
    args |= {"seqlens_k": lengths[:batch].int(), "page_table": table[:batch].int()}
    maxima = {"max_seqlen_q": longest(sums.diff(), bounds[0]), "max_seqlen_k": longest(lengths[:batch], bounds[1])}
    return ours("paged_attention", args | maxima | options)


def with_pools(call: Call, k: Any, v: Any) -> Call:
    """Returns the paged `call`, in which the functions `k` and `v` return the pages of the given numbers."""
    return dataclasses.replace(call, pools={"k_pages": k, "v_pages": v})


def scales(k: Tensor, k_scale: Any, v_scale: Any) -> dict[str, Tensor]:
    """Returns our scales for the pool `k`, given numbers or tensors that broadcast to [B,Hk]. Only FP8 has any."""
    found = {}
    for name, scale in [("k_scale", k_scale), ("v_scale", v_scale)]:
        if scale is not None and k.dtype in FLOAT8:
            scale = torch.as_tensor(scale, dtype=torch.float32, device=k.device)
            scale = scale.reshape(-1, scale.shape[-1] if scale.dim() else 1)
            require((scale == scale[0]).all(), "no contract has an FP8 scale for each sequence")
            found[name] = scale[0, 0] if scale.shape[1] == 1 or not scale.stride(1) else scale[0]
    return found


def _check(q: Tensor, k: Tensor, v: Tensor, in_pages: bool = False) -> None:
    require(q.dtype in _DTYPES, f"no contract has queries in {q.dtype}")
    narrow = in_pages and q.dtype != torch.float32 and k.dtype in FLOAT8
    require(k.dtype == v.dtype and (k.dtype == q.dtype or narrow), f"no contract has {k.dtype} keys under {q.dtype}")
    dims = q.shape[-1], v.shape[-1]
    usual = all(dim % 8 == 0 and 8 <= dim <= 256 for dim in dims)
    require(usual or (in_pages and dims == _MLA), f"no contract has heads of {' and '.join(map(str, sorted({*dims})))}")


def case_params(kernel: str, args: Mapping[str, Any]) -> dict[str, Any]:
    """Describes `args` as `--case` would, if the `kernel` is one of the three. Raises ValueError for bad lengths."""
    options = {name: args[name] for name in ("causal", "window", "scale", "softcap") if name in args}
    if kernel == "attention":
        (batch, queries, heads, dim), (_, keys, key_heads, _) = args["q"].shape, args["k"].shape
        bias = {"bias": "BHQK", "fill": "holes"} if "bias" in args else {}
        return {"B": batch, "Sq": queries, "Sk": keys, "H": heads, "Hk": key_heads, "D": dim, **options, **bias}
    if kernel == "packed_attention":
        v, lengths = args["v"], _lengths(args["cu_seqlens_k"], len(args["k"]))
    elif kernel == "paged_attention":
        v, lengths = args["v_pages"], tuple(args["seqlens_k"].tolist())
        options["P"] = v.shape[1]
        if not all(0 <= length <= v.shape[1] * args["page_table"].shape[1] for length in lengths):
            raise ValueError("its lengths reach beyond its page table")
    else:
        return {}
    rows, heads, dim = args["q"].shape
    sizes = {"H": heads, "Hk": v.shape[-2], "D": dim, "Dv": v.shape[-1]}
    return {"Lq": _lengths(args["cu_seqlens_q"], rows), "Lk": lengths, **sizes, **options}


def sequences(params: Mapping[str, Any]) -> list[tuple[int, int, int]]:
    """Returns the sequences of the `case_params`, each as (copies, queries, keys)."""
    if "Sq" in params:
        return [(params["B"], params["Sq"], params["Sk"])]
    return [(1, queries, keys) for queries, keys in zip(params["Lq"], params["Lk"], strict=True)]


def _lengths(sums: Tensor, rows: int) -> tuple[int, ...]:
    first, *ends = sums.tolist()
    lengths = tuple(end - start for start, end in zip([first, *ends], ends, strict=False))
    if first or min(lengths, default=0) < 0 or sum(lengths) > rows:
        raise ValueError("its prefix sums don't rise from 0 to within its rows")
    return lengths
