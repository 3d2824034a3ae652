"""Calling modes: the check that calls a drawn case, and the layouts of its inputs and incoming gradients."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from kernelgate.draw import stable_seed
from kernelgate.errors import SetupError, suggest
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.search.notation import CallingMode
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial

WEIGHTS = {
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
"""The checks that may call a random case, and how often each is drawn."""

FindVariants = Callable[[Trial, str, Case], Mapping[str, Callable[[Trial], None]]]
"""Given a trial, a check's name and a case, returns a function that runs each variant of the check, by its label."""

_SHARE_WITH_LAYOUTS = 0.4


@dataclass
class _TrialWithLayouts(Trial):
    """Gives the inputs and incoming gradients of any check the layouts that `layouts` names."""

    layouts: Mapping[str, str] = field(default_factory=dict)

    def inputs(self, **params: Any) -> Arguments:
        args = super().inputs(**params)
        if any(self.layouts.get(name, "").startswith("broadcast") for name in calling.tensors(args)):
            args = calling.without_nan(args)
        return calling.with_tensors(args, {name: self._placed(name, t) for name, t in calling.tensors(args).items()})

    def gradients(self, results: calling.Results) -> dict[str, Tensor]:
        return {name: self._placed(f"grad_{name}", grad) for name, grad in super().gradients(results).items()}

    def forward(self, args: Arguments) -> calling.Results:
        with self._refusable():
            return super().forward(args)

    def _backward(self, *args: Any, **kwargs: Any) -> calling.Results:
        with self._refusable():
            return super()._backward(*args, **kwargs)

    def _refusable(self) -> contextlib.AbstractContextManager[None]:
        return layouts.refusable(self) if self.layouts else contextlib.nullcontext()

    def _placed(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self.layouts or not tensor.numel():
            return tensor
        repeating = [layouts.constant, *map(layouts.broadcast_along, range(tensor.dim()))]
        known = {layout.__name__: layout for layout in (*layouts.distinct_layouts(tensor), *repeating)}
        if self.layouts[name] not in known:
            raise SetupError(f"--calling: unknown layout for {name}; {suggest(self.layouts[name], known)}")
        return known[self.layouts[name]](tensor)


def repeats_values(layout: str) -> bool:
    """Whether the layout of this name has a stride of 0, and so changes the tensor's values."""
    return layout.startswith(("broadcast", "constant"))


def choose(trial: Trial, case: Case, chance: random.Random, find_variants: FindVariants) -> CallingMode:
    """Draws a calling mode that applies to `case`."""
    # All are drawn before any is looked at, so that a waiver changes only the draws that it concerns.
    for name in [*chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=3), "strict"]:
        if (name == "strict" or name not in trial.waives) and (labels := list(find_variants(trial, name, case))):
            break
    label = chance.choice(labels)
    # `guarded_memory` has a layout of its own.
    if chance.random() > _SHARE_WITH_LAYOUTS or name == "guarded_memory" or "layout" in trial.waives:
        return CallingMode(name, label)
    chosen: dict[str, str] = {}
    for operand, tensor in _operands(trial, case).items():
        # Other checks write into their inputs, and the errors of two broadcast inputs would be correlated.
        may_repeat = name == "strict" and not any(map(repeats_values, chosen.values()))
        known = [layout.__name__ for layout in layouts.allowed_layouts(trial.spec, operand, tensor)]
        keeping = [layout for layout in known if not repeats_values(layout)]
        if keeping and chance.random() < 0.5:
            chosen[operand] = chance.choice(known if may_repeat and chance.random() < 0.4 else keeping)
    return CallingMode(name, label, chosen)


def _operands(trial: Trial, case: Case) -> dict[str, Tensor]:
    """A meta tensor of the right rank for each input and incoming gradient."""
    found = calling.tensors(trial.spec.meta_inputs(trial.dtype, case.params))
    if (like := next(iter(calling.floats(found).values()), None)) is None:
        return found
    outputs = [output for output in trial.spec.outputs if output.differentiable]
    return found | {f"grad_{output.name}": like.new_empty([2] * len(output.axes)) for output in outputs}


def run(trial: Trial, case: Case, mode: CallingMode, find_variants: FindVariants) -> bool:
    """Runs `case` in `mode`, or returns False if the check has no such variant for it.

    The values depend on the kernel and the case alone, so that `--case` repeats them.
    """
    if any(map(repeats_values, mode.layouts.values())):
        case = dataclasses.replace(case, ordinary=False)
    if (variant := find_variants(trial, mode.check, case).get(mode.label)) is None:
        return False
    settings = {each.name: getattr(trial, each.name) for each in dataclasses.fields(Trial) if each.init}
    settings |= {"seed": stable_seed(trial.spec.name, case.id, 0), "observers": list(trial.observers)}
    variant(_TrialWithLayouts(**settings, layouts=mode.layouts))
    return True
