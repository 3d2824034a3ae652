"""`attn_residual_merge`: folds the current block's partial sum into phase 1's result for one query."""

import math

import pytest
import torch

from kernelgate import Domain, Input, Invalid, Output, Spec
from kernelgate.kernels.attn_residual_merge import attn_residual_merge
from kernelgate.references import attn_residual as phase_1
from kernelgate.references import attn_residual_merge as references

from ._contracts import ARCHITECTURES, BF16, judge_against
from ._domains import interpreting, now_and_then
from ._far_end import assert_last_copy_is_right
from ._residual import COARSE_EPS, INVALID_EPS, PARAMETERS, case, draw_queries, ordinary_for_any_seed, widen, with_eps

ROWS = ("batch", "token", "channel")


def make_inputs(draw, *, T, D, B=1, eps=None, std=1, lse_mean=0, **query):
    partial, out = (draw.normal(B, T, D, std=std) for _ in range(2))
    # The sum has bits that the dtype under test lacks, as a real lse does.
    lse = draw.normal(B, T).float() + draw.normal(B, T).float() / 7 + lse_mean
    return with_eps({"partial": partial, "query": draw_queries(draw, D, **query), "out": out, "lse": lse}, eps)


CASES = [
    case(B=2, T=3, D=408, eps=COARSE_EPS, probe=True),
    # The audit scores `allclose` on this one.
    case("regular-", B=2, T=4, D=256, dtypes=BF16),
    case(T=1, D=1, dtypes=BF16),
    case(B=3, T=23, D=64, loose=True),
    case(B=2, T=5, D=136, loose=True),
    # Rows that are no whole number of vectors, around one warp's 512 channels.
    case(T=3, D=511, dtypes=BF16),
    case(T=3, D=512),
    case(T=3, D=513, dtypes=BF16),
    # Long sums of zero mean show a narrow accumulator: over channels, and over tokens for ∂query.
    case(T=7, D=8192),
    case(T=4001, D=128, gpu_only=True),
    case(B=4, T=2048, D=2048, gpu_only=True, dtypes=BF16),
    case(T=5, D=64, gain=8),
    case(T=5, D=64, unit_queries=True),
    # The mean square is about eps.
    case(T=5, D=64, std=2**-4, eps=COARSE_EPS),
    case(T=5, D=64, eps=0.0),
    # Squares overflow float16.
    case(T=5, D=64, std=1000),
    # One side all but vanishes.
    case(T=5, D=64, lse_mean=12),
    case(T=5, D=64, lse_mean=-12),
    case(T=5, D=64, lse_mean=100_000, float64=True),
    case(T=0, D=16),
    case(B=0, T=5, D=16),
    case(B=3, T=21_851, D=8, many_programs=True, dtypes=BF16),
    # partial and out have more than 2³¹ elements.
    case(T=1_048_583, D=2048, gpu_only=True, dtypes=BF16),
]

BENCHMARKS = [
    case(B=4, T=2048, D=2048),
    case("near-", B=4, T=8192, D=512, rivals=()),
    case("near-", B=3, T=3001, D=1536, rivals=()),
    case("near-", B=1, T=2048, D=7168, rivals=()),
    case("near-", "-float16", B=4, T=2048, D=2048, dtypes=(torch.float16,), rivals=()),
    case(suffix="-x10", B=40, T=2048, D=2048, rivals=()),
]

SPEC = Spec(
    kernel=attn_residual_merge,
    inputs=[
        Input("partial", ROWS, grad="dpartial"),
        Input("query", ("channel",), grad="dquery"),
        Input("out", ROWS, grad="dout"),
        Input("lse", ("batch", "token"), grad="dlse", dtype=torch.float32),
    ],
    outputs=[Output("merged", ROWS, differentiable=True)],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.attn_residual_merge,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("query", "partial"),
    invalid=[
        Invalid("fewer-channels", "query", lambda args: {"query": args["query"][8:]}),
        Invalid("fewer-rows", "out", lambda args: {"out": args["out"][:, 1:]}),
        Invalid("fewer-lse", "lse", lambda args: {"lse": args["lse"][:, 1:]}),
        Invalid("narrow-lse", "lse", lambda args: {"lse": args["lse"].bfloat16()}),
        Invalid(
            "too-wide", "partial", lambda args: {name: widen(args[name], 8193) for name in ("partial", "query", "out")}
        ),
        *INVALID_EPS,
    ],
    benchmarks=BENCHMARKS,
    domain=Domain(
        {**PARAMETERS, "lse_mean": now_and_then(12, -12)},
        cost=lambda T, D, B=1, **_: max(2 * B * T * D, interpreting(B * T / 4)),
        ordinary=ordinary_for_any_seed,
    ),
    independent=("batch", "token"),
    propagates_nan=("partial", "query", "out", "lse"),
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


@pytest.mark.parametrize("eps", [2**-23, COARSE_EPS])
@pytest.mark.parametrize("blocks", [0, 1, 5])
def test_it_equals_phase_1_with_the_partial_sum_appended(trial, blocks, eps):
    args = trial.inputs(B=2, T=3, D=72, eps=eps)
    values, queries = trial.draw.normal(blocks, 2, 3, 72).double(), args["query"].double()[None]
    out, lse = phase_1.attn_residual(values, queries, eps)
    # Phase 1's output reaches the merge rounded, and the earlier blocks' weight passes that rounding on.
    args |= {"out": out[0].to(trial.dtype), "lse": lse[0].float()}
    appended, total = phase_1.attn_residual(torch.cat([values, args["partial"].double()[None]]), queries, eps)
    rounding = (lse - total).exp()[0, ..., None] * (args["out"] - out[0])
    judge_against(trial, args, {"merged": appended[0] + rounding})


def test_after_no_blocks_the_gradient_passes_straight_through(trial):
    args = trial.inputs(T=3, D=72)
    call = trial.verify(args | {"out": torch.zeros_like(args["out"]), "lse": torch.full_like(args["lse"], -math.inf)})
    assert torch.equal(call.results["merged"], args["partial"])
    assert torch.equal(call.results["dpartial"], call.grads["merged"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    # Forward only, since the backward pass sums over all the copies.
    assert_last_copy_is_right(trial, trial.inputs(T=1, D=520), copies=2**22, axes=["batch"], backward=False)
