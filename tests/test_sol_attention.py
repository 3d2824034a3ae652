"""`sol_attention`: exact attention to the blocks that a block of queries routes to, and summaries of the rest."""

import math

import pytest
import torch

from kernelgate import Case, Domain, Input, Invalid, Maybe, OneOf, Output, Size, Spec, Threshold, Work
from kernelgate.kernels.sol_attention import sol_attention
from kernelgate.references import sol_attention as references
from kernelgate.references.attention import attention
from kernelgate.runtime import launches

from ._contracts import ARCHITECTURES, BF16, case, judge_against
from ._domains import HEAD_DIM, LENGTH, SCALE, interpreting, now_and_then, tiles
from ._far_end import assert_last_copy_is_right

TOKENS = ("batch", "token", "head", "dim")


def make_inputs(draw, *, T, B=1, H=1, D=24, alike=0.0, gain=1.0, mean=0.0, return_routes=True, **options):
    """With `alike`, the queries and the keys of a block share a part of that size, as neighbours in a video do."""
    shared = (
        alike * draw.normal(2, B, tiles(T), H, D).float().repeat_interleave(64, dim=2)[:, :, :T] if alike else (0, 0)
    )
    return {
        "q": draw.normal(B, T, H, D, mean=shared[0], std=gain),
        "k": draw.normal(B, T, H, D, mean=shared[1]),
        "v": draw.normal(B, T, H, D, mean=mean),
        "return_routes": return_routes,
        **options,
    }


CASES = [
    case(T=32768, H=12, D=128, gpu_only=True),
    case(T=75600, H=5, D=128, thresh_type="exact", sink_tokens=512, gpu_only=True, dtypes=BF16),
    case(T=20011, B=2, H=3, D=64, alike=1.0, gpu_only=True),
    case(T=9000, H=2, D=256, tau=-100.0, gpu_only=True),
    case(T=2, B=330, H=200, D=8, many_programs=True, ordinary=False, dtypes=BF16),
    case(T=197, B=2, H=2, tau=0.2, scale=0.3, sink_tokens=3, sink_start=0, probe=True),
    case(T=333, H=2, D=128, loose=True),
    # The audit scores `allclose` on this one.
    case("regular-", T=512, H=1, D=128, dtypes=BF16),
    case(T=1, D=8, ordinary=False, dtypes=BF16),
    case(T=64, H=3, dtypes=BF16),
    case(T=129, B=3, D=256),
    case(T=383, D=136, thresh_type="exact", tau=0.0, dtypes=BF16),
    case(T=450, alike=1.0, tau=0.5),
    case(T=450, H=2, alike=1.0, return_routes=False),
    # A block's sum of values doesn't fit float16.
    case(T=333, mean=1100.0, ordinary=False),
    case(T=385, gain=8.0, sink_tokens=2),
    case(T=400, sink_tokens=2, sink_start=127, tau=100.0, dtypes=BF16),
    case(T=400, sink_tokens=0, sink_start=130, tau=100.0, dtypes=BF16),
    case(T=330, scale=-0.4, tau=-0.5, dtypes=BF16),
    case(T=260, scale=0.0, ordinary=False, dtypes=BF16),
    # More blocks than a tile of summaries holds.
    case(T=4170, D=8, tau=2.0, dtypes=BF16),
    # More than a program routes at a time.
    case(T=2180, D=72, tau=3.0, dtypes=(torch.float32,)),
    case(T=140_000, D=64, tau=2.0, gpu_only=True, dtypes=BF16),
    case(T=70, B=0, ordinary=False),
    case(T=0, B=2, H=3, ordinary=False),
    case(T=70, H=0, ordinary=False),
]


def _params(*, T, sink_tokens=None, sink_start=None, **rest):
    count = min(sink_tokens or 0, T)
    sinks = {} if sink_tokens is None else {"sink_tokens": count}
    return {"T": T, **sinks, **({} if sink_start is None else {"sink_start": min(sink_start, T - count)}), **rest}


def _cost(*, T, B=1, H=1, **_):
    """The reference takes a sample of the queries in long cases, but every route."""
    return max(B * H * T * min(T, 2048) / 16, interpreting(B * H * tiles(T) * (tiles(T) + 1) / 2))


DOMAIN = Domain(
    {
        "B": Size(0, 64),
        "T": LENGTH,
        "H": Size(0, 64),
        "D": HEAD_DIM,
        "thresh_type": OneOf("diag", "exact"),
        "tau": Maybe(OneOf(1.5, 0.0, -0.5, -100.0, 100.0), share=0.4),
        "scale": SCALE,
        "sink_tokens": Maybe(LENGTH, share=0.3),
        "sink_start": Maybe(LENGTH, share=0.2),
        "return_routes": Maybe(OneOf(False), share=0.2),
        "alike": Maybe(OneOf(1.0), share=0.3),
        "gain": now_and_then(8.0),
        "mean": now_and_then(3.0, 1100.0),
    },
    params=_params,
    where=lambda T, sink_tokens=0, sink_start=0, **_: sink_start + sink_tokens <= T,
    cost=_cost,
    ordinary=lambda T, scale=None, mean=0, **_: T >= 63 and scale != 0 and mean < 100,
)


def work(args, backward):
    """On random inputs, the share of exact pairs is the normal distribution's tail beyond tau."""
    batch, tokens, heads, dim = args["q"].shape
    keys = tokens * math.erfc(args.get("tau", 1.0) / math.sqrt(2)) / 2 + tiles(tokens)
    return Work(4 * batch * heads * tokens * keys * dim, 4 * args["q"].nbytes)


def timed(prefix="", suffix="", **sizes):
    return Case(case(prefix, suffix, **sizes).id, {"D": 128, "return_routes": False, **sizes}, rivals=())


SPEC = Spec(
    kernel=sol_attention,
    inputs=[Input(name, TOKENS) for name in "qkv"],
    outputs=[
        Output("out", TOKENS),
        Output(
            "routes",
            ("batch", "head", "query_block", "key_block"),
            dtype=torch.bool,
            only_if="return_routes",
            choice=Threshold(references.margins),
        ),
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
        Invalid("unknown-mode", "thresh_type", lambda args: {"thresh_type": "full"}),
        Invalid("negative-sinks", "sink_tokens", lambda args: {"sink_tokens": -1}),
        Invalid("more-sinks-than-tokens", "sink_tokens", lambda args: {"sink_tokens": 198, "sink_start": None}),
        Invalid("sinks-before-the-start", "sink_start", lambda args: {"sink_start": -1}, everyone=True),
        Invalid("sinks-past-the-end", "sink_start", lambda args: {"sink_start": args["q"].shape[1] - 2}, everyone=True),
        Invalid("sinks-float", "sink_tokens", lambda args: {"sink_tokens": 3.0}),
        Invalid("routes-text", "return_routes", lambda args: {"return_routes": "yes"}),
    ],
    benchmarks=[timed(T=32768, H=12), timed(T=75600, H=40), timed("near-", T=131072, H=12)],
    work=work,
    compile_for=ARCHITECTURES,
    rows_optional=True,
    takes_any_layout=True,
)


@pytest.mark.parametrize("params", [{"T": 128}, {"T": 270, "tau": -1e4}, {"T": 270, "sink_tokens": 270}], ids=str)
def test_with_every_block_exact_it_is_dense_attention(trial, params):
    args = trial.inputs(**params, return_routes=False)
    judge_against(trial, args, {"out": attention(*(args[name].float() for name in "qkv"))})


def test_summaries_of_keys_that_are_constant_within_blocks_lose_nothing(trial):
    args = trial.inputs(T=300, tau=100.0)
    args["k"] = args["k"][:, ::64].repeat_interleave(64, dim=1)[:, :300]
    judge_against(trial, args, {"out": attention(*(args[name].float() for name in "qkv"))})


@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize(
    ("count", "start", "sinks"), [(0, None, []), (1, None, [5]), (65, None, [4, 5]), (64, 64, [1]), (2, 127, [1, 2])]
)
def test_neighbours_and_sinks_are_exact_whatever_their_scores(trial, count, start, sinks):
    routes = trial.run(trial.inputs(T=384, D=8, tau=1e4, sink_tokens=count, sink_start=start))["routes"]
    assert routes[0, 0].tolist() == [[abs(i - j) <= 1 or j in sinks for j in range(6)] for i in range(6)]


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_asking_for_the_routes_leaves_out_as_it_is(trial):
    args = trial.inputs(T=333)
    assert torch.equal(trial.run(args | {"return_routes": False})["out"], trial.run(args)["out"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_routes_beyond_int32_are_reached(trial):
    with launches.forcing(0):
        assert_last_copy_is_right(trial, trial.inputs(T=200, D=8), copies=2**28, axes=["batch"], programs=4)
