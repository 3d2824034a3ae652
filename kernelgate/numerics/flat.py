"""Sees a call with nested arguments and results as named tensors in, and a tuple of tensors out."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from kernelgate.errors import Fault
from kernelgate.numerics import calling, captured
from kernelgate.numerics.captured import Captured
from kernelgate.spec import Arguments, Function


class FlatCall:
    """One call of a kernel, or of anything else that takes its arguments.

    Args:
        kernel: its parameters name the inputs.
        args: the positional arguments.
        kwargs: the keyword arguments.
        outputs: names for the tensors that are returned, in order. By default, `out`, `out[0]` and so on.
    """

    def __init__(
        self, kernel: Function, args: Sequence[Any], kwargs: Mapping[str, Any], outputs: Sequence[str] | None
    ) -> None:
        try:
            parameters = list(
                inspect.signature(kernel.forward if isinstance(kernel, nn.Module) else kernel).parameters.values()
            )
        except ValueError:
            parameters = []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._positional = [names[at] if at < len(names) else f"arg{at}" for at in range(len(args))]
        self.args = {**dict(zip(self._positional, args, strict=True)), **kwargs}
        self.inputs = calling.tensors(self.args)
        if not self.inputs:
            raise ValueError("there is no tensor among the arguments")
        self._root, self._outputs = "result" if "out" in self.args else "out", outputs
        self.stands_for: dict[str, str] = {}
        """The input that each output is, where the reference returns the new values in place of writing them."""

    def nested(self, inputs: Mapping[str, Tensor]) -> Arguments:
        """Returns the arguments by name, with the tensors `inputs` in the places of the original ones."""
        return calling.with_tensors(self.args, inputs)

    def apply(self, function: Function, inputs: Mapping[str, Tensor]) -> Any:
        """Calls `function` with the tensors `inputs` in the places of the original ones."""
        named = self.nested(inputs)
        return function(*[named.pop(name) for name in self._positional], **named)

    def named(self, returned: Any) -> dict[str, Tensor]:
        """Returns the tensors in what a function `returned`, by name."""
        leaves = {name: leaf for name, leaf in calling.flattened({self._root: returned}).items() if leaf is not None}
        for name, leaf in leaves.items():
            if not isinstance(leaf, Tensor):
                raise TypeError(f"{name} is a {type(leaf).__name__}, but only tensors can be compared")
        if self._outputs is not None and len(self._outputs) == len(leaves):
            leaves = dict(zip(self._outputs, leaves.values(), strict=True))
        return {self.stands_for.get(name, name): leaf for name, leaf in leaves.items()}

    def flat(self, function: Function, names: Sequence[str], state: Mapping[str, Captured]) -> Function:
        """Wraps `function` to take the tensors by keyword, and to return a tuple.

        That holds the outputs `names`, then the new values of its own tensors `state`, which get the old back.
        """

        def flattened(**inputs: Tensor) -> tuple[Tensor, ...]:
            found = self.named(self.apply(function, inputs)) or {
                name: inputs[name] for name in self.stands_for.values()
            }
            if found.keys() != set(names):
                raise Fault(f"it returned ({', '.join(found)}), but the reference returns ({', '.join(names)})")
            return tuple(found[name] for name in names)

        def with_state(**inputs: Tensor) -> tuple[Tensor, ...]:
            with captured.restoring(state) as new:
                outputs = flattened(**inputs)
            return (*outputs, *new.values())

        return with_state if state else flattened
