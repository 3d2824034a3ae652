"""fla-core 0.6.2's kernels, against the plain PyTorch that it ships, or else against formulas of our own.

Its recurrences take their tensors by name, so `_SEQUENCES` says only which names each kernel has.
"""

import functools
import importlib
import inspect
import math

import torch
import torch.nn.functional as F

from kernelgate.numerics import calling

from . import BF16, FP32, Problem, Registry
from .interpreting import bind_late, supply

supply()

CASES = case = Registry("fla")
B, T, H, D = 1, 72, 2, 64
TOKENS, HEADS = (B, T, H, D), (B, T, H)
# Models run them in bfloat16. float16 takes the same paths, and would double the time to compile.
_DTYPES = (BF16, FP32)


def fla(name):
    """The function `name`, such as "ops.gla.chunk_gla", which is imported when it is called."""
    module, _, function = name.rpartition(".")
    return lambda *args, **kwargs: getattr(importlib.import_module(f"fla.{module}"), function)(*args, **kwargs)


def _tensor(random, kind, length):
    values = torch.randn(B, length, H) if kind.endswith("1") else torch.randn(B, length, H, D)
    match kind.removesuffix("1"):
        case "unit":
            return random.of(F.normalize(values, dim=-1))
        case "short":
            return random.of(0.5 * F.normalize(values, dim=-1))
        case "decay":
            return random.of(F.logsigmoid(values + 2), FP32)
        case "share":
            return random.of(values.sigmoid())
        case "positive":
            return random.of(0.1 + values.sigmoid(), FP32)
    return random.of(values)


def recurrence(q, k, v, g=None, gv=None, a=None, b=None, u=None, scale=D**-0.5):
    """S ← diag(eᵍ)·S·diag(e^gv) + b·aᵀS + k·vᵀ, and o = Sᵀq. With `u`, as in RWKV-6, q reads before the update."""
    state, outs = q.new_zeros(B, H, k.shape[-1], v.shape[-1], dtype=FP32), []
    for t in range(q.shape[1]):
        new = k[:, t, :, :, None] * v[:, t, :, None]
        seen = state + u[..., None] * new if u is not None else None
        if a is not None:
            new = new + b[:, t, :, :, None] * (a[:, t, :, :, None] * state).sum(-2, keepdim=True)
        if g is not None:
            state = state * g[:, t].exp().view(B, H, -1, 1)
        state = (state if gv is None else state * gv[:, t, :, None].exp()) + new
        outs.append((q[:, t, :, :, None] * (state if u is None else seen)).sum(-2) * scale)
    return torch.stack(outs, 1).to(v.dtype)


def _delta(q, k, v, beta, g=None):
    decayed = k if g is None else k * g.exp()[..., None]
    return recurrence(q, k, v * beta[..., None], g, a=-decayed, b=k * beta[..., None])


def _fixed_decay(logs):
    return lambda q, k, v: recurrence(q, k, v, logs(torch.arange(H, device=q.device).float()).expand(B, T, H))


def _taylor(q, k, v):
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    weights = (1 + logits + logits.square() / 2).tril()
    return torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(-1, keepdim=True) + 1e-6), v)


def _squared(q, k, v):
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5).square().tril()
    return torch.einsum("bhqk,bkhd->bqhd", weights / (weights.sum(-1, keepdim=True) + 1e-5), v)


def _slots(q, k, v, s, g=None):
    if g is None:
        sums = s.float().logcumsumexp(1)
        g, s = torch.cat([sums[:, :1], sums[:, :-1]], 1) - sums, (s - sums).exp()
    return recurrence(recurrence(q, k, s, gv=g).softmax(-1), s, v, g, scale=1)


def _oja(q, k, v, gv, beta):
    state, outs = q.new_zeros(B, H, D, D, dtype=FP32), []
    for t in range(T):
        state = state * gv[:, t, :, None].exp()
        state = (
            state + (beta[:, t, :, None] * (k[:, t] - (state * v[:, t, :, None]).sum(-1)))[..., None] * v[:, t, :, None]
        )
        outs.append((q[:, t, :, :, None] * state).sum(-2) * D**-0.5)
    return torch.stack(outs, 1).to(v.dtype)


def _wall(q, k, v, g, scale):
    decay = g.cumsum(1).exp()
    logits = torch.einsum("bqhd,bkhd->bhqk", q * decay, k / decay) * scale
    weights = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


def _lightnet(q, k, v):
    sums = k.float().logcumsumexp(1)
    return recurrence(q, (k - sums).exp(), v, torch.cat([sums[:, :1], sums[:, :-1]], 1) - sums)


def _normalising(package):
    naive = fla(f"ops.{package}.naive.naive_recurrent_{package}")
    return lambda q, k, **rest: naive(F.normalize(q, dim=-1), F.normalize(k, dim=-1), **rest)


_QKV, _UNIT = "q k v", "q:unit k:unit v"
_BOTH, _ALL = "chunk fused_recurrent", "chunk fused_chunk fused_recurrent parallel"
_NORMALISED = {"use_qk_l2norm_in_kernel": True}
_PRECONDITIONED = "g_atk:decay1 beta_atk:share1 beta:share1"
# The package, the kernels' prefixes, the tensors with their kinds, the reference, and further arguments.
_SEQUENCES = [
    ("abc", "chunk", f"{_QKV} s", _slots),
    ("attn", "parallel", _QKV, "naive_parallel_attn"),
    ("based", "fused_chunk parallel", _QKV, _taylor),
    ("comba", _BOTH, f"{_UNIT} p:unit g:decay1 beta:share1", "naive_recurrent_comba"),
    ("delta_rule", _BOTH, f"{_UNIT} beta:share1", _delta),
    ("forgetting_attn", "parallel", f"{_QKV} g:decay1", "naive_forgetting_attn"),
    ("gated_delta_product", "chunk", f"{_UNIT} g:decay1 beta:share1", _delta, {"num_householder": 1}),
    ("gated_delta_rule", _BOTH, f"{_UNIT} g:decay1 beta:share1", "naive_recurrent_gated_delta_rule"),
    ("gated_oja_rule", _BOTH, "q k v:unit gv:decay beta:share1", _oja),
    ("gated_oja_rule2", _BOTH, "q k v:unit gv:decay b:share c:share", "naive_recurrent_gated_oja_rule2"),
    ("gdn2", _BOTH, f"{_UNIT} g:decay b:share w:share", "naive_recurrent_gdn2"),
    ("generalized_delta_rule.dplr", _BOTH, f"{_UNIT} a:short b:short gk:decay", lambda gk, **x: recurrence(g=gk, **x)),
    ("generalized_delta_rule.iplr", _BOTH, f"{_UNIT} a:short b:short", recurrence),
    # Its backward pass is that of the exact solution, whatever the number of iterations.
    ("gka", "chunk", f"{_UNIT} g:decay1", "naive_recurrent_gka", {"num_iter": 40}),
    ("gka", "fused_recurrent", f"{_UNIT} g:decay1", "naive_recurrent_gka_chebyshev", {"num_iter": 4}),
    ("gla", "chunk", f"{_QKV} g:decay", recurrence),
    ("gla", "fused_recurrent", f"{_QKV} gk:decay", "naive_recurrent_gla"),
    ("gsa", _BOTH, f"{_QKV} s:share g:decay", _slots),
    ("iso_kdn", _BOTH, f"{_UNIT} g:decay omega:positive1 r:positive1", _normalising("iso_kdn"), _NORMALISED),
    ("kda", _BOTH, f"{_UNIT} g:decay beta:share1", "naive_recurrent_kda"),
    ("lightnet", _BOTH, _QKV, _lightnet),
    ("lightning_attn", _BOTH, _QKV, _fixed_decay(lambda head: -8 / H * 0.75 * head), {"layer_idx": 1, "num_layers": 4}),
    ("linear_attn", "chunk fused_chunk fused_recurrent", _QKV, recurrence, {"normalize": False}),
    (
        "momentum_delta_rule",
        _BOTH,
        f"{_UNIT} log_alpha:decay1 log_mu:decay1 p:unit beta:share1 eta:share1",
        "recurrent_momentum_delta_rule_ref",
        {"use_qk_l2norm_in_kernel": False, "use_p_times_alpha": False},
    ),
    ("parallax", "parallel", "q r:short k v", "naive_parallax"),
    ("path_attn", "parallel", f"{_QKV} w:unit beta:share1 g:decay1", "naive_path_attn", {"scale": D**-0.5}),
    (
        "precond_gated_delta_rule",
        _BOTH,
        f"{_UNIT} g:decay1 {_PRECONDITIONED}",
        _normalising("precond_gated_delta_rule"),
    ),
    ("precond_kda", _BOTH, f"{_UNIT} g:decay {_PRECONDITIONED}", _normalising("precond_kda")),
    ("retention", _ALL, _QKV, _fixed_decay(lambda head: (1 - 2 ** (-5 - head)).log())),
    ("rwkv7", _BOTH, "r w:decay k:unit v a:short b:short", lambda r, w, **x: recurrence(r, g=w, **x), {"scale": 1.0}),
    ("simple_gla", _ALL, f"{_QKV} g:decay1", "naive_recurrent_simple_gla"),
    ("stickbreaking_attn", "parallel", _QKV, "naive_stickbreaking_attn"),
    ("wall_attn", "parallel", f"{_QKV} g:decay", _wall, {"scale": D**-0.5}),
]


def _first(returned):
    return returned if torch.is_tensor(returned) else returned[0]


def sequence_problem(random, package, name, reference, tensors, options=None):
    """The first output of a kernel. If it has no backward pass, no gradient is asked for."""
    module, options = importlib.import_module(f"fla.ops.{package}"), options or {}
    if random.device.type == "cpu":
        bind_late("gather")
    if isinstance(reference, str):
        reference = getattr(importlib.import_module(f"fla.ops.{package}.naive"), reference)
    known = inspect.signature(reference).parameters
    theirs = {key: value for key, value in options.items() if key in known or key == "scale"}

    def kernel(**tensors):
        return _first(getattr(module, name)(**tensors, **options))

    def plain(**tensors):
        return _first(reference(**tensors, **theirs))

    if name in _FORWARD_ONLY:
        tensors = calling.map_floats(tensors, torch.Tensor.detach)
    # Their products of float32 are TF32. Some references leave out the last cast.
    declared = {"precision": "tf32"} if random.dtype == FP32 and ("recurrent" not in name or "cyfa" in name) else {}
    return Problem(kernel, plain, (), tensors, declared | {"check_dtype": False})


_FORWARD_ONLY = {"chunk_iplr_delta_rule", "mesa_net_decoding_one_step"} | {
    f"fused_recurrent_{name}"
    for name in [
        "comba",
        "gated_delta_rule",
        "gated_oja_rule",
        "gated_oja_rule2",
        "gdn2",
        "dplr_delta_rule",
        "gka",
        "iso_kdn",
        "kda",
        "cyfa",
        "rwkv7",
        "precond_gated_delta_rule",
        "precond_kda",
        "triadic_gdn",
        "momentum_delta_rule",
    ]
}


def _tensors(random, kinds, length=T):
    return {name: _tensor(random, kind, length) for name, _, kind in (each.partition(":") for each in kinds.split())}


def _listed(package, name, kinds, reference, options, random):
    # These read past their tensors unless the chunks are whole.
    tensors = _tensors(random, kinds, 128 if name in ("chunk_abc", "chunk_kda", "chunk_iso_kdn") else T)
    if package == "based":
        tensors |= {key: random(B, T, H, 16) for key in "qk"}
    if package == "path_attn":
        tensors |= {key: random.of(tensors[key].detach(), FP32) for key in ("w", "beta")}
    return sequence_problem(random, package, name, reference, tensors, options)


for _package, _prefixes, _kinds, _reference, *_options in _SEQUENCES:
    for _prefix in _prefixes.split():
        _name = f"{_prefix}_{_package.partition('.')[2] + '_delta_rule' if '.' in _package else _package}"
        case.add(_name, functools.partial(_listed, _package, _name, _kinds, _reference, dict(*_options)), _DTYPES)

_CHUNKED_OR_NOT = {"chunk": ("chunk",), "fused_recurrent": ("fused_recurrent",)}


@case(*_DTYPES, **_CHUNKED_OR_NOT)
def hgrn(random, prefix):
    return sequence_problem(
        random,
        "hgrn",
        f"{prefix}_hgrn",
        "naive_recurrent_hgrn",
        {"x": random(B, 256, 70), "g": random.of(F.logsigmoid(torch.randn(B, 256, 70) + 2))},
    )


@case(*_DTYPES, **_CHUNKED_OR_NOT)
def rwkv6(random, prefix):
    return sequence_problem(
        random,
        "rwkv6",
        f"{prefix}_rwkv6",
        lambda r, w, **x: recurrence(r, g=w, **x),
        _tensors(random, "r k v w:decay") | {"u": random(H, D)},
    )


@case(*_DTYPES, **_CHUNKED_OR_NOT)
def triadic_gdn(random, prefix):
    more = {key: random.of(F.normalize(torch.rand(B, T, H, 2), dim=-1)) for key in ("k2", "q2")}
    tensors = (
        _tensors(random, f"{_UNIT} beta:share1")
        | more
        | {"g": random.of(F.logsigmoid(torch.randn(B, T, H, 2) + 2), FP32)}
    )
    return sequence_problem(random, "triadic_gdn", f"{prefix}_triadic_gdn", "naive_recurrent_triadic_gdn", tensors)


@case(*_DTYPES, **_CHUNKED_OR_NOT)
def cyfa(random, prefix):
    weights = {
        "readout": random(H, 31, 31, std=0.2),
        "q_norm_weight": random(D, mean=1, std=0.1),
        "k_norm_weight": random(D, mean=1, std=0.1),
    }
    tensors = _tensors(random, f"{_QKV} g:decay1 delta:share1 beta:share1") | weights
    return sequence_problem(
        random, "cyfa", f"{prefix}_cyfa", "naive_recurrent_cyfa", tensors, {"q_norm_eps": 1e-6, "k_norm_eps": 1e-6}
    )


@case(*_DTYPES, chunk=("chunk",), fused_chunk=("fused_chunk",))
def ttt_linear(random, prefix):
    tensors = _tensors(random, _UNIT) | {"w": random(H, D), "b": random(H, D), "eta": random(B, T, H, 1, std=5e-3)}
    return sequence_problem(random, "ttt", f"{prefix}_ttt_linear", "chunk_ttt_linear_ref", tensors)


@case(*_DTYPES)
def mesa_net(random):
    tensors = _tensors(random, f"{_UNIT} g:decay1 beta:share1") | {"lamb": random.of(0.25 + torch.rand(H, D), FP32)}
    return sequence_problem(random, "mesa_net", "chunk_mesa_net", "naive_mesa_net_exact", tensors)


@case(*_DTYPES)
def mesa_net_decoding(random):
    keys = F.normalize(torch.randn(4, H, D, 20), dim=-2)
    tensors = {key: random.of(F.normalize(torch.randn(4, H, D), dim=-1)) for key in "qkv"} | {
        "g": random.of(-torch.rand(4, H) / 10, FP32),
        "beta": random.of(torch.rand(4, H)),
        "lamb": random.of(0.25 + torch.rand(H, D), FP32),
        "prev_h_kk": random.of(keys @ keys.mT, FP32),
        "prev_h_kv": random(4, H, D, D, dtype=FP32),
    }
    return sequence_problem(
        random, "mesa_net", "mesa_net_decoding_one_step", "naive_mesa_net_decoding_one_step", tensors
    )


@case(*_DTYPES)
def log_linear_attn(random):
    tensors = {"q": random(B, 128, 1, 64), "k": random(B, 128, 1, 64), "v": random(B, 128, H, D)}
    tensors |= {"g": random.of(F.logsigmoid(torch.randn(B, 128, H) + 2), FP32), "level_scales": random(B, 128, H, 8)}
    return sequence_problem(random, "log_linear_attn", "chunk_log_linear_attn", "naive_log_linear_attn", tensors)


@case(*_DTYPES)
def rebased(random):
    return sequence_problem(
        random,
        "rebased",
        "parallel_rebased",
        _squared,
        {"q": random(B, T, H, 16), "k": random(B, T, H, 16), "v": random(B, T, H, D)},
    )


@case(*_DTYPES)
def deltaformer(random):
    return sequence_problem(
        random, "deltaformer", "deltaformer_attn", "naive_deltaformer_attn", _tensors(random, f"{_QKV} beta:share1")
    )


@case(*_DTYPES)
def slstm(random):
    return sequence_problem(
        random,
        "slstm",
        "fused_recurrent_slstm",
        "naive_recurrent_slstm",
        {"x": random(B, 20, 4, H, D), "recurrent_weight": random(H, 4, D, D, std=0.1)},
    )


@case(*_DTYPES)
def nsa(random):
    blocks = torch.stack([torch.zeros(T), torch.arange(T) // 32], -1).masked_fill(
        (torch.arange(T)[:, None] < 32) & torch.tensor([False, True]), T
    )
    tensors = {
        "q": random(B, T, 16, D),
        "k": random(B, T, 1, D),
        "v": random(B, T, 1, D),
        "block_indices": random.of(blocks.long().view(B, T, 1, 2)),
    }
    return sequence_problem(
        random, "nsa", "parallel_nsa", "naive_nsa_selection", tensors, {"block_size": 32, "block_counts": 2}
    )


@case(*_DTYPES)
def rwkv4(random):
    def reference(w, u, k, v, state):
        lag = torch.arange(20, device=k.device)[:, None] - 1 - torch.arange(20, device=k.device)
        bonus = torch.where((lag == -1)[..., None], u, -w.exp() * lag[..., None]).masked_fill(
            (lag < -1)[..., None], -math.inf
        )
        return ((k[:, None] + bonus).softmax(2) * v[:, None]).sum(2)

    state = random.of(torch.tensor([0, 0, -1e30]).view(1, 3, 1, 1).repeat(2, 1, 1, 64), FP32, grad=False)
    tensors = {
        "w": random(64, dtype=FP32),
        "u": random(64),
        "k": random(2, 20, 64),
        "v": random(2, 20, 64),
        "state": state,
    }
    return sequence_problem(random, "rwkv4", "fused_recurrent_rwkv4", reference, tensors)


def _unit(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _causal_conv(x, w, b):
    return F.silu(F.conv1d(x.mT, w[:, None], b, padding=3, groups=len(w))[..., : x.shape[1]].mT)


def _rotary(x, cos, sin):
    (left, right), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


def _grouped(x, w, b):
    return F.group_norm(x.flatten(0, 1), 4, w, b).view_as(x)


def _chunk_sums(x):
    return torch.cat([part.float().cumsum(1) for part in x.split(32, 1)], 1)


_X, _W, _HEAD = (2, 20, 96), (96,), (200, 96)
# The kernel, the reference, and the arguments. A shape stands for normal values, and one after "fixed" has no gradient.
_OTHERS = {
    "sigmoid": ("modules.activations.sigmoid", torch.sigmoid, _X),
    "logsigmoid": ("modules.activations.logsigmoid", F.logsigmoid, _X),
    "swish": ("modules.activations.swish", F.silu, _X),
    "elu_p1": ("modules.activations.elu_p1", lambda x: F.elu(x) + 1, _X),
    "fast_gelu": ("modules.activations.fast_gelu_impl", functools.partial(F.gelu, approximate="tanh"), _X),
    "sqrelu": ("modules.activations.sqrelu", lambda x: x.relu().square(), _X),
    "swiglu": ("modules.activations.swiglu", lambda x, y: F.silu(x) * y, _X, _X),
    "sigmoidglu": ("modules.activations.sigmoidglu", lambda x, y: x.sigmoid() * y, _X, _X),
    "swiglu_linear": (
        "modules.activations.swiglu_linear",
        lambda x, y, w, b: F.linear(F.silu(x) * y, w, b),
        _X,
        _X,
        _HEAD,
        (200,),
    ),
    "l2norm": ("modules.norm.l2norm.l2norm", lambda x: x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt(), _X),
    "layer_norm": ("modules.norm.layernorm.layer_norm", lambda x, w, b: F.layer_norm(x, _W, w, b), _X, _W, _W),
    "rms_norm": ("modules.norm.layernorm.rms_norm", lambda x, w, _, r: _unit(x + r, 1e-5) * w, _X, _W, None, _X),
    "group_norm": (functools.partial(fla("modules.norm.layernorm.group_norm"), num_groups=4), _grouped, _X, _W, _W),
    "layer_norm_linear": (
        "modules.norm.layernorm.layer_norm_linear",
        lambda x, w, b, *last: F.linear(F.layer_norm(x, _W, w, b), *last),
        _X,
        _W,
        _W,
        _HEAD,
        (200,),
    ),
    "rms_norm_gated": (
        "modules.norm.fused_norm_gate.rms_norm_gated",
        lambda x, g, w, _: _unit(x) * w * F.silu(g),
        _X,
        _X,
        _W,
        None,
    ),
    "layer_norm_gated": (
        "modules.norm.fused_norm_gate.layer_norm_gated",
        lambda x, g, w, b: F.layer_norm(x, _W, w, b, 1e-6) * F.silu(g),
        _X,
        _X,
        _W,
        _W,
    ),
    "rmsnorm_fn": (
        "modules.norm.layernorm_gated.rmsnorm_fn",
        lambda x, w, _, z: _unit(x) * w * F.silu(z),
        _X,
        _W,
        None,
        _X,
    ),
    "causal_conv1d": (
        lambda *x: fla("modules.causal_conv1d.ops.causal_conv1d")(*x, activation="silu")[0],
        _causal_conv,
        _X,
        (96, 4),
        _W,
    ),
    "token_shift": ("modules.token_shift.ops.token_shift", lambda x: F.pad(x, (0, 0, 1, -1)) - x, _X),
    "rotary": ("modules.rotary.ops.rotary_embedding", _rotary, TOKENS, "fixed", (T, D // 2), (T, D // 2)),
    "cross_entropy": (
        lambda *x: fla("modules.fused_cross_entropy.ops.cross_entropy_loss")(*x)[0],
        functools.partial(F.cross_entropy, reduction="none"),
        (40, 200),
        "labels",
    ),
    "linear_cross_entropy": (
        "modules.fused_linear_cross_entropy.ops.fused_linear_cross_entropy_loss",
        lambda x, y, w: F.cross_entropy(x @ w.T, y),
        (40, 96),
        "labels",
        _HEAD,
    ),
    "kl_div": (
        lambda x, w, y, v: fla("modules.fused_kl_div.ops.fused_kl_div_loss")(x, y, w, v),
        lambda x, w, y, v: F.kl_div((x @ w.T).log_softmax(-1), (y @ v.T).softmax(-1), reduction="batchmean"),
        (40, 96),
        _HEAD,
        "fixed",
        (40, 96),
        _HEAD,
    ),
    "hc_pre": ("ops.hc.fused_hc_pre", fla("ops.hc.naive.naive_hc_pre"), (2, 9, 4, 70), (2, 9, 4)),
    "hc_post": (
        "ops.hc.fused_hc_post",
        fla("ops.hc.naive.naive_hc_post"),
        (2, 9, 4, 70),
        (2, 9, 70),
        (2, 9, 4),
        (2, 9, 4, 4),
    ),
    "attnres": (
        lambda q, w, *xs: fla("ops.attnres.fused_attnres")(q, xs, w, scale=0.1),
        lambda q, w, *xs: fla("ops.attnres.naive.naive_attnres")(q, xs, w, scale=0.1),
        _W,
        _W,
        _X,
        _X,
        _X,
    ),
    "gdn_gate": (
        "ops.gated_delta_rule.gate.fused_gdn_gate",
        lambda g, a, b: -a.float().exp() * F.softplus(g.float() + b),
        HEADS,
        (H,),
        (H,),
    ),
    "kda_gate": (
        "ops.kda.gate.fused_kda_gate",
        lambda g, a: -a.float().exp()[:, None] * F.softplus(g.float()),
        TOKENS,
        (H,),
    ),
    "mean_pooling": (
        lambda x: fla("ops.utils.mean_pooling")(x, 32),
        lambda x: torch.stack([y.mean(1) for y in x.split(32, 1)], 1),
        TOKENS,
    ),
    "local_cumsum": (lambda x: fla("ops.utils.chunk_local_cumsum")(x, 32), _chunk_sums, "fixed", TOKENS),
    "global_cumsum": ("ops.utils.chunk_global_cumsum", lambda x: x.float().cumsum(1), "fixed", TOKENS),
    "logsumexp": ("ops.utils.logsumexp_fwd", lambda x: x.float().logsumexp(-1), "fixed", _X),
    "softmax": ("ops.utils.softmax_fwd", lambda x: x.float().softmax(-1), "fixed", _X),
    "matmul": ("ops.utils.matmul", torch.matmul, "fixed", (70, 96), (96, 80)),
}


def _other(name, kernel, reference, *kinds):
    def make(random):
        args, grad = [], True
        for kind in kinds:
            if kind == "fixed":
                grad = False
            elif kind == "labels":
                args.append(random.integers(200, 40))
            else:
                args.append(kind and random(*kind, std=0.1 if kind == _HEAD else 1, grad=grad))
        options = {"precision": "tf32"} if (name, random.dtype) == ("matmul", FP32) else {}
        return Problem(fla(kernel) if isinstance(kernel, str) else kernel, reference, args, options=options)

    case.add(name, make, _DTYPES)


for _name, _entry in _OTHERS.items():
    _other(_name, *_entry)
