"""Liger-Kernel 0.8.7's kernels against their formulas. Those for other back ends or for several GPUs are left out."""

import functools
import importlib
import math

import torch
import torch.nn.functional as F

from . import FP32, Problem, Registry
from .interpreting import supply

supply()

CASES = case = Registry("liger")
ROWS, WIDTH, VOCABULARY = 24, 200, 300
SPENT = {"used_up": ["arg0"]}


def liger(name, package="ops"):
    """The `apply` of a function such as "rope.Rope", which is imported when it is called."""
    module, _, function = name.rpartition(".")

    def apply(*args):
        return getattr(importlib.import_module(f"liger_kernel.{package}.{module}"), f"Liger{function}Function").apply(
            *args
        )

    return apply


def first(function):
    return lambda *args: function(*args)[0]


def _unit(x, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _labels(random, *shape):
    labels = torch.randint(VOCABULARY, shape)
    return random.of(labels.masked_fill(torch.rand(shape) < 0.1, -100))


def _head(random, *rows, grad=True):
    """Hidden states, and the weight of the last layer."""
    return random(*rows, 64, grad=grad), random(VOCABULARY, 64, std=0.15, grad=grad)


@case(llama=("llama", 0.0), gemma=("gemma", 1.0))
def rms_norm(random, casting, offset):
    def reference(x, w, *_):
        return (_unit(x.float()) * (w + offset).float()).to(x.dtype)

    return Problem(
        liger("rms_norm.RMSNorm"),
        reference,
        (random(ROWS, WIDTH), random(WIDTH), 1e-6, offset, casting),
        options={"used_up": ["out"]},
    )


@case()
def fused_add_rms_norm(random):
    args = random(ROWS, WIDTH), random(ROWS, WIDTH), random(WIDTH), 1e-6
    return Problem(liger("fused_add_rms_norm.FusedAddRMSNorm"), lambda x, r, w, _: (_unit(x + r) * w, x + r), args)


@case()
def modulated_rms_norm(random):
    def reference(x, w, scale, shift, eps):
        return (1 + scale[:, None]) * F.rms_norm(x, [WIDTH], w, eps) + shift[:, None]

    args = random(3, 8, WIDTH), random(WIDTH), random(3, WIDTH), random(3, WIDTH), 1e-6
    return Problem(liger("modulated_rms_norm.ModulatedRMSNorm"), reference, args, options={"used_up": ["out"]})


@case()
def layer_norm(random):
    return Problem(
        liger("layer_norm.LayerNorm"),
        lambda x, w, b, eps: F.layer_norm(x, [WIDTH], w, b, eps),
        (random(ROWS, WIDTH), random(WIDTH), random(WIDTH), 1e-5),
    )


@case()
def group_norm(random):
    args = random(3, 16, 70), random(16), random(16), 16, 4, 1e-5
    return Problem(
        liger("group_norm.GroupNorm"), lambda x, w, b, _, groups, eps: F.group_norm(x, groups, w, b, eps), args
    )


@case()
def poly_norm(random):
    def reference(x, w, b):
        return sum(w[at] * _unit(x.float() ** (3 - at)) for at in range(3)).add(b).to(x.dtype)

    return Problem(
        liger("poly_norm.PolyNorm"), reference, (random(ROWS, WIDTH), random(3), random()), options={"used_up": ["out"]}
    )


@case()
def dyt(random):
    args = random(ROWS, WIDTH), random(1, mean=0.5, std=0.1), random(WIDTH), random(WIDTH)
    return Problem(liger("dyt.DyT"), lambda x, alpha, gamma, beta: gamma * (alpha * x).tanh() + beta, args)


@case(swiglu=("swiglu.SiLUMul", F.silu), geglu=("geglu.GELUMul", functools.partial(F.gelu, approximate="tanh")))
def gated(random, name, activation):
    return Problem(
        liger(name),
        lambda a, b: activation(a) * b,
        (random(ROWS, WIDTH, std=2), random(ROWS, WIDTH)),
        options={"used_up": ["arg0", "arg1"]},
    )


@case()
def fused_gate_up(random):
    return Problem(
        liger("swiglu.FusedGateUpSiLUMul"), lambda y: F.silu(y[:, :WIDTH]) * y[:, WIDTH:], (random(ROWS, 2 * WIDTH),)
    )


@case()
def relu_squared(random):
    return Problem(liger("relu_squared.ReLUSquared"), lambda x: x.relu().square(), (random(ROWS, WIDTH),))


@case()
def softmax(random):
    return Problem(liger("softmax.Softmax"), lambda x: x.softmax(-1), (random(ROWS, WIDTH, std=2),))


def _sparsemax(x, dim=-1):
    ranked = x.float().sort(-1, descending=True).values
    levels = (ranked.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1, device=x.device)
    return (x - levels.gather(-1, (ranked > levels).sum(-1, keepdim=True) - 1)).relu().to(x.dtype)


@case()
def sparsemax(random):
    return Problem(liger("sparsemax.Sparsemax"), _sparsemax, (random(ROWS, WIDTH, std=0.2), -1))


def _turned(x, cos, sin):
    return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * sin


def _tables(random, *shape, dtype=None):
    angles = 10 * torch.rand(*shape, 32).tile(2)
    return [random.of(x, dtype, grad=False) for x in (angles.cos(), angles.sin())]


_BOTH_SPENT = {"used_up": ["arg0", "arg1", "out[0]", "out[1]"]}


@case()
def rope(random):
    args = random(2, 4, 12, 64), random(2, 2, 12, 64), *_tables(random, 1, 12)
    return Problem(
        liger("rope.Rope"), lambda q, k, cos, sin: [_turned(x, cos, sin) for x in (q, k)], args, options=_BOTH_SPENT
    )


@case()
def strided_rope(random):
    def reference(q, k, cos, sin):
        return [_turned(x, cos[:, None, None], sin[:, None, None]).to(x.dtype) for x in (q, k)]

    q, k, _ = random(12, 2, 8, 64).split([4, 2, 2], 2)
    return Problem(liger("rope.StridedRope"), reference, (q, k, *_tables(random, 12, dtype=FP32)))


@case()
def multimodal_rope(random):
    def reference(q, k, cos, sin, sections):
        cos, sin = (
            torch.cat([part[at % 3] for at, part in enumerate(x.split(sections * 2, -1))], -1)[:, None]
            for x in (cos, sin)
        )
        return [_turned(x, cos, sin) for x in (q, k)]

    args = random(2, 4, 12, 64), random(2, 2, 12, 64), *_tables(random, 3, 2, 12), [8, 12, 12]
    return Problem(liger("qwen2vl_mrope.Qwen2VLMRope"), reference, args, options=_BOTH_SPENT)


@case()
def llama4_rope(random):
    def reference(q, k, turns):
        pairs = [torch.view_as_complex(x.float().unflatten(-1, (32, 2))) * turns[:, None] for x in (q, k)]
        return [torch.view_as_real(x).flatten(-2).type_as(q) for x in pairs]

    args = (
        random(2, 12, 4, 64),
        random(2, 12, 2, 64),
        random.of(torch.polar(torch.ones(12, 32), 10 * torch.rand(12, 32)), grad=False),
    )
    return Problem(liger("llama4_rope.Llama4Rope"), reference, args, options=_BOTH_SPENT)


def _cross_entropy(logits, labels, weight=None, ignored=-100, z=0.0, smoothing=0.0, reduction="mean", cap=None):
    logits = cap * (logits / cap).tanh() if cap else logits
    penalty = z * logits.logsumexp(-1)[labels != ignored].square().mean() if z else 0
    return F.cross_entropy(logits, labels, weight, reduction=reduction, label_smoothing=smoothing) + penalty


@case(plain=(), rows=(-100, 0.0, 0.0, "none"), everything=(-100, 1e-3, 0.1, "mean", 5.0))
def cross_entropy(random, *options):
    args = random(ROWS, VOCABULARY, std=2), _labels(random, ROWS), None, *options
    return Problem(first(liger("cross_entropy.CrossEntropy")), _cross_entropy, args, options=SPENT)


@case()
def fused_linear_cross_entropy(random):
    args = *_head(random, ROWS), _labels(random, ROWS), random(VOCABULARY)
    return Problem(
        first(liger("fused_linear_cross_entropy.FusedLinearCrossEntropy")),
        lambda x, w, y, b: F.cross_entropy(F.linear(x, w, b), y),
        args,
    )


@case()
def scaled_cross_entropy(random):
    kernel = liger("fused_linear_scaled_cross_entropy.FusedLinearScaledCrossEntropy")
    return Problem(
        kernel,
        lambda x, w, y, t: F.cross_entropy((x @ w.T).float() / t, y, reduction="none"),
        (*_head(random, ROWS), _labels(random, ROWS), 0.8),
    )


@case()
def vocabulary_parallel_cross_entropy(random):
    def kernel(logits, labels):
        from liger_kernel.megatron.cross_entropy import LigerMegatronCrossEntropy

        return LigerMegatronCrossEntropy()(logits, labels)

    args = random(6, 4, VOCABULARY), _labels(random, 6, 4)
    return Problem(
        kernel,
        lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none"),
        args,
        options={"used_up": ["logits"]},
    )


def _distribution(random, log, grad=True):
    logs = torch.randn(ROWS, VOCABULARY).log_softmax(-1)
    return random.of(logs if log else logs.exp(), grad=grad)


def _jsd(student, teacher):
    mixed = (student.exp() / 2 + teacher.exp() / 2).log()
    return sum((x.exp() * (x - mixed)).sum() for x in (student, teacher)) / 2 / len(student)


@case()
def kl_div(random):
    args = _distribution(random, True), _distribution(random, False, grad=False)
    return Problem(liger("kl_div.KLDivLoss"), functools.partial(F.kl_div, reduction="batchmean"), args)


@case()
def jsd(random):
    return Problem(liger("jsd.JSD"), _jsd, (_distribution(random, True), _distribution(random, True, grad=False)))


@case()
def tvd(random):
    return Problem(
        liger("tvd.TVDLoss"),
        lambda p, q: (p - q).abs().sum() / 2 / ROWS,
        (_distribution(random, False), _distribution(random, False, grad=False)),
    )


@case()
def fused_ce_tvd(random):
    def reference(student, teacher, labels):
        distance = (student.float().softmax(-1) - teacher.float().softmax(-1)).abs().sum(-1) / 2
        return F.cross_entropy(student.float(), labels, reduction="none"), distance * (labels != -100)

    return Problem(
        liger("fused_ce_tvd.FusedCETVD"),
        reference,
        (random(ROWS, VOCABULARY), random(ROWS, VOCABULARY, grad=False), _labels(random, ROWS)),
    )


@case()
def fused_linear_jsd(random):
    def reference(x, w, teacher_x, teacher_w):
        return _jsd((x @ w.T).float().log_softmax(-1), (teacher_x @ teacher_w.T).float().log_softmax(-1))

    return Problem(
        liger("fused_linear_jsd.FusedLinearJSD"), reference, (*_head(random, ROWS), *_head(random, ROWS, grad=False))
    )


@case()
def fused_linear_kl_div(random):
    def reference(x, w, target):
        return F.kl_div((x @ w.T).float().log_softmax(-1), target.float(), reduction="batchmean")

    return Problem(
        liger("fused_linear_kl_div.FusedLinearKLDiv"),
        reference,
        (*_head(random, ROWS), _distribution(random, False, grad=False)),
    )


def _chosen_logs(logits, labels):
    return logits.float().log_softmax(-1).gather(-1, labels[..., None])[..., 0]


def _grpo(logs, reference_logs, advantages):
    lead = reference_logs - logs
    return 0.04 * (lead.exp() - lead - 1) - (logs - logs.detach()).exp() * advantages[:, None]


@case()
def grpo(random):
    def kernel(logits, reference_logs, labels, advantages):
        from liger_kernel.ops.grpo_loss import GrpoLossFunction

        return GrpoLossFunction.apply(
            logits, None, reference_logs, labels, advantages, None, 0.9, 0.04, 0.2, 0.2, False, "grpo", None, False
        )[0]

    def reference(logits, reference_logs, labels, advantages):
        return _grpo(_chosen_logs(logits[:, :-1] / 0.9, labels), reference_logs, advantages)

    args = (
        random(3, 9, VOCABULARY),
        random(3, 8, mean=-6, dtype=FP32, grad=False),
        random.integers(VOCABULARY, 3, 8),
        random(3, dtype=FP32, grad=False),
    )
    return Problem(kernel, reference, args)


@case()
def selective_log_softmax(random):
    def kernel(logits, labels):
        from liger_kernel.ops.grpo_loss import fused_selective_log_softmax

        return fused_selective_log_softmax(logits, labels)

    return Problem(
        kernel,
        lambda x, y: _chosen_logs(x[:, :-1] / 0.9, y),
        (random(3, 9, VOCABULARY, grad=False), random.integers(VOCABULARY, 3, 8)),
    )


@case()
def score_centering(random):
    def reference(x, w, labels, mask, advantages, sampler_logs, top, top_logs):
        logs = (x @ w.T).float().log_softmax(-1)
        head = logs.gather(-1, top)
        tail = (1 - top_logs.exp().sum(-1, keepdim=True)) / (1 - head.exp().sum(-1, keepdim=True))
        expected = ((top_logs.exp() - tail * head.exp()).detach() * head).sum(-1)
        expected = expected + (tail[..., 0] * (logs.exp() * logs).sum(-1)).detach()
        return (
            -(advantages[:, None] * (logs.gather(-1, labels[..., None])[..., 0] - expected) * mask).sum() / mask.sum()
        )

    sampler, labels = torch.randn(3, 8, VOCABULARY).log_softmax(-1), torch.randint(VOCABULARY, (3, 8))
    fixed = [labels, torch.ones(3, 8), torch.randn(3), _chosen_logs(sampler, labels), *sampler.topk(8)[::-1]]
    args = *_head(random, 3, 8), *(random.of(x, FP32 if x.is_floating_point() else None, grad=False) for x in fixed)
    return Problem(first(liger("fused_linear_score_centering.FusedLinearScoreCentering")), reference, args)


def _preference(name, loss, **options):
    """A chunked loss over pairs of a chosen and a rejected answer. `loss` takes their tokens' log probabilities."""

    def kernel(x, w, labels):
        module = importlib.import_module("liger_kernel.chunked_loss")
        return getattr(module, f"LigerFusedLinear{name}Loss")(compiled=False, **options)(w, x, labels)[0]

    def reference(x, w, labels):
        return loss(*_chosen_logs(x @ w.T, labels).chunk(2)).mean()

    case.add(
        name.lower(),
        lambda random: Problem(kernel, reference, (*_head(random, 6, 8), random.integers(VOCABULARY, 6, 8))),
    )


def _odds(logs):
    return logs.mean(-1) - (-logs.mean(-1).exp()).log1p()


_preference("DPO", lambda good, bad: -F.logsigmoid(0.1 * (good - bad).sum(-1)), use_ref_model=False)
_preference("CPO", lambda good, bad: -F.logsigmoid(0.1 * (good - bad).sum(-1)) - good.mean(), average_log_prob=False)
_preference("SimPO", lambda good, bad: -F.logsigmoid(0.1 * (good - bad).mean(-1) - 0.5), compute_nll_loss=False)
_preference("ORPO", lambda good, bad: -0.1 * F.logsigmoid(_odds(good) - _odds(bad)) - good.mean())


@case()
def embedding(random):
    return Problem(
        liger("experimental.embedding.Embedding"),
        lambda table, at: table[at],
        (random(VOCABULARY, 70), random.integers(VOCABULARY, ROWS)),
    )


def _swiglu_mlp(x, gate, up, down):
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


def _products(random):
    return {"precision": "tf32"} if random.dtype == FP32 else {}


@case()
def mlp(random):
    args = random(2, 20, 64), random(128, 64, std=0.12), random(128, 64, std=0.12), random(64, 128, std=0.1)
    return Problem(liger("mlp.MLP"), _swiglu_mlp, args, options=_products(random))


@case()
def tiled_mlp(random):
    module = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.SiLU(), torch.nn.Linear(96, 64)).to(
        random.device, random.dtype
    )

    def kernel(x):
        from liger_kernel.ops.tiled_mlp import apply_tiled_mlp

        return apply_tiled_mlp(lambda layer, x: layer(x), module, x, 3)

    # It adds to each `.grad` itself, behind autograd's back.
    return Problem(
        kernel,
        module,
        (random(2, 20, 64),),
        options={"nondifferentiable": [name for name, _ in module.named_parameters()]},
    )


@case()
def fused_moe(random):
    def reference(x, gate_up, down, experts, weights):
        every = torch.stack([_swiglu_mlp(x, *each.chunk(2), last) for each, last in zip(gate_up, down, strict=True)], 1)
        return (every.take_along_dim(experts.long()[..., None], 1) * weights[..., None]).sum(1)

    experts = random.of(torch.rand(40, 4).argsort()[:, :2].contiguous(), torch.int32)
    args = (
        random(40, 64),
        random(4, 128, 64, std=0.12),
        random(4, 64, 64, std=0.12),
        experts,
        random.of(torch.rand(40, 2)),
    )
    return Problem(liger("fused_moe.FusedMoE"), reference, args, options=_products(random))


@case()
def neighbourhood_attention(random):
    def reference(q, k, v):
        far = (torch.arange(40, device=q.device)[:, None] - torch.arange(40, device=q.device)).abs() > 3
        return (q @ k.mT / math.sqrt(32)).masked_fill(far, -math.inf).softmax(-1) @ v

    return Problem(
        liger("fused_neighborhood_attention.FusedNeighborhoodAttention"),
        reference,
        [random(1, 2, 40, 32) for _ in "qkv"],
        options=_products(random),
    )


@case()
def multi_token_attention(random):
    def reference(scores, weight, bias, stride, padding):
        future = torch.ones(20, 20, dtype=torch.bool, device=scores.device).triu(1)
        # The convolution is causal along the queries.
        weights = F.pad(scores.masked_fill(future, -math.inf).softmax(-1), (padding, padding, 2 * padding, 0))
        return F.conv2d(weights, weight, bias, stride).masked_fill(future, 0)

    return Problem(
        liger("multi_token_attention.MultiTokenAttention"),
        reference,
        (random(2, 3, 20, 20), random(3, 3, 3, 3), random(3), 1, 1),
    )


@case()
def attention_residuals(random):
    def reference(values, query, weight, eps):
        return ((_unit(values, eps) * weight @ query).softmax(0)[..., None] * values).sum(0)

    return Problem(
        liger("attn_res.AttnRes"),
        reference,
        (random(4, 2, 9, WIDTH), random(WIDTH, std=0.07), random(WIDTH, mean=1, std=0.1), 1e-6),
    )


@case()
def hyper_connection_coefficients(random):
    def reference(x, phi, b, pre, post, residual, _, rounds, rms_eps, pre_eps, eps, factor):
        mix = (_unit(x.flatten(-2).float(), rms_eps) @ phi.float()).split([4, 4, 16], -1)
        pre, post, residual = (
            each * alpha + bias
            for each, alpha, bias in zip(mix, (pre, post, residual), b.split([4, 4, 16]), strict=True)
        )
        residual = residual.unflatten(-1, (4, 4)).softmax(-1) + eps
        for dim in [-2, *[-1, -2] * (rounds - 1)]:
            residual = residual / (residual.sum(dim, keepdim=True) + eps)
        return pre.sigmoid() + pre_eps, post.sigmoid() * factor, residual

    args = (
        random(2, 9, 4, 32),
        random(128, 24, std=0.1),
        random(24, dtype=FP32),
        *(random(mean=1, std=0.1, dtype=FP32) for _ in range(3)),
    )
    return Problem(liger("mhc.MHCCoeffs"), reference, (*args, True, 5, 1e-6, 0.0, 1e-6, 2.0), options=_products(random))


@case()
def hyper_connection_input(random):
    return Problem(
        liger("mhc.MHCPre"), lambda x, h: (x * h[..., None]).sum(-2), (random(2, 9, 4, 70), random(2, 9, 4, dtype=FP32))
    )


@case()
def hyper_connection_output(random):
    args = random(2, 9, 4, 70), random(2, 9, 70), random(2, 9, 4, dtype=FP32), random(2, 9, 4, 4, dtype=FP32)
    return Problem(
        liger("mhc.MHCPostRes"), lambda x, f, post, mix: mix @ x.float() + post[..., None] * f[..., None, :], args
    )


@case(FP32)
def int2_matmul(random):
    def kernel(a, packed):
        from liger_kernel.ops.experimental.mm_int8int2 import matmul

        return matmul(a, packed)

    def reference(a, packed):
        return (a.double() @ (torch.cat([(packed >> shift) & 3 for shift in (0, 2, 4, 6)]).double() - 1)).int()

    return Problem(
        kernel,
        reference,
        (
            random.of(torch.randint(-127, 128, (33, 512)), torch.int8),
            random.of(torch.randint(256, (128, 64)), torch.uint8),
        ),
    )
