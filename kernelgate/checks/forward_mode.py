"""Forward-mode derivatives are right, or raise. PyTorch reads a tangent that a kernel dropped as a derivative of 0."""

from collections.abc import Callable

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernelgate.checks import Subject, Variant, check, each_probe_of_public_function
from kernelgate.errors import Fault
from kernelgate.expected import Expected, is_float8
from kernelgate.numerics import calling, compare
from kernelgate.numerics.calling import Results
from kernelgate.spec import Arguments, Case
from kernelgate.trial import Trial, explaining

Outputs = Callable[[Tensor], Results]
"""The floating-point outputs as a function of one input."""


def _by_jvp(outputs: Outputs, primal: Tensor, tangent: Tensor) -> Results:
    return torch.func.jvp(outputs, (primal,), (tangent,))[1]


def _by_dual_tensors(outputs: Outputs, primal: Tensor, tangent: Tensor) -> Results:
    with forward_ad.dual_level():
        duals = outputs(forward_ad.make_dual(primal, tangent))
        tangents = {name: forward_ad.unpack_dual(dual).tangent for name, dual in duals.items()}
        return {name: torch.zeros_like(duals[name]) if x is None else x for name, x in tangents.items()}


def _variants(subject: Subject) -> list[Variant]:
    return each_probe_of_public_function(subject)[:1]


@check(_variants, interface=True)
def forward_mode(trial: Trial, case: Case) -> None:
    """Gives each input in turn a tangent, through `torch.func.jvp` and through `forward_ad`."""
    spec, args = trial.spec, trial.inputs(**case.params)
    # A call that raises anyway would seem to refuse the tangent.
    returned = _wide_floats(trial.run(args))
    judged = [output.name for output in spec.outputs if output.differentiable or not spec.differentiable]
    inputs = calling.differentiable_inputs(spec, args) if spec.differentiable else _wide_floats(args)
    if not inputs or not calling.select(returned, judged):
        pytest.skip("it has no floating-point input or output to differentiate")
    # A kernel that isn't differentiable may return no tangent, which `jvp` alone hides behind zeros.
    methods = {"torch.func.jvp": _by_jvp} | ({"forward_ad": _by_dual_tensors} if spec.differentiable else {})
    for name, primal in inputs.items():
        tangent = trial.draw.normal(*primal.shape, dtype=primal.dtype)
        for method, differentiate in methods.items():
            try:
                found = differentiate(_outputs(trial.forward, args, name, judged), primal, tangent)
            except Fault:
                raise
            except Exception:
                continue
            with explaining(f"{method} must raise or be right, but with a tangent for {name} it returned"):
                _require_right(trial, args, name, tangent, found)


def _wide_floats(args: Arguments) -> Results:
    return {name: tensor for name, tensor in calling.floats(args).items() if not is_float8(tensor.dtype)}


def _outputs(call: Callable[[Arguments], Results], args: Arguments, name: str, wanted: list[str]) -> Outputs:
    """The call gets copies, since it may change its inputs."""
    return lambda x: calling.select(_wide_floats(call(calling.cloned(calling.with_tensors(args, {name: x})))), wanted)


def _require_right(trial: Trial, args: Arguments, name: str, tangent: Tensor, found: Results) -> None:
    """The comparison is coarse, since plain PyTorch rounds each step of a derivative."""
    spec, wide = trial.spec, calling.map_floats(args, Tensor.double)
    reference = _outputs(lambda each: calling.call_reference(spec, spec.reference, each), wide, name, list(found))
    try:
        true = _by_dual_tensors(reference, calling.tensors(wide)[name], tangent.double())
    except RuntimeError:
        if not any(x.any() for x in found.values()):
            raise Fault("zeros alone. Make the kernel raise for a tangent, as `@operator` does") from None
        return trial.record.note("its forward-mode derivatives weren't compared, since the reference has none")
    for output, actual in found.items():
        limits = trial.row.for_output(spec.results[output].name)
        if not compare.coarse(output, actual, Expected(true[output], true[output].abs()), limits).passed:
            kind = "a wrong derivative" if actual.any() else "a derivative of zero"
            raise Fault(f"{kind} for {output}. If the kernel has no forward mode, make it raise, as `@operator` does")
