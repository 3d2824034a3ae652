"""Correct kernels that work in place, choose, or take FP8 or lists, each with a spec of declarations alone."""

import torch
import triton
import triton.language as tl

from kernelgate import Case, Input, Nearest, Output, Spec, Threshold, TopK

E4M3, E5M2, MATRIX = torch.float8_e4m3fn, torch.float8_e5m2, ("row", "column")


@triton.jit
def _append_kernel(new_ptr, cache_ptr, slots_ptr, new_strides, cache_strides, slot_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    slot = tl.load(slots_ptr + row * slot_stride)
    values = tl.load(new_ptr + row * new_strides[0] + columns * new_strides[1], columns < width)
    tl.store(cache_ptr + slot * cache_strides[0] + columns * cache_strides[1], values, columns < width)


def append(new, cache, slots):
    rows, width = new.shape
    strides = new.stride(), cache.stride(), slots.stride(0)
    _append_kernel[(rows,)](new, cache, slots, *strides, width, triton.next_power_of_2(width))


def _appended(new, cache, slots):
    cache[slots] = new


def product_into(a, b, out):
    return out.copy_(a.float() * b.float())


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return x.data.copy_(2 * x.float() * grad.float())


def square(x):
    """Its backward pass leaves the gradient in x."""
    return _Square.apply(x)


def flat_index(positions):
    return positions * 1000 + 1_000_000


def _scores(x, weights):
    with torch.autocast(x.device.type, enabled=False):
        return (x.float() if x.itemsize < 4 else x) * weights


def best_three(x, weights):
    """Ties go to the last, where the reference's go to the first."""
    return x.shape[1] - 1 - _scores(x, weights).flip(1).argsort(dim=1, descending=True, stable=True)[:, :3]


def quantize(x):
    return (x.float() * 10).clamp(-127, 127).round().to(torch.int8), x > 0.5


def rescale(x, scale):
    return (x.float() * scale.float()).clamp(-57_344, 57_344).to(E5M2)


def running_sums(xs):
    return [sum(x.float() for x in xs[: count + 1]).to(xs[0].dtype) for count in range(len(xs))]


def decayed_state(x, decay):
    """The state is stored in float32, but each step rounds to the inputs' dtype."""
    return (x * decay.sqrt()).float().sum(0)


def _spec(kernel, inputs, outputs, make_inputs, reference, **more):
    cases = [Case("R5-C67", {"R": 5, "C": 67}, probe=True), Case("R64-C130", {"R": 64, "C": 130})]
    return Spec(
        kernel=kernel, inputs=inputs, outputs=outputs, make_inputs=make_inputs, cases=cases, reference=reference, **more
    )


_ALL = [
    _spec(
        append,
        [Input("new", MATRIX), Input("cache", MATRIX, in_place=True), Input("slots", ("row",), dtype=torch.int64)],
        [],
        lambda draw, R, C: {"new": draw.normal(R, C), "cache": draw.normal(99, C), "slots": draw.permutation(99)[:R]},
        _appended,
        compile_for=(89,),
    ),
    _spec(
        product_into,
        [Input("a", MATRIX), Input("b", MATRIX), Input("out", MATRIX, write_only=True)],
        [Output("out", MATRIX)],
        lambda draw, R, C: {name: draw.normal(R, C) for name in ("a", "b", "out")},
        lambda a, b, out: a * b,
    ),
    _spec(
        square,
        [Input("x", MATRIX, "dx", used_up_by="backward")],
        [Output("y", MATRIX, differentiable=True)],
        lambda draw, R, C: {"x": draw.normal(R, C)},
        lambda x: x * x,
    ),
    _spec(
        flat_index,
        [Input("positions", MATRIX, dtype=torch.int64)],
        [Output("index", MATRIX, torch.int64)],
        lambda draw, R, C: {"positions": draw.integers(R, C, high=500)},
        lambda positions: (positions + 1000) * 1000,
    ),
    _spec(
        best_three,
        [Input("x", MATRIX), Input("weights", ("column",))],
        [Output("best", ("row", "rank"), torch.int64, choice=TopK(_scores))],
        lambda draw, R, C: {"x": draw.normal(R, C).round(), "weights": draw.full(C, value=0.75)},
        lambda x, weights: (x * weights).argsort(dim=1, descending=True, stable=True)[:, :3],
    ),
    _spec(
        quantize,
        [Input("x", MATRIX)],
        [
            Output("codes", MATRIX, torch.int8, choice=Nearest(lambda x: (x * 10).clamp(-127, 127))),
            Output("large", MATRIX, torch.bool, choice=Threshold(lambda x: x - 0.5)),
        ],
        lambda draw, R, C: {"x": draw.normal(R, C)},
        lambda x: ((x * 10 + 0.5).floor().clamp(-127, 127).to(torch.int8), x >= 0.5),
    ),
    _spec(
        rescale,
        [Input("x", MATRIX, dtype=E4M3), Input("scale", ("column",))],
        [Output("y", MATRIX, E5M2)],
        lambda draw, R, C: {"x": draw.normal(R, C, dtype=E4M3), "scale": draw.normal(C)},
        lambda x, scale: x.to(scale.dtype) * scale,
    ),
    _spec(
        running_sums,
        [Input("xs", MATRIX, "dxs")],
        [Output("sums", MATRIX, differentiable=True, is_list=True)],
        lambda draw, R, C: {"xs": [draw.normal(R, C) for _ in range(3)]},
        lambda xs: list(torch.stack(xs).cumsum(0)),
    ),
    _spec(
        decayed_state,
        [Input("x", MATRIX), Input("decay", MATRIX, range=(0, 1))],
        [Output("state", ("column",), torch.float32, precision="inputs")],
        lambda draw, R, C: {"x": draw.normal(R, C), "decay": draw.normal(R, C).sigmoid()},
        lambda x, decay: (x * decay.sqrt()).sum(0),
    ),
]
SPECS = {spec.name: spec for spec in _ALL}
