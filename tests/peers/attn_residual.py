"""The flash-attn-res package's phase 1, with the signature of ours."""

import importlib.metadata

import torch
from torch import Tensor

from kernelgate.spec import Function, Impl

from ._common import require


def load_flash_attn_res() -> Function:
    from flash_attn_res import phase_1_batched_attention_triton_op

    def flash_attn_res(values: Tensor, queries: Tensor, eps: float = 2**-23) -> tuple[Tensor, Tensor]:
        # The package checks nothing, and would read outside its tensors for most of these.
        require(values.dtype == queries.dtype == torch.bfloat16, "always returns bfloat16")
        require(values.numel() > 0 and queries.numel() > 0, "takes no empty inputs")
        require(values.is_contiguous() and queries.is_contiguous(), "takes contiguous tensors only")
        require(values.shape[-1].bit_count() == 1, "takes only a power of two for D")
        require(max(len(values), len(queries)) * values[0].numel() < 2**31, "uses 32-bit offsets")
        return phase_1_batched_attention_triton_op(values, queries, eps)

    vars(flash_attn_res)["tunes_slowly"] = True
    return flash_attn_res


def source() -> str:
    return f"flash-attn-res {importlib.metadata.version('flash-attn-res')}"


PEERS: list[Impl] = [
    # It adds up the queries' gradient with atomics.
    Impl("flash-attn-res", load_flash_attn_res, gpu_only=True, repeatable=False, source=source),
]
