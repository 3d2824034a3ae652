"""Copies tensors so that views of one storage stay views of one storage, at the same distances."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from kernelgate.expected import is_inexact, real_dtype


def has_storage(tensor: Tensor) -> bool:
    """Whether `tensor` is plain strided memory."""
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor._is_zerotensor()


def alias(tensor: Tensor) -> Tensor:
    """Returns a tensor in the same memory as `tensor`, without history, and with a version counter of its own."""
    if not has_storage(tensor) or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().resolve_conj().resolve_neg().clone()
    # `detach` would keep an inference tensor one, which autograd refuses.
    plain = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return plain.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()).data


def groups(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Returns `tensors` in groups that share a storage."""
    found: dict[object, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        key = tensor.untyped_storage().data_ptr() if has_storage(tensor) and tensor.numel() else name
        found.setdefault((tensor.device, key), {})[name] = tensor
    return list(found.values())


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns how many elements of memory a tensor of `shape` and `strides` reaches over, gaps included."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def extent(group: Mapping[str, Tensor], alignment: int = 16) -> range:
    """Returns the bytes of their storage over which a `group` of tensors reaches, from a multiple of `alignment` on."""
    start = min(x.storage_offset() * x.itemsize for x in group.values())
    stop = max((x.storage_offset() + span(x.shape, x.stride())) * x.itemsize for x in group.values())
    return range(int(start // alignment * alignment), int(stop))


def moved(tensor: Tensor, memory: Tensor, offset: int, dtype: torch.dtype) -> Tensor:
    """Returns a copy of `tensor` in `dtype`, with its strides, in `memory`'s storage from element `offset` on."""
    view = memory.new_empty(0, dtype=dtype).set_(memory.untyped_storage(), offset, tensor.shape, tensor.stride())
    once = tuple(slice(None if stride else 1) for stride in tensor.stride())
    view.data[once].copy_(tensor.detach()[once])
    return view


def copied(tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """Returns copies of those `tensors` that have one of `names`, and of those that share a storage with one."""
    copies: dict[str, Tensor] = {}
    for group in groups(tensors):
        if not any(name in names for name in group):
            continue
        if len(group) == 1:
            copies |= {name: tensor.detach().clone() for name, tensor in group.items()}
            continue
        reach, device = extent(group), next(iter(group.values())).device
        memory = torch.empty(len(reach), dtype=torch.uint8, device=device)
        for name, x in group.items():
            copies[name] = moved(x, memory, int(x.storage_offset()) - reach.start // x.itemsize, x.dtype)
    return copies


def widened(tensors: Mapping[str, Tensor], real: torch.dtype = torch.float64) -> dict[str, Tensor]:
    """Returns `tensors` with at least the digits of the dtype `real`, unless they hold integers."""

    def wider(dtype: torch.dtype) -> torch.dtype:
        if not is_inexact(dtype) or real_dtype(dtype).itemsize >= real.itemsize:
            return dtype
        return real.to_complex() if dtype.is_complex else real

    found: dict[str, Tensor] = {}
    for group in groups(tensors):
        first = next(iter(group.values()))
        if len(group) == 1 or any(x.dtype != first.dtype for x in group.values()):
            found |= {name: x.to(wider(x.dtype)) for name, x in group.items()}
            continue
        reach = extent(group, first.itemsize)
        memory = first.new_empty(len(reach) // first.itemsize, dtype=wider(first.dtype))
        found |= {
            name: moved(x, memory, int(x.storage_offset()) - reach.start // x.itemsize, memory.dtype)
            for name, x in group.items()
        }
    return {name: found[name] for name in tensors}
