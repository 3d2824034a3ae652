"""Finds the tensors that a module or a closure holds itself, and pairs a kernel's with its reference's."""

import contextlib
import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from kernelgate.expected import Rounding, coarsest, widest

# How many functions deep the search goes.
_DEPTH = 3


@dataclass(frozen=True, eq=False)
class Captured:
    """A tensor that a function reaches without being given it.

    Args:
        name: as the function's code would spell it, such as `norm.weight`.
        path: the part of the name from its outermost module on.
        tensor: the tensor.
        holder: the dict in which a module keeps it, and may replace it.
    """

    name: str
    path: str
    tensor: Tensor
    holder: dict[str, Any] | None = None

    @property
    def key(self) -> str:
        """Its name within the innermost module."""
        return self.name.rpartition(".")[2]

    @property
    def now(self) -> Tensor:
        """The tensor that stands in its place now."""
        return self.tensor if self.holder is None else self.holder[self.key]

    def put_back(self) -> None:
        """Makes it stand in its place again."""
        if self.holder is not None:
            self.holder[self.key] = self.tensor


@dataclass(frozen=True, eq=False)
class Parameter:
    """A weight as the kernel holds it and as the reference does. `grad` names its gradient, if that is judged."""

    kernel: Tensor
    reference: Tensor
    grad: str | None = None


def reachable(function: Any, args: Mapping[str, Any]) -> list[Captured]:
    """Returns the tensors in `function`, in what it refers to, and in the modules among its `args`."""
    found: dict[int, Captured] = {}
    seen: set[int] = set()

    def visit(name: str, value: Any, depth: int) -> None:
        if id(value) in seen:
            return
        if isinstance(value, Tensor):
            found.setdefault(id(value), Captured(name, name, value))
        elif isinstance(value, nn.Module):
            for prefix, module in value.named_modules():
                for holder in (module._parameters, module._buffers):
                    for key, tensor in holder.items():
                        path = f"{prefix}.{key}".lstrip(".").replace("_orig_mod.", "")
                        if tensor is not None:
                            found.setdefault(id(tensor), Captured(f"{name}.{path}".lstrip("."), path, tensor, holder))
        elif depth:
            seen.add(id(value))
            for inner, each in _referents(name, value).items():
                visit(inner, each, depth - 1)

    visit("", function, _DEPTH)
    for name, value in args.items():
        if isinstance(value, nn.Module):
            visit(name, value, 0)
    return list(found.values())


def _referents(name: str, value: Any) -> Mapping[str, Any]:
    if inspect.ismethod(value):
        return {name: value.__self__}
    if isinstance(value, functools.partial):
        return {name: value.func, **{f"arg{at}": each for at, each in enumerate(value.args)}, **value.keywords}
    if isinstance(value, list | tuple):
        return {f"{name}.{at}": each for at, each in enumerate(value) if isinstance(each, Tensor | nn.Module)}
    if not inspect.isfunction(value):
        return {}
    code = value.__code__
    found = {word: value.__globals__[word] for word in code.co_names if word in value.__globals__}
    for word, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            found[word] = cell.cell_contents
    return found | dict(
        zip(reversed(code.co_varnames[: code.co_argcount]), reversed(value.__defaults__ or ()), strict=False)
    )


def trained_by(outputs: Iterable[Tensor], inputs: Iterable[Tensor], known: Sequence[Captured]) -> list[Captured]:
    """Returns the leaves beside `inputs` that get a gradient from `outputs`. The `known` ones keep their names."""
    edge = torch.autograd.graph.get_gradient_edge
    seen = {edge(tensor).node for tensor in inputs if tensor.requires_grad}
    nodes: list[Any] = [edge(tensor).node for tensor in outputs if tensor.requires_grad]
    leaves = {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [each for each, _ in node.next_functions]
            if node.name().endswith("AccumulateGrad"):
                leaves[id(node.variable)] = node.variable
    named = [each for each in known if leaves.pop(id(each.tensor), None) is not None]
    return named + [Captured(f"weight{at}", "", leaf) for at, leaf in enumerate(leaves.values())]


def paired(ours: Sequence[Captured], theirs: Sequence[Captured]) -> dict[Captured, Captured]:
    """Returns the counterpart among `ours` of each of `theirs` that has one: itself, or a copy in any dtype."""
    pairs: dict[Captured, Captured] = {}
    left = list(ours)
    # Many weights start out equal, so names decide first.
    for key in (lambda x: id(x.tensor), lambda x: x.name, lambda x: x.path, lambda x: x.key, lambda x: None):
        for other in theirs:
            alike = (each for each in left if key(each) == key(other) and _is_copy(each.tensor, other.tensor))
            if other not in pairs and (match := next(alike, None)):
                pairs[other] = match
                left.remove(match)
    return pairs


def _is_copy(first: Tensor, second: Tensor) -> bool:
    if first is second or first.shape != second.shape:
        return first is second
    rounding = Rounding(coarsest([first.dtype, second.dtype]))
    first, second = (x.detach().to(first.device, widest(x.dtype)) for x in (first, second))
    return first.dtype == second.dtype and first.allclose(
        second, 2 * rounding.unit, rounding.unit * rounding.floor, True
    )


@contextlib.contextmanager
def restoring(state: Mapping[str, Captured]) -> Iterator[dict[str, Tensor]]:
    """Yields a dict that gets the new values of `state` on exit, when the old ones are put back."""
    old = {name: each.tensor.detach().clone() for name, each in state.items()}
    new: dict[str, Tensor] = {}
    try:
        yield new
        new |= {name: each.now.detach().clone() for name, each in state.items()}
    finally:
        for name, each in state.items():
            each.tensor.data.copy_(old[name])
            each.put_back()
