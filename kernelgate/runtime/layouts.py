"""Layouts: functions that copy a tensor's values to other strides, with NaN between and around them."""

import contextlib
import functools
import re
import traceback
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics.views import span
from kernelgate.runtime.memory import GUARD_BYTES, poisoned
from kernelgate.spec import Spec
from kernelgate.trial import Trial

_ALIGNMENT = 16

Layout = Callable[[Tensor], Tensor]


def _dense(shape: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
    """The strides of a tensor whose axes lie in `order`, slowest first."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(order or range(len(shape))):
        strides[dim], stride = stride, stride * shape[dim]
    return strides


def _placed(tensor: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
    width = tensor.element_size()
    nbytes = (offset + span(tensor.shape, strides)) * width + 2 * GUARD_BYTES
    memory = poisoned(nbytes, tensor.device).view(tensor.dtype)
    return memory.as_strided(tensor.shape, strides, GUARD_BYTES // width + offset).copy_(tensor)


def surrounded(tensor: Tensor) -> Tensor:
    """Lays `tensor` out contiguously, so that even a kernel that copies other layouts works on this very memory."""
    return _placed(tensor, _dense(tensor.shape))


def surrounded_as_it_is(tensor: Tensor) -> Tensor:
    """Lays `tensor` out with the strides and the alignment that it has."""
    once = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return _placed(once, tensor.stride(), tensor.data_ptr() % 256 // tensor.element_size()).expand(tensor.shape)


def fused(tensor: Tensor) -> Tensor:
    """Lays `tensor` out as the middle third of a wider buffer, like k in a fused QKV, with a gap after every axis."""
    *outer, inner = tensor.shape
    if not outer:
        return _placed(tensor, [3], 1)
    strides = _dense([*(size + 1 for size in outer), 3 * inner])
    return _placed(tensor, strides, inner)


def padded(tensor: Tensor) -> Tensor:
    """Lays `tensor` out with a gap only after each row, so that its outer axes can be flattened without a copy."""
    *outer, inner = tensor.shape
    return _placed(tensor, _dense([*outer, inner + _ALIGNMENT]))


def with_gaps(tensor: Tensor, gap: int, dense_rows: bool) -> Tensor:
    """Returns a copy with a gap after every axis, so that no two axes can be flattened without copying.

    Args:
        tensor: the values.
        gap: 2 or more. Each value gives other strides, which no other layout has.
        dense_rows: whether the last axis has a stride of 1, or of `gap`.
    """
    shape = [*(size + 1 for size in tensor.shape[:-1]), *(size + gap * _ALIGNMENT for size in tensor.shape[-1:])]
    return _placed(tensor, [stride * (1 if dense_rows else gap) for stride in _dense(shape)])


def permuted(tensor: Tensor) -> Tensor:
    """Lays `tensor` out with the two axes before its dense rows swapped: [B,H,S,D] in memory for [B,S,H,D]."""
    order = list(range(tensor.dim()))
    order[-3:-1] = reversed(order[-3:-1])
    return _placed(tensor, _dense(tensor.shape, order))


def transposed(tensor: Tensor) -> Tensor:
    """Lays `tensor` out with its axes in reverse order, so that not even the last is dense."""
    return _placed(tensor, _dense(tensor.shape, range(tensor.dim())[::-1]))


def odd_offset(tensor: Tensor) -> Tensor:
    """Lays `tensor` out contiguously, one element past an aligned address."""
    return _placed(tensor, _dense(tensor.shape), 1)


@functools.cache
def broadcast_along(dim: int) -> Layout:
    """Returns the layout that repeats the first slice along `dim` with a stride of 0. This changes the values."""

    def layout(tensor: Tensor) -> Tensor:
        return surrounded(tensor.narrow(dim, 0, min(1, tensor.shape[dim]))).expand(tensor.shape)

    layout.__name__ = layout.__qualname__ = f"broadcast_{dim}" if dim else "broadcast"
    return layout


broadcast = broadcast_along(0)


def constant(tensor: Tensor) -> Tensor:
    """Repeats `tensor`'s first value with every stride 0, like the gradient of `out.sum()`."""
    return surrounded(tensor.flatten()[:1])[0].expand(tensor.shape) if tensor.numel() else tensor


def repeats_values(layout: Layout) -> bool:
    """Whether `layout` broadcasts, and so changes the values."""
    return layout.__name__.startswith(("broadcast", "constant"))


def distinct_layouts(tensor: Tensor) -> list[Layout]:
    """Returns the layouts that differ from each other for `tensor`'s shape. Integers are never broadcast."""
    least_rank = {fused: 1, padded: 2, permuted: 3, transposed: 2, odd_offset: 1}
    found: list[Layout] = [layout for layout, rank in least_rank.items() if tensor.dim() >= rank]
    if tensor.is_floating_point():
        found += [broadcast_along(dim) for dim, size in enumerate(tensor.shape) if dim == 0 or size > 1]
    return found


def allowed_layouts(spec: Spec, name: str, tensor: Tensor) -> list[Layout]:
    """Returns the `distinct_layouts` that `spec` allows the input `name`. Fixed values rule out a broadcast."""
    declared, found = spec.input(name), distinct_layouts(tensor)
    if declared is None:
        return found
    own_values = declared.name in spec.writable or declared.range == "fixed"
    split_rows = [transposed, broadcast_along(tensor.dim() - 1), *([fused] if tensor.dim() == 1 else [])]
    gaps = [layout for layout in found if layout is not odd_offset]
    ruled_out = {None: [], "dense_rows": split_rows, "contiguous": gaps, "fixed": found}[declared.layout]
    return [layout for layout in found if layout not in ruled_out and not (own_values and repeats_values(layout))]


def may_have_gaps(spec: Spec, name: str, tensor: Tensor) -> bool:
    """Whether `spec` allows gaps in the input `name`: between its rows, or if it has but one, between its elements."""
    return spec.layout_of(name) is None or (spec.layout_of(name) == "dense_rows" and tensor.dim() > 1)


@contextlib.contextmanager
def refusable(trial: Trial) -> Iterator[None]:
    """Goes around a call in other layouts, and raises Unsupported if `trial`'s kernel refuses them."""
    try:
        yield
    except Exception as error:
        deliberate = isinstance(error, NotImplementedError | ValueError | AssertionError)
        # PyTorch's `view` and the checks in C++ extensions raise RuntimeError, as a lost device does.
        about_layout = type(error) is RuntimeError and re.search(r"(?i)contiguous|stride|\balign", str(error))
        bound = trial.spec.takes_any_layout and trial.impl.own
        if bound or isinstance(error, Fault) or not (deliberate or about_layout):
            raise
        reason = "".join(str(error).splitlines()[:1]) or traceback.extract_tb(error.__traceback__)[-1].line
        raise Unsupported(f"it refuses the layout ({reason or type(error).__name__})") from None


def huge_strides(shape: Sequence[int], dim: int) -> list[int]:
    """Returns strides for `shape` that put the last index of `dim` past 2³¹. From three items on, each fits 32 bits."""
    strides = _dense([1 if axis == dim else size for axis, size in enumerate(shape)])
    strides[dim] = (2**31 // (shape[dim] - 1) // _ALIGNMENT + 1) * _ALIGNMENT
    return strides


def spread_out(tensor: Tensor, dim: int, margin: int = 0) -> Tensor:
    """Lays `tensor` out with `huge_strides` for `dim`, after a `margin` of so many elements.

    The gaps aren't touched, so on a CPU they take no memory.
    """
    strides = huge_strides(tensor.shape, dim)
    return (
        tensor.new_empty(margin + span(tensor.shape, strides)).as_strided(tensor.shape, strides, margin).copy_(tensor)
    )
