"""One description of an attention call, and the checks of the options that make it up.

A kernel gets None for each feature that a call doesn't use, and the code for that feature is then compiled away.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelgate.kernels._helpers import LOG2_E, check_head_groups, check_integer, check_number, resolve_scale

Window = tuple[int | None, int | None]

# An operator's integers have 64 bits, and Python's have no limit.
_LONGEST = 2**31 - 1


class Variant(NamedTuple):
    """Query i of Lq sees the keys from p − left to p + right, where p = i + Lk − Lq. None is no bound."""

    left: int | None
    right: int | None
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    """Contiguous."""
    bias: Tensor | None = None
    batch_invariant: bool = False

    @property
    def log2_cap(self) -> float | None:
        return None if self.softcap is None else self.softcap * LOG2_E

    def band(self, queries: int, keys: int) -> tuple[int, int]:
        """Returns (low, high) such that query i sees key j when low ≤ j − i ≤ high."""
        low = -queries if self.left is None else max(keys - queries - self.left, -queries)
        high = keys if self.right is None else min(keys - queries + self.right, keys)
        return low, high


def check_flags(**flags: bool) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be True or False, not {flag!r}")


def check_window(window: Window, open_sides: bool = True) -> Window:
    """Returns (left, right). A side may be None only with `open_sides`."""
    kinds = (int, type(None)) if open_sides else (int,)
    if not isinstance(window, (tuple, list)) or len(window) != 2 or any(type(side) not in kinds for side in window):
        raise TypeError(f"window must be a pair of integers{' or None' if open_sides else ''}, not {window!r}")
    left, right = window
    if (left or 0) < 0 or (right or 0) < 0:
        raise ValueError(f"window must not be negative, but is {window}" + ": None is no bound" * open_sides)
    return left and min(left, _LONGEST), right and min(right, _LONGEST)


def check_beside(name: str, tensor: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...], q_name: str = "q") -> None:
    """Checks that a further argument is a tensor on the device of q, in one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {tensor.dtype}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but {q_name} is on {q.device}")


def checked_options(
    q: Tensor,
    key_heads: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    causal: bool,
    window: Window,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    batch_invariant: bool,
) -> tuple[int | None, int | None, float, float | None]:
    """Checks what packed and paged attention both take. Returns the first four fields of their `Variant`."""
    _, heads, dim = q.shape
    check_head_groups(heads, key_heads)
    check_integer("max_seqlen_q", max_seqlen_q, least=0)
    check_integer("max_seqlen_k", max_seqlen_k, least=0)
    check_flags(causal=causal, batch_invariant=batch_invariant)
    left, right = check_window(window)
    if softcap is not None and (softcap := check_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, not {softcap}")
    if sinks is not None:
        check_beside("sinks", sinks, q, (torch.float32, q.dtype))
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape [{heads}], one for each head of q, not {tuple(sinks.shape)}")
    return left, 0 if causal else right, resolve_scale(scale, dim), softcap
