"""Small random models of transformers, each once with `eager` attention and once with ours."""

import copy

import torch
import transformers

from kernelgate.integrations.transformers import register

WINDOW = 4
# Large weights make attention sharp, so that a wrong mask, cap or sink shows.
_SHARED = {
    **{"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "initializer_range": 0.3},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None},
}
CONFIGS = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        **{"num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2},
        **{"head_dim": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
}


def pair(kind, device, auto=transformers.AutoModelForCausalLM, **changes):
    """Returns (eager, ours), with the same weights."""
    register()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **_SHARED | CONFIGS.get(kind, {}) | changes)
    eager, ours = (
        auto.from_config(copy.deepcopy(config), attn_implementation=name).to(device).eval()
        for name in ("eager", "kernelgate")
    )
    ours.load_state_dict(eager.state_dict())
    return eager, ours


def batch(device, *rows):
    """Random tokens, with the padding that rows such as "..###" show as dots."""
    mask = torch.tensor([[mark == "#" for mark in row] for row in rows]).long()
    tokens = torch.randint(1, 64, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def assert_near(actual, expected, share=1e-4):
    """Within that share of the greatest expected value."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * expected.abs().max().item())


def trained(model, logits):
    """Returns the logits, and the model's gradients for a loss that weighs each of them differently."""
    model.zero_grad()
    weights = torch.arange(logits.numel(), device=logits.device).view_as(logits).sin()
    (logits.float() * weights).sum().backward()
    return {"logits": logits.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_trained_alike(actual, expected, share=1e-4):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_near(actual[name], expected[name], share)


def step(model, inputs, call=None, **options):
    """`trained`, for the logits at the real tokens."""
    logits = (model if call is None else call)(**inputs, **options).logits
    return trained(model, logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits)
