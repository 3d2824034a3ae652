"""The register-level maths of the warp-specialised attention, on one warpgroup's 64 queries and a tile of keys."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from kernelgate.kernels._attention_ws_ring import Problem

ROWS = gl.constexpr(64)

# A thread has two rows, and so two sums.
_COMPARE = "{{ .reg .pred heavy; setp.gt.f32 heavy, $2, {0:.1f}; setp.gt.or.f32 heavy, $3, {0:.1f}, heavy;"
# The greatest power of two in float16. bfloat16 has the range of float32, of which we leave most to the values.
_BITS_FLOAT16, _BITS_BFLOAT16 = gl.constexpr(15), gl.constexpr(48)
_COMPARE_FLOAT16, _COMPARE_BFLOAT16 = (
    gl.constexpr(_COMPARE.format(2.0**bits.value)) for bits in (_BITS_FLOAT16, _BITS_BFLOAT16)
)
_VOTE = gl.constexpr("vote.sync.any.pred heavy, heavy, -1; selp.b32 $0, 1, 0, heavy; }")


class Scoring(NamedTuple):
    """A base-2 logit is factor·q·k, or with a cap factor·tanh(inner·q·k)."""

    factor: gl.tensor
    inner: gl.tensor | None
    sinks_ptr: gl.tensor | None


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """For the left factor, in registers, of a product with that many columns."""
    return gl.DotOperandLayout(operand_index=0, parent=product_layout(columns), k_width=2)


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def scale_rows(tile: gl.tensor, factors: gl.tensor) -> gl.tensor:
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def start_scores(q: gl.tensor, k: gl.shared_memory_descriptor, earlier: gl.base_value = None) -> gl.base_value:
    """q may lie in shared memory too. `earlier` is the product over other channels, to which this one adds."""
    start = zeros(k.shape[0]) if earlier is None else earlier
    return warpgroup_mma(q, k.permute((1, 0)), start, use_acc=earlier is not None, is_async=True)


@gluon.jit
def mask(scores: gl.tensor, query: gl.tensor, key: gl.tensor, problem: Problem) -> gl.tensor:
    """Hides what the queries don't see, in a tile whose first entry is (query, key)."""
    rows = query + gl.arange(0, ROWS, gl.SliceLayout(1, scores.type.layout))[:, None]
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    last = gl.minimum(rows + problem.high, problem.sizes.keys - 1) - key
    # Only bits 1 and 2 of a column differ between threads. Moved across, they leave constants instead of 32 registers.
    visible = (columns & ~6) <= last - (columns & 6)
    if problem.low is not None:
        visible &= (columns & ~6) >= rows + problem.low - key - (columns & 6)
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def capped(scores: gl.tensor, scoring: Scoring) -> gl.tensor:
    """The hardware's tanh errs by about 2⁻¹⁶, far below a roundoff of 16 bits."""
    if scoring.inner is not None:
        scores = gl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [scores * scoring.inner], gl.float32, True, 1
        )
    return scores


@gluon.jit
def moved_reference(scores: gl.tensor, reference: gl.tensor, factor: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Only a row that is itself too heavy moves, so that its bits don't depend on the rows beside it."""
    peak = gl.max(scores, 1) * factor
    return gl.where(peak - reference > (_BITS_BFLOAT16 if DTYPE.is_bf16() else _BITS_FLOAT16) + 0.25, peak, reference)


@gluon.jit
def pack(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Rounds pairs into 32-bit words. Carried around a loop as 16-bit values, they would be split and joined again."""
    low, high = gl.split(weights.reshape([ROWS, weights.shape[1] // 2, 2]))
    convert: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if DTYPE.is_bf16() else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(convert, "=r,f,f", [low, high], gl.uint32, is_pure=False, pack=1)


@gluon.jit
def weigh(
    scores: gl.tensor, reference: gl.tensor, log2_scale: gl.tensor, DTYPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The packed weights, and their row sums in four parts, one for each thread that shares the row."""
    weights = gl.exp2(gl.fma(scores, log2_scale, -reference[:, None]))
    return pack(weights, DTYPE), gl.sum(gl.sum(weights.reshape([ROWS, scores.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def too_heavy(sums: gl.tensor, DTYPE: gl.constexpr = gl.float16) -> gl.tensor:
    """Whether a weight may have overflowed in this warp's 16 rows. The answer differs from warp to warp.

    Gluon makes a scalar only by reducing over the warpgroup, through shared memory, which costs a tenth of a step. So
    one statement opens a PTX scope and compares, and the next votes and closes it.
    """
    compare: gl.constexpr = _COMPARE_BFLOAT16 if DTYPE.is_bf16() else _COMPARE_FLOAT16
    gl.inline_asm_elementwise(compare, "=f,=f,f,f", [sums], gl.float32, is_pure=False, pack=2)
    return gl.inline_asm_elementwise(_VOTE, "=r", [], gl.int32, is_pure=False, pack=1) != 0


@gluon.jit
def as_operand(packed: gl.tensor, DTYPE: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tensor:
    halves = gl.join(packed.to(gl.uint16), (packed >> 16).to(gl.uint16)).reshape([ROWS, 2 * packed.shape[1]])
    return gl.convert_layout(halves.to(DTYPE, bitcast=True), operand_layout(COLUMNS), assert_trivial=True)


@gluon.jit
def start_weighted(packed: gl.tensor, v: gl.shared_memory_descriptor, weighted: gl.tensor) -> gl.base_value:
    return warpgroup_mma(as_operand(packed, v.dtype, v.shape[1]), v, weighted, is_async=True)
