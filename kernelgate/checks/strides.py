"""Each input and each incoming gradient in turn, in a layout that isn't contiguous or lies past 2³¹ elements."""

from collections.abc import Iterator

import pytest
from torch import Tensor

from kernelgate.checks import Subject, Variant, check
from kernelgate.errors import SetupError, Unsupported
from kernelgate.numerics import calling
from kernelgate.runtime import layouts
from kernelgate.runtime.memory import span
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
        sizes |= dict(zip(axes, meta.shape, strict=True))
        yield name, axes, meta
    for output in calling.asked_outputs(subject.spec, args):
        if output.differentiable:
            like = next(iter(calling.floats(args).values()))
            meta = like.new_empty([sizes.get(axis, 2) for axis in output.axes], dtype=output.dtype)
            yield f"grad_{output.name}", output.axes, meta


def _verify(trial: Trial, case: Case, operand: str, layout: layouts.Layout, ordinary: bool) -> None:
    placed: list[Tensor] = []

    def place(name: str, tensor: Tensor) -> Tensor:
        if operand not in (name, declared_name(name)):
            return tensor
        placed.append(layout(tensor))
        return placed[-1]

    def make_grads(results: calling.Results) -> dict[str, Tensor]:
        return {name: place(f"grad_{name}", grad) for name, grad in trial.gradients(results).items()}

    args = trial.inputs(**case.params)
    if layouts.repeats_values(layout) and not operand.startswith("grad_"):
        args = calling.without_nan(args)
    inputs = {name: place(name, tensor) for name, tensor in calling.tensors(args).items()}
    way_out = " (if it needs another layout, make it raise, or declare that)" if operand in inputs else ""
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
    # Repeated values round in a correlated way.
    _verify(trial, case, operand, arrange, case.ordinary and not layouts.repeats_values(arrange))


def _huge_variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes if subject.in_full else []:
        for name, axes, meta in _operands(subject, case):
            for dim, axis in enumerate(axes[:-1]):
                if meta.is_floating_point() and meta.shape[dim] > 1 and layouts.may_have_gaps(subject.spec, name, meta):
                    nbytes = span(meta.shape, layouts.huge_strides(meta.shape, dim)) * meta.element_size()
                    yield Variant(case, f"{name}-{axis}", {"operand": name, "dim": dim}, extra_bytes=nbytes)


@check(_huge_variants)
def huge_offsets(trial: Trial, case: Case, operand: str, dim: int) -> None:
    """Judges a call in which the axis `dim` of the tensor `operand` reaches past 2³¹ elements."""
    _verify(trial, case, operand, lambda tensor: spread_out_or_skip(tensor, dim), case.ordinary)


def spread_out_or_skip(tensor: Tensor, dim: int) -> Tensor:
    """Does what `layouts.spread_out` does with `tensor` and `dim`, or skips the test if that can't be done."""
    if tensor.shape[dim] < 2:
        raise Unsupported("it accepts only one item along this axis")
    try:
        return layouts.spread_out(tensor, dim)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip(f"needs {2 * tensor.element_size()} GiB in one piece, which this machine refuses")
