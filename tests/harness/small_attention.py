"""A small, correct attention kernel as a user might write it, in copies of which the tests plant faults.

The forward pass is Triton's, and the backward pass PyTorch's.
"""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 32})], key=["dim"])
@triton.jit
def _forward(
    q_ptr, k_ptr, v_ptr, out_ptr, lse_ptr, q_strides, k_strides, v_strides,
    queries, keys, heads, key_heads, dim, reach, scale, DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0).to(tl.int64)
    batch, head = pair // heads, pair % heads
    key_head = head // (heads // key_heads)
    rows = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    dims = tl.arange(0, DIM)[None, :]
    q_ptr += batch * q_strides[0] + head * q_strides[2] + dims * q_strides[3]
    k_ptr += batch * k_strides[0] + key_head * k_strides[2] + dims * k_strides[3]
    v_ptr += batch * v_strides[0] + key_head * v_strides[2] + dims * v_strides[3]
    rows_inside = (rows[:, None] < queries) & (dims < dim)
    q = tl.load(q_ptr + rows[:, None] * q_strides[1], rows_inside, 0.0)

    peak = tl.full([BLOCK], -1e30, tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, DIM], tl.float32)
    for start in range(0, keys, BLOCK):
        columns = (start + tl.arange(0, BLOCK)).to(tl.int64)
        inside = (columns[:, None] < keys) & (dims < dim)
        k = tl.load(k_ptr + columns[:, None] * k_strides[1], inside, 0.0)
        v = tl.load(v_ptr + columns[:, None] * v_strides[1], inside, 0.0)
        visible = (columns[None, :] < keys) & (columns[None, :] <= rows[:, None] + reach)
        logits = tl.where(visible, tl.dot(q, k.T, input_precision="ieee") * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        p = tl.exp(logits - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(p, 1)
        acc = acc * shrink[:, None] + tl.dot(p.to(v.dtype), v, input_precision="ieee")
        peak = new_peak

    result = acc / tl.where(total == 0, 1.0, total)[:, None]
    out_ptr += ((batch * queries + rows[:, None]) * heads + head) * dim + dims
    tl.store(out_ptr, result, rows_inside)
    tl.store(lse_ptr + pair * queries + rows, peak + tl.log(total), rows < queries)


def _launch(q, k, v, reach, scale):
    batch, queries, heads, dim = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    if out.numel():
        _forward[lambda meta: (batch * heads, triton.cdiv(queries, meta["BLOCK"]))](
            *(q, k, v, out, lse, q.stride(), k.stride(), v.stride()),
            *(queries, k.shape[1], heads, k.shape[2], dim, reach, scale),
            DIM=max(16, triton.next_power_of_2(dim)),
        )
    return out, lse


def _formula(q, k, v, reach, scale):
    k, v = (tensor.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for tensor in (k, v))
    hidden = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).triu(reach + 1)
    weights = (torch.einsum("bihd,bjhd->bhij", q, k) * scale).masked_fill(hidden, -1e30).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights.masked_fill(hidden, 0), v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, reach, scale):
        out, lse = _launch(q, k, v, reach, scale)
        ctx.save_for_backward(q, k, v)
        ctx.options = reach, scale
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx, grad, _):
        leaves = [tensor.detach().float().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(_formula(*leaves, *ctx.options), leaves, grad.float()), None, None


def attention(q, k, v, *, causal=False, scale=None, return_lse=False):
    if q.shape[2] % k.shape[2]:
        raise ValueError("the heads of k must divide those of q")
    reach = k.shape[1] - q.shape[1] if causal else k.shape[1]
    out, lse = _Attention.apply(q, k, v, reach, q.shape[3] ** -0.5 if scale is None else scale)
    return (out, lse) if return_lse else out
