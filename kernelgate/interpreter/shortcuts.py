"""Spares the interpreter work that changes no result. Above all, it lowers each operation once for the same types.

Triton's front end turns `x + y` into casts, broadcasts and an addition, which takes longer than their arithmetic. It is
also the compiler's front end, so it never looks at a value. The steps that it once asked of the builder are therefore
right for any operands of those types.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import triton.language as tl
from triton.runtime import interpreter as stock

from kernelgate.interpreter.patching import Handle, Original, replace

# With a tensor's operators, these do nothing but call the builder. `dot` also reads the environment.
_CACHED = {
    *("arange", "full", "program_id", "load", "store", "to", "cast", "broadcast_to", "expand_dims", "reshape"),
    *("where", "maximum", "minimum", "abs", "exp", "exp2", "log", "log2"),
}


class _Unusual(Exception):
    """An argument that no key describes, such as a block pointer."""


@dataclasses.dataclass(frozen=True)
class _Lowering:
    """Values are numbered: first the operands, and then the result of each step."""

    steps: list[tuple[str, tuple[Any, ...], list[tuple[int, int]]]]
    """The builder's method, its constant arguments, and which place among them takes which value."""
    result: int
    attributes: dict[str, Any]
    """Those of the resulting tensor, such as its type."""

    def run(self, values: list[Handle]) -> Any:
        for method, constants, places in self.steps:
            args = list(constants)
            for place, number in places:
                args[place] = values[number]
            values.append(getattr(stock.interpreter_builder, method)(*args))
        tensor = object.__new__(tl.tensor)
        tensor.__dict__ = {**self.attributes, "handle": values[self.result]}
        return tensor


class _Recorder:
    """Passes calls on to the builder, and notes those that use or make a value."""

    def __init__(self, operands: list[Handle]) -> None:
        self._values = list(operands)
        self._steps: list[tuple[str, tuple[Any, ...], list[tuple[int, int]]]] = []
        # From `x * x`, nobody can tell which operand went where.
        self._repeatable = len(set(map(id, operands))) == len(operands)

    def __getattr__(self, name: str) -> Any:
        if not callable(method := getattr(stock.interpreter_builder, name)):
            return method

        def noted(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            if not isinstance(result, tl.dtype):
                places = {place: self._number(arg) for place, arg in enumerate(args) if _holds_values(arg)}
                constants = tuple(None if place in places else arg for place, arg in enumerate(args))
                self._repeatable &= not kwargs
                self._steps.append((name, constants, list(places.items())))
                self._values.append(result)
            return result

        return noted

    def _number(self, handle: Any) -> int:
        """A store's result is None, like its tensor's handle. What has no number can't be made again."""
        numbers = [number for number, value in enumerate(self._values) if value is handle]
        self._repeatable &= bool(numbers)
        return max(numbers, default=0)

    def lowering(self, result: Any) -> _Lowering | None:
        if type(result) is not tl.tensor:
            return None
        number = self._number(result.handle)
        return _Lowering(self._steps, number, {**vars(result), "handle": None}) if self._repeatable else None


def _holds_values(argument: Any) -> bool:
    if isinstance(argument, list | tuple):
        return any(map(_holds_values, argument))
    return isinstance(argument, stock.TensorHandle)


def _key(argument: Any, operands: list[Handle]) -> object:
    """All that the front end can see of an argument. Its tensors' values are added to `operands`."""
    kind = type(argument)
    if kind is tl.tensor:
        if type(argument.handle) is not stock.TensorHandle:
            raise _Unusual
        operands.append(argument.handle)
        return str(argument.type.name)
    if kind is tl.constexpr:
        return kind, _key(argument.value, operands)
    if kind in (list, tuple, tl.tuple):
        return kind, *(_key(item, operands) for item in argument)
    if kind is slice:
        return kind, *(_key(item, operands) for item in (argument.start, argument.stop, argument.step))
    if kind is tl.dtype or kind in (int, float, bool, str, type(None)):
        # As numbers, 0.0 would equal −0.0, and NaN nothing.
        return kind, repr(argument)
    raise _Unusual


def install() -> None:
    # Overflow checks are computed and then dropped, unless Triton is debugging.
    stock.interpreter_builder.options = dataclasses.replace(stock.interpreter_builder.options, sanitize_overflow=False)
    lowerings: dict[Hashable, _Lowering | None] = {}
    numpy_types: dict[str, Any] = {}

    @replace(stock, "_get_np_dtype")
    def numpy_type(original: Original, dtype: Any) -> Any:
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = original(dtype)
        return numpy_types[dtype.name]

    def cached(builtin: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands: list[Handle] = []
        try:
            key = builtin, *kwargs, *[_key(argument, operands) for argument in (*args, *kwargs.values())]
        except _Unusual:
            return builtin(*args, **kwargs, _semantic=stock.interpreter_semantic)
        if lowering := lowerings.get(key):
            return lowering.run(operands)
        recorder = _Recorder(operands)
        result = builtin(*args, **kwargs, _semantic=stock.TritonSemantic(recorder))
        lowerings[key] = recorder.lowering(result)
        return result

    def patch(owner: Any, name: str, builtin: Callable[..., Any], builder: Any, scope: Any) -> None:
        is_cached = name in _CACHED or name.startswith("__")

        def call(*args: Any, _semantic: Any = None, **kwargs: Any) -> Any:
            """A builtin that calls another hands on its front end, and with it any recorder."""
            if is_cached and _semantic is None:
                return cached(builtin, args, kwargs)
            return builtin(*args, **kwargs, _semantic=_semantic or stock.interpreter_semantic)

        scope.set_attr(owner, name, call)

    stock._patch_attr = patch
