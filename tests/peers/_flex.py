"""Compiled FlexAttention over a band: query i sees keys i + low … i + high.

FlexAttention compiles anew for every head count, scale and layout, which takes seconds. A large call, as every timed
one is, gets a graph of its own and no copy. Smaller calls are copied into one padded form, so that they share a graph
for each dtype and head size: they test its arithmetic, but not how it handles strides or ragged tiles.
"""

import contextlib
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from kernelgate.kernels._helpers import check_head_groups, resolve_scale
from kernelgate.spec import Function

from ._common import GRID_LIMIT, require, require_launchable

BLOCK = 128
OWN_GRAPH_FROM = 2**21
"""Elements of q."""


def source() -> str:
    return f"FlexAttention in PyTorch {torch.__version__}; a q under {OWN_GRAPH_FROM:,} elements is copied and padded"


def band_attention(
    q: Tensor, k: Tensor, v: Tensor, low: int, high: int, scale: float | None, return_lse: bool
) -> Tensor | tuple[Tensor, Tensor]:
    require_launchable(q, k)
    check_head_groups(q.shape[2], k.shape[2])
    run = _as_given if q.numel() >= OWN_GRAPH_FROM else _padded
    with _compiler_settings():
        out, lse = run(q, k, v, low, high, resolve_scale(scale, q.shape[3]), return_lse)
    return out if lse is None else (out, lse.detach())


@contextlib.contextmanager
def _compiler_settings() -> Iterator[None]:
    from torch._dynamo import config as dynamo
    from torch.fx.experimental import _config as shapes

    with (
        dynamo.patch(recompile_limit=256),
        # Otherwise sizes that happen to be equal in the first call must stay equal.
        shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
    ):
        yield


@functools.cache
def _compiled(function: Function, dynamic: bool) -> Function:
    """With `fullgraph`, a failure to compile raises where it would otherwise run eagerly."""
    return torch.compile(function, fullgraph=True, dynamic=dynamic)


def _as_given(
    q: Tensor, k: Tensor, v: Tensor, low: int, high: int, scale: float, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    require(q.shape[3] >= 16, "takes head dimensions from 16")
    mask = _band_mask(q.shape[1], k.shape[1], low, high, q.device)
    heads_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    out, extra = _compiled(flex_attention, dynamic=False)(
        *heads_first, block_mask=mask, scale=scale, enable_gqa=True, return_aux=AuxRequest(lse=return_lse)
    )
    return out.transpose(1, 2), extra.lse


@functools.cache
def _band_mask(queries: int, keys: int, low: int, high: int, device: torch.device) -> BlockMask:
    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if low <= -queries:
            return key <= query + high
        return (key >= query + low) & (key <= query + high)

    rows = torch.arange(_whole_blocks(queries), device=device).clamp(max=queries - 1)
    return _block_mask(rows + low, (rows + high).clamp(max=keys - 1), (queries, keys), visible)


def _padded(
    q: Tensor, k: Tensor, v: Tensor, low: int, high: int, scale: float, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Makes each key head a batch item, whose one query head holds the group's queries end to end."""
    batch, queries, heads, dim = q.shape
    items, group = batch * k.shape[2], heads // k.shape[2]
    require(items <= GRID_LIMIT, "takes at most 65,535 key heads in all")

    def pack(tensor: Tensor) -> Tensor:
        tensor = tensor.transpose(1, 2).reshape(items, -1, dim)
        # A size of 1 would be compiled in, whether of items or of blocks.
        size = (max(items, 2), _whole_blocks(tensor.shape[1], least=2), max(64, 1 << (dim - 1).bit_length()))
        padded = F.pad(tensor, (0, size[2] - dim, 0, size[1] - tensor.shape[1], 0, size[0] - items))
        return padded[:, None].clone(memory_format=torch.contiguous_format).requires_grad_()

    mask = _packed_mask(queries, k.shape[1], group, low, high, q.device)
    differentiate = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (q, k, v))
    with torch.enable_grad():
        factor = torch.full((), scale, device=q.device)
        results = _compiled(_scaled_by_tensor, dynamic=True)(pack(q), pack(k), pack(v), mask, factor)
    out, lse = (result[:items, 0, : group * queries] for result in results)
    out = out[..., :dim].reshape(batch, heads, queries, dim).transpose(1, 2)
    return out if differentiate else out.detach(), lse.reshape(batch, heads, queries) if return_lse else None


def _scaled_by_tensor(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, factor: Tensor) -> tuple[Tensor, Tensor]:
    def scaled(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score * factor

    out, extra = flex_attention(q, k, v, scaled, mask, scale=1.0, return_aux=AuxRequest(lse=True))
    assert extra.lse is not None
    return out, extra.lse.detach()


@functools.cache
def _packed_mask(queries: int, keys: int, group: int, low: int, high: int, device: torch.device) -> BlockMask:
    lengths = (_whole_blocks(group * queries, least=2), _whole_blocks(keys, least=2))
    rows = torch.arange(lengths[0], device=device, dtype=torch.int32) % queries
    first, last = rows + low, (rows + high).clamp(max=keys - 1)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key >= first[query]) & (key <= last[query])

    return _block_mask(first, last, lengths, visible)


def _block_mask(first: Tensor, last: Tensor, lengths: tuple[int, int], visible: Function) -> BlockMask:
    """From each query's first and last key. `create_block_mask` would build the whole matrix to find the blocks."""
    starts = torch.arange(0, lengths[1], BLOCK, device=first.device)
    ends = starts + BLOCK - 1
    first, last = first.view(1, 1, -1, BLOCK), last.view(1, 1, -1, BLOCK)
    touched = (first.amin(-1, keepdim=True) <= ends) & (last.amax(-1, keepdim=True) >= starts)
    full = (first.amax(-1, keepdim=True) <= starts) & (last.amin(-1, keepdim=True) >= ends)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1, dtype=torch.int32), blocks.int().argsort(dim=-1, descending=True, stable=True).int()

    return BlockMask.from_kv_blocks(*listed(touched & ~full), *listed(full), BLOCK, visible, lengths)


def _whole_blocks(length: int, least: int = 1) -> int:
    return max(least, -(-length // BLOCK)) * BLOCK
