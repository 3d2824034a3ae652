"""Modules and whole layers, as PyTorch runs them eagerly or compiled, each against itself or a float32 copy."""

import copy
import functools

import torch
import torch.nn.functional as F
import transformers
from torch import nn

from . import BF16, FP16, FP32, Problem, Registry

CASES = case = Registry("models")


def _trained(module):
    """Moves each parameter from its first value, so that none is all zeros or ones."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return module


def _with_wrong_gradient(module):
    wrong = copy.deepcopy(module)
    max(wrong.parameters(), key=torch.numel).register_hook(lambda grad: 1.03 * grad)
    return wrong


def _module_problem(random, module, args):
    kernel = _trained(module).to(random.device, random.dtype)
    # Half of the references are float32 copies.
    reference = copy.deepcopy(kernel).to(FP32 if torch.rand(()) < 0.5 else random.dtype)
    return Problem(kernel, reference, args, wrong={"a weight's gradient 3% off": _with_wrong_gradient(kernel)})


_MODULES = {
    "linear": (lambda: nn.Linear(96, 80), (4, 33, 96)),
    "layer_norm": (lambda: nn.LayerNorm(96), (70, 96)),
    "rms_norm": (lambda: nn.RMSNorm(96), (70, 96)),
    "group_norm": (lambda: nn.GroupNorm(4, 32), (6, 32, 50)),
    "batch_norm": (lambda: nn.BatchNorm2d(32), (6, 32, 7, 7)),
    "instance_norm": (lambda: nn.InstanceNorm1d(32, affine=True, track_running_stats=True), (6, 32, 50)),
    "conv2d": (lambda: nn.Conv2d(8, 16, 3, stride=2), (4, 8, 17, 17)),
    "transposed_conv": (lambda: nn.ConvTranspose1d(16, 12, 4, 2), (4, 16, 40)),
    "conv_block": (
        lambda: nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.AvgPool2d(2)),
        (6, 8, 12, 12),
    ),
    "gelu_mlp": (lambda: nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)), (70, 64)),
    "relu_mlp": (
        lambda: nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 32)),
        (70, 64),
    ),
    "weight_norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(64, 48)), (70, 64)),
    "spectral_norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(64, 48)), (70, 64)),
    "lstm": (lambda: nn.LSTM(24, 32), (12, 5, 24)),
    "gru": (lambda: nn.GRU(24, 32), (12, 5, 24)),
    "encoder_layer": (lambda: nn.TransformerEncoderLayer(64, 2, 96, 0.0, "gelu", batch_first=True), (2, 40, 64)),
    "prelu": (lambda: nn.PReLU(32), (20, 32, 9)),
}
for _name, (_make, _shape) in _MODULES.items():
    case.add(_name, lambda random, make=_make, shape=_shape: _module_problem(random, make(), (random(*shape),)))


@case()
def embedding(random):
    return _module_problem(
        random, nn.Sequential(nn.Embedding(300, 64), nn.LayerNorm(64)), (random.integers(300, 3, 40),)
    )


class _Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask, use_cache=False)[0] * mask[..., None]


def _transformer(name, random):
    sizes = {
        "vocab_size": 120,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    more = {
        "num_key_value_heads": 1,
        "head_dim": 32,
        "num_local_experts": 4,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(name, **sizes, **more, state_size=4)
    ours, theirs = (
        transformers.AutoModel.from_config(
            copy.deepcopy(config), attn_implementation=each, experts_implementation="eager"
        ).eval()
        for each in ("eager" if name == "mamba" else "sdpa", "eager")
    )
    theirs.load_state_dict(_trained(ours).state_dict())
    kernel, reference = (_Logits(model).to(random.device) for model in (ours, theirs))
    for parameter in (*kernel.parameters(), *reference.parameters()):
        parameter.data = parameter.data.to(random.dtype)
    args = random.integers(120, 2, 24), random.of(torch.arange(24) < torch.tensor([[24], [17]]))
    return Problem(kernel, reference, args, wrong={"a weight's gradient 3% off": _with_wrong_gradient(kernel)})


for _name in ("llama", "gpt2", "bert", "qwen3", "gemma2", "mixtral", "mamba", "phi"):
    case.add(_name, functools.partial(_transformer, _name), (BF16, FP32))

_FORMULAS = {
    "bias_gelu": lambda x, w: F.gelu(x + w, approximate="tanh"),
    "normalised": lambda x, w: F.layer_norm(x, w.shape, w) + x,
    "log_probabilities": lambda x, w: (x * w).log_softmax(-1)[:, ::3],
    "cosine": lambda x, w: F.cosine_similarity(x, w, -1),
}
for _name, _formula in _FORMULAS.items():
    case.add(
        f"compiled_{_name}",
        lambda random, f=_formula: Problem(torch.compile(f), f, (random(70, 200), random(200))),
        (BF16, FP32),
    )


@case(BF16, FP16)
def autocast(random):
    module = _trained(nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Tanh(), nn.Linear(96, 32))).to(
        random.device
    )
    kernel = torch.autocast(random.device.type, random.dtype)(lambda x: module(x))
    return Problem(
        kernel, module, (random(70, 64, dtype=FP32),), options={"precision": random.dtype, "check_dtype": False}
    )


@case(
    adamw=(torch.optim.AdamW, {"fused": True}),
    adagrad=(torch.optim.Adagrad, {"foreach": True}),
    rmsprop=(torch.optim.RMSprop, {"foreach": True}),
    nadam=(torch.optim.NAdam, {"foreach": True}),
    sgd=(functools.partial(torch.optim.SGD, momentum=0.9), {"foreach": True}),
)
def optimiser(random, kind, fast):
    def steps(weights, grads, lr=0.1, **options):
        optimiser = kind(weights, lr=lr, weight_decay=0.01, **options)
        for step in range(3):
            for weight, grad in zip(weights, grads, strict=True):
                weight.grad = grad[step].clone()
            optimiser.step()

    # In float16, the squares of small gradients would underflow.
    grads = [random.of(torch.randn(3, size).sign() * (0.5 + torch.rand(3, size)), grad=False) for size in (2000, 300)]
    kernel, args = functools.partial(steps, **fast), ([random(size, grad=False) for size in (2000, 300)], grads)
    return Problem(
        kernel,
        functools.partial(steps, foreach=False),
        args,
        options={"in_place": ["weights"]},
        wrong={"rate 20% off": functools.partial(kernel, lr=0.12)},
    )


_LOSSES = {
    "mse": F.mse_loss,
    "huber": F.huber_loss,
    "bce": lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.sigmoid()),
    "bce_with_logits": lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    "kl": lambda x, y: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean"),
    "contrastive": lambda x, y: F.cross_entropy(
        F.normalize(x) @ F.normalize(y).T / 0.1, torch.arange(len(x), device=x.device)
    ),
    "preference": lambda x, y: -F.logsigmoid(0.1 * (x.sum(-1) - y.sum(-1))).mean(),
}
for _name, _loss in _LOSSES.items():
    case.add(f"{_name}_loss", lambda random, f=_loss: Problem(f, f, (random(40, 70), random(40, 70))))
