"""Kernels as their authors write them, against references as their users do, with the mistakes that they make.

Most are PyTorch that rounds where a fused kernel would. A `fault` names a mistake.
"""

import functools
import math

import torch
import torch.nn.functional as F

from kernelgate import Nearest, TopK

from . import BF16, FP16, FP32, Problem, Registry, in_triton

CASES = case = Registry("authors")


def fused(function, to=None):
    """Works in float32, and rounds once, to the first argument's dtype."""

    def kernel(*args, **kwargs):
        wide = [x.float() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
        return (to or torch.Tensor.to)(function(*wide, **kwargs), args[0].dtype)

    return kernel


def truncated(x, dtype):
    """A cast that cuts the digits off. float32 is cut to TF32."""
    cut = (x.detach().view(torch.int32) & -(2**16 if dtype == BF16 else 2**13)).view(FP32)
    return (x + (cut - x).detach()).to(dtype)


def with_faults(kernel, *faults):
    return {fault: functools.partial(kernel, fault=fault) for fault in faults}


def sixteen(dtype):
    return FP16 if dtype == FP32 else dtype


class Flash(torch.autograd.Function):
    """FlashAttention-2: tiles of keys, probabilities in the inputs' dtype, and a backward pass from the output."""

    @staticmethod
    def forward(ctx, q, k, v, mask, fault):
        scale = q.shape[-1] ** -0.5 * (1.03 if fault == "scale 3% off" else 1)
        logits = (q * scale).float() @ k.float().mT if fault == "scaled q" else q.float() @ k.float().mT * scale
        logits = logits.masked_fill(~(mask.roll(1, -1) | mask if fault == "mask off by one" else mask), -math.inf)
        most, total, out = torch.full_like(logits[..., :1], -1e30), 0, 0
        tiles = list(zip(logits.split(32, -1), v.split(32, -2), strict=True))
        for tile, values in tiles[:-1] if fault == "dropped tail" else tiles:
            new = most.maximum(tile.amax(-1, keepdim=True))
            p, shrink, most = (tile - new).exp(), (most - new).exp(), new
            total = total * shrink + p.sum(-1, keepdim=True)
            out = out * (1 if fault == "no rescaling" else shrink) + p.to(q.dtype).float() @ values.float()
        out = (out / total).to(q.dtype)
        ctx.save_for_backward(q, k, v, out, (logits - most - total.log()).exp())
        ctx.scale, ctx.fault = scale, fault
        return out

    @staticmethod
    def backward(ctx, grad):
        dtype, (q, k, v, out, p), grad = grad.dtype, (x.float() for x in ctx.saved_tensors), grad.float()
        delta = 0 if ctx.fault == "no delta" else (grad * out).sum(-1, keepdim=True)
        dp = truncated(grad, FP32) @ truncated(v, FP32).mT if ctx.fault == "tf32" else grad @ v.mT
        ds = (p * (dp - delta)).to(dtype).float() * ctx.scale
        return (ds @ k).to(dtype), (ds.mT @ q).to(dtype), (p.to(dtype).float().mT @ grad).to(dtype), None, None


def _attention(q, k, v, mask):
    return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~mask, -math.inf).softmax(-1) @ v


def _sdpa(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask)


def _by_hand(q, k, v, mask):
    logits = torch.einsum("bhqd,bhkd->bhqk", q.float(), k.float()) / math.sqrt(q.shape[-1]) + (~mask) * -1e9
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    return (weights / weights.sum(-1, keepdim=True) @ v.float()).to(q.dtype)


@case(
    causal=(_attention, 200, 1),
    sdpa=(_sdpa, 200, 1),
    by_hand=(_by_hand, 200, 1),
    window=(_attention, 3, 1),
    peaked=(_attention, 200, 4),
    flat=(_sdpa, 200, 0.1),
    offset=(_attention, 200, 1, 2),
    scaled_q=(_attention, 200, 1, 0, "scaled q"),
)
def flash_attention(random, reference, window, gain, mean=0, style=""):
    distance = torch.arange(150)[:, None] - torch.arange(150)
    args = (
        random(2, 2, 150, 48, std=gain),
        random(2, 2, 150, 48),
        random(2, 2, 150, 48, mean=mean),
        random.of((distance >= 0) & (distance < window)),
    )

    def kernel(q, k, v, mask, fault=style):
        return Flash.apply(q, k, v, mask, fault)

    return Problem(
        kernel,
        reference,
        args,
        wrong=with_faults(kernel, "scale 3% off", "mask off by one", "dropped tail", "no rescaling", "no delta"),
    )


@case(causal=(True, 4), full=(False, 4), grouped=(True, 1))
def pytorch_attention(random, causal, heads):
    def reference(q, k, v):
        k, v = (x.repeat_interleave(4 // heads, 1) for x in (k, v))
        return _attention(q, k, v, q.new_ones(130, 130, dtype=torch.bool).tril(0 if causal else 130))

    kernel = functools.partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=heads < 4)
    return Problem(kernel, reference, (random(2, 4, 130, 64), random(2, heads, 130, 64), random(2, heads, 130, 64)))


@case(large=(-1e4,), lowest=(None,))
def padded_attention(random, masked):
    def reference(q, k, v, keep):
        return (q @ k.mT / 8 + (1 - keep) * (masked or torch.finfo(q.dtype).min)).softmax(-1) @ v

    def kernel(q, k, v, keep, fault=""):
        return Flash.apply(q, k, v, (keep > 0) | (fault == "mask ignored"), fault)

    keep = random.of((torch.arange(96) < torch.tensor([[[70]], [[90]]])).float(), grad=False)
    return Problem(
        kernel,
        reference,
        (*(random(2, 96, 64) for _ in "qkv"), keep),
        wrong=with_faults(kernel, "mask ignored", "mask off by one"),
    )


@case()
def paged_decoding(random):
    def reference(q, keys, values, table, lengths, more=0):
        rows = []
        for at, length in enumerate(lengths.tolist()):
            k, v = (pool[table[at]].flatten(0, 1)[: length + more] for pool in (keys, values))
            rows.append((q[at] @ k.T / 8).softmax(-1) @ v)
        return torch.stack(rows)

    pools = [random(64, 16, 64, grad=False) for _ in "kv"]
    args = (
        random(3, 8, 64, grad=False),
        *pools,
        random.of(torch.randperm(64)[:24].view(3, 8)),
        random.of(torch.tensor([100, 5, 37])),
    )
    return Problem(
        fused(reference), reference, args, wrong={"one key more": fused(functools.partial(reference, more=1))}
    )


@case(plain=(1000, False, 0), long=(4100, False, 0), relu=(1000, True, 0), positive=(2050, False, 1))
def triton_matmul(random, inner, relu, mean):
    args = [random(*shape, mean=mean, grad=False) for shape in [(70, inner), (66, inner), (66,)][: 2 + relu]]
    reference = (lambda a, b, bias: F.linear(a, b, bias).relu()) if relu else lambda a, b: a @ b.T
    wrong = with_faults(in_triton.matmul, "dropped tail", "16-bit accumulator")
    if random.dtype == FP32:
        wrong["undeclared TF32"] = functools.partial(in_triton.matmul, precision="tf32")
    return Problem(in_triton.matmul, reference, args, wrong=wrong)


@case(FP32, centred=(0,), positive=(1,))
def tf32_matmul(random, mean):
    kernel, args = (
        functools.partial(in_triton.matmul, precision="tf32"),
        [random(70, 520, mean=mean, grad=False) for _ in "ab"],
    )
    wrong = with_faults(kernel, "dropped tail") | {"1% off": lambda a, b: 1.01 * kernel(a, b)}
    return Problem(kernel, lambda a, b: a @ b.T, args, options={"precision": "tf32"}, wrong=wrong)


@case(BF16, FP16, centred=(0,), positive=(1,))
def float32_product(random, mean):
    kernel, args = (
        functools.partial(in_triton.matmul, dtype=FP32),
        [random(64, 4096, mean=mean, grad=False) for _ in "ab"],
    )
    wrong = {"rounded on the way": lambda a, b: in_triton.matmul(a, b).float()}
    return Problem(kernel, lambda a, b: a.float() @ b.float().T, args, wrong=wrong)


@case(BF16, FP32, short=(520,), long=(4100,))
def fp8_matmul(random, inner):
    args = [random(64, inner, dtype=torch.float8_e4m3fn, grad=False) for _ in "ab"]
    kernel = functools.partial(in_triton.matmul, dtype=random.dtype, precision=None)
    return Problem(
        kernel, lambda a, b: (a.float() @ b.float().T).to(random.dtype), args, wrong=with_faults(kernel, "dropped tail")
    )


@case()
def split_matmul(random):
    def kernel(a, b, fault=""):
        parts = [x.float() @ y.float() for x, y in zip(a.chunk(8, 1), b.chunk(8), strict=True)]
        return sum(part.to(sixteen(a.dtype)) if fault else part for part in parts).to(a.dtype)

    wrong = with_faults(kernel, "16-bit partial sums") | {"truncating cast": fused(torch.mm, truncated)}
    return Problem(kernel, torch.mm, (random(64, 2048), random(2048, 64)), wrong=wrong)


@case(centred=(0, 1), shifted=(3, 1), small=(0, 0.01))
def triton_layer_norm(random, mean, std):
    def kernel(x, w, b, fault=""):
        return in_triton.LayerNorm.apply(x, w, b, 1e-6 if fault == "wrong eps" else 1e-5, fault)

    faults = [
        "no gradient of the mean",
        "unbiased variance",
        *["padding in the variance"] * bool(mean),
        *["wrong eps"] * (std < 1),
    ]
    args = random(40, 50, mean=mean, std=std), random(50), random(50)
    return Problem(kernel, lambda x, w, b: F.layer_norm(x, [50], w, b), args, wrong=with_faults(kernel, *faults))


for _name, _formula in {
    "softmax": lambda x: x.softmax(-1),
    "gelu": F.gelu,
    "tanh": torch.tanh,
    "softplus": F.softplus,
    "silu": F.silu,
    "sin": torch.sin,
    "cumsum": lambda x: x.cumsum(-1),
}.items():
    case.add(
        f"triton_{_name}",
        lambda random, name=_name, formula=_formula: Problem(
            functools.partial(in_triton.rowwise, formula=name),
            formula,
            (random(12, 700, std=3, grad=False),),
            wrong={"truncating cast": fused(formula, truncated)},
        ),
    )


def _rms_norm(x, w, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * w


def _llama_norm(x, w, eps=1e-6):
    return w * _rms_norm(x.float(), 1, eps).to(x.dtype)


@case(
    fused=(fused(_rms_norm), _rms_norm),
    llama=(_llama_norm, fused(_rms_norm)),
    eager=(_rms_norm, _llama_norm),
    native=(_llama_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
)
def rms_norm(random, kernel, reference):
    def without_variance_term(x, w):
        return x * (x.detach().square().mean(-1, keepdim=True) + 1e-6).rsqrt() * w

    # A few rows are small enough for eps to matter.
    sizes = torch.logspace(-2 if random.dtype == FP16 else -2.7, 1, 64)[:, None]
    wrong = {"wrong eps": functools.partial(kernel, eps=1e-5), "missing gradient term": fused(without_variance_term)}
    return Problem(kernel, reference, (random.of(torch.randn(64, 300) * sizes), random(300)), wrong=wrong)


@case(rows=((64, 4000), -1), columns=((4000, 64), 0), all=((256, 1000), (0, 1)))
def long_sum(random, shape, dim):
    def kernel(x, fault=""):
        total, dtype = 0, sixteen(x.dtype) if fault == "16-bit accumulator" else FP32
        for part in x.chunk(64, dim if isinstance(dim, int) else 0)[: -1 if fault == "dropped tail" else None]:
            total = total + part.float().sum(dim).to(dtype)
        return total.to(x.dtype)

    faults = ["dropped tail", *["16-bit accumulator"] * isinstance(dim, int)]
    return Problem(
        kernel, lambda x: x.sum(dim), (random(*shape, mean=0.05, grad=False),), wrong=with_faults(kernel, *faults)
    )


@case()
def variance_in_one_pass(random):
    kernel = fused(lambda x: x.square().mean(-1) - x.mean(-1).square())
    return Problem(
        kernel,
        lambda x: x.var(-1, correction=0),
        (random(300, 40, mean=1),),
        wrong={"unbiased": fused(lambda x: x.var(-1))},
    )


def _rope(x, positions, shift=0, base=10000):
    frequencies = base ** -(torch.arange(0, 64, 2, device=x.device).float() / 64)
    angles = ((positions + shift)[:, None] * frequencies).repeat(1, 2)
    return x * angles.cos().to(x.dtype) + torch.cat([-x[..., 32:], x[..., :32]], -1) * angles.sin().to(x.dtype)


def _complex_rope(x, positions):
    angles = positions[:, None] / 10000 ** (torch.arange(32, device=x.device) / 32)
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1).to(x.dtype)


@case(early=(0, _rope), late=(4000, _rope), far=(30_000, _rope), complex=(1000, _complex_rope))
def rope(random, start, reference):
    wrong = {
        "off by one": fused(functools.partial(_rope, shift=1)),
        "wrong base": fused(functools.partial(_rope, base=10500)),
    }
    return Problem(fused(_rope), reference, (random(4, 70, 64), random.of(start + torch.arange(70))), wrong=wrong)


@case(fused=(True,), eager=(False,))
def swiglu(random, is_fused):
    def formula(a, b):
        return F.silu(a) * b

    wrong = {
        "missing gradient term": fused(lambda a, b: a * a.detach().sigmoid() * b),
        "truncating cast": fused(formula, truncated),
    }
    return Problem(
        fused(formula) if is_fused else formula,
        formula if is_fused else fused(formula),
        (random(40, 300, std=3), random(40, 300, std=3)),
        wrong=wrong,
    )


@case(mean=("mean", 0.0), rows=("none", 0.0), smoothed=("sum", 0.1))
def cross_entropy(random, reduction, smoothing):
    def kernel(logits, labels, fault=""):
        logits, counted = logits.float(), labels != -100
        lse = (logits[:, :992] if fault == "dropped tail" else logits).logsumexp(-1)
        losses = (
            lse - (1 - smoothing) * logits.gather(1, labels.clamp(min=0)[:, None])[:, 0] - smoothing * logits.mean(-1)
        ) * counted
        count = len(labels) if fault == "ignored labels counted" else counted.sum()
        return losses if reduction == "none" else losses.sum() / (count if reduction == "mean" else 1)

    labels = torch.randint(1000, (70,)).index_fill(0, torch.tensor([3, 40]), -100)
    reference = functools.partial(F.cross_entropy, reduction=reduction, label_smoothing=smoothing)
    wrong = with_faults(kernel, "dropped tail", *["ignored labels counted"] * (reduction == "mean"))
    return Problem(kernel, reference, (random(70, 1000, std=2), random.of(labels)), wrong=wrong)


def _scan(x, gate, dtype=None):
    state, states = 0, []
    for step, kept in zip(x.unbind(), gate.unbind(), strict=True):
        state = (kept.float() * state + step.float()).to(dtype) if dtype else kept * state + step
        states.append(state)
    return torch.stack(states).to(x.dtype)


@case(in_float32=(functools.partial(_scan, dtype=FP32),), as_given=(_scan,))
def linear_scan(random, reference):
    def doubling(x, gate):
        for step in (2**power for power in range(8)):
            x, gate = x + gate * F.pad(x, (0, 0, step, 0))[:-step], gate * F.pad(gate, (0, 0, step, 0), value=1)[:-step]
        return x

    wrong = {"gates off by one": lambda x, gate: fused(doubling)(x, gate.roll(1, 0))}
    if reference is not _scan or random.dtype == FP32:
        wrong["16-bit state"] = functools.partial(_scan, dtype=sixteen(random.dtype))
    return Problem(
        fused(doubling), reference, (random(150, 64), random.of(1 - 0.03 * torch.rand(150, 64))), wrong=wrong
    )


@case(quadratic=(False,), recurrent=(True,))
def chunked_linear_attention(random, recurrent):
    def kernel(q, k, v, fault=""):
        state, outs = torch.zeros(2, 32, 32, device=q.device), []
        for q_, k_, v_ in zip(*(x.split(32, 1) for x in (q, k, v)), strict=True):
            inside = (q_ @ k_.mT).tril(-1 if fault == "no diagonal" else 0)
            outs.append((q_.float() @ state.to(q.dtype).float() + inside.float() @ v_.float()).to(q.dtype))
            state = state * (0.97 if fault == "the state leaks" else 1) + k_.float().mT @ v_.float()
        return torch.cat(outs, 1)

    def reference(q, k, v):
        if not recurrent:
            return (q @ k.mT).tril() @ v
        return torch.einsum("btk,btkv->btv", q, (k[..., None] * v[..., None, :]).cumsum(1))

    return Problem(
        kernel,
        reference,
        [random(2, 140, 32) for _ in "qkv"],
        wrong=with_faults(kernel, "no diagonal", "the state leaks"),
    )


@case()
def adam(random):
    def step(p, grad, m, v, eps=1e-8, correct=True):
        grad = grad.float()
        m.lerp_(grad, 0.1)
        v.mul_(0.999).addcmul_(grad, grad, value=0.001)
        p.mul_(1 - 1e-3).addcdiv_(m, (v / (1 - 0.999**10 * correct)).sqrt() + eps, value=-0.1 / (1 - 0.9**10))

    def kernel(p, grad, m, v, **options):
        wide = p.float()
        step(wide, grad, m, v, **options)
        p.copy_(wide)

    m, v = (
        random(5000, std=1e-3, dtype=FP32, grad=False),
        random(5000, std=1e-4, dtype=FP32, grad=False).square() + 1e-9,
    )
    wrong = {
        "wrong eps": functools.partial(kernel, eps=1e-4),
        "no correction": functools.partial(kernel, correct=False),
    }
    return Problem(
        kernel,
        step,
        (random(5000, grad=False), random(5000, std=1e-3, grad=False), m, v),
        options={"in_place": ["p", "m", "v"]},
        wrong=wrong,
    )


@case()
def rotated_keys_into_a_cache(random):
    def write(keys, positions, cache, slots, rotate=_rope):
        cache.view(-1, 64)[slots] = rotate(keys, positions)

    kernel = functools.partial(write, rotate=fused(_rope))
    args = (
        random(70, 64, grad=False),
        random.of(torch.arange(70)),
        random(30, 16, 64, grad=False),
        random.of(torch.randperm(479)[:70]),
    )
    wrong = {"slots off by one": lambda keys, positions, cache, slots: kernel(keys, positions, cache, slots + 1)}
    return Problem(kernel, write, args, options={"in_place": ["cache"]}, wrong=wrong)


@case()
def int8_rows(random):
    def scaled(x, most=127):
        return x.float() / (x.float().abs().amax(-1, keepdim=True) / most)

    def kernel(x, fault=""):
        scale = x.float().abs().amax(-1, keepdim=True) / (120 if fault == "wrong range" else 127)
        codes = x.float() * scale.reciprocal()
        return (codes if fault == "truncates" else codes.round()).to(torch.int8), scale

    def reference(x):
        return scaled(x).round().to(torch.int8), x.float().abs().amax(-1, keepdim=True) / 127

    return Problem(
        kernel,
        reference,
        (random(40, 256, grad=False),),
        options={"choices": {"out[0]": Nearest(scaled)}},
        wrong=with_faults(kernel, "truncates", "wrong range"),
    )


@case()
def fp8_groups(random):
    def reference(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 448
        return (x / scale).to(torch.float8_e4m3fn), scale

    def kernel(x, fault=""):
        scale = x.float().abs().amax(-1, keepdim=True) * (1 / 448)
        codes = (x.float() * scale.reciprocal()).clamp(-448, 448)
        return ((codes.view(torch.int32) & -(2**20)).view(FP32) if fault else codes).to(torch.float8_e4m3fn), scale

    return Problem(kernel, reference, (random(40, 4, 128, grad=False),), wrong=with_faults(kernel, "truncating cast"))


@case()
def int4_matmul(random):
    def kernel(x, packed, scales, zero=8):
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        return x @ ((codes.to(x.dtype) - zero) * scales.repeat_interleave(64, 1)).T

    args = (
        random(33, 256),
        random.of(torch.randint(256, (70, 128)), torch.uint8),
        random(70, 4, mean=0.1, std=0.01, grad=False),
    )
    return Problem(kernel, fused(kernel), args, wrong={"wrong zero point": functools.partial(kernel, zero=7)})


@case()
def quantised_activations(random):
    def formula(x, w, most=127):
        scale = x.abs().amax(-1, keepdim=True) / most
        return (x / scale).round() @ w * scale

    return Problem(
        fused(formula),
        formula,
        (random(40, 256, grad=False), random(256, 64, grad=False)),
        wrong={"4 bits": fused(functools.partial(formula, most=7))},
    )


@case()
def expert_routing(random):
    def reference(logits, normalise=True):
        weights, experts = logits.float().softmax(-1).topk(2)
        return (weights / weights.sum(-1, keepdim=True) if normalise else weights), experts

    def kernel(logits):
        best, experts = logits.float().topk(2)
        return best.softmax(-1), experts

    # Ties would send the gradient to another expert.
    logits = random.of(torch.rand(100, 16).argsort(-1) / 4 + torch.rand(100, 16) / 8)
    options = {"choices": {"out[1]": TopK(lambda logits: logits)}}
    return Problem(
        kernel,
        reference,
        (logits,),
        options=options,
        wrong={"not normalised": functools.partial(reference, normalise=False)},
    )


@case()
def mixture_of_experts(random):
    def reference(x, router, up, down):
        weights, experts = (x @ router).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for expert in range(len(up)):
            rows, rank = torch.where(experts == expert)
            out.index_add_(0, rows, F.silu(x[rows] @ up[expert]) @ down[expert] * weights[rows, rank, None])
        return out

    def kernel(x, router, up, down, count=2):
        weights, experts = (x.float() @ router.float()).softmax(-1).topk(count)
        every = torch.einsum("teh,ehd->ted", F.silu(torch.einsum("td,edh->teh", x, up)), down).float()
        return (every.take_along_dim(experts[..., None], 1) * weights[..., None]).sum(1).to(x.dtype)

    args = random(90, 48), random(48, 6, std=0.2), random(6, 48, 40, std=0.15), random(6, 40, 48, std=0.15)
    return Problem(kernel, reference, args, wrong={"a third expert": functools.partial(kernel, count=3)})


@case()
def causal_convolution(random):
    def kernel(x, w, b, delay=0):
        return F.silu(sum(F.pad(x, (3 - tap + delay, 0))[..., :100] * w[:, tap, None] for tap in range(4)) + b[:, None])

    def reference(x, w, b):
        return F.silu(F.conv1d(x, w[:, None], b, padding=3, groups=24)[..., :100])

    return Problem(
        fused(kernel),
        reference,
        (random(3, 24, 100), random(24, 4), random(24)),
        wrong={"off by one": fused(functools.partial(kernel, delay=1))},
    )


@case()
def convolution_as_a_product(random):
    def kernel(x, w, b, mode="constant"):
        return (w.flatten(1) @ F.unfold(F.pad(x, [1] * 4, mode), 3) + b[:, None]).unflatten(2, (14, 14))

    args = random(3, 16, 14, 14), random(20, 16, 3, 3, std=0.1), random(20)
    return Problem(
        fused(kernel),
        functools.partial(F.conv2d, padding=1),
        args,
        wrong={"wrong padding": fused(functools.partial(kernel, mode="replicate"))},
    )


@case(fft_kernel=(False,), fft_reference=(True,))
def long_convolution(random, swapped):
    def by_fft(x, w, size=400):
        return torch.fft.irfft(torch.fft.rfft(x, size) * torch.fft.rfft(w, size), size)[..., :200]

    def direct(x, w):
        return F.conv1d(F.pad(x, (199, 0)), w.flip(-1)[:, None], groups=8)

    args = random(2, 8, 200), random.of(torch.randn(8, 200) * 0.98 ** torch.arange(200))
    kernel, reference = (direct, by_fft) if swapped else (by_fft, direct)
    return Problem(fused(kernel), reference, args, wrong={"wraps around": fused(functools.partial(by_fft, size=256))})


@case(FP32, torch.float64)
def fourier_transform(random):
    def kernel(x, sign=-1):
        steps = torch.arange(96, device=x.device)
        angles = (steps[:, None] * steps[:49] % 96).to(x.dtype) * (sign * 2 * math.pi / 96)
        return torch.complex(x @ angles.cos(), x @ angles.sin())

    wrong = {
        "conjugated": functools.partial(kernel, sign=1),
        "narrow inputs": lambda x: kernel(x.to(FP16 if x.dtype == FP32 else FP32).to(x.dtype)),
    }
    return Problem(kernel, torch.fft.rfft, (random(20, 96),), wrong=wrong)


@case()
def triangular_solve(random):
    def kernel(a, b, rounds=5):
        power = -a.tril(-1)
        for _ in range(rounds):
            b, power = b + power @ b, power @ power
        return b

    def reference(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    return Problem(
        fused(kernel),
        reference,
        (random(3, 32, 32, std=0.2), random(3, 32, 16)),
        wrong={"stops early": fused(functools.partial(kernel, rounds=2))},
    )


@case(FP32, torch.float64)
def cholesky_solve(random):
    def kernel(x, b, ridge=1.0):
        return torch.cholesky_solve(b, torch.linalg.cholesky(x @ x.T + ridge * torch.eye(40, device=x.device)))

    def reference(x, b):
        return torch.linalg.solve(x @ x.T + torch.eye(40, device=x.device), b)

    return Problem(
        kernel, reference, (random(40, 60), random(40, 8)), wrong={"wrong ridge": functools.partial(kernel, ridge=0.9)}
    )


@case()
def segment_sums(random):
    def reference(x, segments):
        return x.new_zeros(10, 64).index_add_(0, segments, x)

    def one_at_a_time(x, segments):
        total = x.new_zeros(10, 64, dtype=sixteen(x.dtype))
        for row, segment in zip(x, segments.tolist(), strict=True):
            total[segment] += row
        return total.to(x.dtype)

    return Problem(
        fused(reference),
        reference,
        (random(500, 64, grad=False), random.integers(10, 500)),
        wrong={"16-bit atomics": one_at_a_time},
    )


@case()
def distances(random):
    kernel = fused(lambda a, b: (a.square().sum(1)[:, None] + b.square().sum(1) - 2 * a @ b.T).sqrt())
    return Problem(kernel, lambda a, b: (a[:, None] - b).norm(dim=-1), (random(50, 40), random(60, 40)))


@case()
def dropout_and_residual(random):
    def formula(x, residual, keep, p=0.1):
        return residual + x * keep / (1 - p)

    args = random(40, 200), random(40, 200), random.of(torch.rand(40, 200) > 0.1)
    return Problem(
        fused(formula), formula, args, wrong={"1 + p for 1 / (1 − p)": fused(functools.partial(formula, p=1 - 1 / 1.1))}
    )


@case()
def soft_cap_and_top_k(random):
    def formula(x, cap=30):
        return (cap * (x / cap).tanh()).masked_fill(x < x.topk(20).values[:, -1:], -1e4)

    return Problem(
        fused(formula),
        formula,
        (random(16, 500, std=10),),
        wrong={"wrong cap": fused(functools.partial(formula, cap=32))},
    )
