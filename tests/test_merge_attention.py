"""`merge_attention`: joins the results of attention over disjoint keys, forward and backward."""

import math

import pytest
import torch

from kernelgate import Batch, Domain, Input, Invalid, Maybe, OneOf, Output, Size, Spec, Work
from kernelgate.kernels.merge_attention import merge_attention
from kernelgate.references import merge_attention as references
from kernelgate.references.attention import attention

from ._contracts import ARCHITECTURES, BF16, HALVES, case, judge_against
from ._domains import LENGTH, interpreting, now_and_then
from ._far_end import assert_last_copy_is_right, at_far_end
from ._sequences import changed


def make_inputs(draw, *, K, T, H, Dv, spread=1, shift=0, mean=0, empty=0):
    """The lses lie `spread` around `shift`, and the outs around `mean`. A share is `empty`: −∞ and NaN."""
    outs = draw.normal(K, T, H, Dv, mean=mean)
    lses = draw.normal(K, H, T, mean=shift, std=spread, dtype=torch.float32)
    if empty:
        hidden = draw.uniform(K, H, T, dtype=torch.float32) < 2 * empty - 1
        outs, lses = outs.masked_fill_(hidden.mT[..., None], math.nan), lses.masked_fill_(hidden, -math.inf)
    return {"outs": outs, "lses": lses}


def work(args, backward):
    outs, lses = args["outs"], args["lses"]
    parts = outs.nbytes + lses.nbytes
    return Work(0, (2 if backward else 1) * parts + parts / max(1, len(outs)))


SHORT = {"ordinary": False}
CASES = [
    case(K=3, T=23, H=3, Dv=72, empty=0.3, probe=True),
    # What other people's kernels take.
    case(K=2, T=19, H=4, Dv=128, probe=True, dtypes=(torch.float16,)),
    # The audit scores `allclose` on this one.
    case("regular-", K=2, T=16, H=4, Dv=64, dtypes=BF16),
    case(K=1, T=1, H=1, Dv=8, **SHORT, dtypes=BF16),
    case(K=1, T=9, H=8, Dv=64, empty=0.3, **SHORT),
    case(K=2, T=9, H=8, Dv=64, empty=0.5, **SHORT),
    case(K=4, T=9, H=8, Dv=128, loose=True),
    case(K=2, T=1, H=67, Dv=256, dtypes=BF16),
    case(K=3, T=5, H=2, Dv=512, **SHORT),
    # Many parts show a narrow accumulator, and more rows than a card has programs a sum that is kept between rows.
    case(K=67, T=9, H=8, Dv=16),
    case(K=300, T=2, H=3, Dv=8, spread=20, empty=0.5, **SHORT, dtypes=BF16),
    case(K=2, T=4099, H=2, Dv=8, dtypes=BF16),
    case(K=3, T=9, H=8, Dv=64, mean=3, **SHORT),
    # One part all but vanishes, and exponentials would overflow or underflow.
    case(K=3, T=9, H=8, Dv=64, spread=100, **SHORT),
    case(K=3, T=9, H=8, Dv=64, shift=100_000, float64=True, **SHORT),
    case(K=3, T=9, H=8, Dv=64, shift=-100_000, empty=0.3, float64=True, **SHORT),
    case(K=2, T=5, H=2, Dv=64, empty=1, **SHORT),
    case(K=0, T=5, H=2, Dv=64, **SHORT),
    case(K=2, T=0, H=2, Dv=64, **SHORT),
    case(K=2, T=65_600, H=1, Dv=8, many_programs=True, dtypes=BF16),
    case(K=2, T=1, H=65_600, Dv=8, many_programs=True, dtypes=BF16),
    case(K=5, T=4099, H=12, Dv=128, empty=0.1, gpu_only=True),
    case(K=131, T=7, H=32, Dv=128, spread=8, gpu_only=True, dtypes=HALVES),
    # Each part has more than 2³⁰ elements.
    case(K=2, T=262_147, H=32, Dv=128, gpu_only=True, dtypes=BF16),
]

BENCHMARKS = [
    case(K=2, T=16384, H=32, Dv=128),
    case(K=8, T=4096, H=32, Dv=128, rivals=()),
    case(K=64, T=64, H=32, Dv=128, rivals=()),
    case("near-", K=2, T=5001, H=16, Dv=512, rivals=()),
    case("near-", K=3, T=9001, H=64, Dv=64, rivals=()),
    case("near-", "-float16", K=2, T=16384, H=32, Dv=128, dtypes=(torch.float16,), rivals=()),
    case(suffix="-x10", K=2, T=163_840, H=32, Dv=128, rivals=()),
]

ROWS, SUMS = ("query", "head", "dim"), ("head", "query")
SPEC = Spec(
    kernel=merge_attention,
    inputs=[
        Input("outs", ("part", *ROWS), grad="douts"),
        Input("lses", ("part", *SUMS), grad="dlses", dtype=torch.float32, precision="inputs"),
    ],
    outputs=[Output("out", ROWS, differentiable=True), Output("lse", SUMS, torch.float32, differentiable=True)],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.merge_attention,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    invalid=[
        Invalid("rank", "outs", changed("outs", lambda outs: outs[0])),
        Invalid("a-list", "outs", changed("outs", list)),
        Invalid("integers", "outs", changed("outs", lambda outs: outs.int())),
        Invalid("head-dim-12", "outs", changed("outs", lambda outs: outs[..., :12])),
        Invalid("narrow-lses", "lses", changed("lses", lambda lses: lses.bfloat16())),
        Invalid("lses-elsewhere", "lses", changed("lses", lambda lses: lses.to("meta"))),
        Invalid("fewer-lses", "lses", changed("lses", lambda lses: lses[1:])),
        Invalid("tokens-before-heads", "lses", changed("lses", lambda lses: lses.mT)),
    ],
    benchmarks=BENCHMARKS,
    work=work,
    domain=Domain(
        {
            "K": Size(0, 200, usual=(2, 2, 3, 4, 8)),
            "T": LENGTH,
            "H": Size(1, 128),
            "Dv": Size(8, 512, step=8, usual=(64, 128) * 3 + (256, 512)),
            "spread": Maybe(OneOf(8, 100, 0), 0.3),
            "shift": now_and_then(1000, -1000),
            "mean": now_and_then(3),
            "empty": Maybe(OneOf(0.3, 0.9), 0.4),
        },
        cost=lambda K, T, H, Dv, **_: max(2 * max(K, 1) * T * H * Dv, interpreting((K + 4) * T * H * Dv / 16384)),
        ordinary=lambda K, T, H, spread=1, empty=0, **_: T * H * (1 - empty) >= 63 and spread > 0,
    ),
    independent=("query", "head"),
    propagates_nan=("outs", "lses"),
    compile_for=ARCHITECTURES,
    rows_optional=True,
    batch=Batch("query", invariant=False),
    takes_any_layout=True,
)


@pytest.mark.parametrize("cuts", [[20], [0, 1, 33, 33, 45]], ids=["two", "six"])
def test_parts_merged_equal_the_whole(trial, cuts):
    """Under a causal mask, some parts hold no key that a query sees. A sink is in one part alone."""
    q, k, v = (trial.draw.normal(1, length, heads, 64).double() for length, heads in [(19, 4), (50, 2), (50, 2)])
    sinks, visible = trial.draw.normal(4).double(), torch.ones(19, 50, dtype=torch.bool, device=q.device).tril(31)
    pieces = zip(k.tensor_split(cuts, 1), v.tensor_split(cuts, 1), visible.tensor_split(cuts, 1), strict=True)
    found = [
        attention(q, keys, values, bias=mask, sinks=None if number else sinks, return_lse=True)
        for number, (keys, values, mask) in enumerate(pieces)
    ]
    outs, lses = (torch.cat(parts) for parts in zip(*found, strict=True))
    args = {"outs": outs.to(trial.dtype), "lses": lses.float()}
    (out,), (lse,) = attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    # The parts reach the merge rounded, and their weights pass that rounding on.
    rounding = ((lses - lse).exp().mT[..., None] * (args["outs"] - outs)).sum(0)
    judge_against(trial, args, {"out": out + rounding, "lse": lse})


def test_beside_parts_that_count_for_nothing_a_part_keeps_its_values_and_gets_all_of_the_gradient(trial):
    args = trial.inputs(K=3, T=5, H=2, Dv=64)
    args["outs"][::2], args["lses"][::2] = math.inf, -math.inf
    call = trial.verify(args)
    assert not call.results["douts"][::2].any()
    assert not call.results["dlses"][::2].any()


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    # Forward only, since the lses would be copied.
    assert_last_copy_is_right(
        trial, trial.inputs(K=2, T=1, H=1, Dv=512), copies=2**22 + 4, axes=["query"], backward=False
    )


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_more_than_int32_rows_are_reached(trial):
    """Only the last head's last tokens are run. Memory that is never written holds zeros."""
    tokens, heads, part = 2**29, 5, trial.draw.normal(8)
    with at_far_end(trial):
        lses = torch.empty(1, heads, tokens)
        lses[0, -1, -1].fill_(3)
        out, lse = merge_attention(part.expand(1, tokens, heads, 8), lses)
    assert torch.equal(out[-1, -1], part)
    assert float(lse[-1, -1]) == pytest.approx(3)
