"""Reads a call of someone else's attention function as a call of one of our kernels, for a recording.

This is the reverse of the suite's dialects. It lies here, since it runs in the user's program, which must not import a
suite. This module imports no torch: the recorder asks it for names before the program has loaded anything.

A reader only makes views and joins tensors, so that autograd saves nothing, and it never changes a tensor.
"""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

FUNCTIONS = {
    "flash_attn_func": ("flash:read", "softmax_scale"),
    "flash_attn_varlen_func": ("flash:read", "cu_seqlens_q"),
    "flash_attn_with_kvcache": ("flash:read", "cache_seqlens"),
    "varlen_attn": ("flash:read", "cu_seq_q"),
    "flash_mla_with_kvcache": ("flash:read_mla", "head_dim_v"),
    "unified_attention": ("servers:read_vllm", "seqused_k"),
    "decode_attention_fwd": ("servers:read_sglang_decode", "kv_indptr"),
    "extend_attention_fwd": ("servers:read_sglang_extend", "kv_indptr"),
    "attention_step": ("sdpa:read_step", "workspaces"),
}
"""The functions that are recorded unasked: each one's reader, and a parameter that its namesakes don't have."""

DIALECTS = {
    **dict.fromkeys(["fa2", "fa3", "fa4", "fa2-kvcache", "fa3-kvcache", "torch-varlen"], "flash:read"),
    **dict.fromkeys(["vllm-fa2", "vllm-fa3", "vllm-fa4"], "flash:read"),
    "flashmla": "flash:read_mla",
    "vllm": "servers:read_vllm",
    "sglang-decode": "servers:read_sglang_decode",
    "sglang-extend": "servers:read_sglang_extend",
    "sdpa": "sdpa:read",
}

OPERATOR = "scaled_dot_product_attention"
FUSED_OPERATORS = {
    "_scaled_dot_product_flash_attention_for_cpu": "sdpa:read_fused",
    "_scaled_dot_product_flash_attention": "sdpa:read_flash",
    "_scaled_dot_product_efficient_attention": "sdpa:read_fused",
    "_scaled_dot_product_cudnn_attention": "sdpa:read_fused",
}
"""The operators of aten into which `torch.compile` turns `OPERATOR`. Each has another, NAME_backward."""


class Inexpressible(Exception):
    """No contract of ours can express the call. The message says why."""


@dataclass(frozen=True)
class Call:
    """A call of one of our kernels.

    Args:
        kernel: its name.
        args: its arguments by name.
        pools: for each argument that is a pool of pages, a function that returns the pages of the given numbers.
        table: the argument with those numbers.
        masks: the floating-point arguments that may hide keys.
    """

    kernel: str
    args: dict[str, Any]
    pools: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    table: str = ""
    masks: Collection[str] = ()


class Given:
    """A call's arguments by name, of which `changed` aren't at their defaults. It notes those that a reader uses."""

    def __init__(self, args: Mapping[str, Any], changed: Collection[str]) -> None:
        self.args, self._unread = args, set(changed)

    def first(self, count: int) -> list[Any]:
        """Returns the first `count` arguments, whatever they are called."""
        return [self.get(name) for name in list(self.args)[:count]]

    def get(self, *names: str) -> Any:
        """Returns the first argument of these `names` that isn't None, if any."""
        self._unread.difference_update(names)
        return next((self.args[name] for name in names if self.args.get(name) is not None), None)

    def ignore(self, names: str) -> None:
        """Passes over the arguments of these space-separated `names`, which don't change what is computed."""
        self.get(*names.split())

    def read(self, reader: str) -> Call:
        """Returns what the `reader` makes of the call. An argument that it doesn't know may change the result."""
        call: Call = pkgutil.resolve_name(f"{__name__}.{reader}")(self)
        if self._unread:
            raise Inexpressible(f"no contract has {', '.join(f'`{name}`' for name in sorted(self._unread))}")
        return call
