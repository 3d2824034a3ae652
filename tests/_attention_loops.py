"""Attention one query and one head at a time, as its contract spells it, for testing the references in float64."""

import math

import torch
from torch.testing import assert_close

from kernelgate import Query

# The usual tolerances for float64 would pass a float32 intermediate.
EXACTLY = {"rtol": 1e-10, "atol": 1e-10}


def one_sequence(q, k, v, causal=False, window=(None, None), scale=None, softcap=None, sinks=None, bias=None):
    """out [Sq,H,Dv] and lse [H,Sq] of [S,H,D] tensors. A bias is [H,Sq,Sk]."""
    (queries, heads, dim), keys = q.shape, len(k)
    left, right = (math.inf if side is None else side for side in (window[0], 0 if causal else window[1]))
    out, lse = q.new_zeros(queries, heads, v.shape[2]), q.new_full((heads, queries), -math.inf)
    for i in range(queries):
        seen = [j for j in range(keys) if -left <= j - (i + keys - queries) <= right]
        for head in range(heads):
            key_head = head // (heads // k.shape[1])
            x = k[seen, key_head] @ q[i, head] * (dim**-0.5 if scale is None else scale)
            weights = (x if softcap is None else softcap * (x / softcap).tanh()).exp()
            if bias is not None:
                weights = weights * (bias[head, i, seen].exp() if bias.is_floating_point() else bias[head, i, seen])
            total = weights.sum() + (0 if sinks is None else sinks[head].exp())
            if total:
                out[i, head], lse[head, i] = weights @ v[seen, key_head] / total, total.detach().log()
    return out, lse


def with_gradients(function, args, grads):
    """What `function(**args)` returns as out and lse, and autograd's gradient dx for each floating-point tensor x."""
    floats = {name: x for name, x in args.items() if torch.is_tensor(x) and x.is_floating_point()}
    leaves = {name: x.clone().requires_grad_() for name, x in floats.items() if grads}
    results = dict(zip(("out", "lse"), function(**args | leaves), strict=True))
    if grads:
        loss = sum((results[name].nan_to_num(neginf=0) * grad).sum() for name, grad in grads.items())
        found = torch.autograd.grad(loss + sum(x.flatten()[:0].sum() for x in leaves.values()), list(leaves.values()))
        results |= {f"d{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}


def ask(references, args, grads):
    return references.expected(Query(args, grads, torch.bfloat16, actual={}, seed=0))


def assert_matches_loops(references, formula, loops, args, grads):
    """The formula under autograd, the expected values and the low-precision version all give what the loops do."""
    want, expected = with_gradients(loops, args, grads), ask(references, args, grads)
    assert_close({name: result.value for name, result in expected.items()}, want, **EXACTLY)
    assert all((result.magnitude >= result.value.nan_to_num(neginf=0).abs()).all() for result in expected.values())
    assert_close(with_gradients(formula, args, grads), want, **EXACTLY)
    low = [tensor.float() for tensor in references.low_precision(**args)]
    assert_close(low, [want["out"].float(), want["lse"].float()])


def assert_is_a_sample(sampled, whole):
    assert sampled.keys() == whole.keys()
    for name, part in sampled.items():
        assert part.sample.shape == whole[name].value.shape
        assert_close(part.value, part.sample.take(whole[name].value))
        assert_close(part.magnitude, part.sample.take(whole[name].magnitude))
