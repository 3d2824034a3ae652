"""Calls of one shape that differ in something else, in one test: a cache must not take one for another."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import pytest
import torch

from kernelgate.checks import RunContext, Subject, Variant, check, first_probe
from kernelgate.errors import Unsupported
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.spec import Arguments, Case
from kernelgate.suite.tolerances import dtype_name
from kernelgate.trial import Trial, explaining

_MOST_GROWTH = 4


@check(first_probe)
def changed_option(trial: Trial, case: Case) -> None:
    """Calls again on the same tensors, with each argument that isn't a tensor changed in turn."""
    args = trial.inputs(**case.params)
    trial.verify(args, case.ordinary, case.float64)
    tensors = {name: value for name, value in args.items() if calling.tensors({name: value})}
    varied: set[str] = set()
    for changed, options in _other_options(trial, case):
        if not changed <= varied:
            now = ", ".join(
                f"{name}={options[name]!r}" if name in options else f"no {name}" for name in sorted(changed)
            )
            with contextlib.suppress(Unsupported), explaining(f"in a later call on the same tensors, with {now}"):
                try:
                    call = trial.attempt(tensors | options, trial.gradients)
                except ValueError:
                    # These options don't go together, though the domain has no `where` that says so.
                    continue
                trial.assess(call)
                varied |= changed
    if not varied:
        pytest.skip("it accepts no other value for any argument that isn't a tensor")


def _other_options(trial: Trial, case: Case) -> Iterator[tuple[set[str], Arguments]]:
    """Yields options that `make_inputs` gives beside the same tensors, each with the names of those that changed."""
    spec, domain = trial.spec, trial.spec.domain
    tensors, options = _described(trial, case.params)
    for params in _other_params(trial, case):
        try:
            if domain and not domain.allows(params):
                continue
            if domain and domain.cost and domain.cost(**params) > _MOST_GROWTH * domain.cost(**case.params):
                continue
            other_tensors, others = _described(trial, params)
        except Exception:
            # Not every mixture of two cases has a meaning.
            continue
        defaults = {name: each.default for name, each in calling.signature(spec.kernel).parameters.items()}
        before, after = defaults | options, defaults | others
        changed = {name for name in {*before, *after} if repr(before.get(name)) != repr(after.get(name))}
        if changed and other_tensors == tensors:
            yield changed, others


def _other_params(trial: Trial, case: Case) -> Iterator[dict[str, Any]]:
    """Yields the params with one changed or left out. Without a domain to say what is allowed, only floats change."""
    params = dict(case.params)
    small = [other for other in trial.spec.cases if other.small]
    values = {(name, repr(value)): value for other in small for name, value in other.params.items()}
    for (name, _), value in values.items():
        if trial.spec.domain or isinstance(value, float):
            yield params | {name: value}
    for name in params:
        yield {other: value for other, value in params.items() if other != name}


def _described(trial: Trial, params: Any) -> tuple[str, Arguments]:
    """Returns a description of the tensors for `params`, without their random values, and the other arguments."""
    args = trial.spec.meta_inputs(trial.dtype, params)
    facts = [(name, t.shape, t.dtype, t.is_meta or _digest(t)) for name, t in calling.tensors(args).items()]
    return repr(facts), {name: value for name, value in args.items() if not calling.tensors({name: value})}


def _digest(tensor: torch.Tensor) -> bytes:
    dense = tensor.detach().flatten().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return hashlib.sha256(dense.view(torch.uint8).numpy().data).digest()


@check(first_probe)
def changed_strides(trial: Trial, case: Case) -> None:
    """Calls on one shape twice: dense, and then with a gap after every row."""
    trial.verify(trial.inputs(**case.params), case.ordinary, case.float64)
    args = trial.inputs(**case.params)
    rows = {
        name: layouts.padded(tensor)
        for name, tensor in calling.floats(args).items()
        if tensor.dim() > 1 and layouts.may_have_gaps(trial.spec, name, tensor)
    }
    if not rows:
        pytest.skip("no input may have a gap after each row")
    with explaining(f"in a later call of the same shape, with a gap after each row of {' and '.join(rows)}"):
        with layouts.refusable(trial):
            call = trial.attempt(calling.with_tensors(args, rows), trial.gradients)
        trial.assess(call, case.ordinary, case.float64)


def _dtype_variants(subject: Subject) -> list[Variant]:
    return [variant for variant in first_probe(subject) if subject.first_dtype]


@check(_dtype_variants)
def changed_dtype(trial: Trial, case: Case, context: RunContext) -> None:
    """Calls on one shape twice: in this dtype, and then in the table's next."""
    rows = context.suite.rows(trial.spec.name)
    allowed = [getattr(torch, name) for name in rows if name != dtype_name(trial.dtype)]
    if not (others := [dtype for dtype in allowed if dtype in (case.dtypes or allowed)]):
        pytest.skip("the kernel is tested in one dtype only")
    trial.verify_case(case)
    # Its errors belong to another row of the table, and so stay out of this record.
    record = dataclasses.replace(trial.record, measures=[])
    other = dataclasses.replace(trial, dtype=others[0], row=rows[dtype_name(others[0])], record=record)
    with explaining(f"in a later call of the same shape in {others[0]}"):
        other.verify_case(case)
