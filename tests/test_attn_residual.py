"""`attn_residual`: each token attends over its own N earlier block outputs, once for each of S queries."""

import math

import pytest
import torch

from kernelgate import Domain, Input, Invalid, Output, Size, Spec, Work
from kernelgate.kernels._helpers import Gpu
from kernelgate.kernels.attn_residual import attn_residual
from kernelgate.references import attn_residual as references
from kernelgate.runtime import launches

from ._contracts import ARCHITECTURES, BF16, judge_against
from ._domains import interpreting
from ._far_end import assert_last_copy_is_right
from ._residual import COARSE_EPS, INVALID_EPS, PARAMETERS, case, draw_queries, ordinary_for_any_seed, widen, with_eps
from .peers.attn_residual import PEERS


def make_inputs(draw, *, N, T, D, S, B=1, eps=None, std=1, mean=0, **queries):
    values = draw.normal(N, B, T, D, mean=mean, std=std)
    return with_eps({"values": values, "queries": draw_queries(draw, S, D, **queries)}, eps)


def work(args, backward):
    values, queries = args["values"], args["queries"]
    rows = len(queries) * values.shape[1] * values.shape[2]
    product = 2 * len(queries) * values.numel()
    moved = (1 + backward) * (values.nbytes + queries.nbytes + 4 * rows) + rows * queries[0].nbytes
    return Work((5 if backward else 2) * product, moved)


REQUIRED_SHAPES = [(1, 1, 8, 32, 1), (2, 2, 11, 64, 2), (5, 2, 17, 64, 4), (9, 1, 23, 128, 8), (10, 2, 19, 128, 8)]
REQUIRED = [
    case(
        "required-",
        **{"N": N, "B": B, "T": T, "D": D, "S": S} | options,
        loose=N in (2, 10) and not options,
        # The interpreter takes a second for 30 tokens.
        gpu_only=B * T * (1 + 2 * len(options)) > 30,
    )
    for N, B, T, D, S in REQUIRED_SHAPES
    for options in [{}, {"unit_queries": True}, {"eps": COARSE_EPS}, {"eps": COARSE_EPS, "unit_queries": True}]
]

AWKWARD = [
    case(N=5, B=2, T=3, D=408, S=4, eps=COARSE_EPS, probe=True),
    # The audit scores `allclose` on this one.
    case("regular-", N=8, B=2, T=2, D=256, S=8, dtypes=(*BF16, torch.float16)),
    case(N=1, T=1, D=1, S=1, dtypes=BF16),
    # Rows that are no whole number of vectors.
    case(N=3, T=9, D=63, S=7, dtypes=BF16),
    case(N=7, T=2, D=257, S=3, dtypes=BF16),
    # Around the tiles of 8, 16 and 32 rows.
    case(N=8, T=8, D=256, S=8),
    case(N=3, T=5, D=72, S=9),
    case(N=16, B=2, T=2, D=136, S=16),
    case(N=17, T=3, D=72, S=2),
    case(N=32, T=3, D=520, S=32),
    # Resident programs that go through several tokens each.
    case(N=2, T=11, D=776, S=3, dtypes=BF16),
    case(N=4, T=7, D=1032, S=3, dtypes=BF16),
    # A ninth source beside a resident program's tile, and a tenth, which takes a larger tile.
    case(N=9, B=2, T=4, D=1032, S=8, dtypes=BF16),
    case(N=9, T=7, D=407, S=3, eps=COARSE_EPS, dtypes=(*BF16, torch.float16)),
    case(N=9, T=4, D=64, S=8, gain=300, ordinary=False, dtypes=BF16),
    case(N=10, T=2, D=72, S=8, dtypes=BF16),
    # Several chunks of channels, and shares of ∂queries that take several tiles of tokens.
    case(N=6, T=9, D=2056, S=5, dtypes=BF16),
]

RANGES = [
    case(N=5, T=8, D=64, S=8, gain=8),
    # The mean square is about eps.
    case(N=5, T=2, D=64, S=4, std=2**-4, eps=COARSE_EPS),
    case(N=5, T=2, D=64, S=4, eps=0.0),
    # Squares overflow float16.
    case(N=5, T=2, D=64, S=4, std=1000),
]

SIZES = [
    case(N=0, T=3, D=16, S=2),
    case(N=2, T=3, D=16, S=0),
    case(N=2, T=0, D=16, S=3),
    case(N=2, B=0, T=5, D=16, S=3),
    # Long sums of zero mean show a narrow accumulator: over channels, and over tokens for ∂queries.
    case(N=8, T=2, D=8192, S=8, dtypes=BF16),
    case(N=32, T=67, D=8192, S=32, gpu_only=True),
    case(N=9, T=4001, D=128, S=8, gpu_only=True),
    case(N=8, B=4, T=509, D=2048, S=8, gpu_only=True, dtypes=BF16),
    case(N=2, B=3, T=21_851, D=8, S=4, many_programs=True, dtypes=BF16),
    # values and out have more than 2³¹ elements.
    case(N=8, T=131_101, D=2048, S=8, gpu_only=True, dtypes=BF16),
]

# flash-attn-res tunes for minutes whenever N, S or D is new, so most nearby shapes go without it.
BENCHMARKS = [
    case(N=8, B=4, T=2048, D=2048, S=8),
    case(N=8, B=4, T=4096, D=512, S=8),
    case("near-", N=8, B=3, T=5001, D=512, S=8, rivals=("flash-attn-res",)),
    case("near-", N=4, B=4, T=2048, D=2048, S=8, rivals=()),
    case("near-", N=9, B=4, T=2048, D=2048, S=8, rivals=()),
    case("near-", N=8, B=4, T=2048, D=1536, S=8, rivals=()),
    case("near-", N=8, B=2, T=2048, D=4096, S=8, rivals=()),
    case("near-", "-float16", N=8, B=4, T=2048, D=2048, S=8, dtypes=(torch.float16,), rivals=()),
    case(suffix="-x10", N=8, B=40, T=4096, D=512, S=8, rivals=()),
]

SPEC = Spec(
    kernel=attn_residual,
    inputs=[
        Input("values", ("block", "batch", "token", "channel"), grad="dvalues"),
        Input("queries", ("query", "channel"), grad="dqueries"),
    ],
    outputs=[
        Output("out", ("query", "batch", "token", "channel"), differentiable=True),
        Output("lse", ("query", "batch", "token"), torch.float32, differentiable=True),
    ],
    make_inputs=make_inputs,
    cases=[*AWKWARD, *REQUIRED, *RANGES, *SIZES],
    reference=references.attn_residual,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("queries", "values"),
    invalid=[
        Invalid("values-rank", "values", lambda args: {"values": args["values"][0]}),
        Invalid("queries-rank", "queries", lambda args: {"queries": args["queries"][0]}),
        Invalid("fewer-channels", "queries", lambda args: {"queries": args["queries"][:, 8:]}),
        Invalid("too-many-blocks", "values", lambda args: {"values": args["values"][:1].expand(33, -1, -1, -1)}),
        Invalid("too-many-queries", "queries", lambda args: {"queries": args["queries"][:1].expand(33, -1)}),
        Invalid("too-wide", "values", lambda args: {name: widen(args[name], 8193) for name in ("values", "queries")}),
        *INVALID_EPS,
    ],
    peers=PEERS,
    benchmarks=BENCHMARKS,
    work=work,
    domain=Domain(
        {"N": Size(0, 32), "S": Size(0, 32), **PARAMETERS},
        cost=lambda N, T, D, S, B=1, **_: max(2 * max(N, S) * B * T * D, interpreting(B * T)),
        ordinary=ordinary_for_any_seed,
    ),
    independent=("batch", "token", "query"),
    propagates_nan=("values", "queries"),
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


@pytest.mark.parametrize("blocks", [1, 7, 17])
def test_zero_queries_give_the_mean_of_the_blocks(trial, blocks):
    args = trial.inputs(N=blocks, T=2, D=72, S=3, gain=0, mean=3)
    mean = args["values"].double().mean(dim=0).expand(3, -1, -1, -1)
    judge_against(trial, args, {"out": mean, "lse": torch.full(mean.shape[:3], math.log(blocks))})


def test_a_query_that_points_at_one_block_returns_it(trial):
    one_hot = torch.eye(7, 64, dtype=trial.dtype, device=trial.device)
    values = one_hot[:, None, None] * trial.draw.normal(7, 2, 2, 1, mean=10)
    chosen = [6, 0, 3]
    judge_against(trial, {"values": values, "queries": 30 * one_hot[chosen]}, {"out": values[chosen]})


def test_scaling_a_block_leaves_the_lse_as_it_was(trial):
    args = trial.inputs(N=3, T=3, D=64, S=2, eps=0.0)
    _, lse = references.attn_residual(args["values"].double(), args["queries"].double(), eps=0.0)
    args["values"][1] *= 64
    judge_against(trial, args, {"lse": lse})


def test_a_nan_stays_in_its_token(trial):
    args = trial.inputs(N=3, T=4, D=64, S=2)
    args["values"][1, 0, 2, 5] = math.nan
    results = trial.verify(args).results
    assert results["out"].isnan().any(dim=3).any(dim=0).flatten().tolist() == [False, False, True, False]


@pytest.mark.dtypes(torch.float16)
def test_gradients_survive_coefficients_beyond_float16(trial):
    # δ·r is about 10⁵ here, and small queries and values bring the gradients back into range.
    args = trial.inputs(N=3, T=4, D=64, S=2, std=2**-10, gain=2**-6)
    trial.assess(trial.attempt(args, lambda results: {"lse": 300 * trial.gradients(results)["lse"]}))


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float16)
def test_coefficients_far_below_float16_lose_no_bit(trial):
    # δ is about 10⁻⁹ in the second call, and r brings ∂values back into range.
    args = trial.inputs(N=3, T=4, D=64, S=2, std=2**-20, eps=0.0)
    grad = trial.gradients(trial.run(args))["lse"]
    large, small = (trial.run(args, {"lse": grad * scale})["dvalues"].float() for scale in (2**-10, 2**-30))
    normal = small.abs() > torch.finfo(torch.float16).smallest_normal
    assert normal.any()
    assert torch.equal(small[normal], large[normal] * 2**-20)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float16)
def test_a_block_loses_no_bit_to_the_far_larger_coefficients_of_another(trial):
    args = trial.inputs(N=2, T=4, D=64, S=2, std=2**-10, eps=0.0)
    grads = {"lse": trial.gradients(trial.run(args))["lse"] * 16}

    def of_second_block(scale):
        values = torch.stack([args["values"][0], (args["values"][1].float() * scale).half()])
        return trial.run(args | {"values": values}, grads)["dvalues"][1].float()

    large, small = of_second_block(2**10), of_second_block(2**20)
    normal = small.abs() > torch.finfo(torch.float16).smallest_normal
    assert normal.any()
    assert torch.equal(small[normal], large[normal] * 2**-10)


def test_zero_gradients_stay_zero(trial):
    args = trial.inputs(N=3, T=2, D=64, S=2)
    results = trial.run(args, {name: torch.zeros_like(output) for name, output in trial.run(args).items()})
    assert not results["dvalues"].any()
    assert not results["dqueries"].any()


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    # Forward only, since the backward pass sums over all the copies.
    assert_last_copy_is_right(trial, trial.inputs(N=3, T=1, D=8, S=10), copies=2**28, axes=["batch"], backward=False)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_card_with_little_shared_memory_gets_a_configuration_that_walks(trial):
    if trial.device.type != "cpu":
        pytest.skip("only CPU tensors can stand for another card")
    with launches.forcing(0, Gpu(capability=86, multiprocessors=3)) as picks:
        trial.verify(trial.inputs(N=5, T=3, D=1032, S=3))
    assert picks
    assert not [taken for _, _, taken in picks if "residents=2" in taken]
