"""What runs in a tree's own process, apart from timing: it loads the specs, and describes them."""

import functools
import itertools
import os
import pickle
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import torch._functorch.config

from kernelgate import suite
from kernelgate.draw import Draw
from kernelgate.errors import SetupError
from kernelgate.gate import domains
from kernelgate.gate.messages import SMALL, STRICT, Inventory, Item, Machine, Problem
from kernelgate.isolation import trees
from kernelgate.numerics import calling
from kernelgate.runtime import devices
from kernelgate.search.drawing import Space
from kernelgate.spec import Case, Impl, Spec
from kernelgate.suite import implementations, tolerances
from kernelgate.trial import Trial

_device = functools.cache(devices.activate)


def start(request: str | None) -> Machine:
    """Only a user who asks for the CPU gets it: a runner that has lost its GPU must not go green."""
    if (request or os.environ.get(devices.VARIABLE)) == "cpu":
        return Machine("cpu", devices.environment(_device("cpu")))
    try:
        devices.choose(request)
        device = _device(devices.choose("cuda"))
    except SetupError as error:
        raise SetupError(f"{error}. `--device cpu` judges all but speed") from None
    return Machine("cuda", devices.environment(device), torch.cuda.mem_get_info(device)[0])


@functools.cache
def _suite(device: str, kernel: str) -> suite.Suite:
    _device(device)
    # A compiled backward pass may otherwise free its saved tensors, and can then run only once.
    torch._functorch.config.donated_buffer = False
    return suite.load(Path.cwd(), selected=[kernel])


def _load(device: str, kernel: str) -> tuple[Spec, dict[str, tolerances.Row]]:
    return _suite(device, kernel).specs[kernel], _suite(device, kernel).rows(kernel)


def describe(device: str, kernel: str) -> Inventory:
    spec, rows = _load(device, kernel)
    backends = [implementations.public(spec), *implementations.installed(spec, spec.backends)[0]]
    return Inventory(
        cases={case.id: item_of(spec, case, list(rows), list(rows)) for case in spec.cases},
        benchmarks={case.id: item_of(spec, case, list(rows), list(rows)[:1]) for case in spec.benchmarks},
        backends={impl.name: _backend(impl.declared) for impl in backends},
        differentiable=spec.differentiable,
        contract=_contract(spec),
        waivers=(
            *spec.waives.items(),
            *((f"{check} on {impl.name}", why) for impl in backends for check, why in impl.declared.waives.items()),
        ),
        has_domain=spec.domain is not None,
    )


def _contract(spec: Spec) -> Item:
    demands = [f"bound to leave {each.name} alone" for each in spec.inputs if each.name not in spec.writable]
    demands += [f"bound to get {each.name} right" for each in spec.inputs if each.name not in spec.used_up_inputs]
    demands += [f"given any value of {each.name}" for each in spec.inputs if each.range is None]
    demands += [f"bound to leave the gradient of {out.name} alone" for out in spec.outputs if not out.grad_used_up]
    demands += [f"judged on {out.name} without regard to ties" for out in spec.outputs if out.choice is None]
    return Item(frozenset(demands))


def domain_outline(device: str, kernel: str) -> bytes:
    return pickle.dumps(domains.outline(_space(device, kernel)))


def domain_losses(device: str, kernel: str, base: bytes) -> list[str]:
    return list(domains.losses(_space(device, kernel), pickle.loads(base)))


def _space(device: str, kernel: str) -> Space:
    spec, rows = _load(device, kernel)
    return Space(spec, getattr(torch, next(iter(rows))))


def locate(device: str, kernel: str) -> Path:
    """The kernel's file, which is proven to lie in this tree."""
    return trees.prove_imports([_load(device, kernel)[0].kernel])[0]


def item_of(spec: Spec, case: Case, table_dtypes: Sequence[str], default_dtypes: Sequence[str]) -> Item:
    demands = {
        "held to rms and bias (ordinary)": case.ordinary,
        "given the loose check": case.loose,
        "a probe": case.probe,
        SMALL: not case.gpu_only,
        STRICT: not case.many_programs,
        "a test of huge grids (many_programs)": case.many_programs,
        "judged in float64": case.float64,
    }
    wanted = [tolerances.dtype_name(str(dtype)) for dtype in case.dtypes] if case.dtypes else default_dtypes
    sketch = spec.make_inputs(Draw(getattr(torch, table_dtypes[0]), "meta", 0), **case.params)
    return Item(
        frozenset(demand for demand, made in demands.items() if made),
        {name: re.sub(r" at 0x[0-9a-f]+", "", repr(value)) for name, value in case.params.items()},
        {name: tuple(tensor.shape) for name, tensor in calling.tensors(sketch).items()},
        tuple(dtype for dtype in wanted if dtype in table_dtypes),
    )


def _backend(impl: Impl) -> Item:
    demands = {"repeatable": impl.repeatable, "bound to take every call": not impl.partial}
    compiled = [f"compiled for sm_{capability}" for capability in impl.compile_for]
    return Item(frozenset([*(demand for demand, made in demands.items() if made), *compiled]))


def trial_of(device: str, problem: Problem) -> Trial:
    spec, _ = _load(device, problem.kernel)
    impl = implementations.load(spec, problem.impl) if problem.impl else implementations.public(spec)
    loaded, dtype = _suite(device, problem.kernel), getattr(torch, problem.dtype)
    return Trial.of(loaded, problem.kernel, impl, dtype, _device(device), problem.case)


def host_peak(problem: Problem) -> int:
    """The most that PyTorch has allocated at any one time, during both passes of a small case on the CPU."""
    trial = trial_of("cpu", problem)
    case = next(case for case in trial.spec.cases if case.id == problem.case)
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
