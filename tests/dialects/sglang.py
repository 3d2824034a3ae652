"""SGLang's `decode_attention_fwd` and `extend_attention_fwd`, and the stand-ins with which their files import alone.

Their cache is flat, [slots,Hk,D], and `kv_indices` holds the slot of each key. With a window, the server lists only the
keys inside it. `extend_attention_fwd` takes the new keys and values apart from those before them. lse is [T,H].
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelgate.spec import Dialect
from kernelgate.suite.engines import Package, capability, multiprocessors, stand_in

from ..peers._common import require
from ._calls import (
    UNCHECKED_ARGUMENTS,
    Call,
    Callee,
    Outputs,
    Ready,
    adapt,
    causal_or_symmetric,
    require_triton_can_multiply,
)

# The default of SGLang's --triton-attention-num-kv-splits.
_MOST_SPLITS = 8


def _buffers(call: Call) -> tuple[Tensor, Tensor]:
    """Returns the flat views of the pools, or declines what neither function can be told."""
    require_triton_can_multiply(call)
    require(call.k.dtype == call.q.dtype, "would round q to the FP8 of the pages")
    require(not call.batch_invariant, "is batch invariant only with splits that its scheduler chooses")
    call.require_dense_rows(call.q, call.k, call.v, call.sinks)
    for pool in (call.k, call.v):
        flat = 1 in pool.shape[:2] or pool.stride(0) == pool.shape[1] * pool.stride(1)
        require(flat, "takes only a cache whose slots are evenly spaced")
    return call.k.flatten(0, 1), call.v.flatten(0, 1)


def _index(call: Call, first: Tensor, counts: Tensor, total: int | None = None) -> tuple[Tensor, Tensor]:
    """Returns `kv_indptr` and `kv_indices` for `counts` keys of each sequence, from the position `first` on.

    The indices number `total`, or else as many as are needed. Those that aren't needed are 0.
    """
    table, size = call.page_table, call.k.shape[1]
    sums = torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))
    if total is None:
        total = int(sums[-1]) if call.may_read else call.batch * call.max_seqlen_k
    places = torch.arange(total, device=table.device)
    sequences = torch.searchsorted(sums[1:], places, right=True).clamp(max=call.batch - 1)
    needed = places < sums[-1]
    positions = (places - sums[sequences] + first[sequences]) * needed
    return sums, (table[sequences, positions // size].long() * size + positions % size) * needed


def _options(call: Call) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the needed and the neutral keywords that both functions share."""
    needed = {"sm_scale": call.softmax_scale, "logit_cap": call.softcap, "sinks": call.sinks}
    return needed, {"k_scale": 1.0, "v_scale": 1.0, "page_size": call.k.shape[1]}


def _lse_buffer(callee: Callee, call: Call, name: str) -> Callable[[], dict[str, Tensor]]:
    """Returns a function that gives the keyword `name` a new buffer, if the call asks for lse."""
    require(callee.takes(name) or not call.return_lse, "this release returns no lse")
    return lambda: {name: call.q.new_empty(call.q.shape[:2], dtype=torch.float32)} if call.return_lse else {}


def decode(callee: Callee, call: Call) -> Ready:
    """Translates `call` for `decode_attention_fwd`."""
    q, (k, v) = call.q, _buffers(call)
    require(call.queries_of_each() == 1, "takes one query for each sequence")
    first = call.first_keys()
    counts = call.seqlens_k - first
    needed, neutral = _options(call)
    needed["kv_indptr"], needed["kv_indices"] = _index(call, first, counts)
    # As in SGLang's scheduler, the parts are about equally long, so the longest sequence has the most.
    part = counts.max() // _MOST_SPLITS + 1
    needed |= {"num_kv_splits": counts // part + 1, "max_kv_splits": _MOST_SPLITS}
    neutral |= dict.fromkeys(["o", "attn_logits", "attn_lse"]) | {"has_mla": call.is_mla}
    function, lse_buffer = callee.bind((q, k, v), needed, neutral), _lse_buffer(callee, call, "lse_out")

    def ready() -> Outputs:
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), lse_buffer()
        parts = q.new_empty(*q.shape[:2], _MOST_SPLITS, v.shape[2], dtype=torch.float32)
        function(o=out, attn_logits=parts, attn_lse=parts.new_empty(parts.shape[:3]), **lse)
        if not call.return_lse:
            return out
        # Its lse leaves the sink out.
        return out, (lse["lse_out"] if call.sinks is None else lse["lse_out"].logaddexp(call.sinks.float())).T

    return ready


def extend(callee: Callee, call: Call) -> Ready:
    """Translates `call` for `extend_attention_fwd`."""
    q, (k, v) = call.q, _buffers(call)
    causal, side = causal_or_symmetric(call)
    require(side != 0, "reads a window of 0 as no window")
    require(call.softmax_scale != 0, "reads a scale of 0 as the default")
    queries = call.cu_seqlens_q.diff()
    call.require_values(lambda: queries <= call.seqlens_k, "takes a new key with each query")
    first, cached = call.first_keys(), call.seqlens_k - queries
    needed, neutral = _options(call)
    needed["kv_indptr"], needed["kv_indices"] = _index(call, first, (cached - first) * (queries > 0))
    needed |= {"k_buffer": k, "v_buffer": v, "qo_indptr": call.cu_seqlens_q.long(), "max_len_extend": call.max_seqlen_q}
    needed |= {"is_causal": causal, "sliding_window_size": side}
    neutral |= dict.fromkeys(["o_extend", "custom_mask", "mask_indptr"])
    new = _index(call, cached, queries, total=len(q))[1]
    function, lse_buffer = callee.bind((q, k[new], v[new]), needed, neutral), _lse_buffer(callee, call, "lse_extend")
    used = call.rows_in_use(q, call.cu_seqlens_q)

    def ready() -> Outputs:
        out, lse = q.new_empty(*q.shape[:2], v.shape[2]), lse_buffer()
        function(o_extend=out, **lse)
        return call.finish(used, out, *(tensor.T for tensor in lse.values()))

    return ready


def _arch() -> dict[str, Any]:
    arch = stand_in(
        "sglang.kernels.arch.current_arch()",
        is_sm=lambda major, minor=None: capability()[0] == major and minor in (None, capability()[1]),
        is_sm_at_least=lambda major, minor=0: capability() >= (major, minor),
    )
    return {"current_arch": lambda: arch}


def _utils() -> dict[str, Any]:
    of_amd = dict.fromkeys(["is_hip", "is_gfx95_supported", "is_gfx1250_supported"], lambda: False)
    return {**of_amd, "is_cuda": lambda: True, "get_device_core_count": lambda device=0: multiprocessors()}


def _score_mod() -> dict[str, Any]:
    def unpack_aux_tensors(score_mod: None, aux_tensors: None) -> tuple[None, int, int, int]:
        if score_mod is not None:
            raise ImportError("a score_mod needs SGLang's score_mod.py beside this file")
        return None, 0, 0, 0

    return {"unpack_aux_tensors": unpack_aux_tensors, "relative_bias_score_mod": stand_in("relative_bias_score_mod")}


_HOME = "sglang.kernels.ops.attention"
PACKAGE = Package(
    "sglang",
    homes=(_HOME, "sglang.srt.layers.attention.triton_ops"),
    stand_ins={"sglang.kernels.arch": _arch, "sglang.srt.utils": _utils},
    # Only AMD's cards use these settings and this kernel.
    if_absent={
        "sglang.srt.environ": lambda: {"envs": stand_in("sglang.srt.environ.envs")},
        f"{_HOME}.dflash_block_splitkv": lambda: {"dflash_block_splitkv": stand_in("dflash_block_splitkv")},
        f"{_HOME}.score_mod": _score_mod,
    },
)
DIALECTS = [
    Dialect(
        f"sglang-{translate.__name__}",
        f"{translate.__name__}_attention_fwd",
        functools.partial(adapt, Call.paged, translate, decides=True),
        import_file=PACKAGE.import_file,
        waives=UNCHECKED_ARGUMENTS,
    )
    for translate in (decode, extend)
]
