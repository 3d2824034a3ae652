"""Runs any PyTorch code in float64, while its tensors seem to keep their dtypes.

Each result has a shadow: float64 memory with the same layout, from which later operators read. So `.float()`,
`x.dtype`, modules, closures and autograd all work as usual, and nothing is widened that isn't read. A tensor that the
code didn't make is never written to: only its shadow is.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kernelgate.expected import is_float8, is_inexact, real_dtype, widest
from kernelgate.numerics import operators
from kernelgate.numerics.operators import Kind
from kernelgate.numerics.views import has_storage

_MAXIMA = [getattr(owner, name) for owner in (torch, Tensor) for name in ("amax", "max", "maximum")]


@dataclass
class _Memory:
    """What is known of one storage, whose elements are of `dtype`."""

    dtype: torch.dtype
    own: bool
    shadow: UntypedStorage | None = None


@dataclass
class Step:
    """One call of an operator. `operands` are the floating-point tensors that it reads, and `dtype` its result's."""

    operator: Any
    kind: Kind
    args: Any
    operands: list[Tensor]
    written: list[Tensor]
    dtype: torch.dtype | None

    @functools.cached_property
    def terms(self) -> int:
        """How many terms it adds up for one element, or 0 if it is no sum."""
        sums = self.operands and self.kind in (Kind.SUM, Kind.PRODUCT)
        return operators.terms_of(self.operator, self.kind, self.operands, self.args) if sums else 0

    @property
    def makes_integers(self) -> bool:
        """Whether it casts real numbers to integers, which may serve as indices."""
        return self.kind is Kind.CAST and bool(self.operands) and self.dtype in (torch.int32, torch.int64)


@dataclass
class Trace:
    """What a run without noise leaves for those with noise, in the order in which it came."""

    integer_ranges: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The least and the greatest result of each step that `makes_integers`."""
    into_maxima: list[Tensor] = field(default_factory=list)
    """The gradient of each maximum."""


class InFloat64(TorchDispatchMode):
    """The mode that keeps the shadows. Use it once, through `running`.

    Args:
        working: the dtypes that the code is given. A cast to one of them is no part of the formula, and keeps every
            digit. A cast to another 16-bit dtype really rounds, as one to FP8 always does.
    """

    supports_higher_order_operators = True
    rounds = False

    def __init__(self, working: Collection[torch.dtype] = (torch.bfloat16, torch.float16)) -> None:
        super().__init__()
        self._working = working
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, _Memory] = weakref.WeakKeyDictionary()
        self.overwritten: list[Tensor] = []
        """The tensors from outside that the code may have written to."""
        self.longest_sum, self.longest_product = 1, 0
        self.trace = Trace()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Returns the context in which code runs in float64."""
        with _Functions(self), self:
            yield

    def held(self, tensor: Tensor) -> Tensor:
        """Returns the true values of `tensor`: a view of its shadow, or else itself."""
        memory = self._memory(tensor)
        if memory is None or memory.shadow is None or memory.dtype != real_dtype(tensor.dtype):
            return tensor
        view = torch.empty(0, dtype=widest(tensor.dtype), device=tensor.device)
        view.set_(memory.shadow, tensor.storage_offset(), tensor.shape, tensor.stride())
        view = view.conj() if tensor.is_conj() else view
        return view._neg_view() if tensor.is_neg() else view

    def wide(self, tensor: Tensor) -> Tensor:
        """Returns the true values of `tensor`, in float64 or complex128 unless they are integers."""
        return self.held(tensor).to(widest(tensor.dtype))

    def writable(self, tensor: Tensor) -> Tensor:
        """Returns the view of `tensor`'s shadow through which it is written."""
        if not has_storage(tensor):
            return tensor
        dtype, storage = real_dtype(tensor.dtype), tensor.untyped_storage()
        memory = self._memories.setdefault(storage, _Memory(dtype, own=False))
        if memory.own and (dtype == widest(dtype) or dtype != memory.dtype):
            memory.dtype, memory.shadow = dtype, None
        elif memory.shadow is None or dtype != memory.dtype:
            whole = torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)
            memory.dtype, memory.shadow = dtype, whole.to(widest(dtype), copy=True).untyped_storage()
            self.overwritten += [] if memory.own else [tensor]
        return self.held(tensor)

    def reading(self, step: Step) -> Callable[[Tensor], Tensor] | None:
        """Returns the function through which `step` reads its operands, if it isn't to read their true values."""
        return None

    def leaving(self, tensor: Tensor) -> None:
        """Is told of each `tensor` whose values go to NumPy or to a list."""

    def into_maximum(self, grad: Tensor) -> Tensor:
        """Returns the gradient that a maximum passes on, when `grad` reaches it."""
        with _disable_current_modes():
            self.trace.into_maxima.append(self.wide(grad.detach()).clone())
        return grad

    def really_rounds(self, step: Step) -> bool:
        """Whether `step` is a cast that is part of the formula."""
        if step.kind is not Kind.CAST or not step.dtype or not step.dtype.is_floating_point or step.written:
            return False
        narrows = step.dtype.itemsize <= 2 and any(x.dtype != step.dtype for x in step.operands)
        return narrows and (is_float8(step.dtype) or step.dtype not in self._working)

    def finished(self, step: Step, results: list[Tensor]) -> None:
        """Is told of the new or changed tensors, `results`, of each `step`."""
        self.longest_sum = max(self.longest_sum, step.terms)
        if step.kind is Kind.PRODUCT:
            self.longest_product = max(self.longest_product, step.terms)
        if step.makes_integers and results[0].numel():
            self.trace.integer_ranges.append(self.held(results[0]).aminmax())

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (result := self._in_steps(operator, args, kwargs)) is not NotImplemented:
            return result
        kind = operators.kind_of(operator, args, kwargs)
        if kind is Kind.VIEW:
            return self._viewed(operator, args, kwargs)
        written = _tensors(
            [args[at] if at < len(args) else kwargs.get(name) for at, name in operators.written_by(operator)]
        )
        operands = [x for x in _tensors([*args, *kwargs.values()]) if is_inexact(x.dtype)]
        step = Step(
            operator, kind, args, operands, written, _result_dtype(operator, kind, operands, written, args, kwargs)
        )
        read = self.reading(step)
        natively, widely = self._natively, functools.partial(self._widely, read=read or self.wide)
        first, second = (natively, widely) if not read and self._is_exact_as_it_is(step, kwargs) else (widely, natively)
        try:
            result = first(step, kwargs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            # Some operators lack float64, and many lack FP8 or refuse mixed dtypes.
            result = second(step, kwargs)
        self.finished(step, [*written, *_tensors([result])])
        return result

    def _in_steps(self, operator: Any, args: Any, kwargs: Any) -> Any:
        steps = operators.steps_of(operator, self.rounds)
        if steps is None:
            return NotImplemented
        with self:
            return steps(*args, **kwargs)

    def _viewed(self, operator: Any, args: Any, kwargs: Any) -> Any:
        result = operator(*args, **kwargs)
        name = operators.name_of(operator)
        if name == "resize" and (memory := self._memory(result)) and memory.shadow is not None:
            memory.shadow.resize_(
                result.untyped_storage().nbytes() // memory.dtype.itemsize * widest(memory.dtype).itemsize
            )
        elif any(word in name for word in ("empty", "zeros", "ones", "lift_fresh")):
            self.adopt(result)
        return result

    def _memory(self, tensor: Tensor) -> _Memory | None:
        return self._memories.get(tensor.untyped_storage()) if has_storage(tensor) else None

    def _is_exact_as_it_is(self, step: Step, kwargs: Any) -> bool:
        """Whether the step only moves values that have no shadow, to a dtype that holds them."""
        if step.kind not in (Kind.COPY, Kind.CAST):
            return step.kind is Kind.NATIVE
        dtype, tensors = step.dtype, _tensors([*step.args, *kwargs.values()])
        memories = [self._memory(tensor) for tensor in tensors]
        return (
            not any(memory and memory.shadow is not None for memory in memories)
            and all((memory := self._memory(tensor)) and memory.own for tensor in step.written)
            and not any(isinstance(each, float) and each not in (0, 1) for each in step.args)
            and (
                dtype is None
                or all(
                    x.dtype == dtype or x.itemsize < dtype.itemsize
                    for x in tensors
                    if x.dtype.is_floating_point or step.kind is Kind.CAST
                )
            )
        )

    def _natively(self, step: Step, kwargs: Any) -> Any:
        """Runs a step in its operands' own dtypes."""
        copies = {id(x): x.clone() for x in step.written if not self._is_plain(x)}
        given = functools.partial(_mapped, change=lambda x: copies.get(id(x), x))
        result = step.operator(*given(step.args), **dict(zip(kwargs, given(list(kwargs.values())), strict=True)))
        for tensor in step.written:
            if id(tensor) in copies:
                self._refresh(tensor, self.writable(tensor).copy_(copies[id(tensor)]))
        originals = {id(copies.get(id(x), x)): x for x in step.written}
        return _mapped(result, lambda x: originals[id(x)] if id(x) in originals else self.adopt(x))

    def _is_plain(self, tensor: Tensor) -> bool:
        memory = self._memory(tensor)
        return bool(memory and memory.own and memory.shadow is None)

    def _widely(self, step: Step, kwargs: Any, read: Callable[[Tensor], Tensor]) -> Any:
        """Runs a step in float64, and gives its results their dtypes and shadows."""
        targets = {id(tensor): self.writable(tensor) for tensor in step.written}

        def widened(value: Any) -> Any:
            if isinstance(value, torch.dtype):
                return widest(value)
            return _mapped(
                value, lambda x: targets[id(x)] if id(x) in targets else (read if is_inexact(x.dtype) else self.held)(x)
            )

        args, options = [widened(each) for each in step.args], {name: widened(each) for name, each in kwargs.items()}
        if step.kind in (Kind.EXACT, Kind.FUNCTION) and self.rounds:
            for tensor in step.written:
                if is_inexact(tensor.dtype) and "out" not in kwargs:
                    targets[id(tensor)].copy_(read(tensor))
        if _is_half_to_float(step.operator, step.args):
            args[2] = False
        result = step.operator(*args, **options)
        del args, options
        if step.dtype and self.really_rounds(step):
            result = _rounded(result, step.dtype)
        for tensor in step.written:
            self._refresh(tensor, targets[id(tensor)])
        originals = {id(targets[id(tensor)]): tensor for tensor in step.written}
        return _mapped(result, lambda x: originals[id(x)] if id(x) in originals else self._shadowed(x, step.dtype))

    def _refresh(self, tensor: Tensor, values: Tensor) -> None:
        """Brings `tensor` up to date with the `values` that were written to its shadow."""
        if values is tensor:
            return
        if is_float8(tensor.dtype):
            values.copy_(_rounded(values, tensor.dtype))
        if values.shape != tensor.shape:
            # An `out=` has grown, and so has its shadow.
            tensor.resize_(values.shape).as_strided_(values.shape, values.stride())
        if (memory := self._memory(tensor)) and memory.own:
            tensor.copy_(values)

    def _shadowed(self, values: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Returns the tensor of `dtype` that stands for the new `values`."""
        if not is_inexact(values.dtype):
            return self.adopt(values)
        dtype = real_dtype(dtype or values.dtype)
        if values.is_complex():
            dtype = torch.promote_types(dtype, torch.float32).to_complex()
        if dtype == widest(dtype):
            return self.adopt(values)
        if not has_storage(values):
            raise TypeError(f"a tensor of layout {values.layout} has no shadow")
        values = values.resolve_conj().to(widest(dtype))
        tensor = values.to(dtype)
        if values.stride() != tensor.stride() or values.storage_offset():
            values = torch.empty_like(tensor, dtype=values.dtype).copy_(values)
        self._memories[tensor.untyped_storage()] = _Memory(real_dtype(dtype), True, values.untyped_storage())
        return tensor

    def adopt(self, tensor: Tensor) -> Tensor:
        """Returns `tensor`, which from now on counts as made by the code, and may be written to."""
        if has_storage(tensor):
            self._memories.setdefault(tensor.untyped_storage(), _Memory(real_dtype(tensor.dtype), own=True))
        return tensor


class _Functions(TorchFunctionMode):
    """Covers what no operator shows: values that pass to or from Python, and the gradients of maxima."""

    def __init__(self, mode: InFloat64) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            with _disable_current_modes():
                self._mode.leaving(args[0])
                values = (self._mode.held if function is Tensor.tolist else self._mode.writable)(args[0])
                return function(values, *args[1:], **kwargs)
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and not isinstance(args[-1], Tensor):
            dtype = kwargs.get("dtype") or (args[0].dtype if function is Tensor.new_tensor else torch.int64)
            if dtype.is_floating_point:
                return function(*args, **{**kwargs, "dtype": torch.float64}).to(dtype)
        result = function(*args, **kwargs)
        if function in _MAXIMA and (value := _tensors([result])[0]).requires_grad and has_storage(value):
            value.register_hook(lambda grad: grad if grad is None else self._mode.into_maximum(grad))
        return result


def _result_dtype(
    operator: Any, kind: Kind, operands: list[Tensor], written: list[Tensor], args: Any, kwargs: Any
) -> torch.dtype | None:
    """Returns the dtype in which PyTorch would give a floating-point result, or None if no argument decides that."""
    if written:
        return written[0].dtype if "batch_norm" not in operator.__name__ else operands[0].dtype
    if named := [each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)]:
        return named[-1]
    if _is_half_to_float(operator, args):
        return torch.float32
    if not operands:
        return None
    if kind in (Kind.SUM, Kind.PRODUCT):
        operands = [x for x in operands if x.dtype == torch.float64][:1] or operands[:1]
    dtypes = [x.dtype for x in operands if x.dim()] or [x.dtype for x in operands]
    if kind in (Kind.COPY, Kind.CAST) and len(set(dtypes)) == 1:
        return dtypes[0]
    return functools.reduce(torch.promote_types, [x for x in dtypes if not is_float8(x)] or [torch.float32])


def _is_half_to_float(operator: Any, args: Any) -> bool:
    return operators.name_of(operator) in ("_softmax", "_log_softmax") and args[2]


def _rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `values` rounded to `dtype`, in float64. What overflows is left for the comparison."""
    rounded = values.to(dtype).double()
    return rounded.where(rounded.isfinite(), values)


def _tensors(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        found += [value] if isinstance(value, Tensor) else _tensors(value) if isinstance(value, list | tuple) else []
    return found


def _mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, list | tuple) and _tensors(value):
        return type(value)([_mapped(each, change) for each in value])
    return change(value) if isinstance(value, Tensor) else value
