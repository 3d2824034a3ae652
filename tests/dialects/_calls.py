"""What all dialects share: a call of ours, the function that it is translated for, and rows of padding."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelgate.kernels._helpers import resolve_scale
from kernelgate.spec import Function
from kernelgate.suite import signatures

from ..peers._common import require

# A longer side bounds nothing, and would overflow the 32-bit sums of positions.
_LONGEST_WINDOW = 2**30

Outputs = Tensor | tuple[Tensor, Tensor]
Ready = Callable[[], Outputs]
"""A translated call. It allocates its results and its scratch memory, and calls their function."""


@dataclass(frozen=True)
class Call:
    """The arguments of `packed_attention` or `paged_attention`. In the latter, k and v are the pools of pages."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    max_seqlen_k: int
    cu_seqlens_k: Tensor | None = None
    seqlens_k: Tensor | None = None
    page_table: Tensor | None = None
    causal: bool = False
    window: tuple[int | None, int | None] = (None, None)
    scale: float | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    batch_invariant: bool = False
    return_lse: bool = False

    @classmethod
    def packed(
        cls, q: Tensor, k: Tensor, v: Tensor, sums_q: Tensor, sums_k: Tensor, max_q: int, max_k: int, **options: Any
    ) -> "Call":
        """Takes the arguments of `packed_attention`."""
        return cls(q, k, v, sums_q, max_q, max_k, cu_seqlens_k=sums_k, **options)

    @classmethod
    def paged(
        cls, q: Tensor, k: Tensor, v: Tensor, sums: Tensor, lengths: Tensor, table: Tensor, *maxima: int, **options: Any
    ) -> "Call":
        """Takes the arguments of `paged_attention`."""
        return cls(q, k, v, sums, *maxima, seqlens_k=lengths, page_table=table, **options)

    @property
    def is_paged(self) -> bool:
        return self.page_table is not None

    @property
    def batch(self) -> int:
        """The number of sequences."""
        return len(self.cu_seqlens_q) - 1

    @property
    def group(self) -> int:
        """The query heads for each key head."""
        return self.q.shape[1] // self.k.shape[-2]

    @property
    def softmax_scale(self) -> float:
        return resolve_scale(self.scale, self.q.shape[2])

    @property
    def sides(self) -> tuple[int | None, int | None]:
        """How many keys a query sees before and after its own position, with `causal` applied. None is no bound."""
        left, right = (None if side is None or side > _LONGEST_WINDOW else side for side in self.window)
        return left, 0 if self.causal else right

    @property
    def is_mla(self) -> bool:
        """Whether it has DeepSeek's cache, in which the values are the first 512 of the keys' 576 channels."""
        k, v = self.k, self.v
        return (k.shape[-1], v.shape[-1]) == (576, 512) and (k.data_ptr(), k.stride()) == (v.data_ptr(), v.stride())

    @property
    def may_read(self) -> bool:
        """Whether the host may look at the values of tensors.

        It may not in a CUDA graph, nor while the suite checks that a call doesn't wait for the device. The suite has
        then made the same call outside, where it could be declined.
        """
        return not (self.q.is_cuda and (torch.cuda.is_current_stream_capturing() or torch.cuda.get_sync_debug_mode()))

    def require_values(self, condition: Callable[[], Tensor], reason: str) -> None:
        """Declines the call for this `reason`, unless all of `condition()` is true."""
        require(not self.may_read or bool(condition().all()), reason)

    def require_filled(self) -> None:
        """Declines a call with nothing to do, which no server makes."""
        sizes = self.batch, self.q.numel(), self.k.numel(), self.max_seqlen_q, self.max_seqlen_k
        require(all(sizes), "takes no empty inputs")

    def require_dense_rows(self, *tensors: Tensor | None) -> None:
        """Declines `tensors` whose last axis has gaps, for a function that is told no stride for it."""
        dense = all(x is None or x.stride(-1) == 1 or x.shape[-1] == 1 for x in tensors)
        require(dense, "takes only tensors whose last axis is dense")

    def queries_of_each(self) -> int:
        """Returns how many queries each sequence has, for a signature without prefix sums, or declines."""
        each, rest = divmod(len(self.q), self.batch)
        reason = "takes the same number of queries for each sequence, and no padding"
        require(not rest, reason)
        self.require_values(lambda: self.cu_seqlens_q.diff() == each, reason)
        return each

    def rows_in_use(self, tensor: Tensor, sums: Tensor) -> Tensor | None:
        """Returns which rows of `tensor` lie before the end of the prefix `sums`, as [T,1,1], or None if all do."""
        if self.may_read and int(sums[-1]) == len(tensor):
            return None
        return (torch.arange(len(tensor), device=tensor.device) < sums[-1]).view(-1, 1, 1)

    def first_keys(self) -> Tensor:
        """Returns the position of the first key that each sequence of a paged call sees."""
        left = self.sides[0]
        if left is None:
            return torch.zeros_like(self.seqlens_k)
        return (self.seqlens_k - self.cu_seqlens_q.diff() - left).clamp(min=0)

    def table_with_null_pages(self) -> Tensor:
        """Returns the page table with some page of the pool wherever the window has freed one.

        Our contract allows any bits there, but servers write the number of a spare page, which kernels may load.
        """
        table = self.page_table
        if self.sides[0] is None:
            return table
        freed = torch.arange(table.shape[1], device=table.device) < self.first_keys()[:, None] // self.k.shape[1]
        return torch.where(freed, table % len(self.k), table)

    def finish(self, used: Tensor | None, out: Tensor, lse: Tensor | None = None) -> Outputs:
        """Returns our outputs, given their `out` and `lse` [H,T]. They leave the rows that aren't `used` unwritten."""
        out = out if used is None else out.where(used, 0)
        if not self.return_lse:
            return out
        return out, lse.detach() if used is None else lse.detach().where(used.view(-1), -math.inf)


class Callee:
    """Their function. Releases and forks differ in which parameters they have."""

    def __init__(self, function: Function) -> None:
        self.function, self.parameters = function, inspect.signature(function).parameters
        self._open = any(each.kind is each.VAR_KEYWORD for each in self.parameters.values())
        self.module: Mapping[str, Any] = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
        """The names beside it, also behind a decorator or a `functools.partial`."""

    def takes(self, name: str) -> bool:
        return self._open or name in self.parameters

    def spelling(self, *names: str) -> str:
        """Returns the first of the `names` for one parameter that the function has, or else the very first."""
        return next((name for name in names if name in self.parameters), names[0])

    def bind(self, tensors: tuple[Tensor, ...], needed: Mapping[str, Any], neutral: Mapping[str, Any]) -> Function:
        """Returns the function with its arguments, or declines if it lacks a parameter that the call needs.

        Args:
            tensors: the first arguments, which go by position.
            needed: keywords without which the result would differ. One that is None isn't needed.
            neutral: keywords that are passed only to a function which spells them out.
        """
        keywords = {name: value for name, value in neutral.items() if name in self.parameters}
        for name, value in needed.items():
            if value is not None:
                require(self.takes(name), f"it has no parameter `{name}`")
                keywords[name] = value
        for each in list(self.parameters.values())[len(tensors) :]:
            required = each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            require(
                not required or each.name in keywords, f"its parameter `{each.name}` is unknown, and needs a default"
            )
        return functools.partial(self.function, *tensors, **keywords)


Translation = Callable[[Callee, Call], Ready]


def adapt(kernel: Callable[..., Call], translate: Translation, function: Function, decides: bool = False) -> Function:
    """Gives their `function` our signature.

    `kernel` is `Call.packed` or `Call.paged`. If `translate` `decides`, the function never declines what it lets pass.
    """
    callee = Callee(function)
    return signatures.in_two_steps(lambda *args, **options: translate(callee, kernel(*args, **options)), decides)


def require_triton_can_multiply(call: Call) -> None:
    """Declines what `tl.dot` can't do as a server calls it."""
    import triton

    call.require_filled()
    require(min(call.q.shape[2], call.v.shape[-1]) > 8, "takes head dimensions from 16")
    exact = call.q.dtype != torch.float32 or triton.knobs.language.fp32_default in ("ieee", "tf32x3")
    require(exact, "Triton multiplies float32 as TF32 unless TRITON_F32_DEFAULT=ieee is set")


def causal_or_symmetric(call: Call) -> tuple[bool, int | None]:
    """Returns `causal` and the window's side, for a kernel whose window is symmetric unless it is causal."""
    left, right = call.sides
    require(right in (0, left), "without a causal mask, takes only windows with two equal sides")
    return right == 0, left


UNCHECKED_ARGUMENTS = {"refusal": "the server checks the arguments, and its kernel doesn't"}
