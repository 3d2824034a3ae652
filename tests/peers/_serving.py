"""Finds the installed packages behind the named peers of `packed_attention` and `paged_attention`.

FlashAttention serves as a correct implementation when limits are calibrated, so its peers decline the calls on which
it is known to be wrong. Named as MODULE:FUNCTION, the same code gets those calls too.
"""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernelgate.spec import Function, Impl

from ..dialects import flash, vllm
from ..dialects._calls import Call, Callee, Ready, Translation, adapt
from . import _flash
from ._common import require

Kernel = Callable[..., Call]

NAN_ROWS = _flash.FA2_FAULTS
# exp(sink − the largest logit) overflows from 88 on.
_LARGEST_SINK = 60


def _avoid_faults_of_2(call: Call) -> None:
    left, right = call.sides
    cut = left is not None if right is None else right >= call.max_seqlen_k
    reason = "known fault: with more queries than keys, it cuts a window's right side to the number of keys"
    require(not cut or call.max_seqlen_q <= call.max_seqlen_k + 1, reason)
    # The backward pass pads each sequence by 128 rows, and D to a multiple of up to 64.
    rows, heads, dim = len(call.q) + 128 * call.batch * call.q.requires_grad, *call.q.shape[1:]
    require(rows * heads * -(-dim // 64) * 64 < 2**31, "known fault: its offsets overflow past 2³¹ elements of q")


def _avoid_faults_of_3(call: Call) -> None:
    dim, value_dim = call.q.shape[2], call.v.shape[-1]
    reason = "known fault: with D ≤ 64 and another Dv, it may load only D channels of the values"
    require(dim > 64 or value_dim == dim or (dim, value_dim) == (64, 256), reason)
    windowed = call.sides[0] is not None or call.sides[1] not in (None, 0)
    reason = "known fault: with a window and heads of 65 to 96 or 129 to 192 channels, it may be wrong or hang"
    require(not windowed or not (64 < max(dim, value_dim) <= 96 or 128 < max(dim, value_dim) <= 192), reason)
    if call.sinks is not None:
        reason = "known fault: a large sink overflows, and the lse of a row without keys leaves its sink out"
        require(not call.return_lse, reason)
        call.require_values(lambda: call.sinks <= _LARGEST_SINK, reason)


def _avoiding(kernel: Kernel, avoid: Callable[[Call], None], translate: Translation, function: Function) -> Function:
    def avoiding(callee: Callee, call: Call) -> Ready:
        avoid(call)
        return translate(callee, call)

    return adapt(kernel, avoiding, function)


def _in_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int] = (-1, -1),
) -> Any:
    """PyTorch's copy of FlashAttention-2, called as the package is. It has no soft cap and no pages."""
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = {"window_size_left": window_size[0], "window_size_right": window_size[1]}
    return torch.ops.aten._flash_attention_forward(q, k, v, *lengths, 0.0, causal, False, scale=softmax_scale, **window)


def load_packed_fa2() -> Function:
    function = importlib.import_module("flash_attn").flash_attn_varlen_func if _flash.has_package() else _in_pytorch
    return _avoiding(Call.packed, _avoid_faults_of_2, functools.partial(flash.varlen, 2), function)


def load_paged_fa2() -> Function:
    if not _flash.has_package():
        raise ImportError("No module named 'flash_attn', and PyTorch's copy has no pages")
    function = importlib.import_module("flash_attn").flash_attn_with_kvcache
    return _avoiding(Call.paged, _avoid_faults_of_2, functools.partial(flash.with_kvcache, 2), function)


def load_varlen() -> Function:
    from torch.nn.attention.varlen import varlen_attn

    return _avoiding(Call.packed, _avoid_faults_of_2, flash.torch_varlen, varlen_attn)


def _has_own_fa3() -> bool:
    return importlib.util.find_spec("flash_attn_interface") is not None


def load_fa3(paged: bool) -> Function:
    """Takes FlashAttention-3's own package, or else vLLM's build."""
    kernel = Call.paged if paged else Call.packed
    if _has_own_fa3():
        module = importlib.import_module("flash_attn_interface")
        function = module.flash_attn_with_kvcache if paged else module.flash_attn_varlen_func
        translate = flash.with_kvcache if paged else flash.varlen
        return _avoiding(kernel, _avoid_faults_of_3, functools.partial(translate, 3), function)
    if importlib.util.find_spec("vllm") is None:
        raise ImportError("No module named 'flash_attn_interface' or 'vllm'")
    module = vllm.PACKAGE.import_installed("vllm.vllm_flash_attn.flash_attn_interface")
    if not module.FA3_AVAILABLE:
        raise ImportError(f"vLLM's FlashAttention-3 doesn't load: {module.FA3_UNAVAILABLE_REASON}")
    return _avoiding(kernel, _avoid_faults_of_3, functools.partial(flash.vllm_varlen, 3), module.flash_attn_varlen_func)


def fa3_source() -> str:
    return _flash.fa3_source() if _has_own_fa3() else f"the FlashAttention-3 of {vllm.PACKAGE.source()}"


def load_fa4(paged: bool) -> Function:
    function = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    return adapt(Call.paged if paged else Call.packed, functools.partial(flash.varlen, 4), function)


def later_versions(paged: bool) -> list[Impl]:
    """Returns FlashAttention-3 and -4. Only their forward passes give the same bits each time."""
    fa3 = Impl("fa3", functools.partial(load_fa3, paged), gpu_only=True, repeatable=paged, source=fa3_source)
    leak = {"a_nan_stays_in_its_sequence": "its tiles run into the next sequence, whose values they multiply by 0"}
    return [
        dataclasses.replace(fa3, waives=NAN_ROWS | ({} if paged else leak)),
        dataclasses.replace(fa3, name="fa4", load=functools.partial(load_fa4, paged), source=_flash.fa4_source),
    ]
