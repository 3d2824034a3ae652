"""`compressed_scores`: each query's base-2 logits against the compressed keys that it may see, and −∞ elsewhere."""

import math

from kernelgate.kernels.compressed_scores import compressed_scores
from kernelgate.references import compressed_scores as references
from kernelgate.spec import Case, Output, Spec, Work

from ._compressed import BENCHMARKS, CASES, DOMAIN, INPUTS, INVALID, bytes_moved, make_inputs, model, visible_flops
from ._compressed_properties import PackedSequences
from ._contracts import ARCHITECTURES

SPEC = Spec(
    kernel=compressed_scores,
    inputs=INPUTS,
    outputs=[Output("scores", ("head", "query", "key"))],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.reference,
    expected=references.expected,
    low_precision=references.low_precision,
    invalid=INVALID,
    domain=DOMAIN,
    independent=("query", "head"),
    propagates_nan=("q", "k"),
    # Ten times the tokens, in shorter sequences: at 32768 each, the scores alone would take 43 GB.
    benchmarks=[*BENCHMARKS, Case("40xT8192-x10", model([8192] * 40), rivals=())],
    work=lambda args, backward: Work(visible_flops(args), bytes_moved(args, args["q"].shape[1])),
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


class TestPackedSequences(PackedSequences):
    output = "scores"
    hidden = -math.inf
