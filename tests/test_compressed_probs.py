"""`compressed_probs`: each head's softmax over its visible compressed keys, summed over the heads of a group."""

import pytest
import torch

from kernelgate.expected import Expected
from kernelgate.kernels.compressed_probs import compressed_probs
from kernelgate.references import compressed_probs as references
from kernelgate.spec import Case, Output, Spec, Work

from ._compressed import (
    BENCHMARKS,
    CASES,
    DOMAIN,
    INPUTS,
    INVALID,
    bytes_moved,
    make_inputs,
    model,
    packed,
    visible_flops,
)
from ._compressed_properties import PackedSequences
from ._contracts import ARCHITECTURES

SPEC = Spec(
    kernel=compressed_probs,
    inputs=INPUTS,
    outputs=[Output("probs", ("key_head", "query", "key"))],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.reference,
    expected=references.expected,
    low_precision=references.low_precision,
    factors=("q", "k"),
    invalid=INVALID,
    domain=DOMAIN,
    independent=("query", "key_head"),
    propagates_nan=("q", "k"),
    benchmarks=[*BENCHMARKS, Case("10xT32768-x10", model([32768] * 10), rivals=())],
    # The softmax needs two passes, since the scores are never stored.
    work=lambda args, backward: Work(2 * visible_flops(args), bytes_moved(args, args["k"].shape[1])),
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


class TestPackedSequences(PackedSequences):
    output = "probs"
    hidden = 0.0


@pytest.mark.parametrize("q_std", [1.0, 30.0])
def test_a_row_that_sees_any_key_sums_to_the_group_size(trial, q_std):
    args = trial.inputs(**packed([9, 75], 4, 1, heads=(3, 1), q_std=q_std))
    results = trial.run(args)
    expected = trial.expect(args, results)["probs"]
    sees_a_key = torch.cat([torch.arange(9), torch.arange(75)]).to(trial.device) >= 3
    # The errors of a row may all have one sign, so its magnitudes add up.
    sums = Expected(3.0 * sees_a_key[None, :, None], expected.magnitude.sum(dim=2, keepdim=True), expected.terms)
    row_sums = results["probs"].double().sum(dim=2, keepdim=True).to(trial.dtype)
    trial.judge({"probs": row_sums}, {"probs": sums})
