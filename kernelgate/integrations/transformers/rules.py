"""Reads the rule of one of transformers' mask functions, by calling it with symbols in place of indices.

A symbol knows only the few operations that make up a rule, and any other one raises. So a function is recognised by
all that it computes, and not by its name. This also works under `torch.compile`, which can't look into a closure.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.utils.import_utils import is_tracing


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
    if not isinstance(result, _Condition):
        return None
    rule = Rule(*result.rule)
    return rule if result.table is None or _count_up(result.table, rule.documents) else None


def _count_up(positions: Tensor, documents: Tensor | None) -> bool:
    """Whether positions rise by one within each document, so that they lie as far apart as their tokens do."""
    if documents is None or documents.shape != positions.shape:
        return False
    return is_tracing(positions) or bool(
        ((positions.diff() == 1) | (documents.diff() != 0)).all() & (positions >= 0).all()
    )


class _Condition:
    """Stands for a boolean tensor that is true where the fields of a `Rule` allow.

    With a `table` [B,S], its bounds are on the positions that this gives the tokens.
    """

    device = None

    def __init__(
        self,
        left: int | None = None,
        right: int | None = None,
        documents: Tensor | None = None,
        table: Tensor | None = None,
    ) -> None:
        self.rule, self.table = (left, right, documents), table

    def to(self, device: None) -> "_Condition":
        return self

    def __and__(self, other: "_Condition") -> "_Condition":
        pairs = list(zip(self.rule, other.rule, strict=True))
        _require(all(mine is None or theirs is None for mine, theirs in pairs))
        _require(self.table is None or other.table is None or self.table is other.table)
        fields: list[Any] = [theirs if mine is None else mine for mine, theirs in [*pairs, (self.table, other.table)]]
        return _Condition(*fields)


class _Symbol:
    """Stands for an index, or for the expression that `name` spells, whose other operand is `value`.

    With a `table` [B,S], the query and the key in it stand for their entries there.
    """

    def __init__(self, name: str, table: Tensor | None = None, value: int = 0) -> None:
        self.name, self.table, self.value = name, table, value

    def new_ones(self, shape: tuple[()], dtype: Any) -> _Condition:
        return _Condition()

    def __sub__(self, other: Any) -> "_Symbol":
        _require(self.name == "query" and (type(other) is int or self._meets(other, "key")))
        return _Symbol("query - value", self.table, other) if type(other) is int else _Symbol("query - key", self.table)

    def __abs__(self) -> "_Symbol":
        _require(self.name == "query - key")
        return _Symbol("distance", self.table)

    def __le__(self, other: Any) -> _Condition:
        if self.name == "key" and self._meets(other, "query"):
            return _Condition(right=0, table=self.table)
        _require(self.name == "distance" and type(other) is int and other >= 0)
        return _Condition(other, other, table=self.table)

    def __gt__(self, other: Any) -> _Condition:
        _require(self.name == "key" and self._meets(other, "query - value") and other.value > 0)
        return _Condition(left=other.value - 1, table=self.table)

    def __ge__(self, other: Any) -> _Condition:
        _require(self.name == "query" and type(other) is int and other == 0)
        return _Condition(table=self.table)

    def __eq__(self, other: Any) -> _Condition:  # type: ignore[override]
        _require(self.name == "query" and self._meets(other, "key") and self.table is not None)
        return _Condition(documents=self.table)

    def _meets(self, other: Any, name: str) -> bool:
        return isinstance(other, _Symbol) and other.name == name and other.table is self.table


class _Lookups(TorchFunctionMode):
    """Lets the batch and a token index a tensor, and refuses every other operation on tensors."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Symbol:
        _require(function is Tensor.__getitem__ and isinstance(args[1], tuple) and len(args[1]) == 2)
        batch, token = args[1]
        _require(batch.name == "batch" and token.name in ("query", "key"))
        _require(batch.table is None and token.table is None)
        return _Symbol(token.name, args[0])


def _require(known: bool) -> None:
    if not known:
        raise TypeError("not part of a rule")
