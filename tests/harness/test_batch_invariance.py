"""A kernel whose order of sums follows the batch fails if it promises batch invariance, and only then."""

import dataclasses

import pytest
import torch

from kernelgate import Batch, Fault

from . import serving
from .running import run_check, trial_for
from .test_repeated_calls import SPEC_OF_PRODUCT


@pytest.fixture
def run(context):
    def run(spec, function, **declared):
        # Rounding to 16 bits would hide most differences in such small results.
        trial = dataclasses.replace(trial_for(context, spec, function, **declared), dtype=torch.float32)
        run_check(trial, "batch_invariance")

    return run


def test_invariant_kernels_pass(run):
    run(serving.PAGED, serving.decoder(parts=lambda *_: 3))
    run(serving.PACKED, serving.centring())


SPLITS = {
    "a lone sequence": (lambda table, longest, at: 4 if len(table) == 1 else 1, "alone"),
    "the batch size": (lambda table, longest, at: 4 if len(table) < 32 else 1, "copies"),
    "the maximum": (lambda table, longest, at: 4 if longest > 256 else 1, "too large"),
    "the table's width": (lambda table, longest, at: 4 if table.shape[1] > 16 else 1, "too large"),
    "the place in the batch": (lambda table, longest, at: 1 + at % 2 * 3 if at < 3 else 4, "alone|copies"),
    "the pages": (lambda table, longest, at: 1 + int(table[at, 0]) % 4, ""),
}


@pytest.mark.parametrize(("parts", "batch"), SPLITS.values(), ids=SPLITS)
def test_splits_that_follow_the_batch_fail(run, parts, batch):
    with pytest.raises(Fault, match=rf"({batch}).*\nout depends on the batch: "):
        run(serving.PAGED, serving.decoder(parts=parts))


def test_tiles_that_follow_a_sequences_offset_fail_where_invariance_is_asked_for(run):
    run(serving.PACKED, serving.centring(lambda start, exact: 0 if exact else start))
    with pytest.raises(Fault, match="out depends on the batch"):
        run(serving.PACKED, serving.centring(lambda start, exact: start))


def test_an_implementation_that_says_so_is_invariant_unasked(run):
    with pytest.raises(Fault, match="out depends on the batch"):
        run(serving.PACKED, serving.centring(lambda start, exact: 0 if exact else start), batch_invariant=True)


def test_gradients_are_held_to_it_too(run):
    def product(a, b):
        a = a.clone()
        a.register_hook(lambda grad: grad / 3 * 3 if len(a) == 1 else grad)
        return a * b

    spec = dataclasses.replace(SPEC_OF_PRODUCT, batch=Batch("row", invariant=False))
    with pytest.raises(LookupError):
        run(spec, product)
    with pytest.raises(Fault, match="da depends on the batch"):
        run(spec, product, batch_invariant=True)


def test_a_misspelt_declaration_is_refused():
    with pytest.raises(ValueError, match="'tabel'; the nearest is 'table'"):
        dataclasses.replace(serving.PAGED, batch=Batch("sequence", pages={"page": "tabel"}))
