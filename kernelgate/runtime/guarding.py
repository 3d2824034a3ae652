"""Makes a call with poison around its tensors, and finds stray writes and results that were never written."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.numerics import calling, compare, locate
from kernelgate.runtime import layouts
from kernelgate.runtime.memory import poisoned, watched
from kernelgate.spec import Arguments
from kernelgate.trial import Call, Grads, Trial


def attempt(
    trial: Trial, args: Arguments, make_grads: Callable[[calling.Results], Grads], surround: layouts.Layout
) -> Call:
    """Does what `trial.attempt` does with `args` and `make_grads`, in guarded memory.

    `surround` copies each input into poisoned memory of its own.
    """
    args = calling.with_tensors(args, {name: surround(x.detach()) for name, x in calling.tensors(args).items()})
    with watched(trial):
        call = trial.attempt(args, lambda outputs: calling.map_floats(make_grads(outputs), layouts.surrounded))
    grads = {f"the gradient of {name}": grad for name, grad in call.grads.items()}
    for name, tensor in (calling.tensors(args) | grads).items():
        if _damage_around(tensor).any():
            raise Fault(f"the call wrote next to {name}")
    for name, tensor in call.results.items():
        # In a narrow integer or in FP8, poison is a value like any other. The comparison finds it there.
        if tensor.element_size() > (1 if tensor.is_floating_point() else 2) and (unwritten := _is_poison(tensor)).any():
            where = locate.whereabouts(locate.axes_of(trial.spec.results[name].axes, tensor.shape), unwritten)
            raise Fault(f"{name} was never written, or copied from memory that wasn't: {where}")
    return call


def _is_poison(tensor: Tensor) -> Tensor:
    return compare.same_bits(tensor, poisoned(8, tensor.device).view(tensor.dtype)[0])


def _damage_around(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    damaged, width = whole != poisoned(len(whole), tensor.device), tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    damaged.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width).fill_(False)
    return damaged
