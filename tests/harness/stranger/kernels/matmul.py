"""out = a·b, forward only."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def _multiply(a_ptr, b_ptr, out_ptr, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK).to(tl.int64)
        a = tl.load(a_ptr + rows * K + k[None, :], (rows < M) & (k[None, :] < K), 0.0)
        b = tl.load(b_ptr + k[:, None] * N + columns, (k[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    tl.store(out_ptr + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    out = torch.empty(M, N, dtype=a.dtype, device=a.device)

    def grid(config):
        return triton.cdiv(M, config["BLOCK"]), triton.cdiv(N, config["BLOCK"])

    _multiply[grid](a.contiguous(), b.contiguous(), out, M, N, K)
    return out
