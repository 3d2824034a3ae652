"""`check_kernel` passes correct kernels that rely on structure in their inputs, of which the example says nothing."""

import pytest
import torch
import torch.nn.functional as F

from kernelgate import Draw, check_kernel
from kernelgate.checks import repeated

from . import serving


def probabilities(draw):
    """The kernel takes each row of p to add up to 1."""
    args = draw.normal(9, 40), draw.normal(9, 40).softmax(1)
    return lambda x, p: x.logsumexp(1) - (x * p).sum(1), lambda x, p: -(x.log_softmax(1) * p).sum(1), args


def positive_values(draw):
    return lambda x: x.clamp(min=1e-3).log(), torch.log, [draw.normal(9, 40).exp()]


def a_mask_of_floats(draw):
    return lambda x, keep: x.where(keep == 1, 0), torch.mul, (draw.normal(9, 40), (draw.normal(9, 40) > 0).float())


def unit_rows(draw):
    args = [F.normalize(draw.normal(9, 40), dim=1) for _ in "xy"]
    return lambda x, y: (x * y).sum(1), lambda x, y: (x * y).sum(1) / x.norm(dim=1) / y.norm(dim=1), args


def a_triangle(draw):
    return lambda a, x: a.tril() @ x, torch.matmul, (draw.normal(20, 20).tril(), draw.normal(20, 9))


def a_saved_mean(draw):
    x = draw.normal(9, 40)
    return lambda x, mean: x - mean, lambda x, mean: x - x.mean(0), (x, x.mean(0))


def sorted_indices(draw):
    def kernel(x, group):
        return torch.stack([rows.sum(0) for rows in x.split(group.bincount().tolist())])

    def reference(x, group):
        return x.new_zeros(3, 40).index_add(0, group, x)

    return kernel, reference, (draw.normal(9, 40), draw.int32([0, 0, 0, 1, 1, 2, 2, 2, 2]).long())


def derived_indices(draw):
    slots = draw.permutation(20)[:12].view(4, 3)
    return (
        lambda x, slots, flat: x[flat].view(4, 3, 40),
        lambda x, slots, flat: x[slots],
        (draw.normal(20, 40), slots, slots.flatten().clone()),
    )


def lengths_on_the_host(draw):
    def kernel(x, lens, lengths):
        return torch.stack([row[:length].sum(0) for row, length in zip(x, lengths, strict=True)])

    return (
        kernel,
        lambda x, lens, _: kernel(x, lens, lens.tolist()),
        (draw.normal(3, 9, 40), draw.int32([5, 9, 2]), [5, 9, 2]),
    )


def padding_times_zero(draw):
    def kernel(x, lens):
        return (x * (torch.arange(9, device=x.device) < lens[:, None])[..., None]).sum(1)

    def reference(x, lens):
        return torch.stack([row[:length].sum(0) for row, length in zip(x, lens.tolist(), strict=True)])

    return kernel, reference, (draw.normal(3, 9, 40), draw.int32([5, 9, 2]))


def a_paged_cache(draw):
    return serving.decoder(), serving.gathering, [*serving.paged_inputs(draw).values()]


def ties_broken_otherwise(draw):
    return lambda x: x.max(1).values, lambda x: x.amax(1), [draw.normal(40, 9).requires_grad_()]


def a_bounded_domain(draw):
    return lambda x: x.clamp(-1, 1).acos(), torch.acos, [draw.uniform(9, 40, bound=0.9)]


def a_reference_that_views(draw):
    return lambda x: x.reshape(-1, 4).sum(1), lambda x: x.view(-1, 4).sum(1), [draw.normal(9, 40)]


def a_result_that_is_a_view(draw):
    return torch.t, torch.t, [draw.normal(9, 40)]


def a_list_of_inputs(draw):
    return sum, lambda xs: xs[0] + xs[1], [[draw.normal(9, 40).requires_grad_(), draw.normal(9, 40)]]


def views_of_one_tensor(draw):
    k = draw.normal(9, 40)
    return lambda k, v: k[:, :8] * k[:, -8:], lambda k, v: v * k[:, -8:], (k, k[:, :8])


def a_module_that_takes_indices(draw):
    module = torch.nn.Sequential(torch.nn.Embedding(20, 40), torch.nn.Linear(40, 24)).to(draw.device)
    return module, module, [draw.integers(3, 9, high=20)]


@pytest.mark.parametrize(
    "example",
    [
        *(probabilities, positive_values, a_mask_of_floats, unit_rows, a_triangle, a_saved_mean, sorted_indices),
        *(derived_indices, lengths_on_the_host, padding_times_zero, a_paged_cache, ties_broken_otherwise),
        *(a_bounded_domain, a_reference_that_views, a_result_that_is_a_view, a_list_of_inputs, views_of_one_tensor),
        a_module_that_takes_indices,
    ],
)
def test_a_correct_kernel_passes(context, monkeypatch, example):
    # Compiling takes most of the time, and gives the kernel no other values.
    monkeypatch.setattr(repeated, "_MODES", repeated._MODES[:2])
    report = check_kernel(*example(Draw(torch.float32, context.device, 0)))
    assert {"layout", "new_values", "repeated_calls"} <= {record.check for record in report.with_outcome("passed")}


def test_a_kernel_that_draws_random_numbers_gets_one_call():
    report = check_kernel(lambda x: x * torch.rand_like(x), lambda x: x * torch.rand_like(x), [torch.randn(9, 40)])
    assert "all other checks: it draws random numbers" in str(report)
