"""Triton kernels in the style of the tutorials. A `FAULT` plants a mistake that authors make."""

import torch
import triton
import triton.language as tl


@triton.jit
def _matmul(a, b, bias, c, M, N, K, PRECISION: tl.constexpr, RELU: tl.constexpr, FAULT: tl.constexpr):
    rows, columns = tl.program_id(0) * 64 + tl.arange(0, 64), tl.program_id(1) * 64 + tl.arange(0, 64)
    total = tl.zeros((64, 64), tl.float32)
    for start in range(0, K // 32 * 32 if FAULT == "dropped tail" else K, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows[:, None] * K + inner[None, :], (rows[:, None] < M) & (inner[None, :] < K), 0.0)
        right = tl.load(b + columns[None, :] * K + inner[:, None], (columns[None, :] < N) & (inner[:, None] < K), 0.0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        if FAULT == "16-bit accumulator":
            total = total.to(tl.float16 if c.dtype.element_ty == tl.float32 else c.dtype.element_ty).to(tl.float32)
    if RELU:
        total = tl.maximum(total + tl.load(bias + columns, columns < N)[None, :], 0.0)
    tl.store(c + rows[:, None] * N + columns[None, :], total, (rows[:, None] < M) & (columns[None, :] < N))


def matmul(a, b, bias=None, precision="ieee", dtype=None, fault=""):
    """a·bᵀ, and with a bias, ReLU."""
    c = a.new_empty(len(a), len(b), dtype=dtype or a.dtype)
    _matmul[triton.cdiv(len(a), 64), triton.cdiv(len(b), 64)](
        a, b, bias, c, *c.shape, a.shape[1], precision, bias is not None, fault
    )
    return c


@triton.jit
def _layer_norm(x, w, b, y, statistics, N, eps, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * N + columns, columns < N, 0.0).to(tl.float32)
    mean = tl.sum(values) / N
    centred = tl.where((columns < N) | (FAULT == "padding in the variance"), values - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred) / (N - 1 if FAULT == "unbiased variance" else N) + eps)
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, rstd)
    tl.store(
        y + row * N + columns,
        centred * rstd * tl.load(w + columns, columns < N) + tl.load(b + columns, columns < N),
        columns < N,
    )


@triton.jit
def _layer_norm_backward(x, w, dy, statistics, dx, dw, db, N, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, rstd = columns < N, tl.load(statistics + 2 * row + 1)
    unit = tl.where(inside, (tl.load(x + row * N + columns, inside) - tl.load(statistics + 2 * row)) * rstd, 0.0)
    grad = tl.load(dy + row * N + columns, inside, 0.0).to(tl.float32)
    weighted = grad * tl.load(w + columns, inside, 0.0)
    shift = 0.0 if FAULT == "no gradient of the mean" else tl.sum(weighted) / N
    tl.store(dx + row * N + columns, (weighted - unit * tl.sum(unit * weighted) / N - shift) * rstd, inside)
    tl.atomic_add(dw + columns, grad * unit, inside)
    tl.atomic_add(db + columns, grad, inside)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, b, eps, fault=""):
        y, statistics = torch.empty_like(x), x.new_empty(len(x), 2, dtype=torch.float32)
        _layer_norm[len(x),](x, w, b, y, statistics, len(w), eps, triton.next_power_of_2(len(w)), fault)
        ctx.save_for_backward(x, w, statistics)
        ctx.fault = fault
        return y

    @staticmethod
    def backward(ctx, dy):
        x, w, statistics = ctx.saved_tensors
        dx, dw, db = torch.empty_like(x), *(torch.zeros_like(w, dtype=torch.float32) for _ in range(2))
        _layer_norm_backward[len(x),](
            x, w, dy, statistics, dx, dw, db, len(w), triton.next_power_of_2(len(w)), ctx.fault
        )
        return dx, dw.to(w.dtype), db.to(w.dtype), None, None


@triton.jit
def _rowwise(x, y, N, BLOCK: tl.constexpr, FORMULA: tl.constexpr):
    at, inside = tl.program_id(0) * N + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < N
    values = tl.load(x + at, inside, 0.0).to(tl.float32)
    if FORMULA == "softmax":
        values = tl.where(inside, tl.exp2(1.4426950408889634 * (values - tl.max(values))), 0.0)
        values = values / tl.sum(values)
    elif FORMULA == "gelu":
        values = 0.5 * values * (1 + tl.erf(0.7071067811865476 * values))
    elif FORMULA == "tanh":
        values = 2 * tl.sigmoid(2 * values) - 1
    elif FORMULA == "softplus":
        values = tl.log(1 + tl.exp(values))
    elif FORMULA == "silu":
        values = values * tl.sigmoid(values)
    elif FORMULA == "sin":
        values = tl.sin(values)
    else:
        values = tl.cumsum(values)
    tl.store(y + at, values, inside)


def rowwise(x, formula):
    y = torch.empty_like(x)
    _rowwise[len(x),](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]), formula)
    return y
