"""The float32 reference of `attention`, run in float64 against PyTorch's own attention and autograd."""

import pytest
import torch
from torch.testing import assert_close

from kernelgate import Draw, Query
from kernelgate.numerics import compare
from kernelgate.references import attention as references
from kernelgate.references import attention_band, attention_expected

from ._attention_loops import assert_is_a_sample
from ._banded_oracle import ask, assert_matches_pytorch, draw_problem


def causal_mask(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


@pytest.mark.parametrize("scale", [None, -0.3])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (37, 37), (11, 300), (300, 11)])
def test_the_reference_agrees_with_pytorch(queries, keys, causal, scale):
    tensors, grad = draw_problem(queries, keys)
    mask = causal_mask(queries, keys) | (not causal)
    assert_matches_pytorch(references, references.attention, tensors, grad, mask, causal=causal, scale=scale)


def test_lse_is_the_natural_log_of_the_sum_over_visible_keys():
    tensors, grad = draw_problem(7, 5)
    q, k = tensors["q"], tensors["k"]
    want = torch.zeros(2, 6, 7, dtype=torch.float64)
    for head in range(6):
        for i, j in causal_mask(7, 5).nonzero().tolist():
            want[:, head, i] += (0.4 * (q[:, i, head] * k[:, j, head // 2]).sum(-1)).exp()
    options = {"causal": True, "scale": 0.4, "return_lse": True}
    assert_close(references.attention(**tensors, **options)[1], want.log())
    assert_close(ask(references, tensors | options, grad)["lse"].value, want.log())
    assert_close(references.low_precision(**tensors, **options)[1], want.log().float())


def test_two_equally_weighted_values_that_cancel_keep_their_magnitude():
    q, k = torch.zeros(1, 1, 1, 8), torch.zeros(1, 2, 1, 8)
    v = torch.tensor([3.0, -3.0]).view(1, 2, 1, 1).repeat(1, 1, 1, 8)
    out = ask(references, {"q": q, "k": k, "v": v}, q)["out"]
    assert (out.value == 0).all()
    assert_close(out.magnitude, torch.full_like(q, (1.5**2 + 1.5**2) ** 0.5))


def test_two_heads_whose_gradients_cancel_may_each_be_rounded():
    q, k = torch.zeros(1, 4, 2, 8), torch.zeros(1, 1, 1, 8)
    grad = torch.tensor([1.0, -1.0]).view(1, 1, 2, 1).repeat(1, 4, 1, 8)
    dv = ask(references, {"q": q, "k": k, "v": k}, grad)["dv"]
    assert (dv.value == 0).all()
    # Eight weights of 1, and two parts of 4.
    assert_close(dv.magnitude, torch.full_like(k, (8 + 2 * 4**2) ** 0.5))


def test_the_size_of_a_block_changes_no_value_or_magnitude(monkeypatch):
    tensors, grad = draw_problem(41, 29)
    whole = ask(references, tensors | {"causal": True}, grad)
    monkeypatch.setattr(attention_band, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(attention_band, "_BLOCK_SCORES", 500)
    for name, blocked in ask(references, tensors | {"causal": True}, grad).items():
        assert_close((blocked.value, blocked.magnitude), (whole[name].value, whole[name].magnitude))


def test_blocks_are_long_while_a_causal_mask_leaves_few_keys():
    q = torch.empty(1, 65_536, 8, device="meta")
    found = attention_band.blocks(
        q, q, torch.arange(65_536), attention_band.Band(-65_535, 0), attention_band.Scoring(1.0)
    )
    shapes = [block.p.shape[1:] for block in found]
    assert sum(rows for rows, _ in shapes) == 65_536
    assert all(2**23 < shape.numel() <= 2**24 for shape in shapes[:-1])


def test_a_large_case_is_sampled_in_every_tile_and_in_the_last_slice(monkeypatch):
    tensors, grad = draw_problem(300, 310)
    whole = ask(references, tensors | {"causal": True}, grad)
    monkeypatch.setattr(attention_expected, "_MOST_SCORES", 0)
    sampled = ask(references, tensors | {"causal": True}, grad)
    assert_is_a_sample(sampled, whole)
    rows = set(sampled["out"].sample.indices[1].tolist())
    assert rows >= {0, 1, 63, 64, 127, 128, 150, 298, 299}
    assert {row // 64 for row in rows} == set(range(5))
    assert [index[-1] for index in sampled["dq"].sample.indices.values()] == [1, 5]


def test_dq_keeps_the_float32_noise_of_two_keys_that_cancel_in_every_way():
    """With equal values ds is 0, and with opposite keys so is their mean. Only the noise of g·v is left."""
    q, v = torch.zeros(1, 1, 1, 16), torch.ones(1, 2, 1, 16)
    k = v * torch.tensor([1.0, -1.0])[:, None, None]
    dq = ask(references, {"q": q, "k": k, "v": v}, torch.ones_like(q))["dq"]
    one_ulp_in_one_dot = 16**-0.5 * 0.5 * 16 * 2**-23
    assert not dq.value.any()
    assert (2**-8 * dq.magnitude > one_ulp_in_one_dot).all()


def running_sum(terms):
    """One float32 addition after another, as a dot without tensor cores does."""
    return torch.from_numpy(terms.numpy().cumsum(0, dtype="float32")[-1])


def within_a_few_roundoffs(actual, name, tensors, grad, ordinary=False):
    expected = references.expected(Query(tensors, {"out": grad}, torch.float32, {}, 0))[name]
    limits = {"max": 3.0, "rms": 0.6, "bias": 0.1}
    return compare.strict(name, actual.view_as(expected.value), expected, limits, ordinary).passed


def test_a_running_float32_sum_may_drop_tiny_weights():
    q, k, v = torch.ones(1, 1, 1, 8), torch.zeros(1, 60_000, 1, 8), torch.rand(1, 60_000, 1, 8) / 8 + 2
    k[0, :, 0, 0] = -17 - torch.rand(60_000)
    k[0, 0] = 0
    p = k[0, :, 0, :1].exp()
    out, tensors = running_sum(p * v[0, :, 0]) / p.sum(), {"q": q, "k": k, "v": v, "scale": 1.0}
    assert within_a_few_roundoffs(out, "out", tensors, q)
    assert not within_a_few_roundoffs(out * 0.99, "out", tensors, q)


def test_a_running_float32_sum_of_one_gradient_may_drift():
    q, k = torch.zeros(1, 60_000, 1, 64), torch.zeros(1, 1, 1, 64)
    grad = torch.linspace(0.1, 3, 64).expand_as(q)
    dv, tensors = running_sum(grad[0, :, 0]), {"q": q, "k": k, "v": k}
    assert within_a_few_roundoffs(dv, "dv", tensors, grad)
    assert not within_a_few_roundoffs(dv * 0.99, "dv", tensors, grad)


def test_out_and_dk_inherit_what_a_sum_over_many_keys_loses():
    """Few queries read each key, but δ comes from an output that was summed over all keys."""
    draw = Draw(torch.float32, "cpu", 0)
    q, grad = draw.normal(64, 16), draw.normal(64, 16)
    k, v = draw.normal(2, 40_000, 16, mean=3)
    p = (q @ k.T).softmax(1)
    out = torch.stack([running_sum(row[:, None] * v) for row in p])
    dk = (p * (grad @ v.T - (grad * out).sum(1, keepdim=True))).T @ q
    tensors = {name: x[None, :, None] for name, x in {"q": q, "k": k, "v": v}.items()} | {"scale": 1.0}
    for name, actual in {"out": out, "dk": dk}.items():
        assert within_a_few_roundoffs(actual, name, tensors, grad[None, :, None], ordinary=True)
        assert not within_a_few_roundoffs(actual * 0.999, name, tensors, grad[None, :, None], ordinary=True)


def test_rounding_to_subnormals_measures_as_other_rounding_does():
    """With many keys and a small scale, all of ds is subnormal in float16."""
    draw, scale = Draw(torch.float16, "cpu", 0), 0.02
    q, k, v, grad = (draw.normal(length, 32).float() for length in (64, 40_000, 40_000, 64))
    p = (scale * q @ k.T).softmax(1)
    dq = (scale * p * (grad @ v.T - (grad * (p @ v)).sum(1, keepdim=True))).half().float() @ k
    tensors = {name: x[None, :, None] for name, x in {"q": q, "k": k, "v": v}.items()} | {"scale": scale}
    expected = references.expected(Query(tensors, {"out": grad[None, :, None]}, torch.float16, {}, 0))["dq"]
    found = compare.strict("dq", dq.half()[None, :, None], expected, {"max": 5, "rms": 1, "bias": 1}, ordinary=True)
    assert {measure.metric: measure.value for measure in found.measures}["rms"] == pytest.approx(0.41, abs=0.02)


def float16_gradients(q, k, v, grad):
    """Rounds what FlashAttention-2 does: out before δ, p and ds before their dots, and the parts of dk and dv."""

    def rounded(tensor):
        return tensor.half().float()

    q, k, v, grad = (tensor[0].transpose(0, 1) for tensor in (q, k, v, grad))
    scale = q.shape[2] ** -0.5
    p = (scale * q @ k.mT).softmax(2)
    ds = rounded(p * (grad @ v.mT - (grad * rounded(rounded(p) @ v)).sum(2, keepdim=True)))
    parts = {"dk": scale * ds.mT @ q, "dv": rounded(p).mT @ grad}
    found = {"dq": scale * ds @ k} | {name: rounded(part).sum(0, keepdim=True) for name, part in parts.items()}
    return {name: tensor.transpose(0, 1)[None] for name, tensor in found.items()}


@pytest.mark.parametrize(
    ("name", "heads", "stds"),
    [
        pytest.param("dk", 32, {"q": 1e-3}, id="parts-of-dk"),
        pytest.param("dv", 32, {"grad": 1e-4}, id="parts-of-dv"),
        pytest.param("dq", 8, {"v": 1e-5, "grad": 1e3}, id="out-behind-dq"),
        pytest.param("dk", 8, {"v": 1e-5, "grad": 1e3}, id="out-behind-dk"),
    ],
)
def test_whatever_is_rounded_on_the_way_to_a_gradient_may_be_subnormal(name, heads, stds):
    draw = Draw(torch.float16, "cpu", 0)
    shapes = {"q": (1, heads), "k": (500, 1), "v": (500, 1), "grad": (1, heads)}
    tensors = {key: draw.normal(1, *shape, 64, std=stds.get(key, 1)).float() for key, shape in shapes.items()}
    actual, grad = float16_gradients(**tensors)[name], tensors.pop("grad")
    expected = references.expected(Query(tensors, {"out": grad}, torch.float16, {}, 0))[name]
    limits = {"max": 3.0, "rms": 0.58, "bias": 0.1}
    assert compare.strict(name, actual.half(), expected, limits, ordinary=True).passed
    assert not compare.strict(name, (actual / 2).half(), expected, limits, ordinary=True).passed


def test_a_rounded_weight_errs_in_all_channels_at_once():
    """With an offset in the values, the gradient of `out.sum()` adds those errors up."""
    draw = Draw(torch.float16, "cpu", 0)
    q, (k, v) = draw.normal(1, 8, 1, 256).float(), draw.normal(2, 1, 8, 1, 256, mean=3).float()
    grad = torch.ones_like(q)
    dk = float16_gradients(q, k, v, grad)["dk"]
    expected = references.expected(Query({"q": q, "k": k, "v": v}, {"out": grad}, torch.float16, {}, 0))["dk"]
    assert compare.strict("dk", dk.half(), expected, {"max": 2.0}, ordinary=False).passed
    assert not compare.strict("dk", (dk * 0.8).half(), expected, {"max": 5.1}, ordinary=False).passed
