"""The tiling that both passes of `attn_residual` share.

A token's N values, its S gradients and the S queries are each padded to SIZE rows: 8, 16 or 32. A tensor core sums over
at least 16, so 8 rows are folded: the tile's lower half holds the same rows again, further along D. Small matrices then
stand twice on the diagonal of a 16×16 one. A tile never mixes tokens, so a NaN stays in its own.

The products over D have few rows and are long, so a chunk of D is cut into slices, one for each warp.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from kernelgate.kernels._helpers import SHARED_MEMORY, aligned, gpu_of, next_power_of_2, persistent_programs


@triton.jit
def tile_rows(SIZE: tl.constexpr, FOLDS: tl.constexpr) -> tl.tensor:
    """The block or query in each row of a tile, as [row, 1]."""
    return (tl.arange(0, FOLDS * SIZE) % SIZE).to(tl.int64)[:, None]


@triton.jit
def chunk_columns(
    chunk: tl.tensor, SIZE: tl.constexpr, FOLDS: tl.constexpr, WIDTH: tl.constexpr, SLICES: tl.constexpr
) -> tl.tensor:
    """The channel of each element of a chunk, as [slice, row, column]."""
    tile = chunk * SLICES + tl.arange(0, SLICES)[:, None, None]
    fold = tl.arange(0, FOLDS * SIZE)[:, None] // SIZE
    return (tile * FOLDS + fold) * WIDTH + tl.arange(0, WIDTH)


@triton.jit
def load_tile(rows: tl.tensor, exists: tl.tensor, column: tl.tensor, dim: tl.tensor) -> tl.tensor:
    return tl.load(rows + column, mask=exists & (column < dim), other=0.0)


@triton.jit
def add_products(total: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Adds each slice's left·rightᵀ to `total` [slice, SIZE, SIZE].

    A tensor core truncates as it accumulates, which over thousands of channels would bias the float32 lse. So the
    running total stays outside it.
    """
    SIZE: tl.constexpr = total.shape[1]
    FOLDS: tl.constexpr = left.shape[1] // SIZE
    products = tl.dot(left, tl.permute(right, (0, 2, 1)), input_precision="ieee")
    by_fold = tl.reshape(products, (total.shape[0], FOLDS, SIZE, FOLDS, SIZE))
    return total + tl.sum(tl.sum(tl.where(_same_fold(FOLDS), by_fold, 0.0), axis=3), axis=1)


@triton.jit
def on_diagonal(matrix: tl.tensor, FOLDS: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """The left operand that applies `matrix` to each fold of each slice."""
    ROWS: tl.constexpr = FOLDS * matrix.shape[0]
    diagonal = tl.where(_same_fold(FOLDS), matrix[None, :, None, :], 0.0)
    return tl.broadcast_to(tl.reshape(diagonal, (1, ROWS, ROWS)), (SLICES, ROWS, ROWS))


@triton.jit
def _same_fold(FOLDS: tl.constexpr) -> tl.tensor:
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


class Config(NamedTuple):
    warps: int
    width: int
    """The columns of a warp's slice."""
    stages: int = 2
    residents: int = 0
    """Resident programs on each multiprocessor. With 0, each token has a program of its own."""
    registers: int | None = None
    """A cap for each thread, where that lets one more program share a multiprocessor."""

    def programs(self, rows: Tensor) -> int:
        """The size of the grid for [N, tokens, D] values."""
        return persistent_programs(rows, rows.shape[1], self.residents)


class Tiling(NamedTuple):
    dim: int
    size: int
    vector: int
    shared_bytes: int = SHARED_MEMORY[90]

    @staticmethod
    def of(values: Tensor, queries: Tensor) -> "Tiling":
        size = max(8, next_power_of_2(max(values.shape[0], queries.shape[0])))
        return Tiling(values.shape[-1], size, vector_length(values), gpu_of(values).shared_bytes)

    @property
    def folds(self) -> int:
        return 2 if self.size == 8 else 1

    @property
    def fits_widest_resident(self) -> bool:
        """A resident program with 2,048 columns holds 112 KiB, which is more than an A10, L4 or RTX card has."""
        return self.shared_bytes >= 112 * 1024

    def strides(self, rows: Tensor) -> tuple[int, int]:
        return rows.stride(0) // self.vector, rows.stride(1) // self.vector

    def options(self, config: Config) -> dict[str, int | None]:
        """The compile-time arguments of a kernel that walks along a token's chunks."""
        return {
            "SIZE": self.size,
            "FOLDS": self.folds,
            "VECTOR": self.vector,
            "WIDTH": config.width,
            "SLICES": config.warps,
            "RESIDENT": bool(config.residents),
            "num_warps": config.warps,
            "num_stages": config.stages,
            "maxnreg": config.registers,
        }


def token_rows(tensor: Tensor) -> Tensor:
    """[..., B, T, D] as [..., B·T, D] with dense rows: a view where the strides allow."""
    return aligned(tensor.flatten(-3, -2))


def vector_length(tensor: Tensor) -> int:
    """The elements in 16 bytes if that divides a row, else 1.

    Kernels get D and their strides in this unit, which lets them load vectors without a compilation for each size.
    """
    length = 16 // tensor.element_size()
    return 1 if tensor.shape[-1] % length else length
