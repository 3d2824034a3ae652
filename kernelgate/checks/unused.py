"""Poison in the elements of an input that must not be read, such as a cache's unused slots."""

import dataclasses
from collections.abc import Mapping

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Subject, Variant, check
from kernelgate.numerics import calling, compare
from kernelgate.runtime.dependence import Dependence, Pool, is_integer
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Call, Trial, explaining


def _variants(subject: Subject) -> list[Variant]:
    """Without a declaration, it takes a table of integers to make an input a paged cache."""
    declared = any(each.unused == "anything" for each in subject.spec.inputs)
    probes = subject.probes if subject.in_full else []
    return [
        Variant(x) for x in probes if declared or any(map(is_integer, calling.tensors(subject.meta_inputs(x)).values()))
    ]


@check(_variants)
def unused_elements(trial: Trial, case: Case) -> None:
    """Fills what the reference doesn't depend on with NaN, and then with the largest number.

    That concerns inputs whose `unused` is "anything", and paged caches. A dense kernel may multiply by 0 what it masks.
    """
    args = trial.inputs(**case.params)
    try:
        dependence = Dependence(trial.spec, args)
    except (RuntimeError, TypeError) as error:
        pytest.skip(f"autograd can't tell on which elements the reference depends: {str(error).splitlines()[0]}")
    kinds = {name: each.unused if (each := trial.spec.input(name)) else None for name in calling.floats(args)}
    masks = dependence.unused([name for name, kind in kinds.items() if kind == "anything"])
    masks |= _in_paged_caches(trial, args, dependence, [name for name, kind in kinds.items() if kind is None])
    if not masks:
        pytest.skip('it found no paged cache with unused slots, nor such elements where `unused` is "anything"')
    for value in ("NaN", "the largest number"):
        counts = " and ".join(f"{int(mask.sum()):,} of {name}" for name, mask in masks.items())
        way_out = 'if they must be finite, declare their `unused` as "finite"'
        with explaining(f"with {value} in the elements on which the reference doesn't depend, {counts} ({way_out})"):
            trial.assess(_attempt(trial, args, masks, nan=value == "NaN"), case.ordinary, case.float64)


def _in_paged_caches(trial: Trial, args: Arguments, dependence: Dependence, names: list[str]) -> dict[str, Tensor]:
    pools = {name: pool for name, pool in dependence.pools().items() if name in names}
    masks = {name: _empty_slots(mask, pools[name]) for name, mask in dependence.unused(pools).items()}
    masks = {name: mask for name, mask in masks.items() if mask.any()}
    if any(pools[name].used.dim() > 2 and (mask & pools[name].used).any() for name, mask in masks.items()):
        return masks
    # Where only whole items are unused, they may be experts or embeddings, of which a dense kernel reads them all.
    remote = {name: mask & pools[name].remote for name, mask in masks.items()}
    if not any(mask.any() for mask in remote.values()):
        return {}
    results = _attempt(trial, args, remote, nan=True).results
    clean = trial.attempt(args, trial.gradients).results
    return masks if all(torch.equal(results[name].isnan(), x.isnan()) for name, x in clean.items()) else {}


def _empty_slots(unused: Tensor, pool: Pool) -> Tensor:
    """A page fills from its start, so slots left of a window hold tokens. Channels that no page uses are no slots."""
    for dim in range(1 - pool.used.dim(), 0):
        unused = unused.flip(dim).cummin(dim).values.flip(dim)
    return unused & ~unused.flatten(0, -2).all(0)


def _attempt(trial: Trial, args: Arguments, masks: Mapping[str, Tensor], nan: bool) -> Call:
    """Makes a call with poison under the `masks`, and returns it as if it had been made on `args`."""
    clean = calling.tensors(args)
    values = {name: torch.nan if nan else torch.finfo(clean[name].dtype).max for name in masks}
    spoilt = {
        name: clean[name].double().masked_fill(masks[name], x).to(clean[name].dtype) for name, x in values.items()
    }
    call = trial.attempt(calling.with_tensors(args, spoilt), trial.gradients)
    for name, updated in calling.select(call.results, masks).items():
        left_alone = masks[name] & compare.same_bits(updated, spoilt[name])
        call.results[name] = compare.bits(clean[name]).where(left_alone, compare.bits(updated)).view(updated.dtype)
    return dataclasses.replace(call, args=args)
