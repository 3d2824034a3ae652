"""Sorts PyTorch's operators by what they do to rounding errors. An operator in no list is taken to add things up."""

import enum
import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


class Kind(enum.Enum):
    """What an operator does with the values of its operands."""

    VIEW = enum.auto()
    """Nothing: it returns a view, changes a shape, or makes a tensor of zeros, ones or anything."""
    COPY = enum.auto()
    """It moves them, changes their sign, or asks whether one is a copy of another."""
    CAST = enum.auto()
    """It moves them to what may be another dtype."""
    SELECTION = enum.auto()
    """It moves those that it ranks highest."""
    NATIVE = enum.auto()
    """Its result is defined by their bits, or by a random generator, so it must run in their own dtype."""
    EXACT = enum.auto()
    """It gives the nearest number to the true result, or makes a decision."""
    FUNCTION = enum.auto()
    """It approximates a function of single elements, such as exp."""
    SUM = enum.auto()
    """It adds many of them up."""
    PRODUCT = enum.auto()
    """It adds their products up, as tensor cores do."""


_NAMES = {
    Kind.VIEW: """_unsafe_view unsafe_split unsafe_split_with_sizes empty empty_like empty_strided empty_permuted
        new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones _efficientzerotensor
        is_same_size sym_size sym_stride sym_numel record_stream device""",
    Kind.COPY: """abs as_strided_scatter cat clone complex conj_physical _conj_physical constant_pad_nd diag_embed
        diagonal_backward diagonal_copy diagonal_scatter embedding fill flip gather im2col index _unsafe_index
        index_copy index_fill index_put _index_put_impl index_select masked_fill masked_scatter masked_select neg
        pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d reflection_pad3d relu repeat replication_pad1d
        replication_pad2d replication_pad3d roll rot90 scatter select_backward select_scatter slice_backward
        slice_scatter stack take tril triu upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero
        amax amin aminmax median nanmedian eq ne equal""",
    Kind.SELECTION: """max min argmax argmin cummax cummin topk sort kthvalue mode max_pool2d_with_indices
        max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d""",
    Kind.CAST: "_to_copy copy",
    Kind.NATIVE: "nextafter frexp",
    Kind.EXACT: """add sub rsub mul div reciprocal sqrt fmod remainder floor_divide copysign
        lt le gt ge isnan isinf isin all any logical_not logical_and logical_or logical_xor nonzero
        count_nonzero round floor ceil trunc frac sign sgn signbit heaviside _local_scalar_dense
        maximum minimum fmax fmin searchsorted bucketize histc _unique2 unique_dim unique_consecutive
        clamp clamp_min clamp_max hardtanh hardtanh_backward threshold threshold_backward leaky_relu
        leaky_relu_backward hardshrink hardshrink_backward softshrink softshrink_backward hardsigmoid_backward
        hardswish_backward full_like new_full""",
    Kind.PRODUCT: """mm bmm mv dot vdot addmm addmv addbmm baddbmm convolution convolution_backward _scaled_mm
        _grouped_mm _trilinear""",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# A kernel may well take these in several steps, and what one step rounds may cancel in the next.
_IN_STEPS = """gelu gelu_backward silu_backward mish_backward glu glu_backward lerp addcmul addcdiv addr
    _log_softmax_backward_data native_layer_norm native_layer_norm_backward
    _fused_rms_norm_backward native_group_norm native_group_norm_backward
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training native_batch_norm_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits mse_loss smooth_l1_loss
    huber_loss soft_margin_loss soft_margin_loss_backward linalg_cross _weight_norm_interface"""
# PyTorch's own kernels for these add term by term in the result's dtype, as atomics do.
_SCATTERING = re.compile(
    r"^index_(add|put|reduce)|_index_put|^scatter|^put$|embedding_(bag|dense)|col2im|unfold_backward|segment_reduce"
    r"|avg_pool|max_pool.*backward|pad.d_backward|upsample|grid_sampler"
)
_FEW_TERMS = 8
# These read a constant from their operand's dtype.
_BY_DTYPE = "_fused_rms_norm nan_to_num"


@functools.cache
def name_of(operator: Any) -> str:
    """Returns the name that `operator` shares with its overloads and its form that works in place."""
    return str(operator.__name__).split(".")[0].removeprefix("_foreach_").removesuffix("_")


def kind_of(operator: Any, args: Any, kwargs: Any) -> Kind:
    """Returns the kind of a call of `operator` with `args` and `kwargs`."""
    name = name_of(operator)
    accumulates = name in ("index_put", "_index_put_impl") and len(args) > 3 and args[3]
    return Kind.SUM if accumulates or (name == "scatter" and "reduce" in kwargs) else _kind(operator)


@functools.cache
def _kind(operator: Any) -> Kind:
    if not isinstance(operator, torch._ops.OpOverload):
        return Kind.SUM
    if operator.is_view or torch.Tag.inplace_view in operator.tags or operator.namespace == "profiler":
        return Kind.VIEW
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return Kind.NATIVE
    if operator in (aten.max.default, aten.min.default):
        # Their backward pass looks for the elements that equal the result.
        return Kind.COPY
    pointwise = torch.Tag.pointwise in operator.tags or operator.__name__.startswith("_foreach_")
    return _KINDS.get(name_of(operator), Kind.FUNCTION if pointwise else Kind.SUM)


@functools.cache
def written_by(operator: Any) -> list[tuple[int, str]]:
    """Returns the position and name of each argument that `operator` may write to."""
    if not isinstance(operator, torch._ops.OpOverload):
        return []
    # Batch normalisation's schemas don't say so.
    updates = "batch_norm" in operator.__name__ and "backward" not in operator.__name__
    return [
        (at, each.name)
        for at, each in enumerate(operator._schema.arguments)
        if (each.alias_info and each.alias_info.is_write) or (updates and each.name.startswith("running_"))
    ]


def terms_of(operator: Any, kind: Kind, operands: list[Tensor], args: Any) -> int:
    """Returns about how many terms `operator`, a sum or product by `kind`, adds up for an element of its result."""
    name, first = name_of(operator), operands[0]
    if name == "convolution":
        return max(1, operands[1].numel() // max(1, len(operands[1])))
    if name == "convolution_backward":
        return max(first.numel(), operands[2].numel()) // max(1, first.shape[1])
    if kind is Kind.PRODUCT:
        return max(operands[1 if "add" in name else 0].shape[-1:], default=1)
    if name == "cumsum":
        return first.shape[args[1]] if first.dim() else 1
    if is_reduction(operator):
        dims = next((each for each in args[1:] if isinstance(each, list)), None) or range(first.dim())
        return torch.Size(first.shape[dim] for dim in dims).numel() if first.dim() else 1
    return max((size for operand in operands for size in operand.shape), default=1)


def may_round_terms(operator: Any, terms: int) -> bool:
    """Whether `operator`, a sum of so many `terms`, may round them as `a + b + c` would, or hides what it rounds."""
    name = name_of(operator)
    if getattr(operator, "namespace", "") != "aten" or "_attention" in name:
        return True
    return bool(_SCATTERING.search(name)) or (terms <= _FEW_TERMS and name in ("sum", "nansum", "mean", "cumsum"))


def is_reduction(operator: Any) -> bool:
    """Whether `operator` reduces some axes of one tensor, as `sum` does."""
    return torch.Tag.reduction in getattr(operator, "tags", ())


@functools.cache
def steps_of(operator: Any, rounded: bool) -> Callable[..., Any] | None:
    """Returns a function that does what `operator` does by simpler operators, if it is to be taken apart.

    More are taken apart when the steps are to be `rounded`.
    """
    from torch._decomp import decomposition_table

    if rounded and operator in _OWN_STEPS:
        return _OWN_STEPS[operator]
    opened = name_of(operator) in _BY_DTYPE.split() + (_IN_STEPS.split() if rounded else [])
    if opened and operator in decomposition_table:
        return decomposition_table[operator]
    # These arrive whole only where autograd is off.
    composite = isinstance(operator, torch._ops.OpOverload) and operator._can_decompose()
    return operator.decompose if composite else None


def _then_add(product: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    def in_two_steps(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
        return torch.add(bias * beta if beta else torch.zeros_like(bias), product(left, right), alpha=alpha)

    return in_two_steps


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if bias is None:
        return NotImplemented
    return aten.convolution(x, weight, None, *options) + bias.view(-1, *[1] * (x.dim() - 2))


def _softmax_backward(grad: Tensor, out: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """It reads `grad` twice, as FlashAttention does."""
    return (out * (grad - (grad * out).sum(dim, keepdim=True))).to(dtype)


_OWN_STEPS: dict[Any, Callable[..., Any]] = {
    aten._softmax_backward_data.default: _softmax_backward,
    # PyTorch itself often adds a bias to a product that it has rounded.
    aten.addmm.default: _then_add(torch.mm),
    aten.addmv.default: _then_add(torch.mv),
    aten.baddbmm.default: _then_add(torch.bmm),
    aten.convolution.default: _convolution,
}
