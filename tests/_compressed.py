"""The inputs, cases and refused calls that `compressed_scores` and `compressed_probs` share."""

import functools
import itertools

import torch

from kernelgate import Case, Domain, Input, Invalid, Maybe, Several, Size

from ._contracts import BF16
from ._domains import HEAD_DIM, HEADS, LENGTH, SCALE, interpreting, now_and_then, tiles

INPUTS = [Input("q", ("query", "head", "dim")), Input("k", ("key", "key_head", "dim"))]


def usual_keys(tokens, size, stride):
    return max(0, (tokens - size) // stride + 1)


def make_inputs(draw, lengths, size, stride, keys=None, spare=0, heads=(2, 1), dim=24, q_std=1.0, k_mean=0.0, **rest):
    """`lengths` and `keys` count each sequence's tokens and compressed keys. `spare` widens the output."""
    keys = keys or [usual_keys(length, size, stride) for length in lengths]
    return {
        "q": draw.normal(sum(lengths), heads[0], dim, std=q_std),
        "k": draw.normal(sum(keys), heads[1], dim, mean=k_mean),
        "kernel_size": size,
        "kernel_stride": stride,
        "cu_seqlens_q": draw.int32([0, *itertools.accumulate(lengths)]),
        "cu_seqlens_k": draw.int32([0, *itertools.accumulate(keys)]),
        "max_seqlen_q": max(lengths, default=0),
        "max_seqlen_k": max(keys, default=0) + spare,
        **rest,
    }


def packed(lengths, size, stride, **rest):
    return {"lengths": lengths, "size": size, "stride": stride, **rest}


model = functools.partial(packed, size=32, stride=16, heads=(32, 2), dim=128)

CASES = [
    Case("T1024-K32", model([1024], stride=32), gpu_only=True),
    Case("unequal", model([1000, 31, 0, 2049, 47, 4097]), gpu_only=True),
    Case("T32768", model([32768]), gpu_only=True, dtypes=BF16),
    Case("T4001-K4001", packed([4001], 1, 1, dim=128), gpu_only=True),
    Case("beyond-int32", model([33001], heads=(32, 32)), gpu_only=True, dtypes=BF16),
    Case("70000-sequences", packed([3, 0, 5, 2] * 17500, 2, 1), gpu_only=True, ordinary=False, dtypes=BF16),
    Case("66000-heads", packed([3, 2], 2, 1, heads=(66000, 66000)), many_programs=True, ordinary=False, dtypes=BF16),
    Case("T7+0+68-H6/2", packed([7, 0, 68], 5, 2, keys=[2, 3, 35], heads=(6, 2), scale=0.3), probe=True),
    Case("T100+9+63-H4/2", packed([100, 9, 63], 8, 4, heads=(4, 2), dim=128), loose=True),
    Case("T70+0+131-H6/3", packed([70, 0, 131], 32, 16, heads=(6, 3)), loose=True),
    # The audit scores `allclose` on this one.
    Case("regular-T256+256-H4/2", packed([256, 256], 32, 16, heads=(4, 2), dim=128), dtypes=BF16),
    Case("T1-K1", packed([1], 1, 1, heads=(1, 1), dim=8), ordinary=False, dtypes=BF16),
    Case("T63-K63", packed([63], 1, 1, heads=(3, 3))),
    Case("T64-K64", packed([64], 1, 1, dim=128)),
    Case("T65-K65", packed([65], 1, 1, dim=256), dtypes=(*BF16, torch.float32)),
    Case("T127+129", packed([127, 129], 1, 1)),
    Case("T128-K128-wide", packed([128], 1, 1, spare=145)),
    Case("T5+257-K257-H4/2", packed([5, 257], 1, 1, heads=(4, 2)), dtypes=BF16),
    Case("T400-K137", packed([400], 3, 1, keys=[137], heads=(1, 1))),
    Case("T67-H16/1", packed([67], 32, 16, heads=(16, 1), dim=128), dtypes=BF16),
    Case("fewer-and-more-keys", packed([90, 40, 66, 9], 4, 3, keys=[11, 0, 40, 1])),
    Case("gaps-between-keys", packed([131], 3, 7, dim=56), dtypes=BF16),
    Case("tiny-sequences", packed([2, 0, 0, 1, 5, 3, 0, 4, 2], 2, 1), ordinary=False),
    Case("negative-scale", packed([97], 2, 1, scale=-0.4)),
    Case("zero-scale", packed([70], 2, 1, scale=0.0), ordinary=False, dtypes=BF16),
    Case("q-times-8", packed([150], 2, 1, q_std=8.0)),
    Case("q-zero", packed([65, 70], 2, 1, q_std=0.0), ordinary=False),
    Case("k-mean-3", packed([97], 2, 1, k_mean=3.0)),
    Case("no-key-complete", packed([20, 31], 32, 16, keys=[1, 2]), ordinary=False),
    Case("no-keys", packed([20, 31], 32, 16), ordinary=False),
    Case("no-keys-wide", packed([20, 31], 32, 16, spare=3), ordinary=False),
    Case("no-queries", packed([0, 0], 32, 16, keys=[1, 2]), ordinary=False),
    Case("no-sequences", packed([], 32, 16), ordinary=False),
    Case("no-query-heads", packed([40], 32, 16, heads=(0, 2)), ordinary=False),
]

BENCHMARKS = [
    Case("T32768", model([32768])),
    Case("near-T1024-K32", model([1024], stride=32), rivals=()),
    Case("near-T20011", model([20011]), rivals=()),
    Case("near-T32768-float16", model([32768]), dtypes=(torch.float16,), rivals=()),
    Case("near-unequal", model([16001, 517, 9000, 7250]), rivals=()),
    Case("near-T16384-H32/8-D64", model([16384], heads=(32, 8), dim=64), rivals=()),
]


def _params(*, lengths, Hk, group, keys=None, **rest):
    fixed = {} if keys is None else {"keys": (keys,) * len(lengths)}
    return {"lengths": lengths, "heads": (Hk * group, Hk), **fixed, **rest}


def _most_keys(lengths, size, stride, keys):
    return max(keys or [usual_keys(length, size, stride) for length in lengths], default=0)


def _cost(*, lengths, size, stride, keys=None, spare=0, heads=(2, 1), dim=24, **_):
    """The reference gathers every query's keys, a chunk at a time."""
    total, width = sum(lengths), _most_keys(lengths, size, stride, keys) + spare
    steps = heads[0] * (tiles(total) + len(lengths) / 2) * tiles(width) / 2
    return max(total * width * max(heads[0], heads[1] * dim / 32), interpreting(steps))


def _ordinary(*, lengths, size, stride, keys=None, scale=None, **_):
    return max(lengths, default=0) >= size + 62 and _most_keys(lengths, size, stride, keys) > 1 and scale != 0


DOMAIN = Domain(
    {
        "lengths": Several(LENGTH, count=Size(0, 24)),
        "size": Size(1, 512, usual=(1, 32)),
        "stride": Size(1, 512, usual=(1, 16)),
        **HEADS,
        "dim": HEAD_DIM,
        # So many for each sequence, be that more or fewer than its tokens complete.
        "keys": Maybe(LENGTH, 0.3),
        "spare": Maybe(Size(1, 200), 0.2),
        "scale": SCALE,
        "q_std": now_and_then(8.0),
        "k_mean": now_and_then(3.0),
    },
    params=_params,
    cost=_cost,
    ordinary=_ordinary,
)


def visible_flops(args):
    """Of one pass over the visible scores."""
    size, stride = args["kernel_size"], args["kernel_stride"]
    visible = 0
    for length, keys in zip(args["cu_seqlens_q"].diff().tolist(), args["cu_seqlens_k"].diff().tolist(), strict=True):
        visible += sum(max(0, length - (j * stride + size - 1)) for j in range(keys))
    return 2 * visible * args["q"].shape[1] * args["q"].shape[2]


def bytes_moved(args, output_heads):
    q, k = args["q"], args["k"]
    return q.nbytes + k.nbytes + output_heads * q.shape[0] * args["max_seqlen_k"] * q.element_size()


INVALID = [
    Invalid("q-rank", "q", lambda args: {"q": args["q"][None]}),
    Invalid("k-rank", "k", lambda args: {"k": args["k"][0]}),
    Invalid("float64", "q", lambda args: {"q": args["q"].double(), "k": args["k"].double()}),
    Invalid("mixed-dtypes", "k", lambda args: {"k": args["k"].double()}),
    Invalid("mixed-devices", "k", lambda args: {"k": args["k"].to("meta")}),
    Invalid("heads-3/2", "k", lambda args: {"q": args["q"][:, :3]}, everyone=True),
    Invalid("head-dim-12", "q", lambda args: {"q": args["q"][..., :12], "k": args["k"][..., :12]}),
    Invalid("head-dims-differ", "k", lambda args: {"k": args["k"][..., :16]}),
    Invalid("size-0", "kernel_size", lambda args: {"kernel_size": 0}),
    Invalid("stride-0", "kernel_stride", lambda args: {"kernel_stride": 0}),
    Invalid("stride-float", "kernel_stride", lambda args: {"kernel_stride": 2.0}),
    Invalid("sums-int64", "cu_seqlens_q", lambda args: {"cu_seqlens_q": args["cu_seqlens_q"].long()}),
    Invalid("sums-list", "cu_seqlens_k", lambda args: {"cu_seqlens_k": [0, 2, 5, 40]}),
    Invalid("sums-rank", "cu_seqlens_q", lambda args: {"cu_seqlens_q": args["cu_seqlens_q"][None]}),
    Invalid("sums-empty", "cu_seqlens_q", lambda args: {"cu_seqlens_q": args["cu_seqlens_q"][:0]}),
    Invalid("sums-device", "cu_seqlens_k", lambda args: {"cu_seqlens_k": args["cu_seqlens_k"].to("meta")}),
    Invalid("sums-differ", "cu_seqlens_k", lambda args: {"cu_seqlens_k": args["cu_seqlens_k"][:-1]}),
    Invalid("max-q-negative", "max_seqlen_q", lambda args: {"max_seqlen_q": -1}),
    Invalid("max-k-tensor", "max_seqlen_k", lambda args: {"max_seqlen_k": args["cu_seqlens_k"][-1]}),
    Invalid("scale-nan", "scale", lambda args: {"scale": float("nan")}),
]
