"""`packed_attention`: attention within each of many sequences that lie end to end, forward and backward."""

import contextlib
import functools
import math

import pytest
import torch

from kernelgate import Batch, Domain, Input, Invalid, Spec, Work
from kernelgate.kernels._attention_sinks_backward import sinks_backward
from kernelgate.kernels.packed_attention import packed_attention
from kernelgate.references import packed_attention as references
from kernelgate.runtime import launches
from kernelgate.runtime.memory import watched

from ._banded import assert_same_pairs, one_hot
from ._contracts import ARCHITECTURES, BF16, HALVES
from ._far_end import at_far_end
from ._sequence_properties import BAD_SUMS, MASKS, PATHS, Sequences, judge_part, spans, visible_pairs
from ._sequences import (
    AWKWARD,
    EVERY_OPTION,
    LSE,
    OUT,
    PARAMETERS,
    Q,
    changed,
    draw_options,
    draw_rows,
    far_apart,
    has_independent_errors,
    invalid_calls,
    pairs_and_keys,
    params_of_draw,
    places,
    prefix_sums,
    ragged_case,
    sequence_lengths,
    sequences_cost,
    uniform_lengths,
)
from .peers.packed_attention import DIALECTS, PEERS


def make_inputs(
    draw, *, Lq, H, D, Lk=None, Hk=None, Dv=None, copies=1, idle=0,
    padding=0, stale=None, gain=1, mean=0, offset=0, **options,
):  # fmt: skip
    """q is times `gain`, k and v lie around `mean`, and q and k around `offset`. All three end in `padding` rows."""
    lengths = sequence_lengths(Lq=Lq, Lk=Lk, copies=copies, idle=idle)
    queries, keys = ([pair[side] for pair in lengths] for side in (0, 1))
    unused = {"padding": padding, "stale": stale}
    return {
        "q": draw_rows(draw, sum(queries), H, D, **unused, std=gain, mean=offset),
        "k": draw_rows(draw, sum(keys), Hk or H, D, **unused, mean=mean + offset),
        "v": draw_rows(draw, sum(keys), Hk or H, Dv or D, **unused, mean=mean),
        "cu_seqlens_q": prefix_sums(draw, queries),
        "cu_seqlens_k": prefix_sums(draw, keys),
        **draw_options(draw, lengths, H, **options),
    }


def work(args, backward):
    q, k, v = (args[name] for name in "qkv")
    lengths = zip(*(args[name].diff().tolist() for name in ("cu_seqlens_q", "cu_seqlens_k")), strict=True)
    pairs, keys = pairs_and_keys(lengths, args)
    (rows, heads, dim), value_dim = q.shape, v.shape[2]
    moved = (rows * heads + keys * k.shape[1]) * (dim + value_dim) * q.element_size()
    if backward:
        return Work(2 * pairs * heads * (3 * dim + 2 * value_dim), 2 * moved)
    return Work(2 * pairs * heads * (dim + value_dim), moved)


def ordinary(**params):
    return has_independent_errors(lambda *lengths: min(lengths) >= 63, 63, **params)


case = functools.partial(ragged_case, ordinary)


def batch_of(count, least, most, prefix="", **settings):
    """A causal batch of so many sequences, whose lengths are uniform from `least` to `most`."""
    unnamed = {"Lq": uniform_lengths(count, least, most), "causal": True}
    return case(f"{prefix}{count}x{least}to{most}-", unnamed=unnamed, **{"H": 32, "Hk": 8, "D": 128} | settings)


GROUPED = {"H": 2, "Hk": 1, "D": 64}
NARROW = {"H": 4, "Hk": 1, "D": 64}
LARGE = {"gpu_only": True, "dtypes": BF16}
TRAINING = {"causal": True, "sinks": 5, "padding": 77}
CASES = [
    case("awkward", unnamed=AWKWARD, probe=True),
    # What other people's kernels take.
    case(Lq=(67, 1, 18), H=2, Hk=1, D=64, causal=True, lse=False, probe=True, dtypes=HALVES),
    # The audit scores `allclose` on this one.
    case("regular-", Lq=(64, 64), H=2, D=64, causal=True, dtypes=BF16),
    # Around the edges of a tile, and sequences that start in the middle of one.
    case(Lq=(63, 65, 64), Lk=(65, 63, 128), **GROUPED, loose=True),
    case(Lq=(129, 3), Lk=(131, 70), H=1, D=128, causal=True, dtypes=HALVES),
    # Whole tiles of queries that see nothing, and whole tiles of keys that nobody sees.
    case(Lq=(140, 5), Lk=(9, 200), **GROUPED, window=(20, 0), dtypes=BF16),
    case(Lq=(4, 4), Lk=(8, 0), **GROUPED),
    # Windows without a causal mask, on either side, and one that `causal` cuts.
    case(Lq=(64, 70), **GROUPED, window=(7, None), lse=False),
    case(Lq=(70, 9), Lk=(140, 9), **GROUPED, window=(None, 7), dtypes=BF16),
    case(Lq=(70, 9), **GROUPED, window=(7, 7), lse=False, dtypes=HALVES),
    case(Lq=(131,), H=1, D=64, window=(65, 9), causal=True, dtypes=BF16),
    case(Lq=(9, 70), **GROUPED, window=(0, 0), dtypes=BF16),
    # Sequences that are long enough for the kernel that keeps a narrow window's keys on the chip.
    case(Lq=(450, 330, 3), Lk=(470, 200, 0), **NARROW, window=(100, 28), sinks=3, padding=5, dtypes=BF16),
    case(Lq=(600,), **NARROW, window=(64, 0), softcap=2.0, gain=8, dtypes=(torch.float16,)),
    # A cap that logits reach, and one that they pass by far.
    case(Lq=(70, 9), **GROUPED, causal=True, softcap=30.0, gain=8),
    case(Lq=(70,), Lk=(90,), **GROUPED, causal=True, softcap=2.0, gain=8, dtypes=BF16),
    # Sinks that take some, none and all of the weight, also of queries that see nothing.
    case(Lq=(70, 9, 3), Lk=(70, 4, 0), H=3, Hk=1, D=64, causal=True, sinks=3, padding=2),
    case(Lq=(70, 9), **GROUPED, causal=True, sinks=3, narrow_sinks=True, lse=False, loose=True, dtypes=BF16),
    case(Lq=(9, 3), Lk=(9, 0), **GROUPED, sinks=-200),
    case(Lq=(9, 3), Lk=(9, 0), **GROUPED, sinks=200),
    # Values that are wider than the keys, and narrower.
    case(Lq=(67, 5), H=1, D=64, Dv=128, causal=True),
    case(Lq=(67, 5), H=1, D=192, Dv=128, causal=True, dtypes=BF16),
    case(Lq=(35, 5), H=1, D=256, dtypes=(torch.bfloat16, torch.float32)),
    case(Lq=(1,), H=1, D=8, dtypes=BF16),
    case(Lq=(35, 5), **GROUPED, causal=True, scale=0.0, dtypes=BF16),
    case(Lq=(35, 5), **GROUPED, causal=True, scale=-0.1, dtypes=BF16),
    case(Lq=(67,), **GROUPED, mean=3),
    case(Lq=1, Lk=(131, 70), H=2, D=128, offset=6, lse=False),
    # Long sums of zero mean show a narrow accumulator: over keys in out and dq, over queries in dk and dv.
    case(Lq=(63,), Lk=(4001,), H=1, D=64, dtypes=HALVES),
    case(Lq=(4001,), Lk=(63,), H=1, D=64, dtypes=BF16),
    # Few queries on keys that may be split, where a sink counts once.
    case(Lq=(1, 3), Lk=(1100, 70), **GROUPED, causal=True, sinks=7, dtypes=BF16),
    case(Lq=(1, 35), Lk=(1100, 35), **GROUPED, causal=True, batch_invariant=True, dtypes=BF16),
    # Maxima above the tensors' lengths, and padding that holds large numbers.
    case(Lq=(9, 35), **GROUPED, causal=True, slack=300, padding=70, stale=100, dtypes=BF16),
    # Totals that equal lengths would have too.
    case(Lq=(2, 0, 1), Lk=(1, 0, 2), **GROUPED, causal=True, dtypes=BF16),
    case(Lq=(9, 5), Lk=(5, 9), **GROUPED, causal=True, padding=4, dtypes=BF16),
    case(Lq=(3, 0, 2, 1), copies=3, **GROUPED, causal=True, dtypes=BF16),
    # More sequences than a kernel plans at a time.
    case("40-sequences-", unnamed=far_apart((9, 35), (5, 9), 40), H=1, D=64, causal=True, dtypes=BF16),
    case(Lq=(), **GROUPED),
    case(Lq=(), **GROUPED, padding=3, sinks=3),
    case(Lq=(0, 0), Lk=(5, 0), **GROUPED),
    case(Lq=(5, 0), Lk=(0, 0), **GROUPED, sinks=3),
    case(Lq=(2, 3), **GROUPED, idle=65_600, causal=True, many_programs=True, dtypes=BF16),
    # Several tiles for every multiprocessor, at the shapes of public models.
    # Tensor cores truncate as they add, which shrinks large logits: that must stay small, and be alike in both passes.
    *(case(Lq=(1100,), H=4, D=D, offset=6, gpu_only=True, dtypes=(torch.float32,)) for D in (128, 192)),
    case(Lq=(1531, 1, 0, 4001, 130), H=8, Hk=2, D=128, causal=True, padding=77, gpu_only=True),
    case(Lq=(1100, 300, 2500), Lk=(1301, 4001, 700), H=12, Hk=4, D=64, gpu_only=True, dtypes=HALVES),
    case(Lq=(1531, 2500, 65), H=8, Hk=2, D=128, window=(300, 200), gpu_only=True, dtypes=HALVES),
    # Enough keys to fill a card, as the backward pass with five products needs. With `batch_invariant`, any will do.
    case(
        Lq=(2501, 0, 77, 1900, 5),
        Lk=(2501, 9, 1100, 1000, 0),
        H=16,
        Hk=8,
        D=128,
        **TRAINING,
        gpu_only=True,
        dtypes=HALVES,
    ),
    case(Lq=(3001, 1531, 1), H=16, Hk=8, D=64, Dv=128, window=(1100, 300), **LARGE),
    case(Lq=(1531, 2500), H=8, Hk=2, D=128, causal=True, gain=8, batch_invariant=True, **LARGE),
    case("awkward-", unnamed=AWKWARD, softcap=None, batch_invariant=True, gpu_only=True, dtypes=HALVES),
    case(Lq=(129, 1, 0, 257, 4), Lk=(129, 130, 5, 127, 0), **GROUPED, **TRAINING, batch_invariant=True, **LARGE),
    case(Lq=(4001, 0, 3001, 70), Lk=(4500, 9, 2500, 0), H=20, Hk=4, D=40, window=(100, 28), **TRAINING, **LARGE),
    case(Lq=(2048,), copies=4, H=16, Hk=8, D=128, causal=True, loose=True, **LARGE),
    case(Lq=(3, 0, 5, 2), copies=17_500, **GROUPED, causal=True, **LARGE),
    batch_of(24, 128, 4096, **LARGE),
    batch_of(1000, 4, 64, **LARGE),
    batch_of(8, 100, 2000, H=64, D=64, window=(127, 0), sinks=3, **LARGE),
    batch_of(4, 100, 3000, H=16, D=256, softcap=50.0, gain=8, **LARGE),
    batch_of(4, 100, 3000, H=16, Hk=16, D=192, Dv=128, **LARGE),
    # q has more than 2³¹ elements.
    case(Lq=(8192,), Lk=(200,), copies=65, H=32, Hk=8, D=128, **LARGE),
]

# The compiled reference makes a call for each sequence and stores its scores, so it is timed only at the first shape.
TIMED = {"lse": False, "rivals": tuple(peer.name for peer in PEERS)}
BENCHMARKS = [
    batch_of(24, 128, 4096, lse=False),
    batch_of(4096, 4, 64, **TIMED),
    batch_of(3, 8192, 16384, window=(4095, 0), **TIMED),
    batch_of(8, 1024, 4096, Hk=32, D=192, Dv=128, **TIMED),
    batch_of(8, 1024, 8192, H=64, D=64, window=(127, 0), sinks=3, narrow_sinks=True, **TIMED),
    batch_of(8, 1024, 4096, H=16, D=256, softcap=50.0, **TIMED),
    # The headline of `attention`.
    batch_of(4, 4096, 4096, "near-", Hk=32, **TIMED),
    batch_of(200, 64, 700, "near-", **TIMED),
    batch_of(24, 128, 4096, "near-", suffix="-float16", dtypes=(torch.float16,), **TIMED),
    batch_of(240, 128, 4096, suffix="-x10", H=16, Hk=4, **TIMED),
]


def cost(**params):
    """The reference keeps each head's part of dk."""
    keys = sum(keys for _, keys in sequence_lengths(**params))
    return max(sequences_cost(**params), params["H"] * keys * max(params["D"], params.get("Dv", 0)) / 4)


SPEC = Spec(
    kernel=packed_attention,
    inputs=[
        Q,
        Input("k", ("key", "key_head", "dim"), grad="dk"),
        Input("v", ("key", "key_head", "value_dim"), grad="dv"),
        Input("cu_seqlens_q", ("sequence",), dtype=torch.int32),
        Input("cu_seqlens_k", ("sequence",), dtype=torch.int32),
        Input("sinks", ("head",), grad="dsinks", precision="inputs"),
    ],
    outputs=[OUT, LSE],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.packed_attention,
    expected=references.expected,
    coordinates=lambda args: {
        "query": places(args["cu_seqlens_q"], len(args["q"])),
        "key": places(args["cu_seqlens_k"], len(args["k"])),
    },
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("q", "k"),
    invalid=[
        *invalid_calls("k", "v"),
        Invalid("fewer-sequences", "cu_seqlens_k", changed("cu_seqlens_k", lambda sums: sums[:-1])),
    ],
    peers=PEERS,
    dialects=DIALECTS,
    benchmarks=BENCHMARKS,
    work=work,
    domain=Domain(PARAMETERS, params=params_of_draw, cost=cost, ordinary=ordinary),
    independent=("query", "head", "key_head"),
    propagates_nan=("q", "k"),
    compile_for=ARCHITECTURES,
    rows_optional=True,
    batch=Batch(
        "sequence",
        invariant="batch_invariant",
        packed={"query": "cu_seqlens_q", "key": "cu_seqlens_k"},
        maxima={"max_seqlen_q": "cu_seqlens_q", "max_seqlen_k": "cu_seqlens_k"},
    ),
    takes_any_layout=True,
)


class TestSequences(Sequences):
    tensors = ("k", "v")

    def places(self, args, sequence):
        return spans(args["cu_seqlens_k"])[sequence]

    def with_key_lengths(self, trial, lengths):
        return {"cu_seqlens_k": prefix_sums(trial.draw, lengths)}


@pytest.mark.parametrize("options", [{"causal": True}, EVERY_OPTION], ids=["causal", "every-option"])
def test_packed_equals_one_by_one(trial, options):
    args = trial.inputs(Lq=(35, 1, 9), Lk=(67, 33, 5), **GROUPED, **options)
    whole = trial.verify(args)
    expected = trial.expect(args, whole.results, whole.grads)
    for rows, keys in zip(spans(args["cu_seqlens_q"]), spans(args["cu_seqlens_k"]), strict=True):
        alone = {"q": args["q"][rows], "k": args["k"][keys], "v": args["v"][keys]}
        for side in "qk":
            length = len(alone[side])
            alone |= {f"cu_seqlens_{side}": prefix_sums(trial.draw, [length]), f"max_seqlen_{side}": length}
        results = trial.run(args | alone, {name: grad[rows] for name, grad in whole.grads.items()})
        judge_part(trial, results, expected, {"out": rows, "lse": rows, "dq": rows, "dk": keys, "dv": keys})


@pytest.mark.parametrize("mask", MASKS, ids=str)
@pytest.mark.dtypes(torch.bfloat16)
def test_a_key_gets_its_gradient_from_exactly_the_queries_that_see_it(trial, mask):
    """With q = 0 every visible key has weight, which one-hot gradients show in dv."""
    queries, keys = (70, 1, 9), (97, 25, 5)
    args = trial.inputs(Lq=queries, Lk=keys, H=2, D=64, gain=0, lse=False, **mask)
    seen = trial.run(args, {"out": one_hot(args["q"])})["dv"].flatten(1)[:, : sum(queries)].T != 0
    assert_same_pairs(seen, visible_pairs(queries, keys, **mask))


@pytest.mark.own_code
@pytest.mark.parametrize("sums", BAD_SUMS.values(), ids=BAD_SUMS)
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.dtypes(torch.bfloat16)
def test_bad_sums_of_keys_never_lead_outside_the_tensors(trial, sums, path):
    args = trial.inputs(Lq=(35, 21), Lk=(30, 15), **GROUPED, causal=True, **path)
    with watched(trial):
        trial.attempt(args | {"cu_seqlens_k": trial.draw.int32(sums)}, trial.gradients)


@contextlib.contextmanager
def on_narrow_groups(trial):
    """Short sequences would take another kernel."""
    if trial.device.type == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper takes that kernel")
    with launches.forcing(1) as picks, watched(trial):
        yield
    assert "narrow" in [taken for *_, taken in picks]


@pytest.mark.own_code
@pytest.mark.parametrize("window", [(0, 0), (64, 0), (0, 64), (33, 32), (127, 0), (64, 64), (0, 128)], ids=str)
@pytest.mark.parametrize(
    "options", [{"D": 64}, {"D": 24, "scale": -0.3, "softcap": 5.0, "sinks": 2}], ids=["plain", "all"]
)
@pytest.mark.dtypes(torch.bfloat16)
def test_the_kernel_for_narrow_groups_is_right_on_awkward_sequences(trial, window, options):
    args = trial.inputs(Lq=(65, 0, 1, 4, 200), Lk=(260, 5, 33, 0, 63), H=10, Hk=2, window=window, padding=3, **options)
    with on_narrow_groups(trial):
        call = trial.attempt(args, None)
    trial.assess(call)


@pytest.mark.own_code
@pytest.mark.parametrize("sums", BAD_SUMS.values(), ids=BAD_SUMS)
@pytest.mark.parametrize("side", "qk")
@pytest.mark.dtypes(torch.bfloat16)
def test_bad_sums_never_lead_the_kernel_for_narrow_groups_outside_the_tensors(trial, sums, side):
    args = trial.inputs(Lq=(30, 15), **NARROW, window=(127, 0), stale=100)
    with on_narrow_groups(trial):
        trial.attempt(args | {f"cu_seqlens_{side}": trial.draw.int32(sums)}, None)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_the_gradient_of_sinks_reaches_an_lse_beyond_int32(trial):
    """Only the last head's last tile is run. Memory that is never written holds zeros."""
    queries, heads = 2**29, 5
    ones = trial.draw.full(1, 1, 8, value=1).expand(queries, heads, 8)
    with at_far_end(trial, allowed=[torch.ops.aten.sum]):
        lse = torch.empty(heads, queries)
        lse[-1, -1024:].fill_(-math.inf)
        lse[-1, -1].fill_(0)
        assert sinks_backward(torch.zeros(heads), ones, lse, ones).tolist() == [0, 0, 0, 0, -8]
