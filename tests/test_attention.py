"""`attention`: dense or causal softmax attention with grouped heads and a bias, on each of its back ends."""

import dataclasses
import functools
import importlib
import inspect
import itertools
import math
from unittest import mock

import pytest
import torch

from kernelgate import Batch, Domain, Impl, Input, Invalid, Maybe, OneOf, Output, Spec, Work
from kernelgate.checks import skip_if_waived
from kernelgate.checks.autograd import scaled_loss
from kernelgate.checks.strides import spread_out_or_skip
from kernelgate.kernels import _attention_decode
from kernelgate.kernels.attention import attention
from kernelgate.references import attention as references
from kernelgate.runtime import launches
from kernelgate.runtime.memory import GuardedAllocations, watched
from kernelgate.suite.overrides import Gpu, overrides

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
from ._biases import draw_bias
from ._contracts import ARCHITECTURES, BF16, HALVES, assert_compiles, case, judge_against
from ._domains import LENGTH, Apart
from ._far_end import assert_last_copy_is_right
from .peers.attention import PEERS


def make_inputs(
    draw, *, Sq, H, D, B=1, Sk=None, Hk=None, causal=False, scale=None, lse=True,
    bias=None, fill="normal", float32=False, **values,
):  # fmt: skip
    """`draw_bias` explains `bias`, `fill` and `float32`."""
    Sk = Sq if Sk is None else Sk
    tensors = draw_qkv(draw, B=B, Sq=Sq, Sk=Sk, Hq=H, Hk=Hk or H, D=D, **values)
    if bias is not None:
        tensors["bias"] = draw_bias(draw, bias, (B, H, Sq, Sk), fill, float32)
    return tensors | {"causal": causal, "scale": scale, "return_lse": lse}


def work(args, backward):
    queries, keys = args["q"].shape[1], args["k"].shape[1]
    # By convention the diagonal counts half, so that a causal square is half of a dense one.
    rows = min(queries, keys)
    plain = band_work(args, backward, rows * keys - rows**2 / 2 if args["causal"] else queries * keys)
    bias = args["bias"].nbytes / (2 if args["causal"] else 1) if "bias" in args else 0
    return Work(plain.flops, plain.bytes + bias)


def visible(queries, keys, causal):
    return distances(queries, keys) <= (keys - queries if causal else keys)


def backend(name, module, **traits):
    def load():
        importlib.import_module(f"kernelgate.kernels._{module}")
        return functools.partial(attention, backend=name)

    return Impl(name, load, **traits)


def declining_a_bias(peer):
    def load():
        function = peer.load()

        def without_bias(*tensors, bias=None, **options):
            if bias is not None:
                raise NotImplementedError("takes no bias")
            return function(*tensors, **options)

        return function if "bias" in inspect.signature(function).parameters else without_bias

    return dataclasses.replace(peer, load=load)


def headline(length, **settings):
    return case(B=4, Sq=length, H=32, D=128, causal=True, uniform=True, **settings)


FEW = {"ordinary": False}
CASES = [
    case(B=3, Sq=67, Sk=77, H=4, Hk=2, D=64, causal=True, scale=0.11, probe=True),
    # For kernels that decline the first probe, having no causal mask that is aligned bottom right.
    case(B=3, Sq=63, Sk=70, H=2, Hk=1, D=64, probe=True, dtypes=HALVES),
    # The audit scores `allclose` on this one.
    case("regular-", B=2, Sq=128, H=2, D=64, causal=True, dtypes=BF16),
    # Required.
    *(headline(length, loose=True, gpu_only=True, dtypes=BF16) for length in (4096, 8192, 16384)),
    # Around the edges of a tile, queries and keys in turn.
    case(Sq=1, H=1, D=8, ordinary=False, dtypes=BF16),
    case(Sq=67, Sk=70, H=1, D=24, dtypes=BF16),
    case(Sq=1, Sk=257, H=2, D=128, causal=True, ordinary=False),
    case(Sq=65, Sk=1, H=1, D=64, ordinary=False),
    case(Sq=63, Sk=65, H=1, D=64),
    case(Sq=65, Sk=63, H=1, D=64, lse=False),
    case(Sq=64, H=1, D=64, causal=True),
    case(Sq=127, Sk=129, H=1, D=128, causal=True, dtypes=HALVES),
    case(Sq=128, H=1, D=128, dtypes=HALVES),
    case(Sq=257, H=1, D=128, causal=True, dtypes=HALVES),
    # Whole tiles of queries that see nothing.
    case(Sq=257, Sk=67, H=1, D=64, causal=True),
    case(Sq=63, Sk=70, H=6, Hk=2, D=40, scale=0.3, loose=True),
    case(Sq=131, Sk=197, H=2, Hk=1, D=64, causal=True, loose=True),
    # More heads than are taken at a time, and no multiple of that.
    case(B=3, Sq=129, Sk=260, H=2, D=128, causal=True, dtypes=BF16),
    case(Sq=67, Sk=70, H=1, D=72),
    case(Sq=131, Sk=70, H=1, D=200, causal=True, dtypes=BF16),
    case(Sq=65, Sk=70, H=1, D=256, dtypes=(torch.bfloat16, torch.float32)),
    case(Sq=67, H=1, D=64, causal=True, scale=0.0, ordinary=False),
    case(Sq=67, H=1, D=64, causal=True, scale=-0.1),
    case(Sq=131, H=2, D=64, gain=8),
    case(Sq=131, H=2, D=64, mean=3),
    # Long sums of zero mean show a narrow accumulator: over keys in out and dq, over queries in dk and dv.
    case(Sq=63, Sk=4001, H=1, D=64),
    case(Sq=520, Sk=4001, H=1, D=64, gpu_only=True),
    case(Sq=4001, Sk=63, H=1, D=64, dtypes=BF16),
    # Decoding and short queries: a group's heads share a tile, or several, and the keys are split.
    case(B=2, Sq=3, Sk=300, H=6, Hk=2, D=40, causal=True, scale=-0.1, ordinary=False),
    case(Sq=23, Sk=257, H=3, Hk=1, D=64, causal=True, ordinary=False, dtypes=BF16),
    case(Sq=1, Sk=32768, H=32, Hk=8, D=128, ordinary=False, gpu_only=True),
    case(B=5, Sq=7, Sk=9001, H=48, Hk=2, D=256, causal=True, gain=8, ordinary=False, gpu_only=True, dtypes=HALVES),
    case(Sq=200, Sk=20011, H=8, Hk=2, D=128, causal=True, gpu_only=True, dtypes=HALVES),
    # Several tiles for every multiprocessor.
    *(case(B=3, Sq=1531, Sk=1600, H=12, Hk=4, D=D, causal=True, gpu_only=True, dtypes=BF16) for D in (96, 192, 256)),
    case(B=7, Sq=1100, Sk=1301, H=10, Hk=5, D=128, gpu_only=True, dtypes=HALVES),
    case(B=3, Sq=2500, Sk=2100, H=8, D=64, causal=True, gpu_only=True, dtypes=HALVES),
    case(B=2, Sq=4001, H=4, D=64, causal=True, gpu_only=True),
    case(B=3, Sq=1000, Sk=1531, H=24, Hk=4, D=128, gpu_only=True, dtypes=HALVES),
    case(B=5, Sq=1531, Sk=1000, H=12, Hk=3, D=128, causal=True, gpu_only=True, dtypes=HALVES),
    case(B=5, Sq=1031, H=16, D=64, gain=8, gpu_only=True, dtypes=HALVES),
    case(B=0, Sq=5, H=2, D=64, ordinary=False),
    case(Sq=0, Sk=5, H=2, D=64, ordinary=False),
    case(Sq=5, Sk=0, H=2, D=64, ordinary=False),
    case(B=65_600, Sq=2, Sk=3, H=1, D=64, causal=True, many_programs=True, ordinary=False, dtypes=BF16),
    # q has more than 2³¹ elements.
    case(B=65, Sq=8192, Sk=200, H=32, Hk=8, D=128, gpu_only=True, dtypes=BF16),
    # A bias in full, and broadcast along each axis, where its gradient is a sum.
    case(B=2, Sq=9, Sk=35, H=2, Hk=1, D=64, causal=True, bias="BHQK", fill="holes", probe=True, **FEW, dtypes=HALVES),
    case(B=2, Sq=67, Sk=131, H=2, Hk=1, D=64, bias="HQK", float32=True),
    case(Sq=67, Sk=70, H=2, D=64, bias="QK", loose=True, lse=False, dtypes=BF16),
    case(B=3, Sq=9, Sk=131, H=4, Hk=2, D=64, bias="B_QK", fill="holes", scale=-0.3, **FEW),
    case(B=2, Sq=67, Sk=70, H=1, D=64, causal=True, bias="BHQ_", fill="holes", **FEW, dtypes=BF16),
    case(Sq=9, Sk=35, H=2, D=64, bias="K", scale=0.0, **FEW, dtypes=BF16),
    case(Sq=9, Sk=35, H=2, D=64, bias="", **FEW, dtypes=BF16),
    case(Sq=5, Sk=0, H=2, D=64, bias="HQK", **FEW, dtypes=BF16),
    # Padding masks, a tree of speculated tokens, and ALiBi.
    case(B=3, Sq=70, Sk=131, H=1, D=64, causal=True, bias="B__K", fill="bool", **FEW, dtypes=BF16),
    case(B=2, Sq=9, Sk=131, H=2, D=64, bias="B_QK", fill="lowest", **FEW),
    case(B=2, Sq=7, Sk=300, H=4, Hk=2, D=64, bias="BHQK", fill="bool", **FEW),
    case(B=2, Sq=1, Sk=1100, H=4, Hk=2, D=64, bias="H_K", fill="alibi", float32=True, **FEW, dtypes=BF16),
    case(B=2, Sq=1531, Sk=1600, H=12, Hk=4, D=128, causal=True, bias="HQK", gpu_only=True, dtypes=HALVES),
    case(B=4, Sq=509, Sk=515, H=6, Hk=2, D=64, bias="HQK", fill="holes", gpu_only=True),
    case(B=5, Sq=1000, Sk=1301, H=8, D=256, bias="B__K", fill="holes", float32=True, gpu_only=True, dtypes=BF16),
    case(B=9, Sq=1, Sk=9001, H=32, Hk=8, D=128, bias="B__K", fill="bool", **FEW, gpu_only=True, dtypes=BF16),
]

# The compiled reference stores every score and is tuned anew for each shape, so it is timed only at the first.
FUSED = ("fa2", "fa3", "fa4", "fa4-repeatable", "cudnn")
BIASED = tuple(peer.name for peer in PEERS if peer.name != "flex")
BENCHMARKS = [
    headline(4096, lse=False),
    headline(8192, lse=False, rivals=FUSED),
    headline(16384, lse=False, rivals=FUSED),
    case(Sq=1, Sk=32768, H=32, Hk=8, D=128, lse=False, ordinary=False, rivals=FUSED),
    case(B=32, Sq=1, Sk=8192, H=32, Hk=8, D=128, lse=False, ordinary=False, rivals=FUSED),
    case(Sq=256, Sk=32768, H=32, Hk=8, D=128, lse=False, rivals=FUSED),
    case(B=4, Sq=4096, H=16, D=256, causal=True, lse=False, rivals=FUSED),
    case(B=4, Sq=4096, H=32, D=96, causal=True, lse=False, rivals=FUSED),
    case(B=64, Sq=256, H=16, D=64, lse=False, rivals=FUSED),
    case("near-", B=4, Sq=4096, H=16, D=192, causal=True, lse=False, rivals=FUSED),
    case("near-", B=4, Sq=8192, H=32, D=128, causal=True, gain=16, lse=False, rivals=FUSED),
    case("near-", B=16, Sq=1000, H=32, Hk=8, D=128, causal=True, lse=False, rivals=FUSED),
    case("near-", B=2, Sq=6001, H=24, D=64, lse=False, rivals=FUSED),
    headline(4096, prefix="near-", suffix="-float16", lse=False, dtypes=(torch.float16,), rivals=("fa2", "cudnn")),
    case(B=4, Sq=2048, H=16, D=128, bias="HQK", lse=False, rivals=BIASED),
    case(B=16, Sq=509, H=12, D=64, bias="HQK", lse=False, rivals=("sdpa",)),
    case(B=16, Sq=1024, H=16, D=64, bias="B__K", fill="bool", lse=False, ordinary=False, rivals=BIASED),
    headline(40_960, suffix="-x10", lse=False, rivals=FUSED),
]


def cost(*, Sq, H, D, B=1, Sk=None, bias=None, **_):
    keys = Sq if Sk is None else Sk
    # The gradient of a bias doubles what the reference keeps of a block of scores.
    return max(band_cost(B * H, Sq, keys, keys, D), 0 if bias is None else B * H * Sq * keys / 4)


def ordinary(*, Sq, Sk=None, scale=None, fill="normal", **_):
    """A bias that hides keys may leave few."""
    return min(Sq, Sq if Sk is None else Sk) >= 63 and scale != 0 and fill == "normal"


BIASES = itertools.product(
    ["BHQK", "B__K", "HQK", "B_QK", "QK", "H_K", "BHQ_"], ["normal", "holes", "bool", "lowest", "alibi"], [False, True]
)


def params_of_draw(*, Hk, group, bias=(), **rest):
    return {"H": Hk * group, "Hk": Hk, **rest, **dict(zip(["bias", "fill", "float32"], bias, strict=False))}


DOMAIN = Domain(
    {
        "Sq": LENGTH,
        "Sk": Maybe(LENGTH, 0.75),
        **PARAMETERS,
        "causal": OneOf(False, True),
        "lse": OneOf(False, True),
        "bias": Maybe(Apart(("BHQK", "holes", False), *BIASES, paired=1), 0.2),
    },
    params=params_of_draw,
    cost=cost,
    ordinary=ordinary,
)

SPEC = Spec(
    kernel=attention,
    # The bias's axes may have one item where those of q have many, so they have names of their own.
    inputs=[*INPUTS, Input("bias", ("bias_batch", "bias_head", "bias_query", "bias_key"), "dbias", precision="inputs")],
    outputs=[OUT, Output("lse", ("batch", "head", "query"), dtype=torch.float32, only_if="return_lse")],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.attention,
    expected=references.expected,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("q", "k"),
    invalid=[
        *INVALID,
        Invalid("causal-text", "causal", lambda args: {"causal": "no"}),
        Invalid("bias-of-fewer-keys", "bias", lambda args: {"bias": args["q"].new_zeros(args["k"].shape[1] - 1)}),
        Invalid("bias-for-key-heads", "bias", lambda args: {"bias": args["q"].new_zeros(args["k"].shape[2], 1, 1)}),
        Invalid("bias-of-rank-5", "bias", lambda args: {"bias": args["q"].new_zeros(1, 1, 1, 1, 1)}),
        Invalid("integer-bias", "bias", lambda args: {"bias": args["q"].new_zeros(1, dtype=torch.int32)}),
        Invalid("bias-elsewhere", "bias", lambda args: {"bias": args["q"].new_zeros(1, device="meta")}),
        Invalid("bias-as-a-number", "bias", lambda args: {"bias": 1.0}),
        Invalid("unknown-backend", "backend", lambda args: {"backend": "cutlass"}),
    ],
    backends=[
        backend("triton", "attention_forward", partial=False, compile_for=ARCHITECTURES),
        backend("triton_ws", "attention_ws", gpu_only=True, compile_for=(90,)),
        backend("tilelang", "attention_tilelang", gpu_only=True),
    ],
    backend_argument="backend",
    peers=[declining_a_bias(peer) for peer in PEERS],
    benchmarks=BENCHMARKS,
    work=work,
    domain=DOMAIN,
    independent=INDEPENDENT,
    propagates_nan=("q", "k"),
    batch=Batch("batch", invariant=False),
    takes_any_layout=True,
)

causal_or_not = pytest.mark.parametrize("causal", [False, True], ids=["dense", "causal"])


@causal_or_not
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(("queries", "keys"), [(131, 131), (65, 190), (190, 63)])
@pytest.mark.dtypes(torch.bfloat16)
def test_a_query_sees_exactly_the_keys_of_its_mask(trial, queries, keys, causal, backward):
    args = trial.inputs(Sq=queries, Sk=keys, H=3, D=64, causal=causal, lse=False)
    assert_sees_exactly(trial, args, visible(queries, keys, causal), backward)


@causal_or_not
@pytest.mark.parametrize(("queries", "keys"), [(63, 65), (65, 257), (257, 63)])
def test_a_zero_query_gives_the_mean_of_the_visible_values_and_the_log_of_their_count(trial, queries, keys, causal):
    args = trial.inputs(Sq=queries, Sk=keys, H=1, D=64, causal=causal, gain=0, mean=3)
    mask = visible(queries, keys, causal)
    judge_against(trial, args, {"out": mean_of_visible(args["v"], mask), "lse": mask.sum(1).double().log()[None, None]})


@causal_or_not
@pytest.mark.gpu
@pytest.mark.parametrize("lead", [10, 30, 200])
@pytest.mark.parametrize("sink", [0, 200, 400])
@pytest.mark.dtypes(*HALVES)
def test_one_key_may_far_outweigh_the_rest_in_any_tile(trial, sink, lead, causal):
    """Unless the maximum follows them, leads of 10 and 200 overflow float16 and float32 weights. bfloat16 keeps 30."""
    args = trial.inputs(Sq=300, Sk=421, H=2, D=64, causal=causal)
    # Every third query only, so that rows which share a tile disagree.
    args["q"][:, ::3, :, 0] = 8
    args["k"][:, sink, :, 0] = lead
    trial.verify(args, float64=True)


@causal_or_not
@pytest.mark.gpu
@pytest.mark.own_code
@pytest.mark.parametrize(
    ("queries", "keys", "dim"), [(1, 1, 128), (300, 421, 128), (421, 129, 88), (257, 640, 64), (130, 300, 256)]
)
@pytest.mark.dtypes(torch.bfloat16)
def test_the_kernels_for_long_sequences_are_right_on_short_ones(trial, queries, keys, dim, causal):
    """The second candidates are split keys and, on Hopper, the backward pass that adds up dq in turns."""
    with launches.forcing(1), watched(trial):
        trial.verify(trial.inputs(B=2, Sq=queries, Sk=keys, H=6, Hk=2, D=dim, causal=causal), ordinary=queries > 1)


@pytest.mark.gpu
@pytest.mark.own_code
@causal_or_not
@pytest.mark.dtypes(torch.bfloat16)
def test_programs_add_to_dq_in_the_same_order_every_time(trial, causal):
    args = trial.inputs(B=2, Sq=3001, H=16, Hk=8, D=128, causal=causal)
    grads = trial.gradients(trial.run(args))
    first, *others = (trial.run(args, grads)["dq"] for _ in range(10))
    assert all(torch.equal(first, other) for other in others)


def test_a_query_that_sees_nothing_gives_zero_and_gets_no_gradient(trial):
    args = trial.inputs(Sq=150, Sk=13, H=1, D=64, causal=True)
    blind = slice(150 - 13)
    results = trial.run(args)
    assert (results["out"][:, blind] == 0).all()
    assert (results["lse"][:, :, blind] == -math.inf).all()
    assert (trial.run(args, trial.gradients(results))["dq"][:, blind] == 0).all()


@pytest.mark.parametrize("kind", ["boolean", "additive"])
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.dtypes(torch.bfloat16)
def test_a_bias_hides_exactly_its_keys_beside_those_that_causal_hides(trial, kind, backward):
    args = trial.inputs(Sq=70, Sk=101, H=2, D=64, causal=True, lse=False, bias="QK", fill="bool")
    mask = args["bias"].cpu() & visible(70, 101, causal=True)
    if kind == "additive":
        args["bias"] = args["bias"].to(trial.dtype).log()
    assert_sees_exactly(trial, args, mask, backward)


@pytest.mark.own_code
@pytest.mark.parametrize("axes", ["K", "H_K", "BHQ_"])
@pytest.mark.dtypes(torch.bfloat16)
def test_neither_a_bias_nor_its_gradient_is_expanded_in_memory(trial, axes):
    args = trial.inputs(Sq=192, H=1, D=8, bias=axes)
    with GuardedAllocations() as mode:
        trial.attempt(args, trial.gradients)
    assert max(allocation.nbytes for allocation in mode.allocations) < 192 * 192


@pytest.mark.own_code
@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (0, 2)], ids=["repeated", "overlapping", "repeated-with-gaps"])
@pytest.mark.dtypes(torch.bfloat16)
def test_padding_the_rows_of_a_bias_does_not_expand_them(trial, strides):
    args = trial.inputs(Sq=190, H=1, D=8, bias="QK")
    args["bias"] = args["bias"].flatten()[:380].clone().as_strided((190, 190), strides)
    with launches.forcing(0), GuardedAllocations() as mode:
        results = trial.forward(args)
    assert max(allocation.nbytes for allocation in mode.allocations) < 190 * 190
    trial.judge(results, trial.expect(args, results))


def only_on_triton(trial, what):
    if trial.impl.name != "triton":
        pytest.skip(f"only the back end triton {what}")


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_bias_beside_the_widest_heads_fits_the_card_with_the_least_shared_memory(trial, request):
    only_on_triton(trial, "takes a bias")
    assert_compiles(trial, request, next(c for c in CASES if "bias" in c.params and c.params["D"] == 256), 86)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_lse_carries_no_gradient(trial):
    args = trial.inputs(Sq=5, H=1, D=64)
    args["q"].requires_grad_()
    out, lse = attention(**args)
    assert out.requires_grad
    assert not lse.requires_grad


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float32)
def test_a_named_backend_that_does_not_fit_is_refused_with_its_reason(trial):
    with pytest.raises(NotImplementedError, match=r"'triton_ws' can't take this call: \w+"):
        attention(**trial.inputs(Sq=5, H=1, D=64), backend="triton_ws")


@pytest.mark.gpu
@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_the_default_backend_is_warp_specialised_on_hopper(trial):
    hopper = torch.cuda.get_device_capability(trial.device) == (9, 0)
    args = trial.inputs(Sq=1000, H=4, D=64, lse=False)
    assert torch.equal(attention(**args), attention(**args, backend="triton_ws" if hopper else "triton"))


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float16)
def test_a_backward_pass_may_scale_ds_before_rounding_it(trial):
    """That order underflows sooner, which shows in the gradient of a key that no query cares for."""
    args = trial.inputs(Sq=257, Sk=63, H=1, D=64)
    args["q"][..., 0] = 8
    args["k"][:, 0, :, 0] = -10
    grad = trial.draw.normal(*args["q"].shape)
    q, k, v, g = (tensor[0, :, 0].double() for tensor in (args["q"], args["k"], args["v"], grad))
    p = (q @ k.T / 8).softmax(1)
    ds = p * (g @ v.T - (g * (p @ v)).sum(1, keepdim=True))
    dk = ((ds / 8).half().double().T @ q).half()
    trial.judge({"dk": dk[None, :, None]}, trial.expect(args, {}, {"out": grad}))


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    assert_last_copy_is_right(trial, trial.inputs(Sq=33, Sk=35, H=1, D=8), copies=2**26, axes=["batch"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_decoded_rows_beyond_int32_are_reached(trial):
    args = trial.inputs(Sq=3, Sk=35, H=1, D=24)
    with launches.forcing(1, Gpu(capability=90, multiprocessors=1)):
        assert_last_copy_is_right(trial, args, copies=3 * 2**28, axes=["batch"], programs=3, backward=False)


@pytest.mark.own_code
@pytest.mark.parametrize("keys", [9, 256], ids=["whole", "split"])
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
@pytest.mark.dtypes(torch.float32)
def test_pointers_pass_int32_with_strides_that_fit_it(trial, axis, keys):
    """`huge_offsets` meets descriptors. float32 takes pointers, and with nine indices a stride's bytes fit 32 bits."""
    if trial.device.type != "cpu":
        pytest.skip("it needs 8 GiB, which only a CPU gives as mere address space")
    sizes = {name: 9 if index == axis else 1 for index, name in enumerate(["B", "Sq", "H"])}
    args = trial.inputs(**sizes, Sk=keys, D=8)
    trial.verify(args | {"q": spread_out_or_skip(args["q"], axis)})


@causal_or_not
@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_many_parts_of_widely_spread_logits_are_joined(trial, causal):
    """More than one program's worth of channels, and more parts than it takes at a time."""
    args = trial.inputs(Sq=2, Sk=64 * 37 + 1, H=3, Hk=1, D=24, causal=causal, gain=40)
    with mock.patch.object(overrides, "gpu", Gpu(capability=90, multiprocessors=132)), watched(trial):
        trial.assess(trial.attempt(args, None))


@pytest.mark.own_code
@pytest.mark.parametrize(
    "params",
    [
        {"B": 2, "Sk": 300, "H": 142, "Hk": 2, "D": 8},
        {"B": 3, "Sk": 1200, "H": 11, "Hk": 1, "D": 24, "gain": 8, "bias": "B__K", "fill": "bool"},
    ],
    ids=["wide-groups", "many-parts"],
)
@pytest.mark.dtypes(torch.bfloat16)
def test_the_last_program_joins_the_parts_and_leaves_the_workspace_ready(trial, params):
    """As in the layers of a model's decoding step."""
    only_on_triton(trial, "has the decoding kernel")
    fill, workspaces = _attention_decode.fill, {}
    with (
        mock.patch.object(overrides, "gpu", Gpu(capability=90, multiprocessors=132)),
        mock.patch.object(_attention_decode, "fill", lambda *args: fill(*args[:-1], workspaces)),
        watched(trial),
    ):
        for _ in range(2):
            trial.assess(trial.attempt(trial.inputs(Sq=1, **params), None))
    assert len(workspaces) == 1


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_decoding_writes_its_own_results_where_it_splits_nothing(trial):
    only_on_triton(trial, "has the decoding kernel")
    args = trial.inputs(B=2, Sq=23, Sk=300, H=6, Hk=2, D=40, causal=True, bias="BHQK")
    with mock.patch.object(_attention_decode, "split_keys", lambda jobs, tiles, *_: (1, tiles)), watched(trial):
        trial.assess(trial.attempt(args, None))


@pytest.mark.dtypes(torch.float16)
def test_a_scaled_loss_survives_rows_of_few_keys(trial):
    """There ds is largest, and before the scale it is several times any gradient."""
    skip_if_waived(trial, "scaled_loss")
    scaled_loss(trial, case(Sq=3, Sk=2, H=4, D=128, ordinary=False))
