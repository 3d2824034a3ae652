"""One description of an attention call, and the checks of the options that make it up.

A kernel gets None for each feature that a call doesn't use, and the code for that feature is then compiled away.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelgate.kernels._helpers import LOG2_E, check_integer, check_number, resolve_scale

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


def check_flag(name: str, flag: bool) -> None:
    if not isinstance(flag, bool):
        raise TypeError(f"{name} must be True or False, not {flag!r}")


def check_window(window: Window, open_sides: bool = True) -> Window:
    """Returns (left, right). A side may be None only with `open_sides`."""
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window must be a pair, not {window!r}")
    return _check_side(window[0], open_sides), _check_side(window[1], open_sides)


def _check_side(side: int | None, may_be_open: bool) -> int | None:
    if side is None and may_be_open:
        return None
    if type(side) is not int and not isinstance(side, torch.SymInt):
        raise TypeError(f"a side of window must be an integer{' or None' * may_be_open}, not {side!r}")
    if side < 0:
        raise ValueError(f"a side of window must not be negative, but is {side}" + ": None is no bound" * may_be_open)
    return side if side < _LONGEST else _LONGEST


def check_beside(name: str, tensor: Tensor, q: Tensor, dtypes: tuple[torch.dtype, ...], q_name: str = "q") -> None:
    """Checks that a further argument is a tensor on the device of q, in one of these dtypes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {tensor.dtype}")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, but {q_name} is on {q.device}")


def check_tokens(name: str, tokens: int) -> None:
    """A packed tensor's descriptor reaches no further."""
    if tokens > 2**30:
        raise ValueError(f"{name} must have at most 2³⁰ tokens, not {tokens:,}")


def checked_options(
    q: Tensor,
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
    queries, heads, dim = q.shape
    check_tokens("q", queries)
    check_integer("max_seqlen_q", max_seqlen_q, least=0)
    check_integer("max_seqlen_k", max_seqlen_k, least=0)
    check_flag("causal", causal)
    check_flag("batch_invariant", batch_invariant)
    left, right = check_window(window)
    if softcap is not None and (softcap := check_number("softcap", softcap)) <= 0:
        raise ValueError(f"softcap must be positive, or None for no cap, not {softcap}")
    if sinks is not None:
        check_beside("sinks", sinks, q, (torch.float32, q.dtype))
        if sinks.shape != (heads,):
            raise ValueError(f"sinks must have shape [{heads}], one for each head of q, not {tuple(sinks.shape)}")
    return left, 0 if causal else right, resolve_scale(scale, dim), softcap
