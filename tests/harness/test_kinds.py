"""Kernels of other kinds pass with declarations alone, and fail with a fault or without the declaration."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

from kernelgate import Fault

from . import _tiny_suite, kinds
from .running import run_check, saved_run, trial_for


def test_each_correct_kernel_passes_every_check(tmp_path):
    files = {name: _tiny_suite.FILES[name] for name in ("conftest.py", "pytest.ini")}
    files["kernels/kinds.py"] = Path(kinds.__file__).read_text()
    files["tolerances.toml"] = "".join(f"[{name}.bfloat16]\n{_tiny_suite.ROW}" for name in kinds.SPECS)
    for name in kinds.SPECS:
        files[f"tests/test_{name}.py"] = f"from kernelgate.kernels.kinds import SPECS\nSPEC = SPECS['{name}']\n"
    process, run = saved_run(tmp_path, cwd=_tiny_suite.write(tmp_path, files))
    assert process.returncode == 0, process.stdout
    for name in kinds.SPECS:
        passed = {record.check for record in run.records if (record.kernel, record.outcome) == (name, "passed")}
        assert passed >= {"strict", "layout", "guarded_memory", "new_values", "first_call"}, name
    assert "append wasn't searched" in process.stdout


def judge(context, spec, function, check):
    run_check(trial_for(context, spec, function, partial=False), check, context)


def touches_another_slot(new, cache, slots):
    kinds.append(new, cache, slots)
    cache.view(torch.int16)[min(set(range(99)) - set(slots.tolist())), 3] += 1


def spoils_its_input_at_once(x):
    y = kinds.square(x)
    x.data[0, 0] = 0
    return y


def loses_a_gradient(xs):
    return kinds.running_sums([xs[0], xs[1] * 0 + xs[1].detach(), xs[2]])


def truncates(x):
    return (x.float() * 10).to(torch.int8), x > 0.5


def saturates_early(x, scale):
    return kinds.rescale(x.float().clamp(-1, 1), scale)


FAULTS = [
    ("append", touches_another_slot, "cache"),
    ("append", lambda new, cache, slots: kinds.append(new[:-1], cache, slots), "cache"),
    ("product_into", lambda a, b, out: out.add_(a * b), "out"),
    ("product_into", lambda a, b, out: a * b, "out"),
    ("square", spoils_its_input_at_once, "x"),
    ("flat_index", lambda positions: kinds.flat_index(positions) + 1, "index"),
    ("best_three", lambda x, weights: kinds.best_three(x, weights)[:, [0, 0, 1]], "best"),
    ("best_three", lambda x, weights: kinds.best_three(x.abs(), weights), "best"),
    ("best_three", lambda x, weights: kinds.best_three(x, weights) + 67, "best"),
    ("quantize", truncates, "codes"),
    ("quantize", lambda x: (kinds.quantize(x)[0], x > 0.55), "large"),
    ("rescale", saturates_early, "y"),
    ("running_sums", loses_a_gradient, "dxs[1]"),
    ("running_sums", lambda xs: kinds.running_sums(xs)[:2], "sums"),
    ("running_sums", lambda xs: kinds.running_sums([*xs, xs[0]]), "sums"),
    ("running_sums", lambda xs: [], "result"),
    ("square", lambda x: kinds.square(x)[1:], "y"),
    ("decayed_state", lambda x, decay: kinds.decayed_state(x, decay) * 1.03, "state"),
]


@pytest.mark.parametrize(("name", "function", "culprit"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_a_planted_fault_fails_and_names_the_tensor(context, name, function, culprit):
    with pytest.raises(Fault, match=rf"(?<!\w){re.escape(culprit)}(?!\w)"):
        judge(context, kinds.SPECS[name], function, "strict")


@pytest.mark.parametrize(
    ("name", "undeclared", "check"),
    [
        ("square", {"used_up_by": None}, "strict"),
        ("best_three", {"choice": None}, "strict"),
    ],
)
def test_what_is_not_declared_fails(context, name, undeclared, check):
    def without(tensors):
        known = undeclared.keys()
        return [dataclasses.replace(each, **undeclared) if known <= vars(each).keys() else each for each in tensors]

    spec = kinds.SPECS[name]
    judge(context, spec, spec.kernel, check)
    bare = dataclasses.replace(spec, inputs=without(spec.inputs), outputs=without(spec.outputs))
    with pytest.raises(Fault):
        judge(context, bare, spec.kernel, check)
