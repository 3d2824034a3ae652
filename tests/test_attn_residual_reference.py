"""The reference of `attn_residual`, in float64, against PyTorch's attention and autograd."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate.draw import Draw
from kernelgate.references import attn_residual as references
from kernelgate.references import attn_residual_chunks
from kernelgate.spec import Query


def through_pytorch(values, queries, eps):
    """Attention with a head for each token, whose keys are its normalised values."""
    v = values.permute(1, 2, 0, 3)
    k, q = F.rms_norm(v, v.shape[-1:], eps=eps), queries.expand(*v.shape[:2], -1, -1)
    out = F.scaled_dot_product_attention(q, k, v, scale=1.0)
    return out.permute(2, 0, 1, 3), (q @ k.mT).logsumexp(dim=-1).permute(2, 0, 1)


def problem(eps=2**-7):
    """A query to the reference, and PyTorch's answer."""
    draw = Draw(torch.float64, "cpu", seed=0)
    values, queries = draw.normal(5, 2, 11, 24, std=0.2), draw.normal(3, 24, std=0.4)
    grads = {"out": draw.normal(3, 2, 11, 24), "lse": draw.normal(3, 2, 11)}
    outputs, pull_back = torch.func.vjp(lambda v, w: through_pytorch(v, w, eps), values, queries)
    truth = dict(zip(("out", "lse", "dvalues", "dqueries"), (*outputs, *pull_back(tuple(grads.values()))), strict=True))
    return Query({"values": values, "queries": queries, "eps": eps}, grads, torch.float32, {}, seed=0), truth


@pytest.mark.parametrize("chunk", [2**24, 1000], ids=["whole", "chunked"])
@pytest.mark.parametrize("eps", [2**-23, 2**-7])
def test_values_and_gradients_match_pytorch(monkeypatch, eps, chunk):
    monkeypatch.setattr(attn_residual_chunks, "CHUNK_ELEMENTS", chunk)
    query, truth = problem(eps)
    torch.testing.assert_close({name: result.value for name, result in references.expected(query).items()}, truth)
    torch.testing.assert_close(references.attn_residual(**query.args), (truth["out"], truth["lse"]))


def test_a_large_case_samples_tokens_but_sums_them_all(monkeypatch):
    query, truth = problem()
    whole = references.expected(query)
    monkeypatch.setattr(attn_residual_chunks, "CHUNK_ELEMENTS", 1000)
    monkeypatch.setattr(attn_residual_chunks, "COMPARED_ELEMENTS", 1000)
    sampled = references.expected(query)
    for name in ("out", "lse", "dvalues"):
        sample = sampled[name].sample
        assert sample.shape == truth[name].shape
        assert {0, 10} < set(sample.indices[2].tolist()) < set(range(11))
        torch.testing.assert_close(sampled[name].value, sample.take(truth[name]))
        torch.testing.assert_close(sampled[name].magnitude, sample.take(whole[name].magnitude))
    torch.testing.assert_close(sampled["dqueries"].value, truth["dqueries"])
    torch.testing.assert_close(sampled["dqueries"].magnitude, whole["dqueries"].magnitude)


def test_the_low_precision_version_is_the_same_formula():
    query, truth = problem()
    narrow = query.args | {name: query.args[name].float() for name in ("values", "queries")}
    torch.testing.assert_close(references.low_precision(**narrow), (truth["out"].float(), truth["lse"].float()))


def test_a_logit_that_cancels_passes_its_rounding_on_to_dvalues():
    # z is 0, and in the last channel so is w. All that is left of ∂v there is the error of z, times δ r² v / D.
    args = {"values": torch.ones(1, 1, 1, 3), "queries": torch.tensor([[8.0, -8.0, 0.0]]), "eps": 0.0}
    dvalues = references.expected(Query(args, {"lse": torch.ones(1, 1, 1)}, torch.float32, {}, seed=0))["dvalues"]
    assert dvalues.value[0, 0, 0, 2] == 0
    assert dvalues.magnitude[0, 0, 0, 2] >= args["queries"].norm() / 3


def test_the_probabilities_pass_their_rounding_on_where_the_gradient_of_lse_cancels():
    # p = ½ and a = ±2, so γ = −2 makes the first δ zero. Each z sums ±8, and its error moves that δ by p·p·a.
    args = {"values": torch.tensor([1.0, -1.0]).view(2, 1, 1, 1).expand(2, 1, 1, 2), "eps": 0.0}
    args["queries"] = torch.tensor([[8.0, -8.0]])
    grads = {"out": torch.ones(1, 1, 1, 2), "lse": torch.full((1, 1, 1), -2.0)}
    dvalues = references.expected(Query(args, grads, torch.float32, {}, seed=0))["dvalues"]
    assert dvalues.value[0].unique().tolist() == [0.5]
    assert dvalues.magnitude[0].min() >= 8 * 0.5 * 2**0.5 * args["queries"].norm()


def test_the_roundings_of_equal_blocks_add_up_in_dqueries():
    # Each of 16 blocks has p = 1/16, r = 1 and so e = γ/16. A token's 16 equal terms are rounded alike.
    args = {"values": torch.ones(16, 1, 2, 4), "queries": torch.zeros(1, 4), "eps": 0.0}
    grads = {"lse": torch.tensor([[[1.0, -1.0]]])}
    dqueries = references.expected(Query(args, grads, torch.bfloat16, {}, seed=0))["dqueries"]
    assert not dqueries.value.any()
    torch.testing.assert_close(dqueries.magnitude.float(), torch.full((1, 4), 2**0.5), rtol=1e-3, atol=0)
