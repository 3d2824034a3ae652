"""Without a GPU, our kernels are still compiled for each architecture, and must fit its shared memory."""

from collections.abc import Iterator

import pytest

from kernelgate.checks import RunContext, Subject, Variant, check
from kernelgate.errors import Fault, SetupError
from kernelgate.runtime import compiling
from kernelgate.spec import Case
from kernelgate.trial import Trial


def variants(subject: Subject) -> Iterator[Variant]:
    """The headline shape in the first dtype, and a probe in the others."""
    cases = [*subject.spec.benchmarks, *subject.probes] if subject.first_dtype else subject.probes
    for case in cases[:1] if subject.impl.own else []:
        for capability in subject.impl.declared.compile_for:
            if capability not in compiling.SHARED_MEMORY:
                known = ", ".join(map(str, compiling.SHARED_MEMORY))
                raise SetupError(f"{subject.spec.name}: compile_for has {capability!r}, which is none of {known}")
            yield Variant(Case(case.id), f"sm_{capability}", {"capability": capability})


@check(variants, needs="cpu")
def compiles(trial: Trial, case: Case, capability: int, context: RunContext) -> None:
    job = (context.suite.location, trial.spec.name, trial.impl.name, trial.dtype, case.id, capability)
    kernels = context.sidecar.call(compiling.compile_case, *job)
    if not kernels:
        pytest.skip("it launches no Triton kernel")
    for used in kernels:
        if used.shared_bytes > (limit := compiling.SHARED_MEMORY[capability]):
            raise Fault(
                f"{used.kernel} needs {used.shared_bytes:,} bytes of shared memory; sm_{capability} has {limit:,}"
            )
