"""Memory that is filled with poison, a bit pattern that reads as NaN, and allocations between guard bands of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelgate.errors import Fault
from kernelgate.interpreter import memcheck
from kernelgate.interpreter.shadow import POISON
from kernelgate.numerics import calling
from kernelgate.numerics.views import has_storage, span
from kernelgate.trial import Trial

GUARD_BYTES = 2**16
_SIGNED_POISON = POISON - 2**16


def poisoned(nbytes: int, device: torch.device) -> Tensor:
    """Returns `nbytes` of poison on `device`, rounded up to a whole number of elements of any dtype."""
    return torch.full((-(-nbytes // 16) * 8,), _SIGNED_POISON, dtype=torch.int16, device=device).view(torch.uint8)


@dataclass(frozen=True)
class _Allocation:
    description: str
    whole: Tensor
    nbytes: int
    width: int

    def check(self) -> None:
        damaged = self.whole != poisoned(len(self.whole), self.whole.device)
        damaged[GUARD_BYTES : GUARD_BYTES + self.nbytes] = False
        if damaged.any():
            offsets = (damaged.nonzero()[:, 0] - GUARD_BYTES) // self.width
            raise Fault(
                f"the call wrote outside {self.description}, which has {self.nbytes // self.width:,} elements: "
                f"at offsets {int(offsets[0]):,} to {int(offsets[-1]):,}"
            )


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that sees every PyTorch operator outside compiled code."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets `torch.compile` work under this mode."""
        return True

    @staticmethod
    def is_custom(operator: Any) -> bool:
        """Whether `operator` was registered through `torch.library`, and isn't PyTorch's own."""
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
                result = operator.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)
            # C++ may leave a tensor in a list undefined, and PyTorch can't turn the None for it back into one.
            undefined = isinstance(result, list) and str(operator._schema.returns[0].type) == "List[Tensor]"
            return [first.new_empty(0) if each is None else each for each in result] if undefined else result
        result = operator(*args, **kwargs)
        return self._guarded(operator.__name__, result) if self._is_new(operator, result, args) else result

    @staticmethod
    def _is_new(operator: Any, result: Any, args: Any) -> bool:
        if type(result) is not Tensor or not isinstance(operator, torch._ops.OpOverload):
            return False
        if not has_storage(result) or result.is_meta or not result.numel() or not result.dim():
            return False
        # Some operators return views without saying so in their schema.
        storages = [arg.untyped_storage().data_ptr() for arg in args if type(arg) is Tensor and has_storage(arg)]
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
def watched(trial: Trial, blank: int | None = None) -> Iterator[None]:
    """Makes `trial`'s calls allocate guarded and poisoned memory. On a CPU, each load and store is checked too.

    `blank` is that of `memcheck.exact`.
    """

    @contextlib.contextmanager
    def observer(args: dict[str, Any]) -> Iterator[None]:
        inputs = calling.tensors(args)
        writable = calling.select(inputs, trial.spec.writable)
        exact = memcheck.exact(inputs, writable, blank) if trial.device.type == "cpu" else contextlib.nullcontext()
        with exact, GuardedAllocations() as mode:
            yield
        for allocation in mode.allocations:
            allocation.check()

    trial.observers.append(observer)
    try:
        yield
    finally:
        trial.observers.remove(observer)
