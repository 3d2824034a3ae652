"""Finds out what someone else's implementation leaves out: optional outputs, or its whole backward pass."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kernelgate.draw import Draw
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.spec import Arguments, Function, Spec
from kernelgate.suite.implementations import Implementation
from kernelgate.suite.tolerances import dtype_name

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_TILES = (16, 64, 128, 256)
_MOST_ELEMENTS = 2**20

_probed: dict[tuple[object, ...], dict[bool, str]] = {}


def forward(spec: Spec, impl: Implementation, function: Function, args: Arguments) -> calling.Results:
    """Calls `function` on `args`. If an outside `impl` declines, it is asked for fewer of `spec`'s optional outputs.

    Raises:
        Unsupported: it declines even without them.
    """
    asked = [] if impl.own else [output for output in calling.asked_outputs(spec, args) if output.only_if]
    options = list(dict.fromkeys(output.only_if for output in asked))
    for dropped in (some for count in range(len(options) + 1) for some in itertools.combinations(options, count)):
        fewer = {name: False if name in dropped else value for name, value in args.items()}
        try:
            results = calling.call(spec, function, fewer, impl.cannot_ask)
        except NotImplementedError as error:
            if not impl.partial:
                raise
            reason = str(error) or "no reason given"
            continue
        missing = [output.name for output in asked if not calling.select(results, [output.name])]
        return calling.with_missing(results, {name: f"{name} is unsupported" for name in missing})
    raise Unsupported(reason)


def probe_with(backward: bool, spec: Spec, impl: Implementation, dtype: torch.dtype, device: torch.device) -> str:
    """Names a call in which `impl` has a `backward` pass, or else one in which it silently has none. Or nothing.

    It tries `spec`'s probes on `device`, or the first small case that it accepts: in `dtype` and then in the others. So
    the answer doesn't depend on which tests have run, and a crash on another case stays in that case's tests.
    """
    key = (impl.declared.load, spec.make_inputs, dtype, device)
    if key not in _probed:
        _probed[key] = dict(reversed(list(_probe(spec, impl, dtype, device))))
    return _probed[key].get(backward, "")


def _probe(spec: Spec, impl: Implementation, first: torch.dtype, device: torch.device) -> Iterator[tuple[bool, str]]:
    """Yields whether a call has a backward pass, and its name, unless it declines."""
    # A check may have wrapped `impl.function`.
    function, cases, probes = impl.declared.load(), _small_cases(spec), [case.id for case in spec.probes]
    for dtype in dict.fromkeys([first, *_DTYPES]):
        accepted = False
        for name, params in cases.items():
            if accepted and (dtype != first or name not in probes):
                break
            # An error is for that case's own tests to report.
            with contextlib.suppress(Exception):
                leaves = calling.with_leaves(spec, spec.make_inputs(Draw(dtype, device, 0), **params))
                if not all(tensor.numel() for tensor in calling.differentiable_inputs(spec, leaves).values()):
                    continue
                outputs, accepted = forward(spec, impl, function, leaves), True
                grads = {name: torch.ones_like(x) for name, x in calling.differentiable_outputs(spec, outputs).items()}
                found = bool(calling.backward(spec, leaves, outputs, grads))
                if found or (grads and dtype == first):
                    yield found, f"{name} in {dtype_name(dtype)}"
                if found:
                    return


def _small_cases(spec: Spec) -> dict[str, Mapping[str, Any]]:
    """Returns params by name. The domain's most regular cases are for a kernel that declines every written one."""
    cases = {case.id: case.params for case in [*spec.probes, *spec.cases] if case.small}
    if domain := spec.domain:
        for tile in _TILES:
            params = domain.params_at({name: kind.regular(tile) for name, kind in domain.parameters.items()})
            tensors = calling.tensors(spec.meta_inputs(torch.float32, params)) if domain.allows(params) else {}
            if 0 < sum(tensor.numel() for tensor in tensors.values()) <= _MOST_ELEMENTS:
                cases[",".join(f"{name}={value}" for name, value in params.items())] = params
    return cases
