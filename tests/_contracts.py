"""What any kernel's test module may use to state its cases and properties."""

import dataclasses

import pytest
import torch

from kernelgate.checks.architectures import compiles
from kernelgate.plugin.context import CONTEXT
from kernelgate.spec import Case

BF16 = (torch.bfloat16,)
HALVES = (torch.bfloat16, torch.float16)
ARCHITECTURES = (80, 86, 89, 90, 100, 120)


def _label(name, value):
    if isinstance(value, bool):
        return name if value else f"no_{name}"
    return name + ("_".join(map(str, value)) if isinstance(value, tuple) else str(value))


def case(prefix="", suffix="", **settings):
    """A case named after its parameters. Settings that are fields of `Case` go there instead."""
    flags = {field.name: settings.pop(field.name) for field in dataclasses.fields(Case) if field.name in settings}
    return Case(prefix + "-".join(_label(*item) for item in settings.items()) + suffix, settings, **flags)


def assert_compiles(trial, request, case, capability):
    """Runs the check `compiles` on a case that takes another path than those which that check picks."""
    if trial.device.type != "cpu":
        pytest.skip("only a run without a GPU compiles for other cards")
    compiles(trial, case, capability, request.config.stash[CONTEXT])


def judge_against(trial, args, values):
    """Holds the outputs in `values` to what a property says that they are, within the strict limits."""
    results = trial.run(args)
    expected = trial.expect(args, results)
    wanted = {
        name: dataclasses.replace(expected[name], value=value.to(expected[name].value))
        for name, value in values.items()
    }
    # What is there is judged first, since an optional output that isn't ends the test as unsupported.
    for name in sorted(values, key=lambda name: name not in results):
        trial.judge({name: results[name]}, wanted)
