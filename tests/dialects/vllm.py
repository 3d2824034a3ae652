"""vLLM's Triton kernel, `unified_attention`, and the stand-ins with which vLLM's files import on their own.

It writes `out`, leaves rows of padding alone, and returns no lse. Of `window_size` it reads only the left side, which
without a causal mask bounds both. It splits the keys of a small batch only if it is given buffers for the parts.
"""

import enum
import functools
import logging
import math
import os
from typing import Any

import torch
from torch import Tensor

from kernelgate.spec import Dialect
from kernelgate.suite.engines import Package, capability, stand_in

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

# These are the settings of vLLM's back end. It splits while the grid would have at most `_FULL_GRID` programs.
_FULL_GRID, _SEGMENTS, _MOST_SPLIT_QUERIES = 128, 16, 8
# The rows of its table span a multiple of this many tokens, so that a whole tile's entries can be loaded.
_TABLE_TOKENS = 128
_FP8_PER_TENSOR = 1


def _is_batch_invariant() -> bool:
    return bool(int(os.environ.get("VLLM_BATCH_INVARIANT", "0")))


def translate(callee: Callee, call: Call) -> Ready:
    """Translates `call` for `unified_attention`."""
    q = call.q
    require_triton_can_multiply(call)
    require(not call.return_lse, "returns no lse")
    require(q.shape[2] == call.v.shape[3], "takes values as wide as the keys only")
    require(_is_batch_invariant() or not call.batch_invariant, "is batch invariant only with VLLM_BATCH_INVARIANT=1")
    call.require_dense_rows(q, call.cu_seqlens_q, call.seqlens_k, call.page_table, call.sinks)
    causal, side = causal_or_symmetric(call)
    needed = {
        "cu_seqlens_q": call.cu_seqlens_q,
        "seqused_k": call.seqlens_k,
        "block_table": _table(call),
        "softmax_scale": call.softmax_scale,
        "causal": causal,
        "window_size": None if side is None else (side, 0 if causal else side),
        "softcap": call.softcap,
        "sinks": call.sinks,
        **_quantisation(callee, call),
    }
    neutral = dict.fromkeys(["out", "q_descale", "k_descale", "v_descale"]) | {"window_size": (-1, -1), "softcap": 0}
    neutral |= {"max_seqlen_q": call.max_seqlen_q, "max_seqlen_k": call.max_seqlen_k}
    function, used = callee.bind((q, call.k, call.v), needed, neutral), call.rows_in_use(q, call.cu_seqlens_q)

    def ready() -> Outputs:
        out = q.new_empty(q.shape)
        function(out=out, **(_split_buffers(call) if callee.takes("softmax_segm_output") else {}))
        return call.finish(used, out)

    return ready


def _table(call: Call) -> Tensor:
    table, step = call.table_with_null_pages(), _TABLE_TOKENS // math.gcd(_TABLE_TOKENS, call.k.shape[1])
    return torch.nn.functional.pad(table, (0, extra)) if (extra := -table.shape[1] % step) else table


def _quantisation(callee: Callee, call: Call) -> dict[str, Any]:
    """Returns the keywords for FP8 pages. A scale is spread over [B,Hk], but only its first element is read."""
    if call.k.dtype == call.q.dtype:
        return {}
    found = {}
    for name, scale in [("k_descale", call.k_scale), ("v_descale", call.v_scale)]:
        scale = call.q.new_ones((), dtype=torch.float32) if scale is None else scale
        require(scale.numel() == 1, "takes one scale for all key heads")
        found[name] = scale.expand(call.batch, call.k.shape[2])
    # Earlier releases go by the dtype alone.
    if mode := callee.parameters.get("kv_quant_mode"):
        return found | {"kv_quant_mode": type(mode.default)(_FP8_PER_TENSOR)}
    return found | ({"kv_quant_mode": _FP8_PER_TENSOR} if callee.takes("kv_quant_mode") else {})


def _split_buffers(call: Call) -> dict[str, Any]:
    threshold, (tokens, heads, dim) = _FULL_GRID // call.k.shape[2], call.q.shape
    shape = min(tokens, threshold * _MOST_SPLIT_QUERIES), heads, _SEGMENTS
    empty = functools.partial(call.q.new_empty, dtype=torch.float32)
    return {
        "seq_threshold_3D": threshold,
        "num_par_softmax_segments": _SEGMENTS,
        "softmax_segm_output": empty(*shape, 1 << (dim - 1).bit_length()),
        "softmax_segm_max": empty(shape),
        "softmax_segm_expsum": empty(shape),
    }


def _platforms() -> dict[str, Any]:
    def as_pair(wanted: int | tuple[int, int]) -> tuple[int, int]:
        return divmod(wanted, 10) if isinstance(wanted, int) else wanted

    platform = stand_in(
        "vllm.platforms.current_platform",
        **dict.fromkeys(["is_cuda", "is_cuda_alike"], lambda: True),
        **dict.fromkeys(["is_rocm", "is_xpu", "is_cpu", "is_tpu", "is_fp8_fnuz"], lambda: False),
        fp8_dtype=lambda: torch.float8_e4m3fn,
        has_device_capability=lambda wanted: capability() >= as_pair(wanted),
        is_device_capability=lambda wanted: capability() == as_pair(wanted),
        is_device_capability_family=lambda wanted: capability()[0] == wanted // 10,
    )
    return {"current_platform": platform}


def _triton_utils() -> dict[str, Any]:
    """vLLM's own module would put placeholders here on a machine without a GPU."""
    import triton
    import triton.language.extra.libdevice

    modules = {"triton": triton, "tl": triton.language, "tldevice": triton.language.extra.libdevice}
    return {**modules, "HAS_TRITON": True, "LOG2E": 1 / math.log(2), "LOGE2": math.log(2)}


class _Logger(logging.LoggerAdapter):
    debug_once, info_once = logging.LoggerAdapter.debug, logging.LoggerAdapter.info
    warning_once = logging.LoggerAdapter.warning


_QUANT_MODES = ["NONE", "FP8_PER_TENSOR", "INT8_PER_TOKEN_HEAD", "FP8_PER_TOKEN_HEAD", "INT4_PER_TOKEN_HEAD"]

PACKAGE = Package(
    "vllm",
    homes=("vllm.v1.attention.ops", "vllm.attention.ops", "vllm.vllm_flash_attn"),
    stand_ins={
        "vllm.logger": lambda: {"init_logger": lambda name: _Logger(logging.getLogger(name))},
        "vllm.platforms": _platforms,
        "vllm.triton_utils": _triton_utils,
        "vllm.v1.kv_cache_interface": lambda: {"KVQuantMode": enum.IntEnum("KVQuantMode", _QUANT_MODES, start=0)},
    },
    if_absent={"vllm.envs": lambda: {"VLLM_BATCH_INVARIANT": _is_batch_invariant()}},
)
DIALECT = Dialect(
    "vllm",
    "unified_attention",
    functools.partial(adapt, Call.paged, translate, decides=True),
    import_file=PACKAGE.import_file,
    waives=UNCHECKED_ARGUMENTS,
)
