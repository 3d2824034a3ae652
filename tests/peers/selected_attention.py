"""The selected pass of flash-linear-attention's Native Sparse Attention, with the signature of ours."""

import importlib.metadata

import torch
from torch import Tensor

from kernelgate.spec import Function, Impl

from ._common import require


def load_fla() -> Function:
    from fla.ops.nsa import parallel_nsa

    def fla(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        cu_seqlens: Tensor,
        *,
        block_size: int = 64,
        scale: float | None = None,
    ) -> Tensor:
        require(q.numel() > 0 and block_indices.numel() > 0, "takes no empty inputs")
        require(q.dtype != torch.float32, "multiplies float32 as TF32")
        group = q.shape[1] // k.shape[1]
        require(group >= 16 and group.bit_count() == 1, "takes only groups that are a power of two from 16 on")
        require(
            block_size >= 16 and block_size.bit_count() == 1, "takes only blocks that are a power of two from 16 on"
        )
        return parallel_nsa(
            q[None],
            k[None],
            v[None],
            block_indices=block_indices.transpose(0, 1)[None],
            block_counts=block_indices.shape[2],
            block_size=block_size,
            scale=scale,
            cu_seqlens=cu_seqlens if len(cu_seqlens) > 2 else None,
        )[0]

    return fla


def source() -> str:
    return f"fla-core {importlib.metadata.version('fla-core')}"


PEERS: list[Impl] = [Impl("fla-core", load_fla, gpu_only=True, source=source)]
