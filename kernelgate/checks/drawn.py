"""One draw of the search: a case from the domain, a check as the way of calling it, and layouts for its tensors."""

import dataclasses
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kernelgate.checks import Check, RunContext, Subject, Variant, all_checks
from kernelgate.draw import stable_seed
from kernelgate.errors import SetupError, suggest
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.search.notation import Calling
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial

WAYS = {
    "strict": 20,
    "guarded_memory": 5,
    "new_values": 1,
    "single_gradient": 1,
    "frozen_inputs": 3,
    "inference": 4,
    "backward_twice": 1,
    "two_calls": 1,
    "scaled_loss": 2,
    "autocast": 1,
    "default_dtype": 1,
    "changed_option": 1,
    "shared_tensor": 2,
    "nan_stays": 2,
    "nan_shows": 1,
}
"""The checks that the search crosses with its cases, each with its weight."""

_LAID_OUT = 0.4


@dataclass
class _LaidOut(Trial):
    """Puts the inputs and incoming gradients of any check into the layouts that it is given by name."""

    layouts: Mapping[str, str] = field(default_factory=dict)

    def inputs(self, **params: Any) -> Arguments:
        args = super().inputs(**params)
        return calling.with_tensors(args, {name: self._placed(name, t) for name, t in calling.tensors(args).items()})

    def gradients(self, results: calling.Results) -> dict[str, Tensor]:
        return {name: self._placed(f"grad_{name}", grad) for name, grad in super().gradients(results).items()}

    def _placed(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self.layouts or not tensor.numel():
            return tensor
        every = [*layouts.distinct_layouts(tensor), *map(layouts.broadcast_along, range(tensor.dim()))]
        known = {layout.__name__: layout for layout in every}
        if self.layouts[name] not in known:
            raise SetupError(f"--calling: unknown layout for {name}; {suggest(self.layouts[name], known)}")
        return known[self.layouts[name]](tensor)


def _changes_values(layout: str) -> bool:
    return layout.startswith("broadcast")


def _variants(trial: Trial, check: Check, case: Case) -> list[Variant]:
    """Those that the check would have if this case were the only probe."""
    alone = dataclasses.replace(trial.spec, cases=[case])
    return list(check.variants(Subject(alone, trial.impl, trial.dtype, first_dtype=True)))


def _check(name: str) -> Check:
    return next(check for check in all_checks() if check.name == name)


def choose_calling(trial: Trial, case: Case, chance: random.Random) -> Calling:
    waived = {*trial.spec.waives, *trial.impl.declared.waives}
    # Drawn before any is looked at, so that a waiver changes only the draws that it concerns.
    for name in [*chance.choices(list(WAYS), list(WAYS.values()), k=3), "strict"]:
        if (name == "strict" or name not in waived) and (variants := _variants(trial, _check(name), case)):
            break
    label = chance.choice(variants).label
    # `guarded_memory` has a layout of its own.
    if chance.random() > _LAID_OUT or name == "guarded_memory" or "layout" in waived:
        return Calling(name, label)
    chosen: dict[str, str] = {}
    for operand, sketch in operands(trial, case).items():
        # Other checks write into their inputs, and the errors of two repeated inputs would be correlated.
        may_repeat = name == "strict" and not any(map(_changes_values, chosen.values()))
        known = [layout.__name__ for layout in layouts.allowed_layouts(trial.spec, operand, sketch)]
        keeping = [layout for layout in known if not _changes_values(layout)]
        if keeping and chance.random() < 0.5:
            chosen[operand] = chance.choice(known if may_repeat and chance.random() < 0.4 else keeping)
    return Calling(name, label, chosen)


def operands(trial: Trial, case: Case) -> dict[str, Tensor]:
    """A tensor of the right rank for each one that goes in."""
    found = calling.tensors(Subject(trial.spec, trial.impl, trial.dtype, first_dtype=True).sketch(case))
    like = next(iter(calling.floats(found).values()), None)
    outputs = [output for output in trial.spec.outputs if output.differentiable] if like is not None else []
    return found | {f"grad_{each.name}": like.new_empty([2] * len(each.axes)) for each in outputs if like is not None}


def run(trial: Trial, case: Case, way: Calling, context: RunContext) -> bool:
    """Says whether the check has such a variant for this case. The values depend on the kernel and the case alone."""
    check = _check(way.check)
    if any(map(_changes_values, way.layouts.values())):
        case = dataclasses.replace(case, ordinary=False)
    variant = next((variant for variant in _variants(trial, check, case) if variant.label == way.label), None)
    if variant is None:
        return False
    settings = {each.name: getattr(trial, each.name) for each in dataclasses.fields(Trial) if each.init}
    settings |= {"seed": stable_seed(trial.spec.name, case.id, 0), "observers": list(trial.observers)}
    check.call(_LaidOut(**settings, layouts=way.layouts), variant, context)
    return True
