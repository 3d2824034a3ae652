"""Without a GPU, our kernels are still compiled for each architecture, and must fit its shared memory."""

from collections.abc import Iterator

import pytest

from kernelgate.checks import RunContext, Subject, Variant, check
from kernelgate.errors import Fault, SetupError
from kernelgate.numerics import calling
from kernelgate.runtime import compiling
from kernelgate.spec import Case
from kernelgate.suite.overrides import SHARED_MEMORY
from kernelgate.trial import Trial


def _variants(subject: Subject) -> Iterator[Variant]:
    """The headline shape in the first dtype, and a probe in the others. The tightest card also gets the widest rows."""
    cases = [*subject.spec.benchmarks, *subject.probes] if subject.first_dtype else subject.probes
    capabilities = subject.impl.declared.compile_for if subject.impl.own and cases else ()
    for capability in capabilities:
        if capability not in SHARED_MEMORY:
            known = ", ".join(map(str, SHARED_MEMORY))
            raise SetupError(f"{subject.spec.name}: compile_for has {capability!r}, which is none of {known}")
        yield _variant(cases[0], capability)
    if capabilities and subject.first_dtype and not subject.impl.partial:
        widest = max([cases[0], *subject.cases(lambda case: True)], key=lambda case: _width(subject, case))
        if widest is not cases[0]:
            yield _variant(widest, min(capabilities, key=SHARED_MEMORY.__getitem__))


def _variant(case: Case, capability: int) -> Variant:
    return Variant(Case(case.id), f"sm_{capability}", {"capability": capability})


def _width(subject: Subject, case: Case) -> int:
    """Returns the longest row among the inputs whose last axis is the first input's, such as the head dimension."""
    inputs = subject.spec.inputs
    names = [each.name for each in inputs if each.axes[-1:] == inputs[0].axes[-1:]]
    rows = calling.select(calling.floats(subject.meta_inputs(case)), names).values()
    return max((tensor.shape[-1] for tensor in rows if tensor.dim() and tensor.numel()), default=0)


@check(_variants, needs="cpu")
def compiles(trial: Trial, case: Case, capability: int, context: RunContext) -> None:
    """Compiles what `case` launches for the architecture `capability`, and requires it to fit its shared memory."""
    job = (context.suite.location, trial.spec.name, trial.impl.name, trial.dtype, case.id, capability)
    kernels = context.sidecar.call(compiling.compile_case, *job)
    if not kernels:
        pytest.skip("it launches no Triton kernel")
    for used in kernels:
        if used.shared_bytes > (limit := SHARED_MEMORY[capability]):
            raise Fault(
                f"{used.kernel} needs {used.shared_bytes:,} bytes of shared memory; sm_{capability} has {limit:,}"
            )
