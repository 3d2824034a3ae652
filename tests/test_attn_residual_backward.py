"""`attn_residual_backward` on its own: fed the reference's lse, it returns float32 gradients as exact as they look."""

from unittest import mock

import pytest
import torch

from kernelgate.kernels.attn_residual import attn_residual_backward
from kernelgate.references import attn_residual as references
from kernelgate.spec import Query

from ._far_end import at_far_end
from .test_attn_residual import AWKWARD, RANGES, REQUIRED

pytestmark = pytest.mark.own_code


def arguments(trial, **params):
    args = trial.inputs(**params)
    out, lse = references.attn_residual(**args | {name: args[name].double() for name in ("values", "queries")})
    grads = trial.gradients({"out": out.to(trial.dtype), "lse": lse.float()})
    return args | {"lse": lse.float(), "grad_out": grads["out"], "grad_lse": grads["lse"]}


def verify(trial, args, ordinary=False):
    wide = {name: value.double() if torch.is_tensor(value) else value for name, value in args.items()}
    grads = {"out": wide["grad_out"], "lse": wide["grad_lse"]}
    expected = references.expected(Query(wide, grads, torch.float32, {}, trial.seed))
    dvalues, dqueries = attn_residual_backward(**args)
    trial.judge({"dvalues": dvalues, "dqueries": dqueries}, expected, ordinary, dtype=torch.float32)


def on_a_gpu_unless_small(case):
    small = case.params.get("B", 1) * case.params["T"] <= 8 and not case.gpu_only
    return pytest.param(case, id=case.id, marks=() if small else pytest.mark.gpu)


@pytest.mark.parametrize("case", [on_a_gpu_unless_small(case) for case in (*REQUIRED, AWKWARD[0], *RANGES)])
def test_the_references_lse_gives_the_references_gradients(trial, case):
    verify(trial, arguments(trial, **case.params), case.ordinary)


@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize("name", ["lse", "grad_out", "grad_lse"])
def test_the_further_tensors_may_have_any_strides(trial, name):
    args = arguments(trial, N=3, B=2, T=2, D=64, S=5)
    every_other = torch.stack([torch.full_like(args[name], torch.nan), args[name]], dim=-1)[..., 1]
    verify(trial, args | {name: every_other})


@pytest.mark.dtypes(torch.bfloat16)
@pytest.mark.parametrize("name", ["lse", "grad_out", "grad_lse"])
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x[1:], lambda x: x[0], lambda x: x.half(), lambda x: x.to("meta"), lambda x: None],
    ids=["shape", "rank", "dtype", "device", "none"],
)
def test_a_bad_argument_is_refused_by_name(trial, name, spoil):
    args = arguments(trial, N=3, T=2, D=64, S=2)
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        attn_residual_backward(**args | {name: spoil(args[name])})


@pytest.mark.dtypes(torch.bfloat16)
def test_a_second_derivative_raises(trial):
    args = arguments(trial, N=3, T=2, D=64, S=2)
    dvalues, _ = attn_residual_backward(**args | {"values": args["values"].requires_grad_()})
    with pytest.raises(RuntimeError, match="no backward pass"):
        dvalues.sum().backward()


@pytest.mark.dtypes(torch.bfloat16)
def test_statistics_beyond_int32_are_reached(trial):
    copies, args = 2**28, arguments(trial, N=3, T=1, D=8, S=10)
    # ∂queries would sum over all the copies.
    with at_far_end(trial), mock.patch("kernelgate.kernels._attn_residual_backward.attn_residual_bwd_dq_kernel"):
        many = {name: args[name].expand(-1, copies, -1, -1) for name in ("values", "grad_out")}
        for name in "lse", "grad_lse":
            many[name] = args[name].new_empty((10, copies, 1))
            many[name][:, -1:].copy_(args[name])
        found, expected = attn_residual_backward(**args | many)[0], attn_residual_backward(**args)[0]
    assert torch.equal(found[:, -1:], expected)
