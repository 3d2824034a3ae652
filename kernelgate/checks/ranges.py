"""Values far from the standard normal, against the reference in float64."""

from collections.abc import Callable, Iterator

from kernelgate.checks import Subject, Variant, check
from kernelgate.numerics import calling
from kernelgate.spec import Arguments, Case, Spec
from kernelgate.trial import Trial

# With 16 channels or more and the usual scale, a product of two such vectors is a logit beyond ±5·10⁴.
_OFFSET = 128

Change = Callable[[Arguments], Arguments]


def _tiny(spec: Spec, args: Arguments) -> Arguments:
    """The squares are about float32's epsilon. Numeric options go back to their defaults, since one may be an eps."""
    parameters = calling.signature(spec.kernel).parameters
    optional = {name for name, parameter in parameters.items() if parameter.default is not parameter.empty}
    kept = {name: value for name, value in args.items() if not (name in optional and isinstance(value, float))}
    return calling.map_floats(kept, lambda tensor: tensor * 2**-12)


def _changes(spec: Spec) -> dict[str, Change]:
    changes: dict[str, Change] = {
        "times-8": lambda args: calling.map_floats(args, lambda tensor: tensor * 8),
        "mean-3": lambda args: calling.map_floats(args, lambda tensor: tensor + 3),
        "tiny": lambda args: _tiny(spec, args),
    }
    if spec.factors:
        left, right = spec.factors
        changes["high-logits"] = lambda args: args | {left: args[left] + _OFFSET, right: args[right] + _OFFSET}
        changes["low-logits"] = lambda args: args | {left: args[left] + _OFFSET, right: args[right] - _OFFSET}
    return changes


def variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes:
        for label, change in _changes(subject.spec).items():
            yield Variant(case, label, {"change": change})


@check(variants)
def value_range(trial: Trial, case: Case, change: Change) -> None:
    trial.verify(change(trial.inputs(**case.params)), float64=True)
