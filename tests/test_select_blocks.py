"""`select_blocks`: each query's forced blocks, and the best of those before it."""

import itertools
import math

import pytest
import torch

from kernelgate import Case, Domain, Input, Invalid, Maybe, OneOf, Output, Several, Size, Spec, TopK, Work
from kernelgate.kernels.select_blocks import select_blocks
from kernelgate.references import select_blocks as references
from kernelgate.runtime.memory import watched

from ._compressed import usual_keys
from ._compressed_properties import BAD_PREFIX_SUMS, spans
from ._contracts import ARCHITECTURES, BF16, case
from ._domains import LENGTH, interpreting, now_and_then
from ._far_end import assert_last_copy_is_right


def _keys(lengths, size, stride, keys=None):
    return usual_keys(max(lengths, default=0), size, stride) if keys is None else keys


def make_inputs(draw, *, lengths, size=32, stride=16, Hk=1, keys=None, levels=None, **options):
    """Keys that a query can't see have probabilities too. With few `levels`, many scores are equal."""
    probs = draw.uniform(Hk, sum(lengths), _keys(lengths, size, stride, keys)).abs_()
    return {
        "probs": probs if levels is None else (probs * levels).floor_(),
        "cu_seqlens_q": draw.int32([0, *itertools.accumulate(lengths)]),
        "kernel_size": size,
        "kernel_stride": stride,
        **options,
    }


SMALL = {"size": 4, "stride": 2, "block_size": 4}
CASES = [
    case(lengths=(32768,), Hk=4, gpu_only=True),
    case(lengths=(16001, 0, 517, 9000), Hk=2, pooling="max", top_k=64, local_blocks=33, gpu_only=True),
    case(lengths=(131072,), size=32, stride=32, top_k=128, gpu_only=True, dtypes=BF16),
    Case("70000-sequences", {"lengths": (3, 0, 9, 2) * 17500, **SMALL, "top_k": 3}, gpu_only=True, dtypes=BF16),
    case(lengths=(3, 2), Hk=66000, **SMALL, many_programs=True, dtypes=BF16),
    case(lengths=(5, 0, 39), Hk=2, **SMALL, top_k=5, init_blocks=2, local_blocks=1, probe=True),
    # The audit scores `allclose` on this one.
    case("regular-", lengths=(512,), top_k=4, dtypes=BF16),
    case(lengths=(1,), **SMALL, keys=1, dtypes=BF16),
    case(lengths=(70, 33), size=4, stride=2, block_size=8, top_k=4, pooling="max"),
    case(lengths=(47,), size=9, stride=1, block_size=3, top_k=6),
    case(lengths=(47,), size=3, stride=3, block_size=3, top_k=1, init_blocks=0, local_blocks=0, dtypes=BF16),
    case(lengths=(65,), **SMALL, top_k=6, levels=2),
    case(lengths=(65,), **SMALL, top_k=6, levels=0, pooling="max", dtypes=BF16),
    case(lengths=(50,), **SMALL, top_k=3, dtypes=BF16),
    case(lengths=(50,), **SMALL, top_k=5, keys=9, local_blocks=0, dtypes=BF16),
    case(lengths=(40,), size=1, stride=1, block_size=1, top_k=17, dtypes=BF16),
    case(lengths=(140,), size=2, stride=1, block_size=1, top_k=4, dtypes=BF16),
    case(lengths=(20,), size=1, stride=1, block_size=1, top_k=128, dtypes=BF16),
    case(lengths=(30,), **SMALL, top_k=4, keys=0),
    case(lengths=(0, 0), **SMALL, keys=3),
    case(lengths=(), **SMALL),
    case(lengths=(9,), Hk=0, **SMALL),
]


def _params(*, stride, key_steps, block_steps, init_blocks, local_blocks, others, **rest):
    top_k = min(max(1, init_blocks + local_blocks + others), 128)
    lengths = {"stride": stride, "size": stride * key_steps, "block_size": stride * block_steps}
    return {**lengths, "top_k": top_k, "init_blocks": init_blocks, "local_blocks": local_blocks, **rest}


def _cost(*, lengths, size=32, stride=16, Hk=1, keys=None, block_size=64, top_k=16, **_):
    rows, blocks = Hk * sum(lengths), math.ceil(max(lengths, default=0) / block_size)
    widest = max(_keys(lengths, size, stride, keys), 2 * min(blocks, 64) + top_k, blocks / 16)
    return max(rows * widest, interpreting((rows / 16 + Hk) * ((size + block_size) / stride + min(top_k, blocks)) / 16))


DOMAIN = Domain(
    {
        "lengths": Several(Size(0, 140_000), count=Size(0, 24)),
        "Hk": Size(0, 32),
        "stride": Size(1, 256, usual=(1, 16)),
        "key_steps": Size(1, 16, usual=(1, 2)),
        "block_steps": Size(1, 64, usual=(1, 4)),
        "init_blocks": Size(0, 32, usual=(1,)),
        "local_blocks": Size(0, 64, usual=(2,)),
        "others": Size(0, 128, usual=(1, 13)),
        "pooling": OneOf("sum", "max"),
        "keys": Maybe(LENGTH, 0.3),
        "levels": now_and_then(2, 0),
    },
    params=_params,
    where=lambda size=32, stride=16, block_size=64, top_k=16, init_blocks=1, local_blocks=2, **_: (
        size % stride == block_size % stride == 0 and top_k >= init_blocks + local_blocks
    ),
    cost=_cost,
)


def work(args, backward):
    """A query reads the keys before it."""
    probs, lengths = args["probs"], args["cu_seqlens_q"].diff().tolist()
    read = sum(length**2 for length in lengths) / (2 * args["kernel_stride"]) * probs.element_size()
    return Work(0, len(probs) * (read + 4 * sum(lengths) * args.get("top_k", 16)))


SPEC = Spec(
    kernel=select_blocks,
    inputs=[Input("probs", ("key_head", "query", "key"), range=(0, math.inf))],
    outputs=[
        Output(
            "indices",
            ("key_head", "query", "slot"),
            dtype=torch.int32,
            choice=TopK(references.scores, ordered=False, padding=-1),
        )
    ],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.reference,
    expected=references.expected,
    low_precision=references.low_precision,
    domain=DOMAIN,
    invalid=[
        Invalid("probs-rank", "probs", lambda args: {"probs": args["probs"][0]}),
        Invalid("probs-integers", "probs", lambda args: {"probs": args["probs"].int()}),
        Invalid("sums-int64", "cu_seqlens_q", lambda args: {"cu_seqlens_q": args["cu_seqlens_q"].long()}),
        Invalid("stride-0", "kernel_stride", lambda args: {"kernel_stride": 0}),
        Invalid("size-no-multiple", "kernel_size", lambda args: {"kernel_size": 5}),
        Invalid("block-no-multiple", "block_size", lambda args: {"block_size": 5}),
        Invalid("too-few-for-the-forced", "top_k", lambda args: {"top_k": 2}),
        Invalid("top-129", "top_k", lambda args: {"top_k": 129}),
        Invalid("negative-init", "init_blocks", lambda args: {"init_blocks": -1}),
        Invalid("negative-local", "local_blocks", lambda args: {"local_blocks": -1}),
        Invalid("unknown-pooling", "pooling", lambda args: {"pooling": "mean"}),
    ],
    benchmarks=[
        Case("T32768-Hk4", {"lengths": (32768,), "Hk": 4}),
        Case("near-T32768-Hk4-max", {"lengths": (32768,), "Hk": 4, "pooling": "max"}, rivals=()),
        Case("near-T131072-Hk1", {"lengths": (131072,)}, rivals=()),
    ],
    work=work,
    compile_for=ARCHITECTURES,
    rows_optional=True,
    takes_any_layout=True,
)


@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize("pooling", ["sum", "max"])
def test_forced_blocks_are_there_whatever_the_others_score_and_later_ones_never(trial, pooling):
    args = trial.inputs(lengths=(48,), size=4, stride=4, block_size=4, top_k=5, init_blocks=2, pooling=pooling)
    args["probs"][..., 2:] = math.inf
    args["probs"][..., :2] = 0
    for token, row in enumerate(trial.run(args)["indices"][0].tolist()):
        own = token // 4
        assert {block for block in (0, 1, own - 1, own) if 0 <= block <= own} <= set(row)
        assert max(row) == own


@pytest.mark.own_code
@pytest.mark.parametrize("levels", [0, 2])
def test_ties_go_to_the_lower_index(trial, levels):
    args = trial.inputs(lengths=(90,), **SMALL, top_k=6, levels=levels)
    assert torch.equal(trial.run(args)["indices"], references.reference(**args | {"probs": args["probs"].float()}))


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_packed_equals_one_by_one(trial):
    args = trial.inputs(lengths=(21, 0, 37), **SMALL, top_k=4)
    packed = trial.run(args)["indices"]
    for rows in spans(args["cu_seqlens_q"]):
        alone = {"probs": args["probs"][:, rows], "cu_seqlens_q": trial.draw.int32([0, rows.stop - rows.start])}
        assert torch.equal(trial.run(args | alone)["indices"], packed[:, rows])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_row_of_nan_gets_valid_blocks_and_leaves_the_others_alone(trial):
    args = trial.inputs(lengths=(40,), **SMALL, top_k=4)
    clean = trial.run(args)["indices"]
    args["probs"][0, 37] = -math.nan
    clean[0, 37] = trial.draw.int32([0, 1, 8, 9])
    assert torch.equal(trial.run(args)["indices"], clean)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize("fault", BAD_PREFIX_SUMS)
def test_bad_prefix_sums_never_lead_outside_the_tensors(trial, fault):
    args = trial.inputs(lengths=(30, 45), **SMALL, top_k=4, cu_seqlens_q=trial.draw.int32(BAD_PREFIX_SUMS[fault][0]))
    with watched(trial):
        indices = trial.run(args)["indices"]
    assert -1 <= indices.min() <= indices.max() <= 75 // 4


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_rows_beyond_int32_are_reached(trial):
    args = trial.inputs(lengths=(16,), size=1, stride=1, block_size=1, top_k=4)
    assert_last_copy_is_right(trial, args, copies=2**28, axes=["key_head"])


@pytest.mark.own_code
@pytest.mark.dtypes(torch.float32)
@pytest.mark.parametrize("bits", [2**31 - 1, -1], ids=["a GPU's", "negative"])
def test_no_nan_outranks_a_forced_block_or_leaves_a_slot_empty(trial, bits):
    args = trial.inputs(lengths=(40,), **SMALL, top_k=4)
    args["probs"].view(torch.int32).fill_(bits)
    assert trial.run(args)["indices"][0, -1].tolist() == [0, 1, 8, 9]


@pytest.mark.dtypes(torch.float16)
def test_a_probability_times_three_is_not_rounded_to_the_input_dtype(trial):
    """Blocks 1 and 3 each have one key, of weight 3. In float16, the two products would be equal."""
    args = trial.inputs(lengths=(42,), size=6, stride=2, block_size=6, top_k=4)
    args["probs"].zero_()
    args["probs"][..., 3], args["probs"][..., 9] = 1 + 346 / 1024, 1 + 347 / 1024
    assert trial.run(args)["indices"][0, -1].tolist() == [0, 3, 5, 6]
