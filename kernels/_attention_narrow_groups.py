"""The forward pass of a narrow window over grouped heads, dense or packed.

A walk over so few keys is over before its loads can run ahead. So a program keeps all the keys and values of a tile of
queries on the chip, and walks over the query heads that share them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._attention_memory import Strided, Tiles, load_tile, padded_dim, store_tile, strided, tiler
from kernelgate.kernels._attention_sequences import QUERIES, Sizes, band_shift, batches_of, grid_over, locate
from kernelgate.kernels._attention_softmax import add_sink, logits_of, lse_of, reciprocal, see_at_once
from kernelgate.kernels._attention_tiles import in_band, positive_scale, store_lse
from kernelgate.kernels._attention_variant import Variant
from kernelgate.kernels._helpers import cdiv, gpu_of
from kernelgate.kernels._plans import launch

_ROWS = 64
_RESIDENTS, _REGISTERS = 3, 168
"""The programs that share a multiprocessor, if each thread has so many registers."""


@triton.jit(
    do_not_specialize=["batches", "queries", "keys", "key_heads", "group", "low", "high"],
    do_not_specialize_on_alignment=["sinks_ptr"],
)
def attention_narrow_groups_kernel(
    q_tiles: "Tiles",
    k_tiles: "Strided",
    v_tiles: "Strided",
    out_tiles: "Tiles",
    lse_ptr: tl.tensor,
    bounds_ptr: tl.tensor | None,
    batches: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_heads: tl.tensor,
    group: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    log2_scale: tl.tensor,
    log2_cap: tl.tensor | None,
    sinks_ptr: tl.tensor | None,
    PIECES: tl.constexpr,
) -> None:
    """The keys come in so many PIECES. Through pointers those load together, where descriptors would take turns."""
    ROWS: tl.constexpr = k_tiles.tokens
    sizes = Sizes(batches, queries, keys, key_heads, bounds_ptr)
    own = locate(tl.program_id(0), sizes, key_heads, QUERIES, ROWS, DESCENDING=False)
    if own.row >= own.queries.length:
        return
    low, high = low + band_shift(sizes, own), high + band_shift(sizes, own)
    first = tl.maximum(own.row + low, 0)
    k: tl.tuple = ()
    v: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        k += (load_tile(k_tiles, own.keys, first + piece * ROWS, own.head),)
        v += (load_tile(v_tiles, own.keys, first + piece * ROWS, own.head),)

    lse_ptr += tl.cast(own.queries.batch, tl.int64) * key_heads * group * queries + own.queries.start
    for head in range(own.head * group, (own.head + 1) * group):
        q = load_tile(q_tiles, own.queries, own.row, head)
        tiles: tl.tuple = ()
        for piece in tl.static_range(PIECES):
            tile, factor = logits_of(tl.dot(q, k[piece].T), log2_scale, log2_cap)
            visible = in_band(tile, own.row, first + piece * ROWS, low, high, own.keys.length)
            tiles += (tl.where(visible, tile, float("-inf")),)
        peak, total, weighted = see_at_once(tiles, v, factor)
        shrink = 1.0
        if sinks_ptr is not None:
            peak, total, shrink = add_sink(peak, total, tl.where(own.padding, float("-inf"), tl.load(sinks_ptr + head)))
        store_tile(out_tiles, own.queries, own.row, head, weighted * (shrink * reciprocal(total))[:, None])
        store_lse(lse_ptr + tl.cast(head, tl.int64) * queries, own.row, own.queries.length, lse_of(peak, total))


def is_narrow(q: Tensor, v: Tensor, variant: Variant) -> bool:
    """Whether a tile has so little to do that kernels with tall tiles are slow, and its keys serve several heads."""
    if variant.left is None or variant.right is None or variant.left + variant.right > 128:
        return False
    return q.shape[-1] <= 64 and v.shape[-1] <= 64 and q.element_size() == 2 and q.shape[-2] >= 4 * v.shape[-2]


def fits(q: Tensor, v: Tensor, variant: Variant) -> bool:
    return is_narrow(q, v, variant) and padded_dim(q) == padded_dim(v) and gpu_of(q).capability == 90


def fills_the_card(q: Tensor, v: Tensor) -> bool:
    return q.shape[:-2].numel() * v.shape[-2] >= _ROWS * _RESIDENTS * gpu_of(q).multiprocessors


def forward(q: Tensor, k: Tensor, v: Tensor, variant: Variant, bounds: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Returns (out, lse) of aligned tensors that `fits` accepts and that aren't empty.

    They are [B,S,H,D], or with `bounds` packed.
    """
    *batch, queries, heads, _ = q.shape
    *_, keys, key_heads, v_dim = v.shape
    pieces = 1 + cdiv((variant.left or 0) + (variant.right or 0), _ROWS)
    group, tiles_of, (jobs,) = heads // key_heads, tiler(q, bounds is not None), grid_over(q, _ROWS, bounds)
    q, log2_scale = positive_scale(q, variant.scale)
    out, lse = q.new_empty(*batch, queries, heads, v_dim), q.new_empty(*batch, heads, queries, dtype=torch.float32)
    k, v = (k, v) if batch else (k.unsqueeze(0), v.unsqueeze(0))
    launch(attention_narrow_groups_kernel, (jobs // group,))(
        *(tiles_of(q, _ROWS), strided(k, _ROWS), strided(v, _ROWS), tiles_of(out, _ROWS), lse, bounds),
        *(batches_of(q, bounds), queries, keys, key_heads, group, *variant.band(queries, keys)),
        *(log2_scale, variant.log2_cap, variant.sinks, pieces),
        num_stages=2,
        maxnreg=_REGISTERS,
    )
    return out, lse
