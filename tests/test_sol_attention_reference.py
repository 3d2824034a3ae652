"""The references of `sol_attention`, in float64, against plain loops."""

import math

import pytest
import torch

from kernelgate import Draw, Query
from kernelgate.references import sol_attention as references
from kernelgate.references import sol_prepare

OPTIONS = {"tau": 0.3, "scale": 0.6, "sink_tokens": 3, "sink_start": 62}


def by_loops(q, k, v):
    """Of one head."""
    kc, vc, threshold = (
        x[0, :, 0] for x in sol_prepare.reference(*(x[None, :, None] for x in (q, k, v)), tau=0.3, scale=0.6)
    )
    outs, routes = [], []
    for i, queries in enumerate(q.split(64)):
        above, below = 0, 0
        for j, (keys, values) in enumerate(zip(k.split(64), v.split(64), strict=True)):
            a = 0.6 * math.log2(math.e) * queries @ kc[j]
            routes.append(bool(a.mean() > threshold[i]) or abs(i - j) <= 1 or j in (0, 1))
            e = (0.6 * queries @ keys.T).exp()
            above += e @ values if routes[-1] else a.exp2()[:, None] * vc[j]
            below += e.sum(1) if routes[-1] else len(keys) * a.exp2()
        outs.append(above / below[:, None])
    return torch.cat(outs), torch.tensor(routes).view(len(kc), -1)


def drawn(tokens):
    draw = Draw(torch.float64, "cpu", seed=0)
    return {name: draw.normal(2, tokens, 3, 8, mean=0.2) for name in "qkv"}


@pytest.mark.parametrize(("formula", "within"), [(references.reference, 1e-12), (references.low_precision, 1e-5)])
@pytest.mark.parametrize("tokens", [128, 459])
def test_the_formula_equals_plain_loops(formula, within, tokens, monkeypatch):
    monkeypatch.setattr(references, "_CHUNK_SCORES", 100 * 459)
    args = drawn(tokens)
    out, routes = formula(**args, **OPTIONS, return_routes=True)
    true_out, true_routes = by_loops(*(args[name][1, :, 2] for name in "qkv"))
    assert torch.equal(routes[1, 2], true_routes)
    torch.testing.assert_close(out[1, :, 2], true_out, rtol=0, atol=within)


def test_a_sample_is_a_part_of_the_whole(monkeypatch):
    query = Query(drawn(459) | OPTIONS, {}, torch.bfloat16, {}, 0)
    whole = references.expected(query)["out"]
    monkeypatch.setattr(references, "_MOST_SCORES", 0)
    part = references.expected(query)["out"]
    torch.testing.assert_close(
        (part.value, part.magnitude), tuple(map(part.sample.take, (whole.value, whole.magnitude)))
    )
