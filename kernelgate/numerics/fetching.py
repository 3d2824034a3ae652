"""Reads small results from a GPU without waiting for each: where processes share the card, each wait costs a turn."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


def start(tensor: Tensor) -> Callable[[], Any]:
    """The function gives `tensor.tolist()`, and waits only for the work that was queued before this call."""
    if not tensor.is_cuda:
        return tensor.tolist
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    copy.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()

    def values() -> Any:
        copied.synchronize()
        return copy.tolist()

    return values


def marked(keys: Iterable[Key], mask_of: Callable[[Key], Tensor]) -> Callable[[], list[Key]]:
    """The function gives the keys whose mask is true anywhere. The masks may lie on several devices. None is kept."""
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    keys = list(keys)
    for place, key in enumerate(keys):
        flag = mask_of(key).any()
        by_device.setdefault(flag.device, {})[place] = flag
    started = [(list(flags), start(torch.stack(list(flags.values())))) for flags in by_device.values()]

    def found() -> list[Key]:
        is_marked = {place: flag for places, flags in started for place, flag in zip(places, flags(), strict=True)}
        return [key for place, key in enumerate(keys) if is_marked[place]]

    return found
