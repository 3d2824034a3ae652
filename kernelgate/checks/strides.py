"""Each input and each incoming gradient in turn, in a layout that isn't contiguous or lies past 2³¹ elements."""

from collections.abc import Iterator

import pytest
import torch
from torch import Tensor

from kernelgate.checks import Subject, Variant, check
from kernelgate.errors import SetupError, Unsupported
from kernelgate.numerics import calling
from kernelgate.numerics.views import span
from kernelgate.runtime import layouts
from kernelgate.spec import Case, declared_name
from kernelgate.trial import Trial, explaining


def _operands(subject: Subject, case: Case) -> Iterator[tuple[str, tuple[str, ...], Tensor]]:
    """Yields the name, axes and meta tensor of each input and each incoming gradient, such as `grad_out`."""
    args = subject.meta_inputs(case)
    sizes: dict[str, int] = {}
    declared = {tensor.name: tensor.axes for tensor in subject.spec.inputs}
    for name, meta in calling.tensors(args).items():
        axes = declared.get(declared_name(name), tuple(f"axis{dim}" for dim in range(meta.dim())))
        if len(axes) < meta.dim():
            raise SetupError(
                f"{subject.spec.name}: {name} has {meta.dim()} axes in {case.id}, but is declared with {axes}"
            )
        axes = axes[len(axes) - meta.dim() :]
        sizes |= {axis: max(size, sizes.get(axis, 0)) for axis, size in zip(axes, meta.shape, strict=True)}
        yield name, axes, meta
    for output in calling.asked_outputs(subject.spec, args):
        if output.differentiable:
            shape = [sizes.get(axis, 2) for axis in output.axes]
            meta = torch.empty(shape, dtype=output.dtype or subject.dtype, device="meta")
            yield f"grad_{output.name}", output.axes, meta


def _verify(trial: Trial, case: Case, operand: str, layout: layouts.Layout, ordinary: bool, way_out: str = "") -> None:
    placed: list[Tensor] = []

    def place(name: str, tensor: Tensor) -> Tensor:
        if operand not in (name, declared_name(name)):
            return tensor
        if not tensor.dim():
            raise Unsupported(f"it accepts {operand} only without axes")
        placed.append(layout(tensor))
        return placed[-1]

    def make_grads(results: calling.Results) -> dict[str, Tensor]:
        return {name: place(f"grad_{name}", grad) for name, grad in trial.gradients(results).items()}

    args = trial.inputs(**case.params)
    if layouts.repeats_values(layout) and not operand.startswith("grad_"):
        args = calling.without_nan(args)
    inputs = {name: place(name, tensor) for name, tensor in calling.tensors(args).items()}
    with explaining(f"with {operand} in another layout{way_out}"), layouts.refusable(trial):
        call = trial.attempt(calling.with_tensors(args, inputs), make_grads)
    if not call.grads and operand not in inputs:
        pytest.skip("there is no backward pass to give a gradient to")
    if not placed:
        raise Unsupported(f"{operand.removeprefix('grad_')} is unsupported")
    place_of = f"at strides {placed[0].stride()}, {placed[0].data_ptr() % 16} bytes off alignment"
    with explaining(f"with {operand} {place_of}{way_out}"):
        trial.assess(call, ordinary)


def _layout_variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes if subject.in_full else subject.probes[:1]:
        for name, _, meta in _operands(subject, case):
            extra = [layouts.constant] if name.startswith("grad_") else []
            for arrange in [*layouts.allowed_layouts(subject.spec, name, meta), *extra]:
                if subject.in_full or arrange in (layouts.fused, layouts.odd_offset):
                    yield Variant(case, f"{name}-{arrange.__name__}", {"operand": name, "arrange": arrange})


@check(_layout_variants)
def layout(trial: Trial, case: Case, operand: str, arrange: layouts.Layout) -> None:
    """Judges a call with the tensor `operand` in the layout that `arrange` makes."""
    way_out = "" if operand.startswith("grad_") else " (if it needs another layout, make it raise, or declare that)"
    # Repeated values round in a correlated way.
    _verify(trial, case, operand, arrange, case.ordinary and not layouts.repeats_values(arrange), way_out)


def _huge_variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes if subject.in_full else []:
        for name, axes, meta in _operands(subject, case):
            for dim, axis in enumerate(axes[:-1]):
                if meta.is_floating_point() and meta.shape[dim] > 1 and layouts.may_have_gaps(subject.spec, name, meta):
                    nbytes = span(meta.shape, layouts.huge_strides(meta.shape, dim)) * meta.element_size()
                    yield Variant(case, f"{name}-{axis}", {"operand": name, "dim": dim}, extra_bytes=nbytes)


@check(_huge_variants)
def huge_offsets(trial: Trial, case: Case, operand: str, dim: int, margin: int = 0) -> None:
    """Judges a call in which the axis `dim` of the tensor `operand` reaches past 2³¹ elements, after a `margin`."""
    way_out = " (compute offsets past 2³¹ in 64 bits, or waive huge_offsets)"
    _verify(trial, case, operand, lambda tensor: spread_out_or_skip(tensor, dim, margin), case.ordinary, way_out)


def spread_out_or_skip(tensor: Tensor, dim: int, margin: int = 0) -> Tensor:
    """Does what `layouts.spread_out` does with `tensor`, `dim` and `margin`, or skips the test if it can't."""
    if tensor.shape[dim] < 2:
        raise Unsupported("it accepts only one item along this axis")
    try:
        return layouts.spread_out(tensor, dim, margin)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip(
            f"needs {(2 + margin // 2**30) * tensor.element_size()} GiB in one piece, which this machine refuses"
        )
