"""Values far from the standard normal, against the reference in float64."""

import functools
from collections.abc import Callable, Iterator, Mapping

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Subject, Variant, check
from kernelgate.expected import is_float8
from kernelgate.numerics import calling
from kernelgate.spec import Arguments, Case, Spec, declared_name
from kernelgate.trial import Trial, explaining

# With 16 channels or more and the usual scale, a product of two such vectors is a logit beyond ±5·10⁴.
_OFFSET = 128

Change = Callable[[Arguments], Arguments]


def _altered(spec: Spec, args: Arguments, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> Arguments:
    """Applies `changes` by input name. One that would leave its range stays: clamping might break its structure."""
    new = {}
    for name, tensor in calling.select(calling.floats(args), changes).items():
        bounds = declared.range if (declared := spec.input(name)) else None
        if bounds == "fixed":
            continue
        values = changes[declared_name(name)](tensor)
        if isinstance(bounds, tuple | list) and not within(tensor, *bounds):
            raise ValueError(f"make_inputs gives {name} values outside its declared range {bounds}")
        if not isinstance(bounds, tuple | list) or within(values, *bounds):
            new[name] = values
    return calling.with_tensors(args, new)


def within(tensor: Tensor, least: float, most: float) -> bool:
    """Whether all values lie within the bounds, which may have been rounded outward to the tensor's dtype."""
    ends = torch.tensor([least, most], dtype=torch.float64)
    rounded = ends.to(tensor.dtype).double().tolist()
    return not bool(((tensor.double() < min(least, rounded[0])) | (tensor.double() > max(most, rounded[1]))).any())


def _affine(tensor: Tensor, factor: float = 1, shift: float = 0) -> Tensor:
    if not is_float8(tensor.dtype):
        return tensor + shift if shift else tensor * factor
    limits = torch.finfo(tensor.dtype)
    return (tensor.float() * max(factor, limits.tiny) + shift).clamp(limits.min, limits.max).to(tensor.dtype)


def everywhere(spec: Spec, args: Arguments, factor: float = 1, shift: float = 0) -> Arguments:
    """Returns `args` with each input times `factor`, or plus `shift`, where its range in `spec` allows that."""
    return _altered(
        spec, args, dict.fromkeys(map(declared_name, args), functools.partial(_affine, factor=factor, shift=shift))
    )


def _tiny(spec: Spec, args: Arguments) -> Arguments:
    """Makes the inputs' squares about float32's epsilon, and resets float options, since one may be an eps."""
    parameters = calling.signature(spec.kernel).parameters
    optional = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
    kept = {name: value for name, value in args.items() if not (name in optional and isinstance(value, float))}
    return everywhere(spec, kept, factor=2**-12)


def _changes(spec: Spec) -> dict[str, Change]:
    changes: dict[str, Change] = {
        "times-8": lambda args: everywhere(spec, args, factor=8),
        "mean-3": lambda args: everywhere(spec, args, shift=3),
        "tiny": lambda args: _tiny(spec, args),
    }
    if spec.factors:
        left, right = spec.factors
        up, down = (functools.partial(_affine, shift=shift) for shift in (_OFFSET, -_OFFSET))
        changes["high-logits"] = lambda args: _altered(spec, args, {left: up, right: up})
        changes["low-logits"] = lambda args: _altered(spec, args, {left: up, right: down})
    return changes


def off_centre(spec: Spec, args: Arguments) -> Arguments:
    """Returns `args` with a mean of three deviations, where `spec` allows. This is for inputs of any scale."""
    return _altered(
        spec,
        args,
        dict.fromkeys(map(declared_name, args), lambda x: _affine(x, shift=3 * float(x.double().std(correction=0)))),
    )


def _variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes:
        for label, change in _changes(subject.spec).items():
            yield Variant(case, label, {"change": change})


@check(_variants)
def value_range(trial: Trial, case: Case, change: Change) -> None:
    """Judges a call on inputs that `change` has scaled or shifted."""
    drawn = trial.inputs(**case.params)
    args = change(drawn)
    if all(tensor is calling.tensors(drawn)[name] for name, tensor in calling.tensors(args).items()):
        pytest.skip("no input's range allows these values")
    with explaining("with inputs scaled or shifted (if one can't take such values, declare its range)"):
        trial.verify(args, float64=True)
