"""Reads the rule of one of transformers' mask functions, by calling it with symbols in place of indices.

A symbol knows only the few operations that make up a rule, and any other one raises. So a function is recognised by
all that it computes, and not by its name. This also works under `torch.compile`, which can't look into a closure.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode


class Rule(NamedTuple):
    """A query at position p sees the keys from p − left to p + right that are in its document. None is no bound."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None
    """[B,S]: for each token of a packed batch, the number of its sequence. A sequence's tokens are neighbours."""


def rule_of(mask_function: Callable[..., Any]) -> Rule | None:
    """Returns the rule that a function of (batch, head, query, key) follows, or None if it follows none.

    Args:
        mask_function: What transformers gives to an `AttentionMaskInterface`.
    """
    try:
        with _Lookups():
            result = mask_function(_Symbol("batch"), _Symbol("head"), _Symbol("query"), _Symbol("key"))
    except (TypeError, AttributeError):
        return None
    return Rule(*result.rule) if isinstance(result, _Condition) else None


class _Condition:
    """Stands for a boolean tensor that is true where the fields of a `Rule` allow."""

    device = None

    def __init__(self, left: int | None = None, right: int | None = None, documents: Tensor | None = None) -> None:
        self.rule = left, right, documents

    def to(self, device: None) -> "_Condition":
        return self

    def __and__(self, other: "_Condition") -> "_Condition":
        pairs = list(zip(self.rule, other.rule, strict=True))
        _require(all(mine is None or theirs is None for mine, theirs in pairs))
        fields: list[Any] = [theirs if mine is None else mine for mine, theirs in pairs]
        return _Condition(*fields)


class _Symbol:
    """Stands for an index, or for the expression that `name` spells, whose other operand is `value`."""

    def __init__(self, name: str, value: Any = None) -> None:
        self.name, self.value = name, value

    def new_ones(self, shape: tuple[()], dtype: Any) -> _Condition:
        return _Condition()

    def __sub__(self, other: Any) -> "_Symbol":
        _require(self.name == "query" and (type(other) is int or _is(other, "key")))
        return _Symbol("query - key") if _is(other, "key") else _Symbol("query - value", other)

    def __abs__(self) -> "_Symbol":
        _require(self.name == "query - key")
        return _Symbol("distance")

    def __le__(self, other: Any) -> _Condition:
        if self.name == "key" and _is(other, "query"):
            return _Condition(right=0)
        _require(self.name == "distance" and type(other) is int and other >= 0)
        return _Condition(other, other)

    def __gt__(self, other: Any) -> _Condition:
        _require(self.name == "key" and _is(other, "query - value") and other.value > 0)
        return _Condition(left=other.value - 1)

    def __ge__(self, other: Any) -> _Condition:
        _require(self.name == "query" and type(other) is int and other == 0)
        return _Condition()

    def __eq__(self, other: Any) -> _Condition:  # type: ignore[override]
        _require(self.name == "value[batch, query]" and _is(other, "value[batch, key]") and self.value is other.value)
        return _Condition(documents=self.value)


class _Lookups(TorchFunctionMode):
    """Lets symbols index a tensor, and refuses every other operation on tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Symbol:
        _require(function is Tensor.__getitem__ and isinstance(args[1], tuple))
        return _Symbol(f"value[{', '.join([index.name for index in args[1]])}]", args[0])


def _is(operand: Any, name: str) -> bool:
    return isinstance(operand, _Symbol) and operand.name == name


def _require(known: bool) -> None:
    if not known:
        raise TypeError("not part of a rule")
