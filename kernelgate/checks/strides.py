"""Each input and each incoming gradient in turn, in a layout that isn't contiguous or lies past 2³¹ elements."""

import functools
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
    """The name, axes and sketch of each tensor that goes in. An incoming gradient has its output's name."""
    args = subject.sketch(case)
    sizes: dict[str, int] = {}
    declared = {tensor.name: tensor.axes for tensor in subject.spec.inputs}
    for name, sketch in calling.tensors(args).items():
        axes = declared.get(declared_name(name), tuple(f"axis{dim}" for dim in range(sketch.dim())))
        if len(axes) != sketch.dim():
            raise SetupError(
                f"{subject.spec.name}: {name} has {sketch.dim()} axes in {case.id}, but is declared with {axes}"
            )
        sizes |= dict(zip(axes, sketch.shape, strict=True))
        yield name, axes, sketch
    for output in calling.asked_outputs(subject.spec, args):
        if output.differentiable:
            like = next(iter(calling.floats(args).values()))
            sketch = like.new_empty([sizes.get(axis, 2) for axis in output.axes], dtype=output.dtype)
            yield f"grad_{output.name}", output.axes, sketch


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
    inputs = {name: place(name, tensor) for name, tensor in calling.tensors(args).items()}
    with explaining(f"with {operand} in another layout"):
        call = trial.attempt(calling.with_tensors(args, inputs), make_grads)
    if not call.grads and operand not in inputs:
        pytest.skip("there is no backward pass to give a gradient to")
    if not placed:
        raise Unsupported(f"{operand.removeprefix('grad_')} is unsupported")
    with explaining(f"with {operand} at strides {placed[0].stride()}, {placed[0].data_ptr() % 16} bytes off alignment"):
        trial.assess(call, ordinary)


def _structural(subject: Subject) -> list[Case]:
    """One probe will do for our further dtypes. Someone else's kernel may take one dtype only."""
    return subject.probes if subject.first_dtype or not subject.impl.own else subject.probes[:1]


def layout_variants(subject: Subject) -> Iterator[Variant]:
    for case in _structural(subject):
        for name, _, sketch in _operands(subject, case):
            extra = [layouts.constant] if name.startswith("grad_") else []
            for arrange in [*layouts.allowed_layouts(subject.spec, name, sketch), *extra]:
                if subject.first_dtype or not subject.impl.own or arrange in (layouts.fused, layouts.odd_offset):
                    yield Variant(case, f"{name}-{arrange.__name__}", {"operand": name, "arrange": arrange})


@check(layout_variants)
def layout(trial: Trial, case: Case, operand: str, arrange: layouts.Layout) -> None:
    # Repeated values round in a correlated way.
    _verify(trial, case, operand, arrange, case.ordinary and not layouts.repeats_values(arrange))


def huge_variants(subject: Subject) -> Iterator[Variant]:
    for case in subject.probes if subject.first_dtype or not subject.impl.own else []:
        for name, axes, sketch in _operands(subject, case):
            for dim, axis in enumerate(axes[:-1]):
                if sketch.is_floating_point() and sketch.shape[dim] > 1:
                    nbytes = span(sketch.shape, layouts.huge_strides(sketch.shape, dim)) * sketch.element_size()
                    yield Variant(case, f"{name}-{axis}", {"operand": name, "dim": dim}, extra_bytes=nbytes)


@check(huge_variants)
def huge_offsets(trial: Trial, case: Case, operand: str, dim: int) -> None:
    _verify(trial, case, operand, functools.partial(spread_out_or_skip, dim=dim), case.ordinary)


def spread_out_or_skip(tensor: Tensor, dim: int) -> Tensor:
    if tensor.shape[dim] < 2:
        raise Unsupported("it accepts only one item along this axis")
    try:
        return layouts.spread_out(tensor, dim)
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        pytest.skip(f"needs {2 * tensor.element_size()} GiB in one piece, which this machine refuses")
