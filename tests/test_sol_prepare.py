"""`sol_prepare`: each block's mean key and summed values, and the threshold above which it routes to another block."""

import dataclasses
import math

import pytest
import torch

from kernelgate import Case, Domain, Input, Invalid, Maybe, OneOf, Output, Size, Spec
from kernelgate.checks.state import cuda_graph
from kernelgate.expected import Rounding
from kernelgate.kernels._sol_prepare_statistics import statistics_of
from kernelgate.kernels._sol_prepare_thresholds import write_thresholds
from kernelgate.kernels.sol_prepare import sol_prepare
from kernelgate.numerics import compare
from kernelgate.references import sol_prepare as references
from kernelgate.runtime import launches

from ._contracts import ARCHITECTURES, BF16
from ._domains import HEAD_DIM, LENGTH, SCALE, interpreting, now_and_then, tiles
from ._far_end import assert_last_copy_is_right, at_far_end

MODES = ("diag", "exact")


def make_inputs(draw, shape, q_std=1.0, k_std=1.0, q_offset=0.0, k_offset=0.0, trend=0.0, fused=False, **options):
    """An offset shifts each channel by ± that much. A `trend` along the tokens correlates the channels of the keys."""
    batch, tokens, heads, dim = shape
    if fused:
        return dict(zip("qkv", draw.normal(batch, tokens, 3, heads, dim).unbind(dim=2), strict=True), **options)
    signs = draw.normal(heads, dim).sign().float()
    k_mean = k_offset * signs
    if trend:
        k_mean = k_mean + torch.linspace(-trend, trend, tokens, device=draw.device)[:, None, None] * signs
    q = draw.normal(*shape, mean=q_offset * signs, std=q_std)
    return {"q": q, "k": draw.normal(*shape, mean=k_mean, std=k_std), "v": draw.normal(*shape), **options}


def in_both_modes(name, params, **traits):
    return [Case(f"{mode}-{name}", {**params, "thresh_type": mode}, **traits) for mode in MODES]


def sized(batch, tokens, heads, dim, **rest):
    return {"shape": (batch, tokens, heads, dim), **rest}


CASES = [
    *in_both_modes("T32760-H12", sized(1, 32760, 12, 128), gpu_only=True),
    *in_both_modes("T75600-H40", sized(1, 75600, 40, 128), gpu_only=True, dtypes=BF16),
    *in_both_modes("T32760-offset-4", sized(2, 32760, 3, 128, q_offset=4.0, k_offset=4.0), gpu_only=True),
    Case("exact-T75600-trend", sized(1, 75600, 4, 128, q_offset=1.0, trend=2.0, thresh_type="exact"), gpu_only=True),
    Case("beyond-int32", sized(2, 75600, 40, 128, fused=True, thresh_type="exact"), gpu_only=True, dtypes=BF16),
    Case("66000-heads", sized(330, 2, 200, 8, thresh_type="exact"), many_programs=True, ordinary=False, dtypes=BF16),
    Case("exact-B2-T131-H5", sized(2, 131, 5, 24, tau=1.5, scale=0.3, thresh_type="exact"), probe=True),
    Case("B3-T197-H2-D128", sized(3, 197, 2, 128), loose=True),
    Case("exact-B2-T270-H2-D128", sized(2, 270, 2, 128, thresh_type="exact"), loose=True, dtypes=BF16),
    # The audit scores `allclose` on this one.
    Case("regular-B2-T256-H2-D128", sized(2, 256, 2, 128, thresh_type="exact"), dtypes=BF16),
    *in_both_modes("B1-T1-H1", sized(1, 1, 1, 8), ordinary=False, dtypes=BF16),
    Case("B1-T63-H3", sized(1, 63, 3, 24)),
    Case("B2-T64-H1", sized(2, 64, 1, 24)),
    *in_both_modes("B1-T65-H2", sized(1, 65, 2, 24)),
    *in_both_modes("B2-T257-H2-D136", sized(2, 257, 2, 136), dtypes=BF16),
    Case("exact-T200-D256", sized(1, 200, 3, 256, thresh_type="exact")),
    *in_both_modes("offset-4", sized(1, 500, 2, 128, q_offset=4.0, k_offset=4.0)),
    # E[x²] − E[x]² fails here even in float32.
    *in_both_modes("k-offset-100", sized(1, 500, 2, 24, k_offset=100.0)),
    Case("exact-trend", sized(1, 500, 2, 128, trend=2.0, thresh_type="exact")),
    *in_both_modes("q-times-8", sized(1, 450, 2, 24, q_std=8.0)),
    Case("negative-tau-and-scale", sized(1, 450, 2, 24, tau=-0.5, scale=-0.4)),
    Case("q-zero", sized(1, 130, 2, 24, q_std=0.0), ordinary=False),
    *in_both_modes("k-constant", sized(1, 130, 2, 24, k_std=0.0, k_offset=3.0), ordinary=False),
    Case("no-batch", sized(0, 70, 2, 24), ordinary=False),
    Case("no-tokens", sized(2, 0, 3, 24, thresh_type="exact"), ordinary=False),
    Case("no-heads", sized(2, 70, 0, 24), ordinary=False),
]

DOMAIN = Domain(
    {
        "batch": Size(0, 64),
        "tokens": LENGTH,
        "heads": Size(0, 64),
        "dim": HEAD_DIM,
        "thresh_type": OneOf(*MODES),
        "tau": Maybe(OneOf(1.5, 0.0, -0.5), share=0.3),
        "scale": SCALE,
        "q_offset": now_and_then(4.0),
        "k_offset": now_and_then(4.0),
        "trend": now_and_then(2.0),
    },
    params=sized,
    cost=lambda shape, **_: interpreting(shape[0] * shape[2] * tiles(shape[1]) / 4),
    ordinary=lambda shape, scale=None, **_: shape[1] >= 63 and scale != 0,
)

SPEC = Spec(
    kernel=sol_prepare,
    inputs=[Input(name, ("batch", "token", "head", "dim")) for name in "qkv"],
    outputs=[
        Output("kc", ("batch", "block", "head", "dim")),
        Output("vc", ("batch", "block", "head", "dim")),
        Output("threshold", ("batch", "block", "head"), dtype=torch.float32),
    ],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.reference,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("q", "k"),
    domain=DOMAIN,
    independent=("batch", "head"),
    propagates_nan=("q", "k", "v"),
    invalid=[
        Invalid("q-rank", "q", lambda args: {"q": args["q"][0]}),
        Invalid("k-shorter", "k", lambda args: {"k": args["k"][:, :-1]}),
        Invalid("v-fewer-heads", "v", lambda args: {"v": args["v"][:, :, :1]}),
        Invalid("mixed-dtypes", "v", lambda args: {"v": args["v"].double()}),
        Invalid("mixed-devices", "k", lambda args: {"k": args["k"].to("meta")}),
        Invalid("head-dim-12", "q", lambda args: {name: args[name][..., :12] for name in "qkv"}),
        Invalid("unknown-mode", "thresh_type", lambda args: {"thresh_type": "full"}),
        Invalid("tau-text", "tau", lambda args: {"tau": "1"}),
        Invalid("scale-infinite", "scale", lambda args: {"scale": float("inf")}),
    ],
    benchmarks=[
        *reversed(in_both_modes("T32760-H12", sized(1, 32760, 12, 128))),
        *in_both_modes("T75600-H40", sized(1, 75600, 40, 128)),
        Case("near-B4-T8191-H24-D64", sized(4, 8191, 24, 64), rivals=()),
        Case("near-T20011-H16-float16", sized(1, 20011, 16, 128), dtypes=(torch.float16,), rivals=()),
        *in_both_modes("T327600-H12-x10", sized(1, 327600, 12, 128), rivals=()),
    ],
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


@pytest.mark.parametrize("tokens", [63, 65, 130])
def test_the_last_block_counts_only_its_real_tokens(trial, tokens):
    ones = trial.draw.full(1, tokens, 2, 24, value=1.0)
    results = trial.run({"q": ones, "k": ones, "v": ones})
    assert results["kc"].unique().tolist() == [1.0]
    assert results["vc"][0, :, 0, 0].tolist() == [64] * (tokens // 64) + [tokens % 64]


def test_with_one_live_channel_the_two_modes_agree(trial):
    args = trial.inputs(**sized(1, 450, 2, 24, thresh_type="exact"))
    args["q"][..., 1:] = 0
    results = trial.run(args)
    diagonal = trial.run(args | {"thresh_type": "diag"})["threshold"]
    expected = trial.expect(args, results)
    trial.judge(results, expected | {"threshold": dataclasses.replace(expected["threshold"], value=diagonal)})


@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize(("name", "value"), [("q", 0), ("k", 3)])
def test_channels_that_add_no_variance_leave_that_of_the_others(trial, name, value):
    args = trial.inputs(**sized(1, 256, 2, 128, thresh_type="exact"))
    args[name][..., :64] = value
    trial.verify(args)


@pytest.mark.dtypes(torch.bfloat16)
def test_a_variance_that_cancels_to_zero_has_a_root(trial):
    # In every block k₂ = k₀ + k₁ exactly, and q̄ takes the difference. Rounding leaves some variances below zero.
    args = trial.inputs(**sized(1, 256, 16, 8, q_std=0.0, thresh_type="exact"))
    k = trial.draw.uniform(1, 4, 16, 8, bound=64).round().repeat_interleave(64, dim=1)
    k[..., 2] = k[..., 0] + k[..., 1]
    args["k"], args["q"][..., :2], args["q"][..., 2] = k, 8, -8
    assert trial.run(args)["threshold"].isfinite().all()


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("thresh_type", MODES)
def test_a_threshold_is_judged_by_the_kc_that_came_with_it(trial, thresh_type):
    args = trial.inputs(**sized(1, 1000, 2, 24, q_offset=4.0, k_offset=4.0, thresh_type=thresh_type))
    ours = trial.run(args)
    # Another order of summation may tip a mean that lies near a tie the other way.
    kc = (trial.expect(args, ours)["kc"].value * (1 + Rounding(trial.dtype).unit / 8)).to(trial.dtype)
    threshold = references.threshold(args["q"].float(), kc, thresh_type=thresh_type).value
    theirs = ours | {"kc": kc, "threshold": threshold}
    trial.judge(theirs, trial.expect(args, theirs))

    limits = trial.row.for_output("threshold")
    mismatched = compare.strict("threshold", threshold, trial.expect(args, ours)["threshold"], limits, ordinary=False)
    assert not mismatched.passed, "the two roundings are too alike to show which one the reference used"


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize(("thresh_type", "blocks"), [("diag", 577), ("exact", 577), ("exact", 513)])
def test_thresholds_of_more_blocks_than_any_tile_holds(trial, thresh_type, blocks):
    # Starts from the summaries: the interpreter would take too long over the tokens behind them.
    q_mean, kc = trial.draw.normal(2, blocks, 2, 24).float(), trial.draw.normal(2, blocks, 2, 24, mean=1.0)
    threshold = q_mean.new_full((2, blocks, 2), math.nan)
    write_thresholds(q_mean, kc, threshold, tau=1.0, log2_scale=1.0, exact=thresh_type == "exact")
    q = q_mean.double().repeat_interleave(64, dim=1)
    expected = references.threshold(q, kc, scale=math.log(2), thresh_type=thresh_type)
    trial.judge({"threshold": threshold}, {"threshold": expected}, ordinary=True)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_summaries_beyond_int32_are_reached(trial):
    args = trial.inputs(**sized(1, 130, 3, 8, thresh_type="exact"))
    # In the other configuration, a few programs would go through all the copies.
    with launches.forcing(0):
        assert_last_copy_is_right(trial, args, copies=2**28, axes=["batch"], programs=3)


@pytest.mark.own_code
@pytest.mark.gpu
@pytest.mark.dtypes(torch.bfloat16)
def test_the_second_stream_forks_and_joins_in_a_cuda_graph(trial):
    with launches.forcing(1) as picks:
        cuda_graph(trial, next(case for case in CASES if case.probe))
    assert {taken for _, _, taken in picks} == {"alongside"}


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_the_blocks_of_one_head_may_span_more_than_int32(trial):
    alone = trial.draw.normal(1, 3, 1, 8)
    with at_far_end(trial):
        kc = alone.new_empty((1, 3, 2**27, 8))
        kc[:, :, -1:].copy_(alone)
        found, expected = (statistics_of(summaries, correlations=True) for summaries in (kc, alone))
    torch.testing.assert_close([part[-1:] for part in found], list(expected), rtol=0, atol=0)
