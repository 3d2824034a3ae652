"""`sliding_window`: query i attends to keys i − left … i + right."""

import pytest
import torch

from kernelgate import Domain, Invalid, Maybe, Size, Spec
from kernelgate.kernels._helpers import Gpu
from kernelgate.kernels.sliding_window import sliding_window
from kernelgate.references import attention as dense
from kernelgate.references import sliding_window as references
from kernelgate.runtime import launches, layouts

from ._banded import (
    INDEPENDENT,
    INPUTS,
    INVALID,
    OUT,
    PARAMETERS,
    assert_sees_exactly,
    band_cost,
    band_work,
    distances,
    draw_qkv,
    mean_of_visible,
)
from ._contracts import ARCHITECTURES, BF16, HALVES, case, judge_against
from ._domains import LENGTH
from ._far_end import assert_last_copy_is_right, at_far_end
from .peers.sliding_window import PEERS


def make_inputs(draw, *, N, H, D, B=1, Hk=None, window=None, scale=None, **values):
    options = {name: value for name, value in {"window": window, "scale": scale}.items() if value is not None}
    return draw_qkv(draw, B=B, Sq=N, Sk=N, Hq=H, Hk=Hk or H, D=D, **values) | options


def sides(window):
    return (window, window) if isinstance(window, int) else window


def work(args, backward):
    length = args["q"].shape[1]
    reaches = [min(side, length - 1) for side in sides(args.get("window", 17))]
    return band_work(args, backward, length + sum(reach * length - reach * (reach + 1) // 2 for reach in reaches))


def visible(length, window):
    left, right = sides(window)
    return (-left <= distances(length, length)) & (distances(length, length) <= right)


CASES = [
    # The audit scores `allclose` on this one.
    case("regular-", B=2, N=128, H=2, D=64, dtypes=BF16),
    case(B=3, N=75, H=4, Hk=2, D=40, window=(9, 5), scale=0.2, probe=True),
    # Required.
    case(N=200, H=48, D=64, loose=True, gpu_only=True),
    case(N=1836, H=48, D=64, loose=True, gpu_only=True),
    case(N=5000, H=48, D=64, loose=True, gpu_only=True),
    # Around the edges of a tile.
    case(N=1, H=1, D=8, ordinary=False, dtypes=BF16),
    case(N=63, H=1, D=64),
    case(N=62, H=2, D=64, ordinary=False, dtypes=BF16),
    case(N=65, H=1, D=64),
    case(N=200, H=2, D=64, loose=True),
    case(N=67, H=6, Hk=2, D=56, window=(3, 20), scale=0.3, loose=True),
    # The widest windows whose keys fit 96 or 128 columns, and the narrowest that don't.
    case(N=131, H=1, D=64, window=20, dtypes=BF16),
    case(N=131, H=1, D=64, window=(20, 21), dtypes=BF16),
    case(N=257, H=1, D=64, window=32, dtypes=HALVES),
    case(N=257, H=1, D=64, window=33, dtypes=HALVES),
    case(N=193, H=1, D=128, window=(64, 0), dtypes=BF16),
    case(N=193, H=1, D=64, window=(0, 65), dtypes=BF16),
    case(N=67, H=1, D=128, dtypes=BF16),
    # The narrowest and the widest window whose keys stay on the chip for a group of heads.
    case(B=2, N=150, H=10, Hk=2, D=40, window=(40, 25), dtypes=BF16),
    case(N=600, H=4, Hk=1, D=64, window=(100, 28), dtypes=HALVES),
    case(B=3, N=3001, H=24, Hk=4, D=64, window=(127, 1), gpu_only=True, dtypes=HALVES),
    # Wide enough for tiles that need no mask.
    case(N=449, H=1, D=64, window=200, dtypes=BF16),
    case(N=131, H=1, D=64, window=(70, 41), scale=-0.1),
    # A tile in which a single corner is hidden.
    case(N=131, H=1, D=64, window=(62, 70), dtypes=BF16),
    case(N=67, H=1, D=64, window=10**20, dtypes=BF16),
    case(N=67, H=1, D=256, dtypes=BF16),
    case(N=67, H=1, D=64, window=0, ordinary=False),
    case(N=67, H=1, D=64, scale=0.0, ordinary=False),
    case(N=67, H=1, D=64, scale=-0.1),
    case(N=131, H=2, D=64, gain=8),
    case(N=131, H=2, D=64, mean=3),
    # Long sums of zero mean show a narrow accumulator.
    case(N=4001, H=2, D=64, window=2000, gpu_only=True),
    case(B=0, N=5, H=2, D=16, ordinary=False),
    case(N=0, H=2, D=16, ordinary=False),
    case(B=65_600, N=3, H=1, D=16, window=1, many_programs=True, ordinary=False, dtypes=BF16),
    # q has more than 2³¹ elements.
    case(B=65, N=8192, H=64, Hk=2, D=64, gpu_only=True, dtypes=BF16),
]

# The compiled reference stores every score and is tuned anew for each shape, so it is timed only at the first.
BENCHMARKS = [
    case(N=1836, H=48, D=64),
    case(N=21_964, H=48, D=64, rivals=("fa2", "flex")),
    case("near-", B=4, N=5000, H=12, D=64, rivals=("fa2",)),
    case("near-", N=21_964, H=24, D=128, rivals=("fa2",)),
    case("near-", N=21_964, H=48, D=64, window=128, rivals=("fa2",)),
    case("near-", "-float16", N=21_964, H=48, D=64, dtypes=(torch.float16,), rivals=("fa2",)),
    case(suffix="-x10", N=219_640, H=48, D=64, rivals=("fa2",)),
]


def params(*, Hk, group, left=None, right=None, **rest):
    window = {} if left is None else {"window": left if right is None else (left, right)}
    return {"H": Hk * group, "Hk": Hk, **rest, **window}


def cost(*, N, H, D, B=1, window=17, **_):
    return band_cost(B * H, N, N, min(N, sum(sides(window)) + 512), D)


DOMAIN = Domain(
    # A window may be longer than the input, and is often causal.
    {"N": LENGTH, **PARAMETERS, "left": Maybe(Size(0, 80_000), 0.9), "right": Maybe(Size(0, 80_000, usual=(0,)), 0.7)},
    params=params,
    cost=cost,
    ordinary=lambda N, window=17, scale=None, **_: N >= 63 and sum(sides(window)) >= 8 and scale != 0,
)

SPEC = Spec(
    kernel=sliding_window,
    inputs=INPUTS,
    outputs=[OUT],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.sliding_window,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("q", "k"),
    invalid=[
        *INVALID,
        Invalid("fewer-keys", "k", lambda args: {"k": args["k"][:, 1:], "v": args["v"][:, 1:]}),
        Invalid("negative-left", "window", lambda args: {"window": (-1, 4)}),
        Invalid("negative-right", "window", lambda args: {"window": (4, -1)}),
        Invalid("fractional-window", "window", lambda args: {"window": 2.5}),
        Invalid("three-sides", "window", lambda args: {"window": (1, 2, 3)}),
    ],
    peers=PEERS,
    benchmarks=BENCHMARKS,
    work=work,
    domain=DOMAIN,
    independent=INDEPENDENT,
    propagates_nan=("q", "k"),
    compile_for=ARCHITECTURES,
    takes_any_layout=True,
)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("window", [0, 17, 32, 33, 200, (5, 0), (1, 64)], ids=str)
@pytest.mark.dtypes(torch.bfloat16)
def test_a_query_sees_exactly_its_window(trial, window, backward):
    args = trial.inputs(N=250, H=4, D=64, window=window)
    assert_sees_exactly(trial, args, visible(250, window), backward)


@pytest.mark.parametrize("window", [17, (40, 70)], ids=str)
@pytest.mark.parametrize("length", [63, 65, 257])
@pytest.mark.dtypes(*HALVES)
def test_a_zero_query_gives_the_mean_of_its_window(trial, length, window):
    args = trial.inputs(N=length, H=1, D=64, window=window, gain=0, mean=3)
    judge_against(trial, args, {"out": mean_of_visible(args["v"], visible(length, window))})


@pytest.mark.parametrize("causal", [False, True], ids=["dense", "causal"])
@pytest.mark.parametrize("length", [29, 131])
def test_a_wide_window_equals_dense_attention(trial, length, causal):
    args = trial.inputs(N=length, H=2, Hk=1, D=64, window=(length - 1, 0 if causal else length - 1))
    judge_against(trial, args, {"out": dense.attention(*(args[name].double() for name in "qkv"), causal=causal)})


@pytest.mark.own_code
@pytest.mark.parametrize("window", [17, 70])
@pytest.mark.dtypes(torch.bfloat16)
def test_inference_gives_the_same_bits_as_training(trial, window):
    args = trial.inputs(B=2, N=67, H=2, D=64, window=window)
    results = trial.run(args)
    assert torch.equal(results["out"], trial.run(args, trial.gradients(results))["out"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    # So many multiprocessors that the persistent loop takes one step.
    with launches.forcing(0, Gpu(capability=90, multiprocessors=2**25)):
        assert_last_copy_is_right(trial, trial.inputs(N=33, H=1, D=32, window=15), copies=2**26, axes=["batch"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_the_tokens_of_one_tile_may_span_more_than_int32(trial):
    args = trial.inputs(N=33, H=1, D=32)
    # Before Hopper, tiles are reached through pointers.
    with at_far_end(trial), launches.forcing(0, Gpu(capability=80, multiprocessors=3)):
        found = sliding_window(**args | {"k": layouts.spread_out(args["k"], 1)})
    assert torch.equal(found, trial.verify(args).results["out"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_key_before_the_first_has_no_weight_when_every_logit_is_far_below_zero(trial):
    args = trial.inputs(N=40, H=1, D=64)
    args["q"][..., 0], args["k"][..., 0] = 8, -200
    trial.verify(args, float64=True)
