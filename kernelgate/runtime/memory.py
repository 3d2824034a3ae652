"""Poisoned and guarded memory, on any device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgate.errors import Fault
from kernelgate.interpreter import memcheck
from kernelgate.interpreter.shadow import POISON
from kernelgate.numerics import calling, compare, fetching, locate

if TYPE_CHECKING:
    from kernelgate.trial import Trial

GUARD_BYTES = 2**16
_SIGNED_POISON = POISON - 2**16


def poisoned(nbytes: int, device: torch.device) -> Tensor:
    """Bytes of poison, rounded up to a whole number of any dtype."""
    return torch.full((-(-nbytes // 8) * 4,), _SIGNED_POISON, dtype=torch.int16, device=device).view(torch.uint8)


def is_poison(tensor: Tensor) -> Tensor:
    return compare.same_bits(tensor, poisoned(8, tensor.device).view(tensor.dtype)[0])


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class _Allocation:
    description: str
    whole: Tensor
    nbytes: int
    width: int

    def damage(self) -> Tensor:
        damaged = self.whole != poisoned(len(self.whole), self.whole.device)
        damaged[GUARD_BYTES : GUARD_BYTES + self.nbytes] = False
        return damaged

    def check(self) -> None:
        if (damaged := self.damage()).any():
            offsets = (damaged.nonzero()[:, 0] - GUARD_BYTES) // self.width
            raise Fault(
                f"the call wrote outside {self.description}, which has {self.nbytes // self.width:,} elements: "
                f"at offsets {int(offsets[0]):,} to {int(offsets[-1]):,}"
            )


class OperatorMode(TorchDispatchMode):
    """Sees every PyTorch operator outside compiled code."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @staticmethod
    def is_custom(operator: Any) -> bool:
        return isinstance(operator, torch._ops.OpOverload) and operator.namespace not in ("aten", "prim", "prims")


class GuardedAllocations(OperatorMode):
    """Moves each new tensor between two guard bands, and leaves poison in those that are allocated empty."""

    def __init__(self) -> None:
        super().__init__()
        self.allocations: list[_Allocation] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            self.is_custom(operator)
            and (first := next((arg for arg in args if isinstance(arg, Tensor)), None)) is not None
        ):
            # A mode is off while it handles an operator, which would hide the allocations inside this one.
            backend = torch.DispatchKey.CUDA if first.is_cuda else torch.DispatchKey.CPU
            with self:
                return operator.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
        result = operator(*args, **kwargs)
        return self._guarded(operator.__name__, result) if self._is_new(operator, result, args) else result

    @staticmethod
    def _is_new(operator: Any, result: Any, args: Any) -> bool:
        if type(result) is not Tensor or not isinstance(operator, torch._ops.OpOverload):
            return False
        if result.layout != torch.strided or result.is_meta or not result.numel() or not result.dim():
            return False
        # Some operators return views without saying so in their schema.
        storages = [arg.untyped_storage().data_ptr() for arg in args if type(arg) is Tensor and not arg.is_sparse]
        return result.untyped_storage().data_ptr() not in storages and operator._schema.returns[0].alias_info is None

    def _guarded(self, operator: str, tensor: Tensor) -> Tensor:
        nbytes = span(tensor.shape, tensor.stride()) * tensor.element_size()
        whole = poisoned(nbytes + 2 * GUARD_BYTES, tensor.device)
        storage = whole.untyped_storage()[GUARD_BYTES : GUARD_BYTES + nbytes]
        moved = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
        description = f"a buffer of shape {tuple(tensor.shape)} from {operator.split('.')[0]}"
        self.allocations.append(_Allocation(description, whole, nbytes, tensor.element_size()))
        return moved if "empty" in operator else moved.copy_(tensor)


@contextlib.contextmanager
def watched(trial: "Trial") -> Iterator[None]:
    """Within this, the trial's calls allocate guarded and poisoned memory, and a CPU checks each load and store."""

    @contextlib.contextmanager
    def observer(args: dict[str, Any]) -> Iterator[None]:
        inputs = calling.tensors(args)
        writable = calling.among(inputs, trial.spec.writable)
        exact = memcheck.exact(inputs, writable) if trial.device.type == "cpu" else contextlib.nullcontext()
        with exact, GuardedAllocations() as mode:
            yield
        for allocation in fetching.marked(mode.allocations, _Allocation.damage)():
            allocation.check()

    trial.observers.append(observer)
    try:
        yield
    finally:
        trial.observers.remove(observer)


def check_written(trial: "Trial", results: calling.Results) -> None:
    """For results made inside `watched`."""
    # In a narrow integer or in FP8, poison is a value like any other. The comparison finds it there.
    wide = [name for name, x in results.items() if x.element_size() > (1 if x.is_floating_point() else 2)]
    for name in fetching.marked(wide, lambda name: is_poison(results[name]))():
        axes = locate.axes_of(trial.spec.results[name].axes, results[name].shape)
        where = locate.whereabouts(axes, is_poison(results[name]))
        raise Fault(f"{name} was never written, or copied from memory that wasn't: {where}")


def check_surroundings(args: Mapping[str, Any], grads: Mapping[str, Tensor]) -> None:
    """For tensors that each lie alone in poisoned memory, as `layouts` leaves them."""
    tensors = calling.tensors({**args, **{f"the gradient of {name}": grad for name, grad in grads.items()}})
    for name in fetching.marked(tensors, lambda name: _damage_around(tensors[name]))():
        raise Fault(f"the call wrote next to {name}")


def _damage_around(tensor: Tensor) -> Tensor:
    whole = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    damaged, width = whole != poisoned(len(whole), tensor.device), tensor.element_size()
    strides = [stride * width for stride in tensor.stride()]
    damaged.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width).fill_(False)
    return damaged
