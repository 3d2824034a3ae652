"""A kernel that reads a cache's unused slots fails with no declaration, and a dense one may multiply by 0."""

import dataclasses

import pytest
import torch

from kernelgate import Case, Fault, Input, Output, Spec

from . import serving
from .running import run_check, trial_for

READ = r"with NaN in the elements on which the reference doesn't depend, .*\nout: .* NaN"


class NothingPoisoned(Exception):
    pass


@pytest.fixture
def run(context):
    def run(spec, function, **changes):
        try:
            run_check(trial_for(context, dataclasses.replace(spec, **changes), function), "unused_elements")
        except pytest.skip.Exception as skip:
            raise NothingPoisoned(skip.msg) from None

    return run


def declaring(spec, unused):
    return [dataclasses.replace(each, unused=unused) if each.name in "kv" else each for each in spec.inputs]


def page_by_page(q, k, v, table, lens, longest):
    """No tensor is an index here."""
    k, v = (torch.stack([pool[page] for page in table.flatten().tolist()]) for pool in (k, v))
    return serving.gathering(q, k, v, torch.arange(table.numel(), device=q.device).view(table.shape), lens)


@pytest.mark.parametrize(
    "reference", [serving.gathering, serving.masking, page_by_page, torch.no_grad()(serving.gathering)]
)
def test_reading_the_tail_of_a_page_fails_however_the_reference_is_written(run, reference):
    """One sequence has a single key. No result depends on its value, but any kernel reads it."""
    run(serving.PAGED, serving.decoder(), reference=reference)
    with pytest.raises(Fault, match=READ):
        run(serving.PAGED, serving.decoder(tail=True), reference=reference)


def test_a_kernel_may_multiply_the_slots_left_of_its_window_by_zero(run):
    def sliced(q, k, v, table, lens, longest):
        return v[table[:, 0].long()][:, 3:9].sum(1)

    def weighted(end):
        weights = torch.arange(end) >= 3
        weights[9:] = False
        return lambda q, k, v, table, *_: (v[table[:, 0].long(), :end].float() * weights.to(q)[:, None]).sum(1).to(q)

    run(serving.PAGED, weighted(9), reference=sliced)
    with pytest.raises(Fault, match=READ):
        run(serving.PAGED, weighted(10), reference=sliced)


def test_a_kernel_may_declare_that_unused_slots_are_finite(run):
    with pytest.raises(NothingPoisoned):
        run(serving.PAGED, serving.decoder(tail=True), inputs=declaring(serving.PAGED, "finite"))


def test_a_maximum_over_unused_slots_fails_though_it_passes_over_nan(run):
    def decode(q, k, v, table, lens, longest):
        out = serving.decoder()(q, k, v, table, lens)
        return out * (k[table[:, 0].long()].float().nan_to_num(0).amax() < 1e4)

    with pytest.raises(Fault, match="with the largest number in"):
        run(serving.PAGED, decode)


def test_a_cache_that_is_appended_to_keeps_its_poison(run):
    def appending(decode):
        def step(q, k, v, table, lens, longest):
            last = lens.long() - 1
            v[table.gather(1, last[:, None] // serving.PAGE)[:, 0].long(), last % serving.PAGE] = q
            return decode(q, k, v, table, lens)

        return step

    inputs = [dataclasses.replace(each, in_place=each.name == "v") for each in serving.PAGED.inputs]
    spec = dataclasses.replace(serving.PAGED, inputs=inputs, reference=appending(serving.gathering))
    run(spec, appending(serving.decoder()))
    with pytest.raises(Fault, match=READ):
        run(spec, appending(serving.decoder(tail=True)))


def _spec(reference, make_inputs, **inputs):
    declared = [Input(name, axes) for name, axes in inputs.items()]
    outputs, cases = [Output("out", ("row", "dim"))], [Case("small", probe=True, ordinary=False)]
    return Spec(
        kernel=reference, reference=reference, inputs=declared, outputs=outputs, make_inputs=make_inputs, cases=cases
    )


def test_a_dense_kernel_may_multiply_padding_by_zero_unless_it_declares_otherwise(run):
    def sliced(v, lens, positions):
        return torch.stack([rows[:length].sum(0) for rows, length in zip(v, lens.tolist(), strict=True)])

    def dense(v, lens, positions):
        return (v.float() * (positions < lens[:, None])[..., None]).sum(1).to(v.dtype)

    def make_inputs(draw):
        return {"v": draw.normal(3, 9, 8), "lens": draw.int32([2, 0, 1]), "positions": draw.int32(range(9))}

    spec = _spec(sliced, make_inputs, v=("row", "key", "dim"))
    with pytest.raises(NothingPoisoned, match="no paged cache"):
        run(spec, dense)
    with pytest.raises(Fault, match=READ):
        run(spec, dense, inputs=declaring(spec, "anything"))


def test_whole_items_are_poisoned_only_for_a_kernel_that_follows_the_indices(run):
    def lookup(v, slots):
        return v[slots] * (slots >= 0)[:, None]

    def skipping(v, slots):
        return v[slots[:-1]].index_select(0, slots.new_tensor([0, 1, 2, 0])) * (slots >= 0)[:, None]

    def formula(v, slots):
        return torch.cat([v[slots[:-1]], torch.zeros_like(v[:1])])

    def one_hot(v, slots):
        return (slots[:, None] == torch.arange(len(v), device=v.device)).to(v.dtype) @ v

    spec = _spec(
        formula, lambda draw: {"v": draw.normal(20, 8), "slots": draw.int32([7, 3, 12, -1])}, v=("slot", "dim")
    )
    run(spec, skipping)
    with pytest.raises(NothingPoisoned):
        run(spec, one_hot)
    with pytest.raises(Fault, match=READ):
        run(spec, lookup)
