"""Makes a call with poison around its tensors, and finds stray writes and results that were never written."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.interpreter.shadow import POISON
from kernelgate.numerics import calling, compare, locate, views
from kernelgate.runtime import layouts
from kernelgate.runtime.memory import GUARD_BYTES, poisoned, watched
from kernelgate.spec import Arguments
from kernelgate.trial import Call, Grads, Trial

# 61,280 in float16, and 10³⁶ in bfloat16 and float32.
_HUGE = 0x7B7B


def attempt(
    trial: Trial, args: Arguments, make_grads: Callable[[calling.Results], Grads], surround: layouts.Layout
) -> Call:
    """Does what `trial.attempt` does with `args` and `make_grads`, in guarded memory.

    `surround` copies each input into poisoned memory of its own. If it keeps layouts, views of one storage share it.
    """
    try:
        return _attempt(trial, args, make_grads, surround, None)
    except Fault as fault:
        if not (trial.may_load_unwritten and str(fault).startswith("never written: load")):
            raise
        # It may mask what it has loaded. Then that makes no difference, be it NaN or a huge number.
        first, second = (_attempt(trial, args, make_grads, surround, blank) for blank in (POISON, _HUGE))
        if not all(compare.same_values(x, second.results[name]).all() for name, x in first.results.items()):
            raise
        return first


def _attempt(
    trial: Trial,
    args: Arguments,
    make_grads: Callable[[calling.Results], Grads],
    surround: layouts.Layout,
    blank: int | None,
) -> Call:
    copies: dict[str, Tensor] = {}
    for group in views.groups(calling.tensors(args)):
        together = len(group) > 1 and surround is layouts.surrounded_as_it_is
        copies |= _together(group) if together else {name: surround(x.detach()) for name, x in group.items()}
    args = calling.with_tensors(args, copies)
    with watched(trial, blank):
        call = trial.attempt(args, lambda outputs: calling.map_floats(make_grads(outputs), layouts.surrounded))
    grads = {f"the gradient of {name}": grad for name, grad in call.grads.items()}
    for group in views.groups(copies | calling.floats(grads)):
        if _is_damaged_around(list(group.values())):
            raise Fault(f"the call wrote next to {' or '.join(group)} (or far outside another tensor)")
    for name, tensor in call.results.items():
        # In a narrow integer or in FP8, poison is a value like any other. The comparison finds it there.
        if tensor.element_size() > (1 if tensor.is_floating_point() else 2) and (unwritten := _is_poison(tensor)).any():
            where = locate.whereabouts(locate.axes_of(trial.spec.results[name].axes, tensor.shape), unwritten)
            raise Fault(f"{name} was never written, or copied from memory that wasn't: {where}")
    return call


def _together(group: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies views of one storage into one piece of poisoned memory, at the same distances."""
    reach = views.extent(group, 256)
    memory = poisoned(len(reach) + 2 * GUARD_BYTES + 8, next(iter(group.values())).device)
    return {
        name: views.moved(x, memory, int(x.storage_offset()) + (GUARD_BYTES - reach.start) // x.itemsize, x.dtype)
        for name, x in group.items()
    }


def _is_poison(tensor: Tensor) -> Tensor:
    return compare.same_bits(tensor, poisoned(16, tensor.device).view(tensor.dtype)[0])


def _is_damaged_around(group: list[Tensor]) -> bool:
    """Whether the storage of a `group` of tensors holds anything but poison outside them."""
    first = group[0]
    whole = torch.empty(0, dtype=torch.uint8, device=first.device).set_(first.untyped_storage())
    if len(group) == 1 and first.is_contiguous() and first.itemsize > 1:
        start = int(first.storage_offset()) * first.itemsize
        return any(
            not torch.equal(x, poisoned(len(x), x.device)[: len(x)])
            for x in (whole[:start], whole[start + first.nbytes :])
        )
    damaged = whole != poisoned(len(whole), first.device)
    for tensor in group:
        width = tensor.element_size()
        strides = [stride * width for stride in tensor.stride()]
        damaged.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width).fill_(False)
    return bool(damaged.any())
