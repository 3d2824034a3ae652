"""Calls a function that has a kernel's signature, and names what comes back."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kernelgate.errors import Fault
from kernelgate.spec import Arguments, Function, Spec

Results = dict[str, Tensor]
"""Outputs and gradients by name."""

signature = functools.cache(inspect.signature)


def tensors(args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those in a list or tuple have names such as `xs[0]`."""
    found = {}
    for name, value in args.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif type(value) in (list, tuple):
            found |= tensors(_items(name, value))
    return found


def with_tensors(args: Mapping[str, Any], new: Mapping[str, Any]) -> Arguments:
    """`args` with some of its `tensors` replaced."""

    def replaced(name: str, value: Any) -> Any:
        if name in new or type(value) not in (list, tuple):
            return new.get(name, value)
        return type(value)(replaced(*item) for item in _items(name, value).items())

    return {name: replaced(name, value) for name, value in args.items()}


def _items(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": value for index, value in enumerate(values)}


def floats(args: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors(args).items() if tensor.is_floating_point()}


def map_floats(args: Mapping[str, Any], change: Callable[[Tensor], Tensor]) -> Arguments:
    return with_tensors(args, {name: change(tensor) for name, tensor in floats(args).items()})


def split(spec: Spec, args: Arguments) -> tuple[list[Any], Arguments]:
    """Passes by position as far as possible, so that someone else's function may name its tensors as it likes."""
    positional, keywords = [], dict(args)
    for name, parameter in signature(spec.kernel).parameters.items():
        if name not in keywords or parameter.kind is parameter.KEYWORD_ONLY:
            break
        positional.append(keywords.pop(name))
    return positional, keywords


def call(spec: Spec, function: Function, args: Arguments) -> Results:
    positional, keywords = split(spec, args)
    return name_outputs(spec, args, function(*positional, **keywords))


def name_outputs(spec: Spec, args: Arguments, returned: Any) -> Results:
    names = [output.name for output in spec.outputs if output.only_if is None or args.get(output.only_if)]
    values = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(values) != len(names) or not all(isinstance(value, Tensor) for value in values):
        kinds = ", ".join(type(value).__name__ for value in values)
        raise Fault(f"the call returned ({kinds}), but the contract asks for the tensors ({', '.join(names)})")
    return dict(zip(names, values, strict=True))


def with_leaves(spec: Spec, args: Arguments) -> Arguments:
    """The same memory, with each differentiable input asking for a gradient."""
    return {
        **args,
        **{tensor.name: args[tensor.name].detach().requires_grad_() for tensor in spec.inputs if tensor.grad},
    }


def backward(
    spec: Spec, leaves: Arguments, outputs: Results, grads: Mapping[str, Tensor], retain: bool = False
) -> Results:
    """The inputs' gradients. Empty if no output in `grads` carries one."""
    connected = [name for name in grads if outputs[name].requires_grad]
    if not connected:
        return {}
    wanted = {tensor.grad: leaves[tensor.name] for tensor in spec.inputs if tensor.grad}
    found = torch.autograd.grad(
        [outputs[name] for name in connected],
        list(wanted.values()),
        [grads[name] for name in connected],
        retain_graph=retain,
        materialize_grads=True,
    )
    return dict(zip(wanted, found, strict=True))


def call_with_gradients(spec: Spec, function: Function, args: Arguments, grads: Mapping[str, Tensor]) -> Results:
    leaves = with_leaves(spec, args) if grads else args
    outputs = call(spec, function, leaves)
    return detached(outputs | backward(spec, leaves, outputs, grads))


def detached(results: Results) -> Results:
    return {name: tensor.detach() for name, tensor in results.items()}
