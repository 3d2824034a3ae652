"""What the contracts of `attention` and `sliding_window` share."""

import math

import torch

from kernelgate import Input, Invalid, Output, Size, Work

from ._contracts import HALVES
from ._domains import HEAD_DIM, HEADS, SCALE, interpreting, now_and_then, tiles

INPUTS = [
    Input("q", ("batch", "query", "head", "dim"), grad="dq"),
    Input("k", ("batch", "key", "key_head", "dim"), grad="dk"),
    Input("v", ("batch", "key", "key_head", "dim"), grad="dv"),
]
OUT = Output("out", ("batch", "query", "head", "dim"), differentiable=True)
INDEPENDENT = ("batch", "query", "head", "key_head")
PARAMETERS = {
    "B": Size(0, 64),
    **HEADS,
    "D": HEAD_DIM,
    "scale": SCALE,
    "gain": now_and_then(8),
    "mean": now_and_then(3),
}


def band_cost(heads, queries, keys, seen, dim):
    """Of so many heads in all, in which a query sees so many keys. The reference keeps each head's part of dk."""
    scores = heads * queries * seen / 8
    if heads == 1:
        # Scores take time but no memory, and only a single head can afford two long axes.
        scores = min(scores, 2**22 + scores / 128)
    return max(scores, heads * keys * dim / 4, interpreting(heads * tiles(queries) * tiles(seen)))


def _each(names, edit):
    return lambda args: {name: edit(args[name]) for name in names}


def _with_heads(tensor, heads):
    return tensor[:, :, :1].repeat(1, 1, heads, 1)


INVALID = [
    Invalid("rank", "q", _each("q", lambda q: q[0])),
    Invalid("not-a-tensor", "v", _each("v", lambda v: None)),
    Invalid("integers", "q", _each("qkv", lambda tensor: tensor.int())),
    Invalid("mixed-dtypes", "k", _each("k", lambda k: k.float() if k.dtype in HALVES else k.half())),
    Invalid("mixed-devices", "v", _each("v", lambda v: v.to("meta"))),
    Invalid("other-batch", "k", _each("kv", lambda tensor: tensor[:1])),
    Invalid("other-head-dim", "k", _each("kv", lambda tensor: tensor[..., :8])),
    Invalid("fewer-values", "v", _each("v", lambda v: v[:, 1:])),
    Invalid("head-dim-12", "q", _each("qkv", lambda tensor: tensor[..., :12])),
    Invalid("head-dim-264", "q", _each("qkv", lambda tensor: tensor[..., :8].repeat(1, 1, 1, 33))),
    Invalid(
        "Hq3-Hk2",
        "k",
        lambda args: {name: _with_heads(args[name], heads) for name, heads in zip("qkv", (3, 2, 2), strict=True)},
        everyone=True,
    ),
    Invalid("scale-nan", "scale", lambda args: {"scale": math.nan}),
    Invalid("scale-text", "scale", lambda args: {"scale": "0.1"}),
]


def draw_qkv(draw, *, B, Sq, Sk, Hq, Hk, D, gain=1.0, mean=0.0, uniform=False):
    """Normal, with q times `gain` and with k and v around `mean`; or uniform, q and k in ±2 and v in ±1."""
    queries, keys = (B, Sq, Hq, D), (B, Sk, Hk, D)
    if uniform:
        return {"q": draw.uniform(*queries, bound=2), "k": draw.uniform(*keys, bound=2), "v": draw.uniform(*keys)}
    return {
        "q": draw.normal(*queries, std=gain),
        "k": draw.normal(*keys, mean=mean),
        "v": draw.normal(*keys, mean=mean),
    }


def band_work(args, backward, pairs):
    """The work of a call in which each head has `pairs` visible (query, key) pairs."""
    q, k = args["q"], args["k"]
    batch, _, heads, dim = q.shape
    flops, moved = 4 * batch * heads * pairs * dim, 2 * (q.numel() + k.numel()) * q.element_size()
    return Work(2.5 * flops, 2 * moved) if backward else Work(flops, moved)


def distances(queries, keys):
    """[queries, keys]: j − i."""
    return torch.arange(keys) - torch.arange(queries)[:, None]


def mean_of_visible(v, visible):
    """[B,Sq,H,D] in float64, and 0 for a query that sees nothing."""
    weights = visible.double() / visible.sum(1, keepdim=True).clamp(min=1)
    return torch.einsum("ij,bjhd->bihd", weights.to(v.device), v.double())


def one_hot(like):
    """Token i is 1 in channel i and else 0, where channels run on through the heads."""
    length, heads, dim = like.shape[-3:]
    return torch.eye(length, heads * dim, dtype=like.dtype, device=like.device).view(like.shape)


def assert_same_pairs(seen, visible):
    wrong = (seen.cpu() != visible).nonzero().tolist()
    described = [f"query {i} {'misses' if visible[i, j] else 'must not see'} key {j}" for i, j in wrong[:5]]
    assert not wrong, f"the mask is wrong at {len(wrong)} pairs: {'; '.join(described)}"


def assert_sees_exactly(trial, args, visible, backward):
    """With q = 0 every visible key has weight, which one-hot values show in out, and one-hot gradients in dv.

    The batch must be 1, with a channel for every query and every key.
    """
    queries, keys = visible.shape
    args = args | {"q": torch.zeros_like(args["q"]), "v": one_hot(args["v"])}
    if backward:
        weights = trial.run(args, {"out": one_hot(args["q"])})["dv"][0].flatten(1)[:, :queries].T
    else:
        weights = trial.run(args)["out"][0].flatten(1)[:, :keys]
    assert_same_pairs(weights != 0, visible)
