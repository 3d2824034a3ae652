"""`selected_attention`: causal attention over each query's own key blocks, forward and backward."""

import itertools
import math

import pytest
import torch

from kernelgate import Case, Domain, Input, Invalid, Maybe, OneOf, Output, Several, Size, Spec, Work
from kernelgate.kernels.selected_attention import selected_attention
from kernelgate.references import selected_attention as references
from kernelgate.references.attention import attention
from kernelgate.references.packing import sequence_starts
from kernelgate.runtime import launches
from kernelgate.runtime.memory import watched

from ._compressed_properties import INT32_MAX, spans
from ._contracts import ARCHITECTURES, BF16, case, judge_against
from ._domains import HEAD_DIM, HEADS, LENGTH, SCALE, interpreting, now_and_then, tiles
from ._far_end import assert_last_copy_is_right, at_far_end
from .peers.selected_attention import PEERS

QUERIES, KEYS = ("query", "head", "dim"), ("key", "key_head", "dim")


def draw_blocks(draw, lengths, key_heads, top_k, block_size, forced):
    """Rising rows, with a block from each of top_k stretches. If not `forced`, they are cut short, some to nothing."""
    chance = draw.integers(key_heads, sum(lengths), top_k, high=2**30, dtype=torch.int32)
    positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in (0, *lengths)])
    count = positions.to(chance.device)[:, None] // block_size + 1
    slots = torch.arange(top_k + 1, dtype=torch.int32, device=chance.device)
    edges = (slots * count // top_k).maximum(slots)
    blocks = edges[:, :-1] + chance % edges.diff()
    if forced:
        blocks = blocks.where(slots[:-1] > 0, 0).where(slots[1:] < count.clamp(max=top_k), count - 1)
    kept = count if forced else count.minimum(chance[..., :1] // 2**20 % (top_k + 1))
    return blocks.where(slots[:-1] < kept, -1)


def make_inputs(draw, *, lengths, H=2, Hk=1, D=24, top_k=16, forced=True, repeats=False, gain=1.0, mean=0.0, **options):
    """With `forced`, every query has its own block, and block 0 too if there is room.

    With `repeats`, a row's indices are then drawn from among its own, so they come in any order and some come twice.
    """
    total = sum(lengths)
    args = {
        "q": draw.normal(total, H, D, std=gain),
        "k": draw.normal(total, Hk, D, mean=mean),
        "v": draw.normal(total, Hk, D, mean=mean),
        "block_indices": draw_blocks(draw, lengths, Hk, top_k, options.get("block_size", 64), forced),
        "cu_seqlens": draw.int32([0, *itertools.accumulate(lengths)]),
        **options,
    }
    if repeats:
        args["block_indices"] = args["block_indices"].gather(2, draw.integers(Hk, total, top_k, high=top_k))
    return args


MODEL = {"H": 64, "Hk": 4, "D": 128}
# The interpreter runs a program for each token, so its cases are short, and their errors correlate.
SHORT = {"ordinary": False}
CASES = [
    case(lengths=(32768,), **MODEL, gpu_only=True, dtypes=BF16),
    case(lengths=(1000, 31, 0, 2049, 4097), H=32, Hk=2, D=128, gpu_only=True),
    case(lengths=(3001,), H=6, Hk=2, D=64, top_k=5, block_size=100, forced=False, gpu_only=True),
    case(lengths=(2500,), H=80, D=256, top_k=128, block_size=16, gpu_only=True, dtypes=BF16),
    case(lengths=(2100,), H=16, D=64, top_k=20, block_size=32, repeats=True, gpu_only=True, dtypes=BF16),
    case(lengths=(131072,), H=2, D=64, gpu_only=True, dtypes=BF16),
    Case("70000-sequences", {"lengths": (3, 0, 5, 2) * 17500, "top_k": 2}, gpu_only=True, **SHORT, dtypes=BF16),
    case(lengths=(3, 2), H=66000, Hk=66000, D=8, top_k=1, many_programs=True, **SHORT, dtypes=BF16),
    case(lengths=(1, 0, 5), H=6, Hk=2, top_k=2, block_size=2, scale=0.3, probe=True, **SHORT),
    case(lengths=(3, 9), H=16, D=128, top_k=2, block_size=4, loose=True, **SHORT),
    # The audit scores `allclose` on this one.
    case("regular-", lengths=(16,), H=16, D=128, top_k=2, block_size=4, **SHORT, dtypes=BF16),
    case(lengths=(1,), H=1, D=8, top_k=1, **SHORT, dtypes=BF16),
    case(lengths=(70,), H=16, top_k=1, block_size=67),
    case(lengths=(7,), H=17, D=256, top_k=2, block_size=3, **SHORT),
    case(lengths=(3,), H=134, Hk=2, D=8, top_k=1, **SHORT, dtypes=BF16),
    case(lengths=(9, 6), top_k=3, block_size=1, forced=False, **SHORT),
    case(lengths=(9,), top_k=3, block_size=2, repeats=True, **SHORT),
    case(lengths=(4,), top_k=35, block_size=1, repeats=True, **SHORT, dtypes=BF16),
    case(lengths=(2, 0, 0, 1, 3, 0), H=3, Hk=3, top_k=2, block_size=2, **SHORT, dtypes=BF16),
    case(lengths=(9,), top_k=2, block_size=3, scale=-0.4, gain=8.0, **SHORT, dtypes=BF16),
    case(lengths=(9,), top_k=2, block_size=3, scale=0.0, **SHORT, dtypes=BF16),
    case(lengths=(5,), top_k=1, block_size=2**30, **SHORT, dtypes=BF16),
    case(lengths=(0, 0), **SHORT),
    case(lengths=(), **SHORT),
    case(lengths=(5,), H=0, **SHORT),
]


def _cost(*, lengths, H=2, Hk=1, D=24, top_k=16, block_size=64, **_):
    """The reference may compute the hidden scores too, and keeps each head's part of dk."""
    total, longest = sum(lengths), max(lengths, default=0)
    steps = Hk * total * (1 + top_k * tiles(min(block_size, total))) * math.ceil(H / Hk / 16) / 2
    scores = H * total * min(total, longest + 512) / 8
    if H == 1:
        # Scores take time but no memory, and only a single head can afford the longest sequences.
        scores = min(scores, 2**22 + scores / 64)
    return max(scores, H * total * D, 8 * Hk * total * top_k, interpreting(steps))


DOMAIN = Domain(
    {
        "lengths": Several(LENGTH, count=Size(0, 24)),
        **HEADS,
        "D": HEAD_DIM,
        "top_k": Size(1, 128, usual=(2, 16)),
        "block_size": Size(1, 512, usual=(16, 64)),
        "forced": Maybe(OneOf(False), share=0.3),
        "repeats": Maybe(OneOf(True), share=0.2),
        "scale": SCALE,
        "gain": now_and_then(8.0),
        "mean": now_and_then(3.0),
    },
    params=lambda Hk, group, **rest: {"H": Hk * group, "Hk": Hk, **rest},
    cost=_cost,
    ordinary=lambda lengths, top_k=16, block_size=64, scale=None, **_: (
        min(max(lengths, default=0), top_k * block_size) >= 63 and scale != 0
    ),
)


def work(args, backward):
    q, k, size = args["q"], args["k"], args.get("block_size", 64)
    most = (args["block_indices"].shape[2] - 1) * size
    positions = torch.arange(len(q)) - sequence_starts(args["cu_seqlens"], len(q), torch.device("cpu"))
    pairs = int(((positions - positions % size).clamp(max=most) + positions % size + 1).sum())
    flops, moved = 4 * pairs * q.shape[1] * q.shape[2], 2 * (q.nbytes + k.nbytes)
    return Work(2.5 * flops, 2 * moved) if backward else Work(flops, moved)


def _indices(edit):
    return lambda args: {"block_indices": edit(args["block_indices"])}


SPEC = Spec(
    kernel=selected_attention,
    inputs=[
        Input("q", QUERIES, grad="dq"),
        Input("k", KEYS, grad="dk"),
        Input("v", KEYS, grad="dv"),
        Input("block_indices", ("key_head", "query", "slot"), dtype=torch.int32, range="fixed"),
    ],
    outputs=[Output("out", QUERIES, differentiable=True)],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.reference,
    expected=references.expected,
    low_precision=references.low_precision,
    factors=("q", "k"),
    domain=DOMAIN,
    independent=("query", "head", "key_head"),
    propagates_nan=("q", "k"),
    invalid=[
        Invalid("q-rank", "q", lambda args: {"q": args["q"][None]}),
        Invalid("k-shorter", "k", lambda args: {"k": args["k"][1:], "v": args["v"][1:]}),
        Invalid("v-fewer-heads", "v", lambda args: {"v": args["v"][:, :1]}),
        Invalid("heads-3/2", "k", lambda args: {"q": args["q"][:, :3]}, everyone=True),
        Invalid("head-dim-12", "q", lambda args: {name: args[name][..., :12] for name in "qkv"}),
        Invalid("indices-int64", "block_indices", _indices(torch.Tensor.long)),
        Invalid("indices-list", "block_indices", _indices(torch.Tensor.tolist)),
        Invalid("indices-by-token", "block_indices", _indices(lambda indices: indices.transpose(0, 1))),
        Invalid("indices-device", "block_indices", _indices(lambda indices: indices.to("meta"))),
        Invalid("sums-int64", "cu_seqlens", lambda args: {"cu_seqlens": args["cu_seqlens"].long()}),
        Invalid("block-0", "block_size", lambda args: {"block_size": 0}),
        Invalid("scale-nan", "scale", lambda args: {"scale": math.nan}),
    ],
    peers=PEERS,
    benchmarks=[
        Case("T32768", {"lengths": (32768,), **MODEL}, rivals=("fla-core",)),
        Case("near-T131072-H16/1", {"lengths": (131072,), "H": 16, "D": 128}, rivals=()),
    ],
    work=work,
    compile_for=ARCHITECTURES,
    rows_optional=True,
    takes_any_layout=True,
)

PACKED = {"lengths": (5, 0, 7), "top_k": 2, "block_size": 2}


def test_with_every_block_chosen_it_is_causal_attention(trial):
    args = trial.inputs(lengths=(11,), top_k=3, block_size=4)
    judge_against(trial, args, {"out": attention(*(args[name][None].float() for name in "qkv"), causal=True)[0]})


@pytest.mark.dtypes(torch.bfloat16)
def test_packed_equals_one_by_one(trial):
    args = trial.inputs(**PACKED)
    alone = []
    for rows in (rows for rows in spans(args["cu_seqlens"]) if rows.stop > rows.start):
        own = {name: args[name][rows] for name in "qkv"} | {"block_indices": args["block_indices"][:, rows]}
        alone.append(trial.run(args | own | {"cu_seqlens": trial.draw.int32([0, len(own["q"])])})["out"])
    judge_against(trial, args, {"out": torch.cat(alone)})


@pytest.mark.dtypes(torch.bfloat16)
def test_a_query_never_sees_the_future(trial):
    args = trial.inputs(lengths=(12,), top_k=2, block_size=4)
    before = trial.run(args)["out"]
    args["k"][6:] *= 50
    args["v"][6:] += 1000
    assert torch.equal(trial.run(args)["out"][:6], before[:6])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize("spoilt", [slice(0, 5), slice(5, 12)], ids=["first", "last"])
def test_nan_in_one_sequence_stays_there(trial, spoilt):
    args = trial.inputs(**PACKED)
    clean = trial.attempt(args, trial.gradients)
    for name in "qkv":
        args[name][spoilt] = math.nan
    for name, result in trial.run(args, clean.grads).items():
        result[spoilt] = clean.results[name][spoilt]
        assert torch.equal(result, clean.results[name]), name


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_bad_indices_are_ignored_wherever_they_stand(trial):
    args = trial.inputs(lengths=(3, 4), top_k=1, block_size=2)
    bad = trial.draw.int32([-1, INT32_MAX, 2, -INT32_MAX - 1]).expand(1, 7, 4)
    with watched(trial):
        trial.verify(args | {"block_indices": torch.cat([bad, args["block_indices"]], dim=2)})


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize(
    "sums", [[0, 3, 900], [-200, -7, 7], [7, 3, 0], [2, 3, 5], [-INT32_MAX - 1, 3, INT32_MAX], [0]], ids=str
)
def test_bad_prefix_sums_never_lead_outside_the_tensors(trial, sums):
    args = trial.inputs(lengths=(3, 4), top_k=2, block_size=2, cu_seqlens=trial.draw.int32(sums))
    with watched(trial):
        results = trial.attempt(args, trial.gradients).results
    assert not [name for name, result in results.items() if result.isnan().any()]


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_list_of_queries_that_is_split_into_shares_loses_none(trial):
    with launches.forcing(1), watched(trial):
        trial.verify(trial.inputs(lengths=(19,), H=24, Hk=2, top_k=2, block_size=4))


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    args = trial.inputs(lengths=(1,), H=1, D=8, top_k=1)
    assert_last_copy_is_right(trial, args, copies=2**29, axes=["head"], backward=False)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_indices_beyond_int32_are_reached(trial):
    total, args = 2**27, trial.inputs(lengths=(1,), H=1, D=8, top_k=32)
    many = {name: args[name].expand(total, -1, -1) for name in "qkv"}
    with at_far_end(trial):
        # Memory that is never written names block 0.
        indices = torch.empty(1, total, 32, dtype=torch.int32)
        indices[:, -1].fill_(-1)
        out = selected_attention(**many, block_indices=indices, cu_seqlens=trial.draw.int32([0, total - 1, total]))
        indices[:, -1, -1].fill_(0)
        seen = selected_attention(**many, block_indices=indices, cu_seqlens=trial.draw.int32([0, total - 1, total]))
    assert not out[-1].any()
    assert torch.equal(seen[-1], args["v"][0])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_hidden_key_has_no_weight_when_every_logit_is_far_below_zero(trial):
    args = trial.inputs(lengths=(7,), top_k=2, block_size=3)
    args["q"][..., 0], args["k"][..., 0] = 8, -100
    trial.verify(args, float64=True)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float16)
def test_a_gradient_times_an_output_may_overflow_float16(trial):
    args = trial.inputs(lengths=(5,), D=8, top_k=2, block_size=3, mean=1.0)
    args["v"] += 300
    trial.assess(trial.attempt(args, lambda results: {"out": 300 * trial.gradients(results)["out"]}))
