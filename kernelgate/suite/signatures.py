"""Fits someone else's function to a kernel's signature."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from kernelgate.spec import Function

Prepare = Callable[..., Callable[[], Any]]
"""Takes a kernel's arguments, translates them for another signature, and returns the call that remains to be made."""

_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def missing_parameters(kernel: Function, function: Function, names: Iterable[str]) -> tuple[str, ...]:
    """Returns those `names` of `kernel`'s parameters for which `function` has no counterpart."""
    theirs = _parameters(function)
    return () if theirs is None else tuple(name for name in names if name not in _counterparts(kernel, theirs))


def fitted(kernel: Function, function: Function, optional: Collection[str] = ()) -> Function:
    """Wraps `function` to take `kernel`'s arguments, and to decline a call that needs a parameter which it lacks.

    An argument that has our default isn't needed, nor is one that is `optional`. Where `function` requires an
    argument that the call leaves out, it gets our default.
    """
    ours, theirs = inspect.signature(kernel).parameters, _parameters(function)
    if theirs is None or any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in ours.values()):
        return function
    kinds = {parameter.kind for parameter in theirs.values()}
    counterparts = _counterparts(kernel, theirs)
    slots = [name for name, parameter in theirs.items() if parameter.kind in _BY_POSITION]
    defaults = {
        name: ours[name].default
        for name, counterpart in counterparts.items()
        if ours[name].default is not Parameter.empty and theirs[counterpart].default is Parameter.empty
    }

    def translate(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Sequence[Any], Mapping[str, Any]]:
        given = dict(zip(ours, args, strict=False)) | dict(kwargs)
        given |= {name: value for name, value in defaults.items() if name not in given}
        keywords, rest = {}, []
        for position, (name, value) in enumerate(given.items()):
            if name in counterparts:
                keywords[counterparts[name]] = value
            elif Parameter.VAR_POSITIONAL in kinds and position < len(args):
                rest.append(value)
            elif Parameter.VAR_KEYWORD in kinds:
                keywords[name] = value
            elif name not in optional and not (name in ours and _is_default(value, ours[name])):
                raise NotImplementedError(f"it has no parameter `{name}`")
        positional = []
        for slot in slots:
            if slot not in keywords:
                break
            positional.append(keywords.pop(slot))
        return [*positional, *rest], keywords

    def adapted(*args: Any, **kwargs: Any) -> Any:
        positional, keywords = translate(args, kwargs)
        try:
            return function(*positional, **keywords)
        except TypeError as error:
            # Through its **kwargs, an option may have reached another function that lacks it.
            for name in (keywords.keys() - theirs.keys()) & ours.keys():
                if f"unexpected keyword argument '{name}'" in str(error) and not _is_default(
                    keywords[name], ours[name]
                ):
                    raise NotImplementedError(f"it has no parameter `{name}`") from None
            raise

    vars(adapted)["kernelgate_translate"] = translate

    same = [(p.name, p.kind) for p in ours.values()] == [(p.name, p.kind) for p in theirs.values()]
    return function if same and not defaults else adapted


def translated(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Returns `args` and `kwargs` as they reach the function behind the `fitted` wrapper `function`."""
    return translate(args, kwargs) if (translate := getattr(function, "kernelgate_translate", None)) else (args, kwargs)


def misfit(kernel: Function, function: Function) -> str:
    """Says why `function` seems to have another signature than `kernel`'s, if it does."""
    ours, theirs = inspect.signature(kernel).parameters, _parameters(function) or {}
    counterparts = _counterparts(kernel, theirs)
    required = [
        name for name, p in theirs.items() if p.default is p.empty and p.kind in (*_BY_POSITION, p.KEYWORD_ONLY)
    ]
    if unfilled := [name for name in required if name not in counterparts.values()]:
        return f"it requires {', '.join(unfilled)}"
    for name, other in counterparts.items():
        if ours[name].default is Parameter.empty and other != name and other not in required:
            return f"it would get {name} as its option {other}"
    return ""


def has_parameter(function: Function, name: str) -> bool:
    """Whether `function`'s signature spells out the parameter `name`."""
    return name in (_parameters(function) or {})


def in_two_steps(prepare: Prepare, decides: bool = False) -> Function:
    """Returns a function that makes the call which `prepare` returns. The benchmarks time only that call.

    If `prepare` `decides`, the call never declines, so the search needn't make it to learn the function's limits.
    """

    def function(*args: Any, **kwargs: Any) -> Any:
        return prepare(*args, **kwargs)()

    vars(function).update(kernelgate_prepare=prepare, kernelgate_decide=prepare if decides else None)
    return function


def first_step(function: Function) -> Prepare | None:
    """Returns the `prepare` behind `function`, if it was made by `in_two_steps`."""
    return getattr(function, "kernelgate_prepare", None)


def deciding_step(function: Function) -> Prepare | None:
    """Returns the `first_step` of `function`, if that alone decides whether a call is declined."""
    return getattr(function, "kernelgate_decide", None)


def _parameters(function: Function) -> dict[str, Parameter] | None:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:
        return None


def _counterparts(kernel: Function, theirs: dict[str, Parameter]) -> dict[str, str]:
    """Returns their name for each of our parameters. Required ones go by position, and options first by name."""
    ours = inspect.signature(kernel).parameters
    named = [name for name, p in theirs.items() if p.kind in (*_BY_POSITION, Parameter.KEYWORD_ONLY)]
    slots = [name for name in named if theirs[name].kind in _BY_POSITION]
    options = {name for name, p in ours.items() if p.default is not p.empty or p.kind is Parameter.KEYWORD_ONLY}
    found: dict[str, str] = {}
    for position, (name, parameter) in enumerate(ours.items()):
        slot = slots[position] if position < len(slots) and parameter.kind in _BY_POSITION else None
        if slot is not None and slot not in options and not (name in options and name in named):
            found[name] = slot
        elif name in named and name not in found.values():
            found[name] = name
    return found


def _is_default(value: Any, parameter: Parameter) -> bool:
    plain = isinstance(value, bool | int | float | str | tuple)
    return value is parameter.default or (plain and value == parameter.default)
