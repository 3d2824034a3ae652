"""Calls a function that has a kernel's signature, and names what comes back."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from kernelgate.errors import Fault, Unsupported
from kernelgate.numerics import compare
from kernelgate.spec import Arguments, Function, Output, Spec, declared_name

Value = TypeVar("Value")
Results = dict[str, Tensor]
"""Outputs and gradients by name."""

signature = functools.cache(inspect.signature)


class Incomplete(Results):
    """Results without some that the implementation may leave out. A test that needs one of those is unsupported."""

    def __init__(self, present: Mapping[str, Tensor], absent: Mapping[str, str]) -> None:
        super().__init__(present)
        self.absent = absent
        """The reason for each."""

    def __missing__(self, name: str) -> Tensor:
        raise Unsupported(reason) if (reason := self.absent.get(declared_name(name))) else KeyError(name)


def lacking(present: Results, absent: Mapping[str, str]) -> Results:
    return Incomplete(present, absent) if absent else present


def absent_from(results: Mapping[str, Tensor]) -> Mapping[str, str]:
    return results.absent if isinstance(results, Incomplete) else {}


def tensors(args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those in a list or tuple have names such as `xs[0]`."""
    found = {}
    for name, value in args.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif type(value) in (list, tuple):
            found |= tensors(items(name, value))
    return found


def with_tensors(args: Mapping[str, Any], new: Mapping[str, Any]) -> Arguments:
    """`args` with some of its `tensors` replaced."""
    return {name: _replaced(name, value, new) for name, value in args.items()}


def _replaced(name: str, value: Any, new: Mapping[str, Any]) -> Any:
    if name in new or type(value) not in (list, tuple):
        return new.get(name, value)
    return type(value)(with_tensors(items(name, value), new).values())


def items(name: str, values: Sequence[Any]) -> dict[str, Any]:
    return {f"{name}[{index}]": value for index, value in enumerate(values)}


def among(named: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """Those that have one of `names`, or belong to a list that has."""
    return {name: value for name, value in named.items() if name in names or declared_name(name) in names}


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


class _Writable(torch.autograd.Function):
    """The same memory as a leaf, which autograd itself lets nobody change."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def call(spec: Spec, function: Function, args: Arguments, cannot_ask: Collection[str] = ()) -> Results:
    """The outputs, and the new values of updated inputs. `cannot_ask` is as for `name_outputs`."""
    if changed := spec.in_place:
        trained = {name: tensor for name, tensor in among(tensors(args), changed).items() if tensor.requires_grad}
        args = with_tensors(args, {name: _Writable.apply(tensor) for name, tensor in trained.items()})
    positional, keywords = split(spec, args)
    outputs = name_outputs(spec, args, function(*positional, **keywords), cannot_ask)
    if changed:
        outputs |= {name: x.detach() for name, x in among(tensors(args), spec.updated).items() if name not in outputs}
    return outputs


def call_reference(spec: Spec, reference: Function, args: Arguments) -> Results:
    """Leaves `args` alone. A reference changes its own copies, or returns their new values after the outputs."""
    if not spec.in_place:
        return call(spec, reference, args)
    copies = with_copies(spec, args)
    positional, keywords = split(spec, copies)
    returned = reference(*positional, **keywords)
    outputs = asked_outputs(spec, args)
    others = [name for name in spec.updated if args.get(name) is not None and name not in (o.name for o in outputs)]
    as_list = len(outputs) + len(others) == 1 and any(isinstance(args.get(name), list | tuple) for name in others)
    values = [returned] if as_list and returned is not None else _values(returned, outputs, alone=not others)
    if others and len(values) == len(outputs) + len(others):
        return tensors(dict(zip([*(output.name for output in outputs), *others], values, strict=True)))
    results, new = name_outputs(spec, args, returned), detached(among(tensors(copies), others))
    for name, tensor in among(new, [each.name for each in spec.inputs if each.write_only]).items():
        if tensor.numel() and is_untouched(tensor, tensors(args)[name]):
            # The formula for `out=` needn't write to it, if only one output can be meant.
            alike = [output for output in results.values() if output.shape == tensor.shape]
            if len(alike) != 1:
                raise ValueError(f"the reference doesn't write {name}. If an output is {name}, give it that name")
            new[name] = alike[0].detach()
    return results | new


def is_untouched(copy: Tensor, original: Tensor) -> bool:
    """`copy` was a fresh clone."""
    return (copy.is_inference() or not copy._version) and bool(
        compare.same_bits(copy.detach(), original.detach()).all()
    )


def with_copies(spec: Spec, args: Arguments) -> Arguments:
    """Of the inputs that the forward pass may change."""
    return with_tensors(args, {name: tensor.clone() for name, tensor in among(tensors(args), spec.in_place).items()})


def asked_outputs(spec: Spec, args: Arguments) -> list[Output]:
    return [output for output in spec.outputs if output.only_if is None or args.get(output.only_if)]


def name_outputs(spec: Spec, args: Arguments, returned: Any, cannot_ask: Collection[str] = ()) -> Results:
    """The function has no parameters `cannot_ask`, so the outputs that those ask for come always or never."""
    asked = asked_outputs(spec, args)
    values = _values(returned, asked)
    never = [output for output in asked if output.only_if not in cannot_ask]
    always = [output for output in spec.outputs if output in asked or output.only_if in cannot_ask]
    for outputs in (asked, never, always, spec.outputs):
        if len(outputs) != len(values):
            continue
        pairs = list(zip(outputs, values, strict=True))
        if all(_fits(output, value, output in asked, output.only_if in cannot_ask) for output, value in pairs):
            return tensors({output.name: value for output, value in pairs if output in asked})
    kinds, names = ", ".join(type(value).__name__ for value in values), ", ".join(output.name for output in asked)
    raise Fault(f"the call returned ({kinds}), but the contract asks for the tensors ({names})")


def _values(returned: Any, outputs: Sequence[Output], alone: bool = True) -> list[Any]:
    if returned is None and not outputs:
        return []
    if not isinstance(returned, tuple | list):
        return [returned]
    is_the_list = alone and len(outputs) == 1 and outputs[0].is_list and all(isinstance(x, Tensor) for x in returned)
    return [list(returned)] if is_the_list else list(returned)


def _fits(output: Output, value: Any, asked: bool, cannot_ask: bool) -> bool:
    if value is None:
        return cannot_ask or not asked
    if output.is_list:
        return (asked or cannot_ask) and type(value) in (list, tuple) and all(isinstance(x, Tensor) for x in value)
    return (asked or cannot_ask) and isinstance(value, Tensor)


def differentiable_inputs(spec: Spec, args: Arguments) -> dict[str, Tensor]:
    return among(tensors(args), [tensor.name for tensor in spec.inputs if tensor.grad])


def gradient_name(spec: Spec, name: str) -> str:
    """`dxs[0]` for `xs[0]`."""
    declared = spec.input(name)
    assert declared is not None
    return f"{declared.grad}{name.removeprefix(declared.name)}"


def with_leaves(spec: Spec, args: Arguments, trainable: Collection[str] | None = None) -> Arguments:
    """The same memory, with each differentiable input asking for a gradient, or only those that are `trainable`."""
    inputs = differentiable_inputs(spec, args)
    trained = inputs if trainable is None else among(inputs, trainable)
    return with_tensors(args, {name: x.detach().requires_grad_(name in trained) for name, x in inputs.items()})


def wanted_gradients(spec: Spec, leaves: Arguments) -> dict[str, Tensor]:
    """The inputs that ask for a gradient, by its name."""
    return {gradient_name(spec, name): x for name, x in differentiable_inputs(spec, leaves).items() if x.requires_grad}


def backward(
    spec: Spec, leaves: Arguments, outputs: Results, grads: Mapping[str, Tensor], retain: bool = False
) -> Results:
    """The gradients of the inputs that ask for one. Empty if no output in `grads` carries one."""
    connected = [name for name in grads if outputs[name].requires_grad]
    wanted = wanted_gradients(spec, leaves)
    if not connected or not wanted:
        return {}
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
    outputs = call_reference(spec, function, leaves)
    return detached(outputs | backward(spec, leaves, outputs, grads))


def detached(results: Results) -> Results:
    return lacking({name: tensor.detach() for name, tensor in results.items()}, absent_from(results))
