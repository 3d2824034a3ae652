"""Whole models train and generate with attn_implementation="kernelgate" as they do with `eager`."""

import re

import pytest
import torch
import transformers

from ._models import CONFIGS, assert_near, assert_trained_alike, batch, pair, step, trained
from .running import ROOT

ROWS = {
    "whole": ("#########", "#########"),
    "padded": ("...######", "######..."),
    "holes": ("##..####.", ".#.##.###"),
}
DOCUMENTS = [[5, 9, 3, 7, 2, 8, 6], [4], [11, 12, 13]]
each_model = pytest.mark.parametrize("kind", CONFIGS)


@pytest.fixture
def device(context):
    return context.device


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@each_model
@pytest.mark.parametrize("rows", ROWS)
def test_logits_and_gradients_match(device, kind, rows):
    (eager, ours), inputs = pair(kind, device), batch(device, *ROWS[rows])
    assert_trained_alike(step(ours, inputs), step(eager, inputs))


def collated(device, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    inputs = collator([{"input_ids": document} for document in DOCUMENTS])
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items() if name != "labels"}


def one_by_one(model):
    return trained(model, torch.cat([model(torch.tensor([d], device=model.device)).logits for d in DOCUMENTS], 1))


@each_model
def test_packed_documents_dont_see_each_other(device, kind):
    """With a cache, and always in gpt-oss, only the layers are told of the packing."""
    eager, ours = pair(kind, device)
    expected = one_by_one(eager)
    assert_trained_alike(step(ours, collated(device), use_cache=False), expected)
    assert_trained_alike(step(ours, collated(device), use_cache=True), expected)
    assert_trained_alike(step(ours, collated(device, return_flash_attn_kwargs=True)), expected)


def generated(model, inputs, **options):
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True} | options
    return model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)


def assert_generates_alike(models, inputs, **options):
    expected, actual = (generated(model, inputs, **options) for model in models)
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert_near(torch.stack(actual.logits), torch.stack(expected.logits))


@each_model
@pytest.mark.parametrize("cache", [None, "static"])
@pytest.mark.parametrize("rows", [("###",), ("..####", "#.##..")], ids=["single", "padded"])
def test_generation_matches(device, kind, cache, rows):
    assert_generates_alike(pair(kind, device), batch(device, *rows), cache_implementation=cache)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 2}, {"prefill_chunk_size": 3}, {"prefill_chunk_size": 3, "cache_implementation": "static"}],
    ids=["beams", "chunks", "static-chunks"],
)
def test_other_ways_of_generating_match(device, kind, options):
    assert_generates_alike(pair(kind, device), batch(device, "....####", "###.####"), **options)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_assisted_decoding_matches(device, kind):
    assistant, _ = pair("llama", device, num_hidden_layers=1)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    assert_generates_alike(pair(kind, device), batch(device, "######"), assistant_model=assistant, max_new_tokens=5)


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_autocast_takes_float32_weights(device, kind):
    (eager, ours), inputs = pair(kind, device, initializer_range=0.1), batch(device, *ROWS["padded"])
    autocast = torch.autocast(device.type, torch.bfloat16)
    actual = step(ours, inputs, autocast(ours))
    assert actual["logits"].dtype == torch.bfloat16
    exact = step(eager, inputs)

    def worst_error(results):
        return max((results[name] - exact[name]).norm() / exact[name].norm() for name in exact)

    assert worst_error(actual) < 2 * worst_error(step(eager, inputs, autocast(eager)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(device, reentrant):
    eager, ours = pair("gpt_oss", device)
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch(device, *ROWS["holes"])
    assert_trained_alike(step(ours, inputs), step(eager, inputs))
    assert_trained_alike(step(ours, collated(device)), one_by_one(eager))


@pytest.mark.usefixtures("compiler")
def test_training_compiles_to_one_graph(device):
    (eager, ours), inputs = pair("gemma2", device), batch(device, *ROWS["holes"])
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_trained_alike(step(ours, inputs, compiled), step(eager, inputs))
    assert_trained_alike(step(ours, collated(device), compiled, use_cache=False), one_by_one(eager))


@pytest.mark.usefixtures("compiler")
def test_decoding_with_a_static_cache_compiles_once(device):
    eager, ours = pair("llama", device)
    graphs = []
    config = transformers.CompileConfig(fullgraph=True, mode=None, backend=lambda g, _: graphs.append(g) or g)
    config._compile_all_devices = True
    inputs = batch(device, "..###", "#####")
    actual = generated(
        ours, inputs, cache_implementation="static", max_new_tokens=4, disable_compile=False, compile_config=config
    )
    assert_near(torch.stack(actual.logits), torch.stack(generated(eager, inputs, max_new_tokens=4).logits))
    assert len(graphs) == 1


@pytest.mark.usefixtures("compiler")
def test_a_static_cache_replays_in_cuda_graphs(device):
    if device.type != "cuda":
        pytest.skip("generate compiles to CUDA graphs only on a GPU")
    (eager, ours), inputs = pair("llama", device), batch(device, "..###", "#####")
    actual = generated(ours, inputs, cache_implementation="static", max_new_tokens=6, disable_compile=False)
    assert_near(torch.stack(actual.logits), torch.stack(generated(eager, inputs, max_new_tokens=6).logits))


@pytest.mark.parametrize(
    ("kind", "auto", "changes"),
    [
        ("bert", "AutoModelForMaskedLM", {}),
        ("modernbert", "AutoModelForMaskedLM", {"local_attention": 4}),
        ("t5", "AutoModelForSeq2SeqLM", {"d_ff": 32}),
        (
            "llama4_text",
            "AutoModelForCausalLM",
            {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 32},
        ),
    ],
)
@pytest.mark.parametrize("rows", ["padded", "holes"])
@torch.no_grad()
def test_encoders_position_biases_and_other_masks_match(device, kind, auto, changes, rows):
    inputs = batch(device, *ROWS[rows])
    real = inputs["attention_mask"].bool()
    if kind == "t5":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    expected, actual = (
        model(**inputs).logits[real] for model in pair(kind, device, getattr(transformers, auto), **changes)
    )
    assert_near(actual, expected)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_a_users_own_mask_decides_alone(device, kind):
    (eager, ours), tokens = pair(kind, device), batch(device, "#####")["input_ids"]
    tree = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [0, 0, 1, 0, 0], [1, 1, 0, 1, 0], [1, 0, 1, 0, 1]])
    tree, positions = tree.bool().to(device)[None, None], torch.tensor([[0, 1, 0, 2, 2]], device=device)
    added = torch.where(tree, 0, torch.finfo(torch.float32).min)
    expected = trained(eager, eager(tokens, added, positions).logits)
    for mask in (tree, added):
        assert_trained_alike(trained(ours, ours(tokens, mask, positions).logits), expected)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "set the model's attention dropout to 0"),
        ("llama", {}, {"output_attentions": True}, "output_attentions"),
        ("llama", {"head_dim": 12}, {}, "multiple of 8 from 8 to 256, not 12"),
        ("gemma2", {}, {"attention_mask": torch.zeros(1, 1, 5, 5)}, "a cap on the logits"),
        ("gpt_oss", {}, {"attention_mask": torch.zeros(1, 1, 5, 5)}, "attention sinks"),
        ("bloom", {}, {}, "computes with the attention mask itself"),
        ("mpt", {}, {}, "computes with the attention mask itself"),
    ],
)
def test_what_we_cant_do_raises(device, kind, changes, options, message):
    _, ours = pair(kind, device, **changes)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    with pytest.raises((NotImplementedError, ValueError, AttributeError), match=message):
        ours.train()(batch(device, "#####")["input_ids"], **options)


def test_smollm2_writes_the_same_text_in_the_manuals_example(device, capsys):
    example, *_ = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
    names = {}
    try:
        transformers.AutoConfig.from_pretrained(re.search(r'name = "(.*)"', example)[1])
    except OSError as error:
        pytest.skip(f"the model can't be downloaded: {str(error).splitlines()[0]}")
    exec(example.replace('"cuda"', f'"{device}"').replace("bfloat16", "float32").replace("=20", "=3"), names)
    model = names["model"]
    assert model.config._attn_implementation == "kernelgate"
    model.set_attn_implementation("eager")
    assert names["tokens"].tolist() == model.generate(**names["inputs"], max_new_tokens=3).tolist()
    assert "Paris" in capsys.readouterr().out
