"""`paged_attention`: decoding, speculation and prefill over a paged cache."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from kernelgate import Batch, Domain, Input, Invalid, Maybe, OneOf, Spec, Work
from kernelgate.kernels import _attention_ragged_plan as planning
from kernelgate.kernels.packed_attention import packed_attention
from kernelgate.kernels.paged_attention import paged_attention
from kernelgate.references import paged_attention as references
from kernelgate.runtime.memory import watched
from kernelgate.suite.overrides import Gpu, overrides

from ._contracts import ARCHITECTURES, BF16, HALVES, assert_compiles
from ._domains import Apart, Coarse
from ._far_end import AddressSpaceOnly, unbacked
from ._pages import FLOAT8, Cache, arranged, draw_scale
from ._sequence_properties import Sequences, judge_part
from ._sequences import (
    AWKWARD,
    EVERY_OPTION,
    INT32_MAX,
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
from .peers.paged_attention import DIALECTS, PEERS


def make_inputs(
    draw, *, Lq, H, D, Lk=None, Hk=None, Dv=None, P=16, copies=1, idle=0,
    padding=0, stale=None, gain=1, mean=0, offset=0,
    shared=0, spare=2, wider=0, memory=None, fp8=None, k_scale=None, v_scale=None, **options,
):  # fmt: skip
    """q is times `gain`, k and v lie around `mean`, and q and k around `offset`. `_pages` explains the cache.

    The table is `wider` than it need be. With `memory="view"`, the values are the first Dv channels of the keys.
    float32 has no FP8 pages, so there `fp8` and the scales are ignored.
    """
    lengths, Hk, Dv = sequence_lengths(Lq=Lq, Lk=Lk, copies=copies, idle=idle), Hk or H, Dv or D
    queries, keys = ([pair[side] for pair in lengths] for side in (0, 1))
    q = draw_rows(draw, sum(queries), H, D, padding=padding, stale=stale, std=gain, mean=offset)
    rest = draw_options(draw, lengths, H, **options)
    columns = -(-rest["max_seqlen_k"] // P) + wider
    cache = Cache(draw, lengths, P=P, columns=columns, shared=shared, spare=spare, stale=stale, mask=options)
    dtype = FLOAT8[fp8] if fp8 and draw.dtype in HALVES else draw.dtype
    kinds = {"k_scale": k_scale, "v_scale": v_scale} if dtype != draw.dtype else {}
    scales = {name: draw_scale(draw, kind, Hk) for name, kind in kinds.items() if kind}
    k = cache.pool(Hk, D, dtype, mean + offset, "k_scale" in scales)
    v = k[..., :Dv] if memory == "view" else cache.pool(Hk, Dv, dtype, mean, "v_scale" in scales)
    k, v = arranged(k, v, memory)
    integers = {"cu_seqlens_q": prefix_sums(draw, queries), "seqlens_k": draw.int32(keys), "page_table": cache.table}
    return {"q": q, "k_pages": k, "v_pages": v, **integers, **rest, **scales}


def coordinates(args):
    """A query's position counts among its sequence's keys, and its page is the one that holds its own key."""
    found, table = places(args["cu_seqlens_q"], len(args["q"]), args["seqlens_k"]), args["page_table"].cpu()
    inside, page = found["position"] >= 0, torch.full((len(args["q"]),), -1, dtype=table.dtype)
    page[inside] = table[found["sequence"][inside], found["position"][inside] // args["k_pages"].shape[1]]
    return {"query": found | {"page": page}}


def work(args, backward):
    q, k, v = args["q"], args["k_pages"], args["v_pages"]
    lengths = zip(args["cu_seqlens_q"].diff().tolist(), args["seqlens_k"].tolist(), strict=True)
    pairs, keys = pairs_and_keys(lengths, args)
    (rows, heads, dim), value_dim = q.shape, v.shape[3]
    is_view = v._base is k
    cache = keys * k.shape[2] * (dim if is_view else dim + value_dim) * k.element_size()
    return Work(2 * pairs * heads * (dim + value_dim), cache + rows * heads * (dim + value_dim) * q.element_size())


def ordinary(**params):
    """Without gradients, each head's row has errors of its own."""
    return has_independent_errors(lambda _, keys: keys >= 63, 63 / params["H"], **params)


case = functools.partial(ragged_case, ordinary)


def batch_of(count, least, most, prefix="", **settings):
    """A batch of so many sequences, whose keys number from `least` to `most`. By default each has one query."""
    unnamed = {"Lq": 1, "Lk": uniform_lengths(count, least, most), "causal": True}
    return case(f"{prefix}{count}x{least}to{most}-", unnamed=unnamed, **{"H": 32, "Hk": 8, "D": 128} | settings)


def mixed_batch(prefills, decodes, prefix="", **settings):
    """`prefills` are (queries, keys), and `decodes` is as for `batch_of`."""
    found = batch_of(*decodes, f"{prefix}{len(prefills)}-prefills-and-", **settings)
    queries, keys = zip(*prefills, strict=True)
    lengths = {"Lq": queries + (1,) * decodes[0], "Lk": keys + found.params["Lk"]}
    return dataclasses.replace(found, params=found.params | lengths)


GROUPED = {"H": 4, "Hk": 1, "D": 64}
CAUSAL = {**GROUPED, "causal": True}
LARGE = {"gpu_only": True, "dtypes": BF16}
TWO_GROUPS = {**CAUSAL, "Hk": 2}
SCALED = {"k_scale": "heads", "v_scale": "heads"}
ONE_SCALE = {"k_scale": "one", "v_scale": "one"}
MLA = {"Hk": 1, "D": 576, "Dv": 512, "P": 64, "memory": "view"}
PREFILL = {"Lq": (1531, 1, 700, 0, 300, 9), "Lk": (2501, 9000, 700, 5, 131, 2001)}
CASES = [
    case("awkward-", unnamed=AWKWARD, P=5, wider=2, probe=True),
    # What other people's kernels take.
    case(Lq=1, Lk=(70, 5, 33), **TWO_GROUPS, lse=False, probe=True, dtypes=BF16),
    case(Lq=1, Lk=(259, 5), H=2, D=128, P=256, causal=True, lse=False, probe=True, dtypes=(torch.float16,)),
    case(Lq=2, Lk=(37, 5), **TWO_GROUPS, fp8="e4m3", **SCALED, lse=False, probe=True, dtypes=BF16),
    # The audit scores `allclose` on this one.
    case("regular-", Lq=1, Lk=(64, 64), **CAUSAL, stale=1, dtypes=BF16),
    # Around the edges of pages and tiles, with every page of the pool in use.
    case(Lq=1, Lk=(1, 15, 16, 17, 63, 64, 65, 129), **CAUSAL, spare=0),
    case(Lq=1, Lk=(255, 256, 257), **CAUSAL, P=256, lse=False, dtypes=HALVES),
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, P=1, dtypes=BF16),
    case(Lq=(1, 9), Lk=(230, 35), **CAUSAL, P=100, dtypes=BF16),
    # Prefill, in whole and in chunks, alone and among decoding and speculation.
    case(Lq=(32, 67), H=2, Hk=1, D=64, causal=True, lse=False, loose=True),
    case(Lq=(1, 70, 1, 3), Lk=(70, 131, 9, 66), H=2, Hk=1, D=128, causal=True, lse=False),
    case(Lq=(1, 70), Lk=(9, 300), H=2, D=64, P=256, causal=True, lse=False, dtypes=HALVES),
    case(Lq=4, Lk=(67, 4, 129), H=6, Hk=2, D=64, causal=True, lse=False),
    case(Lq=(65, 5), Lk=(63, 70), H=1, D=64),
    # Whole tiles of queries that see nothing, and a sequence without keys.
    case(Lq=(140, 4), Lk=(9, 0), H=1, D=64, causal=True, dtypes=BF16),
    # Groups that fill a tile, and more than one.
    case(Lq=1, Lk=(70, 131), H=64, Hk=1, D=64, causal=True, lse=False),
    case(Lq=(1, 2), Lk=(70, 5), H=134, Hk=2, D=8, causal=True, dtypes=BF16),
    # Windows that free pages, without a causal mask on either side, and one that `causal` cuts.
    case(Lq=1, Lk=(200, 48, 49, 5), **CAUSAL, window=(31, 0), lse=False),
    case(Lq=(35, 1), Lk=(400, 300), **CAUSAL, P=256, window=(31, 0), lse=False, dtypes=BF16),
    case(Lq=(64, 9), Lk=(64, 140), H=2, Hk=1, D=64, window=(7, None), lse=False),
    case(Lq=(64, 9), Lk=(64, 140), H=2, Hk=1, D=64, window=(7, 7), lse=False, stale=100, dtypes=HALVES),
    case(Lq=(70, 9), Lk=(140, 9), H=1, D=64, window=(None, 7), dtypes=BF16),
    case(Lq=(70,), Lk=(200,), H=1, D=64, window=(65, 9), causal=True, dtypes=BF16),
    case(Lq=(9, 1), Lk=(70, 33), **GROUPED, window=(0, 0), dtypes=BF16),
    # A cap that logits reach, and one that they pass by far.
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, softcap=30.0, gain=8, lse=False),
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, softcap=2.0, gain=8, dtypes=BF16),
    # Sinks that take some, none and all of the weight, also of queries that see nothing.
    case(Lq=(1, 9, 3), Lk=(70, 4, 0), **CAUSAL, sinks=3, padding=2),
    case(Lq=(2, 9), Lk=(70, 35), **CAUSAL, sinks=3, narrow_sinks=True, lse=False, loose=True, dtypes=BF16),
    case(Lq=(9, 3), Lk=(9, 0), **CAUSAL, sinks=-200),
    case(Lq=(9, 3), Lk=(9, 0), **CAUSAL, sinks=200),
    # Keys that may be split, where a sink counts once, and a short sequence leaves parts empty.
    case(Lq=1, Lk=(4001, 70), **CAUSAL, sinks=8, lse=False),
    case(Lq=3, Lk=(1025, 3, 0), **CAUSAL, gain=8),
    case(Lq=1, Lk=(3001,), **CAUSAL, window=(1100, 0), softcap=30.0, dtypes=BF16),
    case(Lq=(1, 35), Lk=(2100, 35), **CAUSAL, batch_invariant=True, dtypes=BF16),
    # A long sum of zero mean shows a narrow accumulator.
    case(Lq=(63,), Lk=(4001,), H=1, D=64),
    case(Lq=1, Lk=(4001,), H=64, Hk=1, D=64, causal=True, lse=False, dtypes=HALVES),
    # A mean that q and k share shows products that are rounded. Heads without a group often have a path of their own.
    *(case(Lq=1, Lk=(131, 70), H=2, D=128, P=P, causal=True, offset=6, lse=False, dtypes=HALVES) for P in (16, 256)),
    case(Lq=(1, 35), Lk=(131, 70), **CAUSAL, offset=6, lse=False),
    case(Lq=(1, 35), Lk=(131, 70), **CAUSAL, mean=3, dtypes=BF16),
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, scale=0.0, dtypes=BF16),
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, scale=-0.1, dtypes=BF16),
    # A common prefix, in whose pages the shorter sequences end.
    case(Lq=(1, 9, 1, 2), Lk=(70, 35, 20, 48), **CAUSAL, shared=3, lse=False),
    # Where the pages lie.
    *(case(Lq=(1, 9), Lk=(70, 35), **TWO_GROUPS, memory=kind, dtypes=BF16) for kind in ("heads", "paired", "view")),
    case(Lq=(1, 9), Lk=(70, 35), H=2, D=64, Dv=128, causal=True, dtypes=BF16),
    case(Lq=(1, 35), Lk=(70, 35), H=2, D=192, Dv=128, causal=True, dtypes=BF16),
    case(Lq=(1, 35), Lk=(70, 35), H=2, D=256, causal=True, dtypes=(torch.bfloat16, torch.float32)),
    case(Lq=(1, 2), Lk=(70, 35), H=16, **MLA, causal=True, lse=False),
    # FP8, whose scale of the keys comes before the cap, and that of the values leaves the sinks alone.
    case(Lq=(1, 35), Lk=(1100, 70), **TWO_GROUPS, fp8="e4m3", **SCALED, softcap=5.0, sinks=5, dtypes=HALVES),
    case(Lq=1, Lk=(131, 70), H=64, Hk=2, D=64, causal=True, fp8="e4m3", **ONE_SCALE, lse=False, dtypes=HALVES),
    case(Lq=(1, 9), Lk=(70, 35), **CAUSAL, fp8="e4m3", dtypes=BF16),
    case(Lq=(1, 9), Lk=(70, 35), H=4, Hk=2, D=24, causal=True, fp8="e5m2", v_scale="heads", dtypes=HALVES),
    # More queries than keys, so that the diagonal crosses whole tiles of keys before the queries' own places.
    case(Lq=(140,), Lk=(70,), H=1, D=64, causal=True, dtypes=BF16),
    # Narrow values beside wider keys, in tall tiles that are converted on their way to shared memory.
    case(Lq=(70,), Lk=(300,), H=1, D=40, Dv=8, fp8="e4m3", dtypes=BF16),
    # A batch as a CUDA graph has it: high maxima, a wide table, idle sequences, and padding.
    case(Lq=(1, 1, 0, 0), Lk=(70, 300, 0, 0), **CAUSAL, slack=8000, wider=5, padding=70, stale=100),
    # As many rows as sequences, though not one for each.
    case(Lq=(1, 0, 1, 0), Lk=(70, 9, 35, 0), **CAUSAL, padding=2, dtypes=BF16),
    case(Lq=(2, 0, 1), Lk=(70, 9, 35), **CAUSAL, dtypes=BF16),
    # More sequences than a kernel plans at a time, with split keys on either side of the idle ones.
    case("520-sequences-", unnamed=far_apart((1, 600), (2, 700), 520), **CAUSAL, dtypes=BF16),
    case("520-with-prefill-", unnamed=far_apart((1, 600), (70, 700), 520), **CAUSAL, dtypes=BF16),
    case(Lq=(), **GROUPED, spare=0),
    case(Lq=(), **GROUPED, padding=3, sinks=3),
    case(Lq=(0, 0), Lk=(5, 0), **GROUPED),
    case(Lq=(5, 1), Lk=(0, 0), **GROUPED, spare=0, sinks=3),
    case(Lq=(2, 1), Lk=(3, 9), **CAUSAL, idle=65_600, many_programs=True, dtypes=BF16),
    # Full cards, at the shapes of public models.
    batch_of(64, 512, 8192, gpu_only=True),
    batch_of(1, 131_073, 131_073, sinks=11, **LARGE),
    batch_of(300, 1, 300, P=256, **LARGE),
    batch_of(32, 2048, 16384, Lq=4, H=64, gain=8, **LARGE),
    batch_of(17, 100, 20_000, batch_invariant=True, **LARGE),
    batch_of(64, 100, 2000, H=64, D=64, window=(127, 0), sinks=3, **LARGE),
    batch_of(16, 512, 8192, H=16, D=256, window=(4095, 0), softcap=50.0, **LARGE),
    batch_of(32, 512, 8192, fp8="e4m3", **SCALED, gpu_only=True, dtypes=HALVES),
    batch_of(16, 512, 8192, H=128, **MLA, **LARGE),
    batch_of(70, 1000, 3000, shared=50, slack=100_000, padding=58, **LARGE),
    mixed_batch([(2048, 2048), (2048, 6144)], (32, 512, 4096), gpu_only=True, dtypes=HALVES),
    # Long prefill among short sequences, which may each have a kernel of their own.
    case(**PREFILL, H=8, Hk=2, D=128, window=(300, 200), **LARGE),
    case(**PREFILL, H=16, Hk=2, D=64, causal=True, window=(127, 0), sinks=3, memory="heads", padding=70, **LARGE),
    case(**PREFILL, H=4, Hk=2, D=256, P=256, causal=True, softcap=30.0, gain=8, **LARGE),
    case(**PREFILL, H=6, Hk=2, D=192, Dv=128, P=48, causal=True, shared=9, batch_invariant=True, **LARGE),
    case(**PREFILL, H=8, Hk=2, D=128, causal=True, fp8="e4m3", **SCALED, **LARGE),
    case(Lq=(1, 0, 2, 1), Lk=(3, 0, 17, 2), copies=17_500, **CAUSAL, **LARGE),
    # The pool has more than 2³¹ elements.
    case(**PREFILL, H=16, Hk=8, D=128, causal=True, spare=140_000, memory="view", **LARGE),
]

# Nothing is NaN, since the timer puts one draw's table over another's pages.
FIRST = {"lse": False, "stale": 1}
# The compiled reference makes a call for each sequence, so it is timed only at the first shape.
TIMED = {**FIRST, "rivals": tuple(peer.name for peer in PEERS)}
BENCHMARKS = [
    batch_of(64, 512, 8192, **FIRST),
    batch_of(1, 32768, 32768, **TIMED),
    batch_of(256, 64, 1024, **TIMED),
    batch_of(32, 2048, 16384, Lq=4, H=64, **TIMED),
    mixed_batch([(2048, 2048), (2048, 6144)], (128, 512, 4096), **TIMED),
    batch_of(64, 512, 8192, H=64, D=64, sinks=3, narrow_sinks=True, **TIMED),
    batch_of(32, 512, 8192, H=16, D=256, softcap=50.0, window=(4095, 0), **TIMED),
    batch_of(64, 512, 8192, fp8="e4m3", **ONE_SCALE, **TIMED),
    batch_of(64, 512, 8192, H=16, **MLA, **TIMED),
    batch_of(64, 512, 8192, "near-", batch_invariant=True, **TIMED),
    batch_of(7, 1000, 20_000, "near-", H=24, P=256, **TIMED),
    batch_of(64, 512, 8192, "near-", suffix="-float16", dtypes=(torch.float16,), **TIMED),
    batch_of(64, 5120, 81_920, suffix="-x10", H=16, Hk=4, **TIMED),
]


FLOAT8_KINDS = [
    {"fp8": "e4m3", **SCALED},
    {"fp8": "e5m2", "v_scale": "one"},
    {"fp8": "e4m3", **ONE_SCALE},
    {"fp8": "e4m3", "k_scale": "heads"},
    {"fp8": "e5m2", **SCALED},
    {"fp8": "e4m3"},
]


def params_of_paged_draw(*, fp8=None, mla=False, **point):
    params = params_of_draw(**point)
    if point.get("served"):
        params["P"] = 16 if params["P"] <= 64 else 256
    elif mla:
        params |= {"D": MLA["D"], "Dv": MLA["Dv"]}
    if params.get("memory") == "view" and "Dv" in params:
        params["Dv"] = min(params["D"], params["Dv"])
    return params | (fp8 or {})


def cost(*, P=16, wider=0, **params):
    """The table and the pool count too, so that no table is built only to find that one of them is too large."""
    lengths, copies = sequence_lengths(**params | {"copies": 1}), params.get("copies", 1)
    columns = (max((keys for _, keys in lengths), default=0) + params.get("slack", 0)) / P + wider
    slots = copies * sum(-(-keys // P) * P for _, keys in lengths)
    return max(sequences_cost(**params), 8 * copies * len(lengths) * columns, slots * params.get("Hk", 1) * params["D"])


DOMAIN = Domain(
    {
        **PARAMETERS,
        "P": Coarse(1, 1024, (1, 3, 16, 256), usual=(16, 256) * 3 + (1, 32, 64, 128)),
        "shared": Maybe(OneOf(1, 3, 100), 0.2),
        "spare": Maybe(Coarse(0, 300, (0, 300)), 0.3),
        "wider": Maybe(OneOf(1, 7), 0.3),
        "memory": Maybe(OneOf("heads", "paired", "view"), 0.3),
        "fp8": Maybe(Apart(*FLOAT8_KINDS, paired=2), 0.2),
        "mla": Maybe(Apart(True, paired=1), 0.06),
    },
    params=params_of_paged_draw,
    cost=cost,
    ordinary=ordinary,
)


def in_float8(args, **scales):
    pools = {name: args[name].to(torch.float8_e4m3fn) for name in ("k_pages", "v_pages")}
    return pools | {name: args["sinks"].new_ones(**settings) for name, settings in scales.items()}


SPEC = Spec(
    kernel=paged_attention,
    inputs=[
        dataclasses.replace(Q, grad=None),
        Input("k_pages", ("page", "slot", "key_head", "dim"), widened=False),
        Input("v_pages", ("page", "slot", "key_head", "value_dim"), widened=False),
        Input("cu_seqlens_q", ("boundary",), dtype=torch.int32),
        Input("seqlens_k", ("sequence",), dtype=torch.int32),
        Input("page_table", ("sequence", "column"), dtype=torch.int32),
        Input("sinks", ("head",)),
        Input("k_scale", ("key_head",), dtype=torch.float32, range=(0, 1)),
        Input("v_scale", ("key_head",), dtype=torch.float32, range=(0, 1)),
    ],
    outputs=[dataclasses.replace(OUT, differentiable=False), LSE],
    make_inputs=make_inputs,
    cases=CASES,
    reference=references.paged_attention,
    expected=references.expected,
    coordinates=coordinates,
    low_precision=references.low_precision,
    compiled=references.compiled,
    factors=("q", "k_pages"),
    invalid=[
        *invalid_calls("k_pages", "v_pages"),
        Invalid("no-slots", "k_pages", lambda args: {name: args[name][:, :0] for name in ("k_pages", "v_pages")}),
        Invalid("fewer-lengths", "seqlens_k", changed("seqlens_k", lambda lengths: lengths[1:])),
        Invalid("int64-lengths", "seqlens_k", changed("seqlens_k", lambda lengths: lengths.long())),
        Invalid("fewer-rows", "page_table", changed("page_table", lambda table: table[1:])),
        Invalid("flat-table", "page_table", changed("page_table", lambda table: table[:, 0])),
        Invalid("int64-table", "page_table", changed("page_table", lambda table: table.long())),
        Invalid("fp8-keys-alone", "v_pages", lambda args: {"k_pages": in_float8(args)["k_pages"]}),
        Invalid("fp8-under-float32", "k_pages", lambda args: in_float8(args) | {"q": args["q"].float()}),
        Invalid("scale-for-each-query-head", "k_scale", lambda args: in_float8(args, k_scale={"size": (4,)})),
        Invalid("half-scale", "v_scale", lambda args: in_float8(args, v_scale={"size": (), "dtype": torch.float16})),
    ],
    peers=PEERS,
    dialects=DIALECTS,
    benchmarks=BENCHMARKS,
    work=work,
    domain=DOMAIN,
    independent=("query", "head"),
    propagates_nan=("q",),
    compile_for=ARCHITECTURES,
    rows_optional=True,
    batch=Batch(
        "sequence",
        invariant="batch_invariant",
        packed={"query": "cu_seqlens_q"},
        pages={"page": "page_table"},
        maxima={"max_seqlen_q": "cu_seqlens_q", "max_seqlen_k": "seqlens_k"},
    ),
    takes_any_layout=True,
)


def slots_of(args, sequence):
    """The page and the slot of each of a sequence's keys."""
    table, page_size = args["page_table"], args["k_pages"].shape[1]
    positions = torch.arange(int(args["seqlens_k"][sequence]), device=table.device)
    return table[sequence, positions // page_size].long(), positions % page_size


class TestSequences(Sequences):
    tensors = ("k_pages", "v_pages")

    def places(self, args, sequence):
        return slots_of(args, sequence)

    def with_key_lengths(self, trial, lengths):
        return {"seqlens_k": trial.draw.int32(lengths)}


@pytest.mark.parametrize("options", [{"causal": True}, EVERY_OPTION], ids=["causal", "every-option"])
def test_paged_equals_packed(trial, options):
    keys = (67, 33, 5)
    args = trial.inputs(Lq=(19, 1, 9), Lk=keys, **GROUPED, stale=100, **options)
    call = trial.verify(args)
    pools = (args["k_pages"], args["v_pages"])
    k, v = (torch.cat([pool[slots_of(args, sequence)] for sequence in range(len(keys))]) for pool in pools)
    rest = {name: args[name] for name in ("max_seqlen_q", "max_seqlen_k", "return_lse", *options)}
    out, lse = packed_attention(args["q"], k, v, args["cu_seqlens_q"], prefix_sums(trial.draw, keys), **rest)
    trial.judge({"out": out, "lse": lse}, trial.expect(args, call.results))


@pytest.mark.parametrize("options", [{}, {"window": (20, 0), "softcap": 5.0, "sinks": 2}], ids=["plain", "options"])
def test_decoding_equals_the_last_row_of_prefill(trial, options):
    args = trial.inputs(Lq=(35, 17), **CAUSAL, **options)
    expected, last = trial.expect(args, trial.verify(args).results), torch.tensor([34, 51])
    step = {"q": args["q"][last], "cu_seqlens_q": prefix_sums(trial.draw, (1, 1)), "max_seqlen_q": 1}
    judge_part(trial, trial.run(args | step), expected, {"out": last, "lse": last})


@pytest.mark.dtypes(torch.bfloat16)
def test_a_nan_in_a_key_shows_in_the_queries_that_see_it(trial):
    args = trial.inputs(Lq=(1, 9), Lk=(70, 35), **CAUSAL, lse=False)
    for sequence, key in [(0, 40), (1, 30)]:
        pages, slots = slots_of(args, sequence)
        args["k_pages"][pages[key], slots[key], 0, 5] = torch.nan
    assert trial.run(args)["out"][[0, 5, 6, 7, 8, 9]].isnan().all()


@pytest.mark.own_code
@pytest.mark.parametrize("queries", [(1, 1), (30, 15)], ids=["decoding", "prefill"])
@pytest.mark.parametrize("bad", [-1, -INT32_MAX - 1, 11, 900, INT32_MAX])
@pytest.mark.parametrize("name", ["seqlens_k", "page_table"])
@pytest.mark.dtypes(torch.bfloat16)
def test_bad_lengths_and_tables_never_lead_outside_the_tensors(trial, name, bad, queries):
    """The pool has 11 pages."""
    args = trial.inputs(Lq=queries, Lk=(70, 60), **CAUSAL)
    args[name][1] = bad
    with watched(trial):
        trial.attempt(args, None)


# In the first, a head's stride fits in 32 bits, but the last head's offset doesn't.
HUGE_POOLS = {"heads": (2**27 - 1024, 4), "nearly-int32": (2**31 - 1024, 2), "int32": (2**31, 2), "uint32": (2**32, 2)}


@pytest.mark.own_code
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 1, 3), (0, 3, 2, 1)], ids=["slots", "heads", "channels"])
@pytest.mark.parametrize("queries", [(1, 1), (70, 5)], ids=["decoding", "prefill"])
@pytest.mark.parametrize(("slots", "heads"), HUGE_POOLS.values(), ids=HUGE_POOLS)
@pytest.mark.dtypes(torch.bfloat16)
def test_a_huge_pool_is_reached_and_never_copied(trial, queries, order, slots, heads):
    """It is mere address space, but for its last pages. Its axes lie in memory in this `order`."""
    if trial.device.type != "cpu":
        pytest.skip("only a CPU gives a pool of 128 GiB as address space")
    args = trial.inputs(Lq=queries, Lk=(70, 21), H=4, Hk=heads, D=8, causal=True, stale=100)
    small = args["k_pages"]
    pages = slots // 16 + len(small)
    for name in ("k_pages", "v_pages"):
        pool = unbacked(torch.empty_permuted((pages, *small.shape[1:]), order, dtype=small.dtype, device="meta"))
        pool[-len(small) :] = args[name]
        args[name] = pool
    args["page_table"] += pages - len(small)
    with AddressSpaceOnly():
        results = trial.forward(args)
    trial.judge(results, trial.expect(args, results))


@pytest.mark.parametrize("older_card", [False, True], ids=["this-card", "sm_80"])
@pytest.mark.parametrize("fp8", FLOAT8)
@pytest.mark.dtypes(*HALVES)
def test_every_fp8_value_is_widened_exactly(trial, fp8, older_card):
    """A lone key has all of the weight, so out is its value. Cards before sm_89 have no type for e4m3."""
    if older_card and not (trial.impl.own and trial.device.type == "cpu"):
        pytest.skip("only our own kernel under the interpreter can be told that it is on another card")
    args = trial.inputs(Lq=1, Lk=(1,) * 4, H=1, D=64, fp8=fp8, lse=False)
    values = torch.arange(256, dtype=torch.uint8, device=trial.device).view(4, 1, 64)
    args["v_pages"].view(torch.uint8)[args["page_table"][:, 0].long(), 0] = values
    with mock.patch.object(overrides, "gpu", Gpu(capability=80, multiprocessors=3) if older_card else overrides.gpu):
        out = trial.run(args)["out"].float()
    wanted = values.view(FLOAT8[fp8]).float()
    assert torch.equal(out.where(out.isfinite(), 0), wanted.where(wanted.isfinite(), 0))
    assert torch.equal(out.isfinite(), wanted.isfinite())


@pytest.mark.own_code
@pytest.mark.parametrize("capability", [86, 90])
@pytest.mark.dtypes(torch.bfloat16)
def test_fp8_pages_compile_with_and_without_instructions_for_them(trial, request, capability):
    assert_compiles(trial, request, next(case for case in CASES if {"fp8", "sinks"} <= {*case.params}), capability)


@pytest.mark.own_code
@pytest.mark.parametrize("multiprocessors", [1, 2, 5, 40])
@pytest.mark.dtypes(torch.bfloat16)
def test_shares_cover_every_key_however_many_there_are(trial, multiprocessors):
    """With few, a share holds several sequences. With many, a sequence spans several, and the last are empty."""
    if trial.device.type != "cpu":
        pytest.skip("only CPU tensors can stand for another card")
    lengths = {"Lq": (1, 0, 3, 2, 1, 1), "Lk": (700, 90, 3, 1500, 0, 260)}
    args = trial.inputs(**lengths, **CAUSAL, window=(1000, 0), sinks=3, padding=9)
    with mock.patch.object(overrides, "gpu", Gpu(90, multiprocessors)):
        trial.verify(args)


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_a_share_covers_the_keys_of_a_sequence_that_has_more_queries(trial):
    """Without a window, what it hides must not be worked out by a subtraction that overflows."""
    trial.verify(trial.inputs(Lq=(40, 1), Lk=(35, 600), H=1, D=128))


def plan_of(trial, queries, keys):
    """For the warp-specialised kernel on 12 multiprocessors. Only a GPU runs that, but its plan is the same here."""
    plan = trial.draw.full(len(keys) + 3, planning.FIELDS.value, value=0, dtype=torch.int32)
    sizes = {"sequences": len(keys) + 2, "queries": sum(queries), "most_keys": max(keys), "group": 3, "key_heads": 2}
    rest = {"reach": INT32_MAX, "right": 0, "capacity": 10_000, "usual_span": 1100, "last_span": 256}
    tilings = {"short_rows": 16, "short_programs": 8, "long_rows": 0, "long_programs": 12, "long_from": 43}
    fixed = {"PAGED": True, "INVARIANT": False, "OVERLAP": False, "BLOCK": 128}
    lengths = prefix_sums(trial.draw, queries), trial.draw.int32(keys)
    planning.attention_plan_kernel[(1,)](*lengths, plan, **sizes, **rest, **tilings, **fixed)
    return plan


@pytest.mark.own_code
@pytest.mark.dtypes(torch.bfloat16)
def test_the_plan_gives_the_warp_specialised_kernel_128_queries_of_a_head_at_a_time(trial):
    plan = plan_of(trial, [129, 128], [2000, 128])
    assert plan[:, planning.LONG.value].tolist() == [0, 0, 2 * 6, 3 * 6, 3 * 6]
    assert not plan[:, planning.SHORT.value].any()


@pytest.mark.own_code
@pytest.mark.parametrize(("decoded_keys", "programs"), [(0, 12), (5000, 8), (1_000_000, 4)])
@pytest.mark.dtypes(torch.bfloat16)
def test_prefill_leaves_multiprocessors_to_decoding_and_draws_every_item(trial, decoded_keys, programs):
    _, counter, drawing, *_ = plan_of(trial, [128, 1], [2000, decoded_keys])[-1].tolist()
    # The first item that is drawn comes right after those that the programs start with.
    assert (drawing, counter + 12) == (programs, programs)
