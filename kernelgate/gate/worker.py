"""Loads and describes the specs, in a tree's own process. Arguments are the kind of device and the kernel's name."""

import itertools
import os
import pickle
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kernelgate.checks import Subject, all_checks
from kernelgate.draw import Draw
from kernelgate.errors import SetupError
from kernelgate.gate import domains
from kernelgate.gate.messages import PROBE, SMALL, STRICT, BenchmarkId, Coverage, Inventory, Machine
from kernelgate.isolation import trees
from kernelgate.numerics import calling
from kernelgate.recording.file import Recording
from kernelgate.recording.replay import Replay
from kernelgate.runtime import devices, loading
from kernelgate.search.drawing import Space
from kernelgate.spec import Case, Impl, Spec
from kernelgate.suite import Location, implementations, tolerances


def start(request: str | None, compares: bool = True) -> Machine:
    """Chooses the device. A run that `compares` kernels gets the CPU only on `request`, lest a lost GPU go unseen."""
    try:
        kind = devices.choose(request)
        if compares and (request or os.environ.get(devices.VARIABLE)) != "cpu":
            kind = devices.choose("cuda")
        device = loading.activate(kind)
    except SetupError as error:
        raise SetupError(f"{error}. `--device cpu` judges all but speed") from None
    return Machine(kind, devices.environment(device), torch.cuda.mem_get_info(device)[0] if kind == "cuda" else 0)


def location() -> Location:
    """The suite of this process's tree."""
    return Location(Path.cwd(), Path.cwd() / tolerances.FILE_NAME)


def _load(device: str, kernel: str) -> tuple[Spec, list[str]]:
    suite = loading.load_suite(location(), kernel, device)
    return suite.specs[kernel], list(suite.rows(kernel))


def _backends(spec: Spec) -> list[implementations.Implementation]:
    return [implementations.public(spec), *implementations.installed(spec, spec.backends)[0]]


def describe(device: str, kernel: str) -> Inventory:
    spec, dtypes = _load(device, kernel)
    backends = [impl.declared for impl in _backends(spec)]
    waivers = {f"{check} on {impl.name}": why for impl in backends for check, why in impl.waives.items()}
    return Inventory(
        cases={case.id: coverage_of(spec, case, dtypes, dtypes) for case in spec.cases},
        benchmarks={case.id: coverage_of(spec, case, dtypes, dtypes[:1]) for case in spec.benchmarks},
        backends={impl.name: _backend(impl) for impl in backends},
        contract=contract_of(spec),
        differentiable=spec.differentiable,
        outputs=frozenset(map(str.lower, spec.results)),
        waivers={**spec.waives, **waivers},
        domain=pickle.dumps(domains.outline(Space(spec, getattr(torch, dtypes[0])))) if spec.domain else b"",
    )


def coverage_of(spec: Spec, case: Case, table_dtypes: Sequence[str], default_dtypes: Sequence[str]) -> Coverage:
    """Describes a `case` of `spec`, which runs in the `default_dtypes` unless it names some of the `table_dtypes`."""
    demands = {
        "held to rms and bias (ordinary)": case.ordinary,
        "given the loose check": case.loose,
        PROBE: case.probe,
        SMALL: not case.gpu_only,
        STRICT: not case.many_programs,
        "a test of huge grids (many_programs)": case.many_programs,
        "judged in float64": case.float64,
    }
    wanted = map(tolerances.dtype_name, case.dtypes or default_dtypes)
    args = spec.make_inputs(Draw(getattr(torch, table_dtypes[0]), "meta", 0), **case.params)
    parameters = {**calling.signature(spec.kernel).parameters, **calling.signature(spec.make_inputs).parameters}
    return Coverage(
        frozenset(demand for demand, made in demands.items() if made),
        _written(case.params),
        {name: tuple(tensor.shape) for name, tensor in calling.tensors(args).items()},
        tuple(dtype for dtype in wanted if dtype in table_dtypes),
        _written({name: each.default for name, each in parameters.items() if each.default is not each.empty}),
    )


def _written(values: Mapping[str, Any]) -> dict[str, str]:
    """As text that is the same in every tree."""
    return {name: trees.current().neutral(re.sub(r" at 0x[0-9a-f]+", "", repr(each))) for name, each in values.items()}


def _backend(impl: Impl) -> Coverage:
    demands = {"repeatable": impl.repeatable, "bound to take every call": not impl.partial}
    demands["batch invariant"] = impl.batch_invariant
    compiled = [f"compiled for sm_{capability}" for capability in impl.compile_for]
    return Coverage(frozenset([*(demand for demand, made in demands.items() if made), *compiled]))


def contract_of(spec: Spec) -> Coverage:
    """Describes what the declarations of `spec` ask of a kernel."""
    invariant = spec.batch.invariant if spec.batch else False
    demands = {
        "bound to take any layout": spec.takes_any_layout,
        "batch invariant": bool(invariant),
        "batch invariant without being asked": invariant is True,
    }
    for each in spec.inputs:
        demands[f"bound to leave {each.name} alone"] = each.name not in spec.writable
        demands[f"bound to get {each.name} right"] = each.name not in spec.used_up_inputs
        demands[f"given any value of {each.name}"] = each.range is None
        demands[f"given any layout of {each.name}"] = each.layout is None
        demands[f"given {each.name} with gaps between its rows"] = each.layout in (None, "dense_rows")
        demands[f"given NaN in empty slots of {each.name}"] = each.unused != "finite"
        demands[f"given NaN in all unused elements of {each.name}"] = each.unused == "anything"
    for output in spec.outputs:
        demands[f"bound to leave the gradient of {output.name} alone"] = not output.grad_used_up
        demands[f"judged on {output.name} without regard to ties"] = output.choice is None
    return Coverage(frozenset(demand for demand, made in demands.items() if made))


def domain_losses(device: str, kernel: str, base: bytes) -> list[str]:
    """What this tree's domain lacks of `base`, which is base's `Inventory.domain`."""
    spec, dtypes = _load(device, kernel)
    if not base or not spec.domain:
        return ["it was removed"] * bool(base)
    losses = domains.losses(Space(spec, getattr(torch, dtypes[0])), pickle.loads(base))
    return [f"it is narrower: {loss}" for loss in losses]


def displaced_tests(device: str, kernel: str, base: Inventory) -> set[tuple[str, ...]]:
    """The tests that this spec would have, but for the cases, probes, back ends and dtypes that it adds to `base`.

    Some checks run on the first probe, the first dtype or the public function alone, so an addition can move them.
    """
    spec, dtypes = _load(device, kernel)
    cases = [case for case in spec.cases if case.id in base.cases]
    cases = [replace(case, probe=case.probe and PROBE in base.cases[case.id].demands) for case in cases]
    backends = [impl for impl in spec.backends if {impl.name, implementations.DEFAULT} <= base.backends.keys()]
    old_dtypes = [dtype for dtype in dtypes if any(dtype in case.dtypes for case in base.cases.values())]
    return _generic_tests(replace(spec, cases=cases, backends=backends), old_dtypes) - _generic_tests(spec, dtypes)


def _generic_tests(spec: Spec, dtypes: Iterable[str]) -> set[tuple[str, ...]]:
    return {
        (check.name, impl.name, dtype, variant.id)
        for number, dtype in enumerate(dtypes)
        for impl in _backends(spec)
        for check in all_checks()
        for variant in check.variants(Subject(spec, impl, getattr(torch, dtype), first_dtype=number == 0))
    }


def recorded_benchmarks(device: str, kernel: str, path: Path) -> list[tuple[BenchmarkId, bool]]:
    """What to time of the recording at `path`, each with whether it had a backward pass."""
    spec, dtypes = _load(device, kernel)
    replay = Replay.of(Recording.load(path), spec, dtypes, on_gpu=True, timing=True, most=None)
    public = implementations.public(spec).name
    return [
        (BenchmarkId(kernel, case.id, tolerances.dtype_name(dtype), public, pickle.dumps(case)), part.differentiable)
        for part in replay.specs
        for case in part.benchmarks
        for dtype in case.dtypes or ()
    ]


def locate(device: str, kernel: str) -> Path:
    """The kernel's file. Raises SetupError unless it lies in this tree."""
    return trees.prove_imports([_load(device, kernel)[0].kernel])[0]


def host_peak(target: BenchmarkId) -> int:
    """The most that PyTorch has allocated at any one time, during both passes of a small case on the CPU."""
    trial = loading.Target(location(), target.kernel, "", target.dtype, "cpu").trial(target.case)
    case = next(case for case in trial.spec.cases if case.id == target.case)
    leaves = calling.with_leaves(trial.spec, trial.inputs(**case.params))
    # The profiler would log the lack of a GPU as an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        outputs = trial.forward(leaves)
        if trial.spec.differentiable:
            trial.backward(leaves, outputs, trial.gradients(outputs))
    assert profile.kineto_results is not None
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"), default=0)
