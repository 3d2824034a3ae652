"""What the contracts of `packed_attention` and `paged_attention` share."""

import collections
import dataclasses
import itertools
import math
import random

import torch

from kernelgate import Input, Invalid, Maybe, OneOf, Output, Several, Size
from kernelgate.references.attention_band import Band

from ._contracts import case
from ._domains import HEAD_DIM, HEADS, LENGTH, SCALE, Apart, Coarse, interpreting, tiles

INT32_MAX = 2**31 - 1

Q = Input("q", ("query", "head", "dim"), grad="dq")
OUT = Output("out", ("query", "head", "value_dim"), differentiable=True)
LSE = Output("lse", ("head", "query"), dtype=torch.float32, only_if="return_lse")

EVERY_OPTION = {"window": (20, 3), "scale": 0.3, "softcap": 5.0, "sinks": 2}
# Sequences without queries, with one query, without keys, and with more queries than keys.
AWKWARD = {"Lq": (19, 0, 1, 4, 9), "Lk": (67, 5, 33, 0, 5), "H": 4, "Hk": 2, "D": 24, "Dv": 40}
AWKWARD |= {**EVERY_OPTION, "padding": 3, "slack": 70}


def sequence_lengths(*, Lq, Lk=None, copies=1, idle=0, **_):
    """The (queries, keys) of each sequence.

    `Lq` is a tuple, or one number for all. `Lk` is by default the same. The batch holds `copies` of these sequences,
    after `idle` empty ones.
    """
    queries = (Lq,) * len(Lk) if isinstance(Lq, int) else Lq
    return [(0, 0)] * idle + list(zip(queries, queries if Lk is None else Lk, strict=True)) * copies


def uniform_lengths(count, least, most):
    chance = random.Random(0)
    return tuple(chance.randint(least, most) for _ in range(count))


def far_apart(first, last, count):
    """The lengths of `count` sequences, of which all but the `first` and the `last` are empty."""
    return dict(zip(("Lq", "Lk"), zip(first, *[(0, 0)] * (count - 2), last, strict=True), strict=True))


def ragged_case(ordinary, prefix="", suffix="", unnamed=None, **settings):
    """A `case` that is ordinary if the domain's rule says so. The params that are `unnamed` are left out of its id."""
    found = case(prefix, suffix, **settings)
    params = {**(unnamed or {}), **found.params}
    return dataclasses.replace(found, params=params, ordinary=ordinary(**params))


def prefix_sums(draw, lengths):
    return draw.int32([0, *itertools.accumulate(lengths)])


def places(cu_seqlens, rows, lengths=None):
    """The sequence of each of so many packed rows, and its position there, or −1 for padding.

    With `lengths`, the rows are the last of sequences that are so long.
    """
    row, ends = torch.arange(rows), cu_seqlens[1:].cpu().contiguous()
    sequence = torch.bucketize(row, ends, right=True)
    sizes = cu_seqlens.diff() if lengths is None else lengths
    position = row + torch.cat([sizes.cpu() - ends, torch.zeros(1, dtype=torch.int64)])[sequence]
    return {"sequence": sequence.where(sequence < len(ends), -1), "position": position.where(sequence < len(ends), -1)}


def draw_rows(draw, rows, *shape, padding, stale, **distribution):
    """[rows + padding, ...], in which the padding holds NaN, or with `stale` its values times that."""
    values = draw.normal(rows + padding, *shape, **distribution)
    if padding and not values.is_meta:
        values[rows:] *= stale or math.nan
    return values


def draw_options(draw, lengths, H, *, slack=0, sinks=None, narrow_sinks=False, lse=True, **options):
    """The arguments that follow the tensors. The maxima are `slack` too high, and the sinks lie around `sinks`."""
    maxima = [max((pair[side] for pair in lengths), default=0) + slack for side in (0, 1)]
    if sinks is not None:
        options["sinks"] = draw.normal(H, mean=sinks, std=2, dtype=None if narrow_sinks else torch.float32)
    return {"max_seqlen_q": maxima[0], "max_seqlen_k": maxima[1], **options, "return_lse": lse}


def band_of(queries, keys, options):
    return Band.of(queries, keys, options.get("causal", False), options.get("window", (None, None)))


def pairs_and_keys(lengths, options):
    """How many (query, key) pairs are visible to one head, and how many keys some query sees."""
    pairs = seen = 0
    for (queries, keys), count in collections.Counter(lengths).items():
        band, rows = band_of(queries, keys, options), torch.arange(queries, device="cpu")
        widths = (rows + band.high + 1).clamp(max=keys) - (rows + band.low).clamp(min=0)
        pairs += count * int(widths.clamp(min=0).sum())
        seen += count * (keys - band.first_key(0)) if queries else 0
    return pairs, seen


def sequences_cost(*, H, Lq, Lk=None, copies=1, idle=0, slack=0, **options):
    """The scores that the reference works through, or the steps of the interpreter, whose grid follows the maxima."""
    lengths = sequence_lengths(Lq=Lq, Lk=Lk)
    seen = [(queries, min(keys, band_of(queries, keys, options).width + 64)) for queries, keys in lengths]
    steps = H * sum(tiles(queries) * tiles(keys) for queries, keys in seen)
    longest = max(itertools.chain([0], *lengths)) + slack
    steps = copies * steps + (copies * len(lengths) + idle) * tiles(longest) / 4
    return max(copies * H * sum(queries * keys for queries, keys in seen) / 8, interpreting(steps))


def has_independent_errors(counted, least, *, scale=None, softcap=None, gain=1, mean=0, offset=0, **params):
    """Whether the sequences that are `counted` hold most of the queries, and `least` of them. Weights must differ."""
    lengths = sequence_lengths(**params)
    rows = sum(queries for queries, keys in lengths if counted(queries, keys))
    saturated = softcap is not None and (softcap < 5 or gain > 1 or mean or offset or scale)
    return rows >= max(least, sum(queries for queries, _ in lengths) / 2) and scale != 0 and not saturated


PARAMETERS = {
    "batch": OneOf("prefill", "decode", "decode", "speculate", "chunks", "mixed", "any", "any"),
    "lengths": Several(LENGTH, Size(0, 9)),
    "others": Coarse(0, 70_000, (1, 33, 129)),
    "copies": Maybe(Coarse(2, 2000, (3, 300)), 0.1),
    **HEADS,
    "D": HEAD_DIM,
    "Dv": Maybe(Coarse(8, 256, (24, 128, 256), step=8, usual=HEAD_DIM.usual), 0.25),
    "causal": OneOf(False, True, True),
    "left": Maybe(Coarse(0, 5000, (0, 3, 32)), 0.4),
    "right": Maybe(Coarse(0, 5000, (0, 3)), 0.2),
    "scale": SCALE,
    "softcap": Maybe(OneOf(30.0, 50.0, 2.0), 0.25),
    "sinks": Maybe(OneOf(3, 8, -3, 30, 200), 0.25),
    "narrow_sinks": Maybe(OneOf(True), 0.3),
    "lse": OneOf(False, True),
    "batch_invariant": Maybe(OneOf(True), 0.15),
    "padding": Maybe(Coarse(1, 300, (1, 129)), 0.2),
    "slack": Maybe(OneOf(1, 70, 1000, 40_000), 0.3),
    # Large numbers spoil a maximum that is taken before the mask, which may pass over NaN.
    "stale": Maybe(OneOf(100), 0.25),
    "values": Maybe(OneOf("gain", "mean", "offset", "offset"), 0.25),
    "served": Maybe(Apart(True, paired=0), 0.35),
}
_VALUES = {None: {}, "gain": {"gain": 8}, "mean": {"mean": 3}, "offset": {"offset": 6}}


def params_of_draw(*, batch, lengths, others, Hk, group, left=None, right=None, values=None, served=False, **rest):
    """`lengths` count the keys. The kind of `batch` says how many are new, which `others` bounds where it is free.

    A draw that is `served` is moved to what other people's kernels take.
    """
    if served:
        rest = {name: value for name, value in rest.items() if name not in ("Dv", "scale", "batch_invariant")}
        rest |= {"D": 64 if rest["D"] <= 64 else 128, "lse": False}
    free = [others // (1 + index % 3) if index % 4 < 3 else 0 for index in range(len(lengths))]
    queries = {
        "prefill": lengths,
        "decode": 1,
        "speculate": 2 + others % 7,
        "chunks": tuple(map(min, lengths, free)),
        "mixed": tuple(1 if index % 2 else min(pair) for index, pair in enumerate(zip(lengths, free, strict=True))),
        "any": tuple(free),
    }[batch]
    if "sinks" not in rest:
        rest.pop("narrow_sinks", None)
    window = {} if left is None and right is None else {"window": (left, right)}
    return {"Lq": queries, "Lk": lengths, "H": Hk * group, "Hk": Hk, **rest, **window, **_VALUES[values]}


def changed(name, edit):
    return lambda args: {name: edit(args[name])}


def invalid_calls(k, v):
    """For a kernel that calls its keys and values so. The first probe has sinks."""

    def all_three(edit):
        return lambda args: {name: edit(args[name]) for name in ("q", k, v)}

    def with_heads(args):
        heads = {"q": 3, k: 2, v: 2}
        return {name: torch.cat([args[name][..., :1, :]] * heads[name], -2) for name in heads} | {"sinks": None}

    return [
        Invalid("rank", "q", changed("q", lambda q: q[None])),
        Invalid("not-a-tensor", v, changed(v, lambda _: None)),
        Invalid("integers", "q", all_three(lambda tensor: tensor.int())),
        Invalid("mixed-dtypes", k, changed(k, lambda x: x.half() if x.dtype == torch.float32 else x.float())),
        Invalid("mixed-devices", v, changed(v, lambda tensor: tensor.to("meta"))),
        Invalid("other-head-dim", k, changed(k, lambda tensor: tensor[..., :8])),
        Invalid("fewer-values", v, changed(v, lambda tensor: tensor[1:])),
        Invalid("other-value-heads", v, changed(v, lambda tensor: tensor[..., :1, :])),
        Invalid("head-dim-12", "q", lambda args: {name: args[name][..., :12] for name in ("q", k)}),
        Invalid("head-dim-264", "q", all_three(lambda tensor: torch.cat([tensor[..., :8]] * 33, -1))),
        Invalid("value-dim-12", v, changed(v, lambda tensor: tensor[..., :12])),
        Invalid("Hq3-Hk2", k, with_heads, everyone=True),
        Invalid("int64-sums", "cu_seqlens_q", changed("cu_seqlens_q", lambda sums: sums.long())),
        Invalid("sums-as-a-list", "cu_seqlens_q", changed("cu_seqlens_q", lambda sums: sums.tolist())),
        Invalid("sums-elsewhere", "cu_seqlens_q", changed("cu_seqlens_q", lambda sums: sums.to("meta"))),
        Invalid("negative-maximum", "max_seqlen_q", lambda args: {"max_seqlen_q": -1}),
        Invalid("fractional-maximum", "max_seqlen_k", lambda args: {"max_seqlen_k": 300.5}),
        Invalid("causal-text", "causal", lambda args: {"causal": "no"}),
        Invalid("negative-window", "window", lambda args: {"window": (-1, 0)}),
        Invalid("window-of-three", "window", lambda args: {"window": (1, 2, 3)}),
        Invalid("scale-nan", "scale", lambda args: {"scale": math.nan}),
        Invalid("softcap-0", "softcap", lambda args: {"softcap": 0.0}),
        Invalid("softcap-nan", "softcap", lambda args: {"softcap": math.nan}),
        Invalid("fewer-sinks", "sinks", changed("sinks", lambda sinks: sinks[1:])),
        Invalid("float64-sinks", "sinks", changed("sinks", lambda sinks: sinks.double())),
    ]
