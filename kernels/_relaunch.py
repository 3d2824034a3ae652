"""Starts a compiled Triton kernel again, on other addresses, without the work of binding its arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import triton
from torch import Tensor
from torch.utils._pytree import tree_leaves

Step = Callable[[list[Tensor], int], None]
"""Takes a call's tensors so far, to which it adds those that it makes, and the stream."""
Locate = Callable[[object], tuple[int, int]]
"""Which of those tensors an argument is a view of, and how many bytes into it."""
Wrap = Callable[[int], object]
"""Makes an argument from an address."""

_ENCODED_DESCRIPTORS = 64
_STREAM = 3


class _Address(int):
    """As much of a tensor as a descriptor needs."""

    __slots__ = ()
    data_ptr = int.__int__


def relaunching(compiled: Any, grid: Sequence[int], args: Sequence[Any], locate: Locate) -> Step:
    """An argument may be a tensor, a tensor descriptor, or a tuple that starts with a tensor. None of them is kept."""
    start, settings, encode = _entry_point(compiled)
    template = [*(*grid, 1, 1)[:3], None, *settings]
    holes: list[tuple[int, int, int, Wrap]] = []
    for arg in args:
        following: Sequence[object] = ()
        tensor: object
        wrap: Wrap
        if isinstance(arg, Tensor):
            tensor, wrap = arg, int
        elif hasattr(arg, "block_shape"):
            tensor, (wrap, following) = arg.base, encode(arg)
        elif isinstance(arg, tuple) and _has_tensor(arg):
            tensor, wrap = None if _has_tensor(arg[1:]) else arg[0], functools.partial(_prepended, arg[1:])
        else:
            template.append(arg)
            continue
        holes.append((len(template), *locate(tensor), wrap))
        template += [None, *following]

    def step(tensors: list[Tensor], stream: int, _kept_loaded: object = compiled) -> None:
        filled = template.copy()
        filled[_STREAM] = stream
        for index, slot, offset, wrap in holes:
            filled[index] = wrap(tensors[slot].data_ptr() + offset)
        start(*filled)

    return step


def _entry_point(compiled: Any) -> tuple[Any, Sequence[object], Callable[[Any], tuple[Wrap, Sequence[object]]]]:
    """What to call, what it takes after the stream, and how it takes a descriptor.

    Triton's launcher takes as long as the driver. In the version whose insides we have run, we go past it.
    """
    run, hooks = compiled.run, (None, None, None)
    if not triton.__version__.startswith("3.6.") or run.global_scratch_size or run.profile_scratch_size:
        return run, (compiled.function, compiled.packed_metadata, *hooks), lambda arg: (_moving(arg), ())

    from triton.backends.nvidia.driver import make_tensordesc_arg

    start = inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch
    formats: Iterator[Any] = iter(compiled.metadata.tensordesc_meta or ())

    def encode(arg: Any) -> tuple[Wrap, Sequence[object]]:
        moved, format_ = _moving(arg), next(formats, None)
        # An encoding depends on the address alone, and the allocator soon hands out the same ones again.
        wrap = functools.lru_cache(_ENCODED_DESCRIPTORS)(lambda at: make_tensordesc_arg(moved(at), format_)[0])
        return wrap, make_tensordesc_arg(arg, format_)[1:]

    modes = (run.launch_cooperative_grid, run.launch_pdl)
    return start, (compiled.function, *modes, None, None, compiled.packed_metadata, *hooks), encode


def _moving(descriptor: Any) -> Wrap:
    fields = {name: value for name, value in vars(descriptor).items() if name != "base"}
    return lambda address: SimpleNamespace(base=_Address(address), **fields)


def _has_tensor(parts: tuple[Any, ...]) -> bool:
    return any(isinstance(part, Tensor) for part in tree_leaves(parts))


def _prepended(rest: tuple[Any, ...], address: int) -> object:
    return address, *rest
