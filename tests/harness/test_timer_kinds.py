"""Kernels of every kind as timed calls. On a GPU these run under the real stopwatch."""

import dataclasses
import itertools

import pytest
import torch

from kernelgate import Case, Expected, Input, Output, Record, Spec, Trial
from kernelgate.bench import InvalidTiming, plausibility, runner
from kernelgate.bench.checked import CheckedCall
from kernelgate.bench.workload import Workload
from kernelgate.numerics import calling
from kernelgate.suite import implementations

N, AXES, FP8 = 300, ("i",), torch.float8_e4m3fn


def double_in_place(x):
    return x.mul_(2)


def write_cache(cache, slots, new):
    cache[slots] = new


def double_into(x, out):
    out.copy_(2 * x)


def double_each(xs):
    return [2 * x for x in xs]


def halve(x):
    return (x.double() / 2).to(x.dtype)


def count_up(counts, x):
    counts += x > 0
    return x > 0, 2 * counts


def double(x):
    return 2 * x


class UsesUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach()
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return ctx.x.data.copy_(grad.data.mul_(2))


def spec_of(kernel, inputs, outputs, make_inputs, reference=None):
    return Spec(
        kernel=kernel, inputs=inputs, outputs=outputs, make_inputs=make_inputs, cases=[], reference=reference or kernel
    )


SPECS = {
    "in-place": spec_of(
        double_in_place,
        [Input("x", AXES, "dx", in_place=True)],
        [Output("x", AXES, differentiable=True)],
        lambda draw: {"x": draw.normal(N)},
    ),
    "cache": spec_of(
        write_cache,
        [Input("cache", AXES, in_place=True), Input("slots", AXES, dtype=torch.int64), Input("new", AXES)],
        [],
        lambda draw: {"cache": draw.normal(N), "slots": draw.permutation(N)[:20], "new": draw.normal(20)},
    ),
    "out": spec_of(
        double_into,
        [Input("x", AXES), Input("out", AXES, write_only=True)],
        [],
        lambda draw: {"x": draw.normal(N), "out": draw.full(N, value=0)},
    ),
    "lists": spec_of(
        double_each,
        [Input("xs", AXES, "dxs")],
        [Output("ys", AXES, differentiable=True, is_list=True)],
        lambda draw: {"xs": [draw.normal(N), draw.normal(0), draw.normal(7)]},
    ),
    "fp8": spec_of(
        halve, [Input("x", AXES, dtype=FP8)], [Output("y", AXES, FP8)], lambda draw: {"x": draw.normal(N, dtype=FP8)}
    ),
    "integers": spec_of(
        count_up,
        [Input("counts", AXES, dtype=torch.int64, in_place=True), Input("x", AXES)],
        [Output("positive", AXES, torch.bool), Output("twice", AXES, torch.int64)],
        lambda draw: {"counts": draw.integers(N, high=1000), "x": draw.normal(N)},
    ),
    "used-up": spec_of(
        lambda x: UsesUp.apply(x),
        [Input("x", AXES, "dx", used_up_by="backward")],
        [Output("y", AXES, differentiable=True, grad_used_up=True)],
        lambda draw: {"x": draw.normal(N)},
        double,
    ),
}
PASSES = [(kind, backward) for kind, spec in SPECS.items() for backward in {False, spec.differentiable}]


def checked_call(context, spec, function, backward=False):
    impl = dataclasses.replace(implementations.public(spec), function=function)
    row = context.suite.rows("attention")["bfloat16"]
    trial = Trial(spec, impl, torch.bfloat16, context.device, row, 0, Record("", spec.name, ""))
    return CheckedCall(Workload(trial, Case("case", ordinary=False)), trial, backward)


def repeat(call, count):
    for _ in range(count):
        call()
        call.snapshot()
        call.judge()


@pytest.mark.parametrize(("kind", "backward"), PASSES)
def test_every_call_gets_fresh_values_wherever_they_lie(context, kind, backward):
    seen = []

    def watched(*args):
        seen.append([tensor.tolist() for tensor in calling.tensors({"args": args}).values()])
        return SPECS[kind].kernel(*args)

    call = checked_call(context, SPECS[kind], watched, backward)
    repeat(call, 2)
    call.workload.move()
    repeat(call, 2)
    assert seen[0] != seen[1]
    assert seen == [seen[number % 2] for number in range(7)]
    call.prepare(call.workload.unseen(backward))
    repeat(call, 1)
    assert seen[-1] not in seen[:2]
    assert plausibility.work_of(call).bytes > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "backward"), PASSES)
def test_every_kind_is_timed(context, kind, backward):
    entry = runner.Entry(checked_call(context, SPECS[kind], SPECS[kind].kernel, backward), "")
    entry.check_reachable()
    assert 0 < entry.sample() < 0.01
    assert min(entry.host_samples(3)) > 0


@pytest.mark.parametrize("kind", SPECS)
def test_a_later_call_on_kept_arguments_fails(context, kind):
    spec, calls, kept = SPECS[kind], itertools.count(), []

    def tiring(*args):
        if not (number := next(calls)):
            kept.extend([x.clone() for x in arg] if isinstance(arg, list) else arg.clone() for arg in args)
        return spec.kernel(*(args if number < 3 else kept))

    call = checked_call(context, spec, tiring)
    with pytest.raises(InvalidTiming, match="cached or skipped"):
        repeat(call, 2)


def test_rewinding_brings_the_first_draw_back(context):
    call = checked_call(context, SPECS["in-place"], double_in_place)
    results = []
    for _ in range(2):
        call.rewind()
        results.append(call()["x"].tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("waives", "later_factor", "passes"),
    [({"first_call": "a random mask"}, 2, True), ({"first_call": "a random mask"}, 3, False), ({}, 2, False)],
)
def test_results_may_change_if_that_is_waived_and_the_reference_agrees(context, waives, later_factor, passes):
    calls = itertools.count()

    def drop(x):
        number = next(calls)
        mask = torch.rand(N, generator=torch.Generator().manual_seed(number if number > 2 else 0)).to(x.device) < 0.5
        return x * mask * (2 if number < 3 else later_factor)

    def expected(query):
        value = 2 * query.args["x"] * (query.actual["y"] != 0)
        return {"y": Expected(value, value.abs())}

    spec = spec_of(drop, [Input("x", AXES)], [Output("y", AXES)], lambda draw: {"x": draw.normal(N)})
    call = checked_call(context, dataclasses.replace(spec, expected=expected, waives=waives), drop)
    if passes:
        repeat(call, 4)
        assert next(calls) == 7
    else:
        with pytest.raises(InvalidTiming, match="wrong in a later call"):
            repeat(call, 1)
