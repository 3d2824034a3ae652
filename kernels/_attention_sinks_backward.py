"""The gradient of attention's sinks: ∂sink_h = −Σ_t exp(sink_h − lse_t) (∂out_t·out_t), in a fixed order."""

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, load_tile, strided
from kernelgate.kernels._helpers import aligned, cdiv, on_supported_gpu
from kernelgate.kernels._operators import operator
from kernelgate.kernels._plans import launch

_ROWS = 32


@triton.jit(do_not_specialize=["queries", "heads"], do_not_specialize_on_alignment=["sinks_ptr"])
def attention_bwd_dsinks_kernel(
    g_tiles: "Strided",
    out_tiles: "Strided",
    lse_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    queries: tl.int32,
    heads: tl.int32,
) -> None:
    """A program leaves the share of one tile of one head. A row with an lse of −∞, such as padding, has none."""
    head, query = tl.program_id(0) % heads, tl.program_id(0) // heads * g_tiles.tokens
    rows, batch = query + tl.arange(0, g_tiles.tokens), tl.zeros_like(head)
    lse = tl.load(lse_ptr + head.to(tl.int64) * queries + rows, rows < queries, float("-inf"))
    delta = tl.sum(load_tile(g_tiles, batch, query, head).to(tl.float32) * load_tile(out_tiles, batch, query, head), 1)
    terms = tl.where(lse == float("-inf"), 0.0, tl.exp(tl.load(sinks_ptr + head) - lse) * delta)
    tl.store(shares_ptr + tl.program_id(0), -tl.sum(terms))


@operator("kernelgate::attention_sinks_backward")
def sinks_backward(sinks: Tensor, out: Tensor, lse: Tensor, g: Tensor) -> Tensor:
    """Takes packed tensors."""
    queries, heads, _ = out.shape
    shares = lse.new_empty(cdiv(queries, _ROWS), heads)
    if shares.numel():
        with on_supported_gpu(out):
            launch(attention_bwd_dsinks_kernel, (shares.numel(),))(
                *[strided(aligned(tensor).unsqueeze(0), _ROWS) for tensor in (g, out)],
                *(lse.contiguous(), sinks.contiguous(), shares, queries, heads),
            )
    return shares.sum(0).to(sinks.dtype)


sinks_backward.register_fake(lambda sinks, *_: sinks.new_empty(sinks.shape))
