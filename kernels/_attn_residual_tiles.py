"""What the kernels of `attn_residual` share. They come in two kinds.

Where the chip holds a token's whole tile, programs are *resident*: they keep the queries, and go through many tokens.
The N values, the S gradients and the S queries are each padded to 8 rows. A tensor core sums over at least 16, so the
rows are folded: the tile's lower half holds the same rows again, further along D. Small matrices then stand twice on
the diagonal of a 16×16 one. Every other shape goes to `_attn_residual_groups`.

The products over D have few rows and are long, so a chunk of D is cut into slices, one for each warp.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import aligned, gpu_of

SIZE, FOLDS = tl.constexpr(8), tl.constexpr(2)
UNSPECIALISED = ["v_block_stride", "v_token_stride", "blocks", "queries", "vectors", "tokens"]
UNSPECIALISED_BACKWARD = [*UNSPECIALISED, "g_query_stride", "g_token_stride", "lse_ptr", "grad_lse_ptr"]


@triton.jit
def tile_rows() -> tl.tensor:
    """The block or query in each row of a folded tile, as [row, 1]."""
    return (tl.arange(0, FOLDS * SIZE) % SIZE).to(tl.int64)[:, None]


@triton.jit
def tile_columns(ROWS: tl.constexpr, WIDTH: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """The channel of each element of a tile with so many rows in a fold, as [slice, row, column]."""
    fold = tl.arange(0, FOLDS * ROWS)[:, None] // ROWS
    return (tl.arange(0, SLICES)[:, None, None] * FOLDS + fold) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def load_tile(rows: tl.tensor, exists: tl.tensor, column: tl.tensor, dim: tl.tensor) -> tl.tensor:
    return tl.load(rows + column, mask=exists & (column < dim), other=0.0)


@triton.jit
def products_of(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Each slice's left·rightᵀ."""
    return tl.dot(left, tl.permute(right, (0, 2, 1)), input_precision="ieee")


@triton.jit
def folded_products(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`products_of` for folded tiles, as [slice, SIZE, SIZE]."""
    by_fold = tl.reshape(products_of(left, right), (left.shape[0], FOLDS, SIZE, FOLDS, SIZE))
    return tl.sum(tl.sum(tl.where(_same_fold(), by_fold, 0.0), axis=3), axis=1)


@triton.jit
def for_slices(matrix: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(matrix[None], (SLICES, matrix.shape[0], matrix.shape[1]))


@triton.jit
def on_diagonal(matrix: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """The left operand that applies `matrix` to each fold of each slice."""
    diagonal = tl.where(_same_fold(), matrix[None, :, None, :], 0.0)
    return for_slices(tl.reshape(diagonal, (FOLDS * SIZE, FOLDS * SIZE)), SLICES)


@triton.jit
def _same_fold() -> tl.tensor:
    fold = tl.arange(0, FOLDS)
    return fold[:, None, None, None] == fold[None, None, :, None]


@triton.jit
def normalised_logits(
    products: tl.tensor, gram: tl.tensor, blocks: tl.tensor, dim: tl.tensor, eps: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """z as [query, block] and r as [1, block], from each slice's w·vᵀ and v·vᵀ. Both are 0 for a padded block."""
    block = tl.arange(0, gram.shape[1])
    squares = tl.sum(tl.sum(tl.where(block[:, None] == block[None, :], gram, 0.0), axis=1), axis=0)
    r = tl.where(block < blocks, tl.rsqrt(squares / dim + eps), 0.0)[None, :]
    return tl.sum(products, axis=0) * r, r


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """e can lie far outside float16's range where the gradients don't. Divided by this, it reaches 2¹⁴ at most."""
    return tl.maximum(largest * 2.0**-14, 2.0**-120)


class Config(NamedTuple):
    warps: int
    width: int
    """The columns of a warp's slice."""
    stages: int = 2
    residents: int = 0
    """Resident programs on each multiprocessor."""
    registers: int | None = None
    """A cap for each thread, where that lets one more program share a multiprocessor."""
    heights: tuple[int, int] = 32, 32
    """A group has as many tokens as fit in so many rows of v, and of out or g."""

    def options(self) -> dict[str, int | None]:
        """The kernel's compile-time arguments."""
        warps, width, stages, _, registers, _ = self
        return {"WIDTH": width, "SLICES": warps, "num_warps": warps, "num_stages": stages, "maxnreg": registers}


def widest_resident(tensor: Tensor) -> int:
    """A resident program with 2,048 columns holds 112 KiB, which is more than an A10, L4 or RTX card has."""
    return 2048 if gpu_of(tensor).shared_bytes >= 112 * 1024 else 1024


def token_rows(tensor: Tensor) -> Tensor:
    """[..., B, T, D] as [..., B·T, D] with dense rows: a view where the strides allow."""
    return aligned(tensor.flatten(-3, -2))


def vector_length(tensor: Tensor) -> int:
    """The elements in 16 bytes if that divides a row, else 1.

    Kernels get D and their strides in this unit, which lets them load vectors without a compilation for each size.
    """
    length = 16 // tensor.element_size()
    return 1 if tensor.shape[-1] % length else length


def strides_in(rows: Tensor, vector: int) -> tuple[int, int]:
    return rows.stride(0) // vector, rows.stride(1) // vector
