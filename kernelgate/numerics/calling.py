"""Calls a function that has a kernel's signature, and names what comes back."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from kernelgate.errors import Fault, Unsupported
from kernelgate.expected import is_inexact
from kernelgate.numerics import compare
from kernelgate.spec import Arguments, Function, Output, Spec, declared_name

Value = TypeVar("Value")
Results = dict[str, Tensor]
"""Outputs and gradients by name."""

signature = functools.cache(inspect.signature)


class _Incomplete(Results):
    def __init__(self, present: Mapping[str, Tensor], missing: Mapping[str, str]) -> None:
        super().__init__(present)
        self.missing = missing

    def __missing__(self, name: str) -> Tensor:
        raise Unsupported(reason) if (reason := self.missing.get(declared_name(name))) else KeyError(name)


def with_missing(present: Results, missing: Mapping[str, str]) -> Results:
    """Returns the results `present`, in which looking up a name in `missing` raises Unsupported with its reason."""
    return _Incomplete(present, missing) if missing else present


def missing_from(results: Mapping[str, Tensor]) -> Mapping[str, str]:
    """Returns the names that the implementation left out of `results`, each with the reason."""
    return results.missing if isinstance(results, _Incomplete) else {}


def flattened(args: Mapping[str, Any]) -> dict[str, Any]:
    """Returns all that `args` holds, with what is in a list, tuple or dict named as in `xs[0]` or `state['k']`."""
    found = {}
    for name, value in args.items():
        if pytree.tree_is_leaf(value):
            found[name] = value
        else:
            found |= {f"{name}{pytree.keystr(path)}": leaf for path, leaf in pytree.tree_leaves_with_path(value)}
    return found


def tensors(args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the tensors in `args`, under their `flattened` names."""
    return {name: value for name, value in flattened(args).items() if isinstance(value, Tensor)}


def floats(args: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the floating-point `tensors` in `args`."""
    return {name: tensor for name, tensor in tensors(args).items() if tensor.is_floating_point()}


def with_tensors(args: Mapping[str, Any], new: Mapping[str, Any]) -> Arguments:
    """Returns `args` with the values in `new` in place of those that have the same `flattened` names."""

    def replaced(name: str, value: Any) -> Any:
        if name in new or pytree.tree_is_leaf(value):
            return new.get(name, value)
        return pytree.tree_map_with_path(lambda path, leaf: new.get(f"{name}{pytree.keystr(path)}", leaf), value)

    return {name: replaced(name, value) for name, value in args.items()}


def map_floats(args: Mapping[str, Any], change: Callable[[Tensor], Tensor]) -> Arguments:
    """Returns `args` with `change` applied to each floating-point tensor."""
    return with_tensors(args, {name: change(tensor) for name, tensor in floats(args).items()})


def without_nan(args: Mapping[str, Any]) -> Arguments:
    """Returns `args` with 1 for each NaN. A spec may put NaN in unused slots, which a broadcast brings into use."""
    spoilt = {name: tensor for name, tensor in floats(args).items() if tensor.isnan().any()}
    return with_tensors(args, {name: x.double().masked_fill(x.isnan(), 1).to(x.dtype) for name, x in spoilt.items()})


def cloned(args: Mapping[str, Any], names: Collection[str] | None = None) -> Arguments:
    """Returns `args` with a copy of each tensor, or only of those that have one of `names`."""
    chosen = tensors(args) if names is None else select(tensors(args), names)
    return with_tensors(args, {name: tensor.clone() for name, tensor in chosen.items()})


def select(named: Mapping[str, Value], names: Collection[str]) -> dict[str, Value]:
    """Returns the entries of `named` that have one of `names`, or that belong to a list which has."""
    return {name: value for name, value in named.items() if name in names or declared_name(name) in names}


def split(spec: Spec, args: Arguments) -> tuple[list[Any], Arguments]:
    """Splits `args` into positional and keyword arguments of `spec`'s kernel.

    As many as possible go by position, so that someone else's function may name its tensors as it likes.
    """
    positional, keywords = [], dict(args)
    for name, parameter in signature(spec.kernel).parameters.items():
        if name not in keywords or parameter.kind is parameter.KEYWORD_ONLY:
            break
        positional.append(keywords.pop(name))
    return positional, keywords


def apply(spec: Spec, reference: Function, args: Arguments) -> Any:
    """Calls `reference` on `args`: by name if it knows all their names, and else as `spec`'s kernel takes them."""
    positional, keywords = split(spec, args)
    try:
        own = inspect.signature(reference)
    except ValueError:
        return reference(*positional, **keywords)
    named = [
        name for name, each in own.parameters.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    if args.keys() <= {*named} and named[: len(positional)] != list(args)[: len(positional)]:
        positional, keywords = [], args
    try:
        own.bind(*positional, **keywords)
    except TypeError as error:
        raise TypeError(
            f"the reference can't take the arguments ({', '.join(args)}): {error}. Give its parameters the kernel's "
            f"names, or else the kernel's order, which is ({', '.join(signature(spec.kernel).parameters)})"
        ) from None
    return reference(*positional, **keywords)


class _Writable(torch.autograd.Function):
    """Gives a tensor that shares a leaf's memory and may be changed in place, which autograd forbids for a leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def writable(args: Arguments, names: Collection[str]) -> Arguments:
    """Returns `args` in a form in which autograd lets those with one of `names` be changed in place."""
    trained = {name: tensor for name, tensor in select(tensors(args), names).items() if tensor.requires_grad}
    return with_tensors(args, {name: _Writable.apply(tensor) for name, tensor in trained.items()})


def call(spec: Spec, function: Function, args: Arguments, cannot_ask: Collection[str] = ()) -> Results:
    """Calls a function, and returns its outputs and the new values of updated inputs, by name.

    Args:
        spec: names the outputs.
        function: has the signature of the spec's kernel.
        args: the arguments by name.
        cannot_ask: options that ask for an output, and that `function` lacks. Those outputs come always or never.
    """
    if changed := spec.changed_by_forward:
        args = writable(args, changed)
    positional, keywords = split(spec, args)
    outputs = _name_outputs(spec, args, function(*positional, **keywords), cannot_ask)
    if changed:
        outputs |= {name: x.detach() for name, x in select(tensors(args), spec.updated).items() if name not in outputs}
    return outputs


def call_reference(spec: Spec, reference: Function, args: Arguments) -> Results:
    """Does what `call_writing` does with `spec`, `reference` and `args`, but leaves `args` as they are."""
    return call_writing(spec, reference, cloned(args, spec.changed_by_forward))


def call_writing(spec: Spec, reference: Function, args: Arguments) -> Results:
    """Calls `reference` on `args` as `call` does.

    For the inputs that `spec` calls updated, it may change them, or return new values after the outputs.
    """
    if not spec.changed_by_forward:
        return _name_outputs(spec, args, apply(spec, reference, args))
    copies, args = (
        writable(args, spec.changed_by_forward),
        cloned(args, [each.name for each in spec.inputs if each.write_only]),
    )
    returned = apply(spec, reference, copies)
    outputs = asked_outputs(spec, args)
    others = [name for name in spec.updated if args.get(name) is not None and name not in (o.name for o in outputs)]
    as_list = len(outputs) + len(others) == 1 and any(isinstance(args.get(name), list | tuple) for name in others)
    values = [returned] if as_list and returned is not None else _values(returned, outputs, alone=not others)
    if others and len(values) == len(outputs) + len(others):
        return tensors(dict(zip([*(output.name for output in outputs), *others], values, strict=True)))
    results, new = _name_outputs(spec, args, returned), detached(select(tensors(copies), others))
    for name, tensor in select(new, [each.name for each in spec.inputs if each.write_only]).items():
        if tensor.numel() and is_untouched(tensor, tensors(args)[name]):
            # The formula for `out=` needn't write to it, if only one output can be meant.
            alike = [output for output in results.values() if output.shape == tensor.shape]
            if len(alike) != 1:
                raise ValueError(f"the reference doesn't write {name}. If an output is {name}, give it that name")
            new[name] = alike[0].detach()
    return results | new


def is_untouched(copy: Tensor, original: Tensor) -> bool:
    """Whether nothing has written to `copy`, which was a fresh clone of `original`."""
    return (copy.is_inference() or not copy._version) and bool(
        compare.same_bits(copy.detach(), original.detach()).all()
    )


def asked_outputs(spec: Spec, args: Arguments) -> list[Output]:
    """Returns those of `spec`'s outputs that a call with `args` must return."""
    return [output for output in spec.outputs if output.only_if is None or args.get(output.only_if)]


def _name_outputs(spec: Spec, args: Arguments, returned: Any, cannot_ask: Collection[str] = ()) -> Results:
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


def differentiable_outputs(spec: Spec, results: Results) -> Results:
    """Returns the outputs in `results` that `spec` calls differentiable."""
    return select(results, [output.name for output in spec.outputs if output.differentiable])


def differentiable_inputs(spec: Spec, args: Arguments) -> dict[str, Tensor]:
    """Returns the floating-point or complex tensors in `args` for which `spec` names a gradient."""
    declared = select(tensors(args), [tensor.name for tensor in spec.inputs if tensor.grad])
    return {name: tensor for name, tensor in declared.items() if is_inexact(tensor.dtype)}


def without_gradients(spec: Spec, results: Mapping[str, Tensor]) -> Results:
    """Returns those of `results` that are outputs of `spec`, or new values of its inputs."""
    names = [*(output.name for output in spec.outputs), *spec.updated]
    return with_missing(select(results, names), missing_from(results))


def _gradient_name(spec: Spec, name: str) -> str:
    """Returns `dxs[0]` for `xs[0]`."""
    declared = spec.input(name)
    assert declared is not None
    return f"{declared.grad}{name.removeprefix(declared.name)}"


def with_leaves(spec: Spec, args: Arguments, trainable: Collection[str] | None = None) -> Arguments:
    """Returns `args` with `spec`'s differentiable inputs requiring a gradient: all, or those that are `trainable`."""
    inputs = differentiable_inputs(spec, args)
    trained = inputs if trainable is None else select(inputs, trainable)
    return with_tensors(args, {name: x.detach().requires_grad_(name in trained) for name, x in inputs.items()})


def wanted_gradients(spec: Spec, leaves: Arguments) -> dict[str, Tensor]:
    """Returns the tensors in `leaves` that require a gradient, under the name that `spec` gives that gradient."""
    return {_gradient_name(spec, name): x for name, x in differentiable_inputs(spec, leaves).items() if x.requires_grad}


def backward(
    spec: Spec,
    leaves: Arguments,
    outputs: Results,
    grads: Mapping[str, Tensor],
    retain: bool = False,
    parameters: Mapping[str, Tensor] | None = None,
) -> Results:
    """Returns the gradients of `leaves` by name, or none if no output carries one. See `Trial.backward`.

    `parameters` are further leaves, which the function holds itself, by the names of their gradients.
    """
    connected = [name for name in grads if outputs[name].requires_grad]
    wanted = {**wanted_gradients(spec, leaves), **(parameters or {})}
    if not connected or not wanted:
        return {}
    found = torch.autograd.grad(
        [outputs[name] for name in connected],
        list(wanted.values()),
        [grads[name] for name in connected],
        # The way to a parameter may lead through a graph that the user made.
        retain_graph=retain or not all(isinstance(x, torch.nn.Parameter) for x in (parameters or {}).values()),
        materialize_grads=True,
    )
    # Autograd may give zeros that have no memory.
    return {name: torch.zeros_like(x) if x._is_zerotensor() else x for name, x in zip(wanted, found, strict=True)}


def call_with_gradients(spec: Spec, function: Function, args: Arguments, grads: Mapping[str, Tensor]) -> Results:
    """Returns the outputs of the reference `function` for `args`, and its gradients if there are incoming `grads`."""
    leaves = with_leaves(spec, args) if grads else args
    outputs = call_reference(spec, function, leaves)
    return detached(outputs | backward(spec, leaves, outputs, grads))


def detached(results: Results) -> Results:
    """Returns `results` without their autograd history."""
    return with_missing({name: tensor.detach() for name, tensor in results.items()}, missing_from(results))
